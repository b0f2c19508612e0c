"""A shard's socket: what a stranger or a broken client gets, and what happens without one."""

import copy
import logging
import socket
import time

import numpy as np
import psutil
import pytest

import raybuffer as rb
from raybuffer.service import protocol as p
from raybuffer.service.carriers import frames, sockets
from raybuffer.service.cluster import ray_link
from tests.faults.kills import eventually, inside, kill_after_commit, process_of, restarts, shard_of
from tests.faults.rows import PATIENCE, get, held, numbers, rows, schema

ASKING = frames.to_bytes(p.Call(1, 0, [p.Find(None, False, False, None)]))


@pytest.fixture
def replay(pooled):
    replay = pooled(rb.Spec(100, schema()))
    get(replay.store(rows(range(10))))
    yield replay
    assert list(held(replay).values())[:10] == list(range(10))
    assert restarts(replay) == [0]


@pytest.fixture
def logged(replay):
    """The lines that the shard has logged since the test began."""

    def listen(host):
        host.lines, host.handler = [], logging.Handler()
        host.handler.emit = lambda record: host.lines.append(record.getMessage())
        logging.getLogger("raybuffer").addHandler(host.handler)
        sockets.STALL_SECONDS = 1

    def stop(host):
        logging.getLogger("raybuffer").removeHandler(host.handler)
        sockets.STALL_SECONDS = seconds

    seconds = sockets.STALL_SECONDS
    inside(shard_of(replay), listen)
    yield lambda: inside(shard_of(replay), lambda host: host.lines)
    inside(shard_of(replay), stop)


def door_of(replay):
    shard = shard_of(replay)
    return get(shard.door.remote())


def knock(replay, with_secret=True):
    door = door_of(replay)
    peer = socket.create_connection((door.host, door.port), PATIENCE)
    if with_secret:
        peer.sendall(door.secret)
        assert peer.recv(32, socket.MSG_WAITALL) == door.countersign
    return peer


def all_that_comes(peer):
    with peer:
        try:
            return peer.recv(1 << 20)
        except ConnectionResetError:
            return b""


def reply_to(replay, *requests):
    with knock(replay) as peer, peer.makefile("rb") as stream:
        peer.sendall(frames.to_bytes(p.Call(time.monotonic_ns(), 0, list(requests))))
        prefix = stream.read(frames.PREFIX.size)
        return frames.from_bytes(
            prefix + stream.read(sum(frames.PREFIX.unpack(prefix)[1:])), p.Reply
        )


def test_a_private_rays_shard_listens_on_loopback_only(replay):
    connections = process_of(shard_of(replay)).net_connections()
    listening = {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}
    assert [ip for ip, port in listening if port == door_of(replay).port] == ["127.0.0.1"]


@pytest.mark.parametrize("greeting", [b"", bytes(32)], ids=["none", "wrong"])
def test_a_connection_without_the_secret_gets_nothing(replay, logged, greeting):
    peer = knock(replay, with_secret=False)
    peer.sendall(greeting + ASKING)
    assert all_that_comes(peer) == b""
    assert ["did not give the secret" in line for line in logged()] == [True]
    assert len(reply_to(replay, p.ListIds(False)).results[0].ids) == 10


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (None, "stalled before giving the secret"),
        (ASKING[:-5], "stalled within a frame"),
        (frames.PREFIX.pack(1, 16, 1 << 30) + bytes(100), "stalled within a frame"),
        (frames.PREFIX.pack(1, 16, 1 << 60), "is over the limit of"),
        (frames.PREFIX.pack(1, 16, 0) + b"\x80\x05N." * 4, "bad frame: JSON is malformed"),
        (ASKING * 20_000, "without reading the replies"),
    ],
    ids=["silent", "truncated", "large-and-truncated", "oversized", "pickle", "flood"],
)
def test_a_bad_connection_is_closed_with_its_reason_and_harms_no_other(
    replay, logged, sent, reason
):
    shard = process_of(shard_of(replay))
    before, peer = shard.memory_info().rss, knock(replay, with_secret=sent is not None)
    try:
        for _ in range(20 if "replies" in reason else 1):
            peer.sendall(sent or b"")
    except ConnectionError:
        assert "replies" in reason
    assert len(get(replay.store(rows([10])))) == 1
    assert shard.memory_info().rss - before < 32 << 20

    (line,) = eventually(logged)
    assert reason in line and f"127.0.0.1:{peer.getsockname()[1]}" in line
    assert "replies" in reason or all_that_comes(peer) == b""
    peer.close()


def test_a_frame_that_ends_early_is_logged(replay, logged):
    with knock(replay) as peer:
        peer.sendall(ASKING[:-5])
    assert "ended within a frame" in eventually(logged)[0]


@pytest.mark.parametrize(
    "damage",
    [
        {"lanes": np.array([0, 1], np.int32)},
        {"lanes": np.array([0, -1], np.int32)},
        {"lanes": np.zeros(2, np.int64)},
        {"flags": np.zeros(200, np.uint8)},
        {"keys": np.zeros((1, 1), np.int64)},
        {"keys": np.zeros(2, np.int64)},
        {"priorities": np.array([1, -1.0])},
        {
            "rows": (
                np.zeros((2, 3), np.uint8),
                np.zeros((2, 0, 2), np.int64),
                np.zeros(0, np.uint8),
            )
        },
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_arrays_that_do_not_fit_each_other_store_nothing(replay, damage):
    append = p.Append.of(replay._chunk(rows([20, 21]), None, None).owned())
    for name, value in damage.items():
        setattr(append, name, value)
    (failure,) = reply_to(replay, append).results
    assert isinstance(failure.error(), rb.SchemaError) and len(replay) == 10


def test_a_reference_past_the_end_of_its_bytes_stores_nothing(pooled):
    replay = pooled(rb.Spec(10, {"x": rb.Field((None,), "int64")}))
    append = p.Append.of(replay._chunk({"x": [[1, 2]]}, None, None).owned())
    append.rows[1][0, 0, 0] = 1 << 40
    (failure,) = reply_to(replay, append).results
    assert isinstance(failure.error(), rb.SchemaError) and len(replay) == 0


def test_a_write_over_a_doors_limit_is_refused_rather_than_repeated(replay):
    carrier = replay._client.connections[0]._carrier
    carrier.door = carrier.door._replace(most_bytes=1000)
    with pytest.raises(rb.SchemaError, match="over the limit of 1000 B"):
        get(replay.store(rows(range(50))))
    assert len(replay) == 10


def fresh(replay):
    """A handle with connections of its own."""
    replay._client.end("It was replaced.")
    return copy.copy(replay)


def notices_in(caplog):
    return [each.getMessage() for each in caplog.records if each.module == "notices"]


def test_a_stranger_on_the_port_is_sent_no_row_and_ray_calls_take_over(serve, monkeypatch, caplog):
    replay, call = fresh(serve(rb.Spec(100, schema()))), ray_link.RayLink.call
    monkeypatch.setattr(sockets, "GREETING_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as stranger:

        async def misdirected(link, shard, method, *arguments):
            result = await call(link, shard, method, *arguments)
            return result._replace(port=stranger.getsockname()[1]) if method == "door" else result

        monkeypatch.setattr(ray_link.RayLink, "call", misdirected)
        get(replay.store(rows(range(10))))
        assert len(all_that_comes(stranger.accept()[0])) == 32

    assert list(held(replay).values()) == list(range(10))
    (notice,) = notices_in(caplog)
    assert "cannot connect to a shard at 127.0.0.1" in notice and "RAYBUFFER_PORTS" in notice


def test_ray_calls_by_choice_are_silent_and_lose_no_row_to_a_kill(serve, monkeypatch, caplog):
    monkeypatch.setenv("RAYBUFFER_SOCKETS", "0")
    replay = serve(rb.Spec(100, schema(), sampler=rb.Queue()))
    kill_after_commit(replay, 0, calls=2)
    with replay.writer() as writer:
        writer.extend(rows(range(60)))
    kill_after_commit(replay, 0, calls=2)
    with replay.batches(10, timeout=PATIENCE) as batches:
        assert [n for _ in range(6) for n in numbers(next(batches))] == list(range(60))
    assert not inside(shard_of(replay), lambda host: len(host.connected))
    assert (restarts(replay), notices_in(caplog)) == ([2], [])


@pytest.mark.parametrize("text", ["21000", "9-1", "1-70000", "any"])
def test_a_bad_range_of_ports_is_named(monkeypatch, text):
    monkeypatch.setenv("RAYBUFFER_PORTS", text)
    with pytest.raises(rb.ConfigError, match=f"RAYBUFFER_PORTS .* not '{text}'"):
        sockets._ports()
