"""The frame parser gives back what was encoded, and refuses all else with `BadFrame`."""

import json
import tracemalloc

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from raybuffer.core.field import DTYPES, dtype_named
from raybuffer.service import protocol as p
from raybuffer.service.carriers.frames import MOST_HEADER_BYTES, PREFIX, BadFrame, Parser, to_bytes

MOST_BYTES = 1 << 20
seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None)


@st.composite
def any_array(draw):
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5))
    dtype = dtype_named(draw(st.sampled_from(DTYPES)))
    nbytes = int(np.prod(shape)) * dtype.itemsize
    array = np.ndarray(shape, dtype, draw(st.binary(min_size=nbytes, max_size=nbytes)))
    return array.T if draw(st.booleans()) else array


counts, some, maybe = st.integers(0, 2**40), any_array(), st.none() | any_array()
requests = st.one_of(
    st.builds(p.Append, st.text(), st.tuples(some, some, some), some, some, some, maybe, maybe),
    st.builds(p.Prioritize, some, some, some),
    st.builds(p.Draw, st.lists(counts, max_size=3), counts),
    st.builds(p.Restore, st.binary(), st.none()),
    st.just(p.Ping()),
)
calls = st.builds(p.Call, counts, counts, st.lists(requests, max_size=3))
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(DTYPES)
any_json = st.recursive(scalars, lambda inner: st.lists(inner, max_size=4), max_leaves=8)


def parse(stream, step=1 << 30):
    """The messages in some bytes, which arrive that many at a time."""
    parser, messages, stream = Parser(p.Call, MOST_BYTES), [], memoryview(stream)
    while stream:
        size = min(step, len(stream), len(parser.space))
        parser.space[:size], stream = stream[:size], stream[size:]
        messages += [message for _, message in parser.filled(size)]
    return messages, parser


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, p.Message):
        return type(value), plain(msgspec.structs.astuple(value))
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def framed(header, arrays=b""):
    header += b" " * (-len(header) % 16)
    return PREFIX.pack(1, len(header), len(arrays)) + header + arrays


def assert_refused_or_well_formed(stream):
    try:
        messages, _ = parse(stream)
    except BadFrame:
        return
    for message in messages:
        assert plain(parse(to_bytes(message))[0]) == [plain(message)]


@seeded
@given(st.lists(calls, max_size=3), st.integers(1, 200))
def test_calls_arrive_whole_however_the_stream_is_cut_up(sent, step):
    received, parser = parse(b"".join(map(to_bytes, sent)), step)
    assert plain(received) == plain(sent) and not parser.is_within_frame


def test_a_large_array_arrives_writable_and_aligned():
    ids = np.arange(40_000)[::2]
    (call,), _ = parse(to_bytes(p.Call(1, 0, [p.Renew(ids, [])])), 4096)
    got = call.requests[0].streams
    assert got.tolist() == ids.tolist() and got.flags.writeable and got.flags.aligned


@seeded
@given(calls, st.data())
def test_a_truncated_frame_gives_nothing(call, data):
    frame = to_bytes(call)
    received, parser = parse(frame[: data.draw(st.integers(1, len(frame) - 1))])
    assert received == [] and parser.is_within_frame


@seeded
@given(calls, st.data())
def test_changed_bytes_raise_only_bad_frame(call, data):
    frame = bytearray(to_bytes(call))
    for _ in range(data.draw(st.integers(1, 3))):
        frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(0, 255))
    assert_refused_or_well_formed(frame)


@seeded
@given(any_json, any_json, st.sampled_from([0, 16, 64]))
def test_any_description_of_an_array_raises_only_bad_frame(dtype, shape, nbytes):
    header = json.dumps(["Call", 1, 0, [["Renew", [dtype, shape], []]]]).encode()
    assert_refused_or_well_formed(framed(header, bytes(nbytes)))


@seeded
@given(st.binary(max_size=200))
def test_noise_raises_only_bad_frame(noise):
    assert_refused_or_well_formed(noise)
    assert_refused_or_well_formed(framed(noise))


def renewal(array):
    return json.dumps(["Call", 1, 0, [["Renew", array, []]]]).encode()


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (PREFIX.pack(1, 16, MOST_BYTES + 1), "over the limit of 1 MiB"),
        (PREFIX.pack(1, MOST_HEADER_BYTES + 16, 0), "over the limit of 16 MiB"),
        (PREFIX.pack(1, 0, 0), "cannot have 0 bytes"),
        (framed(renewal(["object", [1]]), bytes(16)), "no array"),
        (framed(renewal(["int64", [-1]]), bytes(16)), "no array"),
        (framed(renewal(["int64", [2**40]]), bytes(16)), "too small"),
        (framed(renewal(["int64", [1]]), bytes(32)), "take 16 of 32 bytes"),
        (framed(b'["Call",1,0,[["Lapse",[],1]]]'), "Lapse"),  # which only a shard may make
        (framed(b'["Call",1,0,[["Take",-1]]]'), ">= 0"),
        (framed(renewal(0).replace(b"0, []", b"[" * 100_000)), "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_refused_with_its_reason_and_in_little_memory(stream, reason):
    tracemalloc.start()
    try:
        with pytest.raises(BadFrame, match=reason):
            parse(stream)
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
