"""What groups and consumers refuse, and what the errors say."""

import pickle

import numpy as np
import pytest

import raybuffer as rb
from tests.contract.holders import BOTH, BRIEFLY, held_by
from tests.contract.rollouts import (
    ALONE,
    PAIRS,
    PIPELINE,
    ROLLOUT,
    SCORED,
    STAGES,
    counts,
    pairs,
    rollouts,
)
from tests.contract.rows import STEP, first_batch

READS = pytest.mark.parametrize(
    "read",
    [lambda buffer, **named: buffer.sample(1, **named), lambda b, **named: b.batches(1, **named)],
    ids=["sample", "batches"],
)
ODD_KEYS = {
    "pair": {"a": rb.Field((), "int8"), "b": rb.Field((), "int8")},
    "packed": rb.Field((), "str", compress="lz4"),
    "stack": rb.Field((2, 3), "uint8", frames=2),
    "table": rb.Field((None, None), "uint8"),
    "nothing": rb.Field((0,), "uint8"),
}
REFUSED = [
    ("size", lambda: rb.Group(0, "prompt")),
    ("size", lambda: rb.Group(2.5, "prompt")),
    ("by", lambda: rb.Group(2, None)),
    ("by", lambda: rb.Group(2, 3)),
    ("wait", lambda: rb.Group(2, "prompt", wait=-1)),
    ("wait", lambda: rb.Group(2, "prompt", wait=float("nan"))),
    ("capacity 3", lambda: rb.Spec(3, view=rb.Group(4, "prompt"))),
    ("min_size", lambda: rb.Spec(8, view=PAIRS, limit=rb.Limit(min_size=5))),
    ('"absent".*obs', lambda: rb.Spec(8, ROLLOUT, rb.Group(2, "absent"))),
    ('"score".*mutable', lambda: rb.Spec(8, SCORED, rb.Group(2, "score"))),
    *((f'"{by}"', lambda by=by: rb.Spec(8, ODD_KEYS, rb.Group(2, by))) for by in ODD_KEYS),
    ("consumers must map", lambda: rb.Queue({})),
    ("consumers must map", lambda: rb.Queue(["score", "train"])),
    ("consumers must map", lambda: rb.Queue(dict.fromkeys(map(str, range(65))))),
    ("named by text", lambda: rb.Queue({1: None})),
    ("named by text", lambda: rb.Queue({"": None})),
    ("'train'.* no field", lambda: rb.Queue({"train": []})),
    ("'train'", lambda: rb.Queue({"train": 5})),
    ("lease", lambda: rb.Queue(STAGES, lease=0)),
    ("lease", lambda: rb.Queue(STAGES, lease="long")),
    ("attempts", lambda: rb.Queue(STAGES, attempts=0)),
    ("lease means nothing", lambda: rb.Queue(lease=5)),
    ("attempts means nothing", lambda: rb.Queue(attempts=5)),
    ("'a'.*\"absent\".*obs", lambda: rb.Spec(8, ROLLOUT, sampler=rb.Queue({"a": ["absent"]}))),
    ("share rows", lambda: rb.Spec(8, STEP, rb.NStep(2, 0.9), ALONE)),
    ("share rows", lambda: rb.Spec(8, STEP, rb.Hindsight("next_obs", ["obs"]), ALONE)),
    ("without consumers", lambda: rb.Spec(8, view=PAIRS, sampler=rb.Queue(), max_bytes=10**6)),
    ("samples_per_insert", lambda: rb.Spec(8, sampler=ALONE, limit=rb.Limit(1, 2))),
]


@pytest.mark.parametrize(("message", "describe"), REFUSED, ids=[each for each, _ in REFUSED])
def test_a_description_that_cannot_work_is_refused(message, describe):
    with pytest.raises(rb.ConfigError, match=message):
        describe()


def test_a_queue_is_a_value_that_keeps_its_own_copy_of_the_consumers():
    given = {"score": ["tokens"], "train": None}
    queue = rb.Queue(given)
    given["score"].append("obs")
    spelt_out = rb.Queue({"score": "tokens", "train": None}, lease=600, attempts=3)
    assert queue == spelt_out == pickle.loads(pickle.dumps(queue)) != PIPELINE
    assert hash(queue) == hash(spelt_out)
    assert eval(repr(queue), {"Queue": rb.Queue}) == queue and repr(rb.Queue()) == "Queue()"


@held_by(*BOTH)
@pytest.mark.parametrize(
    "spec", [{"view": PAIRS}, {"sampler": rb.Queue({"a": ["prompt"]})}], ids=["by", "consumer"]
)
def test_a_first_write_that_lacks_a_named_field_is_refused(make, spec):
    buffer = make(**spec)
    with pytest.raises(rb.SchemaError, match=r'"prompt".*Nothing was stored'):
        buffer.store({"obs": [1]})
    assert len(buffer.store({"obs": [1], "prompt": [1]})) == 1


@held_by(*BOTH)
@READS
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "consumer=.*score.*train"),
        ({"consumer": "trian"}, "(?=.*trian).*score.*train"),
        ({"consumer": ["train"]}, "consumer"),
        ({"consumer": "score", "fields": ["obs", "prompt"]}, "(?=.*score).*prompt"),
        ({"consumer": "train", "newest": 1}, "newest"),
    ],
    ids=["no_consumer", "unknown", "a_list", "wider_fields", "newest"],
)
def test_a_read_that_is_not_one_consumers_is_refused(make, read, arguments, message):
    buffer = make(8, SCORED, sampler=PIPELINE)
    buffer.store(rollouts(1) | {"score": [0.0]})
    with pytest.raises(rb.ConfigError, match=message):
        read(buffer, **arguments)
    assert counts(buffer, "score") == counts(buffer, "train") == {"ready": 1}


@held_by(*BOTH)
@pytest.mark.parametrize("sampler", [rb.Uniform(), rb.Queue()], ids=str)
def test_a_buffer_without_consumers_takes_no_consumer_and_no_ack(make, sampler):
    buffer = make(8, ROLLOUT, sampler=sampler)
    buffer.store(rollouts(1, 2))
    batch = buffer.sample(1)
    for call in (buffer.sample, buffer.batches):
        with pytest.raises(rb.ConfigError, match="consumers"):
            call(1, consumer="train")
    with pytest.raises(rb.ConfigError, match="consumer"):
        buffer.ack(batch)
    assert (batch.consumer, buffer.stats().consumers) == (None, {})


@held_by(*BOTH)
def test_only_a_consumers_batch_can_be_acknowledged(make):
    buffer = make(8, ROLLOUT, sampler=ALONE)
    ids = buffer.store(rollouts(1))
    buffer.sample(1, consumer="train")
    other = rb.Buffer(rb.Spec(8, ROLLOUT, sampler=rb.Queue({"other": None})))
    other.store(rollouts(1))
    for wrong in (ids, None, buffer.get(ids), other.sample(1, consumer="other")):
        with pytest.raises(rb.ConfigError):
            buffer.ack(wrong)
    assert counts(buffer, "train") == {"leased": 1}


@held_by(*BOTH, "shards")
def test_a_batch_of_a_like_queue_acknowledges_nothing(make):
    buffer, other = make(8, ROLLOUT, sampler=ALONE), rb.Buffer(rb.Spec(8, ROLLOUT, sampler=ALONE))
    for each in (buffer, other):
        each.store(rollouts(1))
        batch = each.sample(1, consumer="train")
    assert (buffer.ack(batch), counts(buffer, "train")) == (0, {"leased": 1})


@held_by(*BOTH)
@pytest.mark.parametrize(
    "keep",
    [[True], [True] * 3, np.ones((2, 2), bool), [0.5, 0.0], ["a", "b"]],
    ids=["too_few", "too_many", "one_a_row", "floats", "text"],
)
def test_keep_must_be_one_bool_a_sample(make, keep):
    buffer = make(8, ROLLOUT, view=PAIRS, sampler=ALONE)
    buffer.store(pairs(1, 2))
    with pytest.raises(rb.Error, match="keep"):
        buffer.ack(buffer.sample(2, consumer="train"), keep=keep)
    assert counts(buffer, "train") == {"leased": 2}


@held_by(*BOTH)
def test_a_queue_with_consumers_cannot_be_mixed(make):
    buffer, other = make(8, ROLLOUT, sampler=ALONE), rb.Buffer(rb.Spec(8, ROLLOUT))
    with pytest.raises(rb.ConfigError, match="consumers"):
        first_batch(rb.mix([other, buffer.raw], [0.5, 0.5]), 2, timeout=BRIEFLY)


@held_by(*BOTH)
def test_one_call_cannot_ask_for_groups_of_another_size(make):
    buffer = make(8, ROLLOUT, view=PAIRS)
    with pytest.raises(rb.ConfigError, match="view may differ"):
        buffer.sample(1, view=rb.Group(3, "prompt"))
