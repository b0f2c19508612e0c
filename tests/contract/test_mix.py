"""`mix`: batches with a share from each of several buffers, and the way back for their ids."""

import asyncio
import pickle
import threading
import warnings
from itertools import islice

import numpy as np
import pytest
import ray
import torch

import raybuffer as rb
from raybuffer.core.verbs import resolve
from tests.contract.holders import BRIEFLY, PATIENCE
from tests.contract.rows import STEP, assert_same, first_batch, steps

FAR = 1000  # the second buffer's steps count from here, so that a row shows where it came from
PAIRS = ["buffer buffer", "buffer handle", "handle shards", "cuda cuda", "buffer cuda"]
ALIKE = pytest.mark.parametrize("two", ["buffer buffer", "handle handle"], indirect=True)
LATENT = STEP | {"latent": rb.Field((2,), "float32", mutable=True)}


@pytest.fixture(params=PAIRS)
def two(request):
    """Makes two buffers. The second's spec has the first's arguments, and then `second`."""
    holders = request.param.split()
    if "cuda" in request.param:
        request.getfixturevalue("stand_in")

    def hold(holder, arguments):
        spec = rb.Spec(256, storage="cuda" if "cuda" in holder else "cpu", **arguments)
        if holder in ("buffer", "cuda"):
            return rb.Buffer(spec)
        return request.getfixturevalue("pooled")(spec, 2 if holder == "shards" else 1)

    def make(second=None, **first):
        return [hold(holders[0], first), hold(holders[1], first | (second or {}))]

    return make


def filled(buffers, count=8, **more):
    for index, buffer in enumerate(buffers):
        rows = steps(range(index * FAR, index * FAR + count), terminated=[index * FAR + count - 1])
        resolve(buffer.store(rows | more))
    return buffers


def one(buffers, n, shares=(1, 1), **arguments):
    return first_batch(rb.mix(buffers, shares), n, timeout=PATIENCE, **arguments).to("cpu")


def stats(buffers, name):
    return [getattr(resolve(buffer.stats()), name) for buffer in buffers]


def chances(buffer):
    batch = resolve(buffer.sample(2000)).to("cpu")
    return dict(zip(batch.ids.tolist(), batch.probabilities.tolist(), strict=True))


# What a batch holds


def test_each_sample_is_its_sources_row(two):
    other = dict(reversed(STEP.items())) | {"next_obs": rb.Field((), "float32", next_of="obs")}
    buffers = filled(two({"schema": other}))
    with rb.mix(buffers, [0.75, 0.25]).batches(16, prefetch=16, timeout=PATIENCE) as batches:
        drawn = [batch.to("cpu") for batch in islice(batches, 30)]
    assert len({tuple(batch.ids.tolist()) for batch in drawn}) == 30
    assert stats(buffers, "sampled") == [30 * 12, 30 * 4]
    for batch in drawn:
        assert batch.sources.view(4, 4).sum(1).tolist() == [1] * 4
        assert_same(batch.sources, (batch["obs"] >= FAR).long())
        assert_same(batch.data["next_obs"], batch["obs"] + 1)
    for source, buffer in enumerate(buffers):
        own = drawn[-1].sources == source
        assert_same(resolve(buffer.get(drawn[-1].ids[own]))["obs"], drawn[-1]["obs"][own])


@pytest.mark.parametrize(
    ("shares", "n", "counts"),
    [
        ([1, 1], 256, [128, 128]),
        ([0.1, 0.2, 0.7], 10, [1, 2, 7]),
        ([0.26, 0.74], 10, [3, 7]),
        (np.array([5, 3, 2]), 240, [120, 72, 48]),
        (torch.tensor([9.0, 1, 1, 1, 0]), 97, [73, 8, 8, 8, 0]),
        ([2], 3, [3]),
    ],
)
def test_every_leading_part_of_a_batch_has_the_shares(shares, n, counts):
    batch = one(filled([rb.Buffer(rb.Spec(8)) for _ in counts]), n, shares)
    so_far = np.eye(len(counts))[batch.sources].cumsum(0)
    assert so_far[-1].tolist() == counts
    assert abs(so_far - np.outer(np.arange(1, n + 1), counts) / n).max() < 1


def test_a_source_without_a_sample_in_the_batch_is_not_waited_for():
    buffers = [*filled([rb.Buffer(rb.Spec(8))]), rb.Buffer(rb.Spec(8))]
    assert one(buffers, 4, [1, 0]).sources.tolist() == [0] * 4
    with pytest.warns(UserWarning, match=r"buffers\[1\] rounds to no sample"):
        one(buffers, 4, [1, 0.01])


def test_each_source_has_its_own_probabilities_and_weights(two):
    buffers = two({"sampler": rb.Prioritized(1, 1, 0)}, sampler=rb.Prioritized(1, 0.5, 0))
    resolve(buffers[0].store(steps([0, 1]), [1, 4]))
    resolve(buffers[1].store(steps([2, 3]), [1, 3]))
    with rb.mix(buffers, [1, 1]).batches(400, prefetch=8, timeout=PATIENCE) as batches:
        for batch in (each.to("cpu") for each in islice(batches, 10)):
            rows = batch["obs"].long()
            assert torch.allclose(batch.probabilities, torch.tensor([0.2, 0.8, 0.25, 0.75])[rows])
            assert torch.allclose(batch.weights, torch.tensor([1, 0.5, 1, 1 / 3])[rows])


@ALIKE
def test_weights_are_scaled_within_each_batch(two):
    buffers = two({"sampler": rb.Prioritized(1, 1, 0)})
    resolve(buffers[0].store(steps([0])))
    resolve(buffers[1].store(steps([2, 3]), [1, 3]))
    with rb.mix(buffers, [1, 1]).batches(2, prefetch=64, timeout=PATIENCE) as batches:
        assert {weight for b in islice(batches, 100) for weight in b.weights.tolist()} == {1}


def test_uniform_sources_of_different_sizes_weigh_the_same(two):
    buffers = two()
    resolve(buffers[0].store(steps(range(2))))
    resolve(buffers[1].store(steps(range(8))))
    batch = one(buffers, 4)
    assert batch.probabilities.tolist() == [0.5, 0.125] * 2
    assert batch.weights.tolist() == [1] * 4


def test_each_source_sums_by_its_own_view(two):
    batch = one(filled(two({"view": rb.NStep(2, 0.5)}, view=rb.NStep(1, 0.25)), 2), 200)
    seen = zip(
        batch["obs"].tolist(), batch["reward"].tolist(), batch.discounts.tolist(), strict=True
    )
    assert set(seen) == {(0, 1, 0.25), (1, 1, 0), (FAR, 1.5, 0), (FAR + 1, 1, 0)}


def test_windows_without_padding_are_all_unmasked(two):
    batch = one(filled(two({"view": rb.Window(3, pad=True)}, view=rb.Window(3)), 3), 200)
    assert batch.mask[batch.sources == 0].all()
    assert_same(batch.mask[batch.sources == 1], batch["obs"][batch.sources == 1] > 0)
    assert_same(batch.row_ids >= 0, batch.mask)
    assert not batch.mask.all()


def test_only_a_hindsight_source_has_relabelled_samples(two):
    view = rb.Hindsight("next_obs", ("goal",), share=1, strategy="final")
    batch = one(filled(two({"view": view}), goal=np.zeros(8, np.float32)), 6)
    assert batch.relabelled.tolist() == [False, True] * 3
    assert batch["goal"].tolist() == [0, FAR + 8] * 3


def test_episodes_and_varying_fields_are_padded_as_in_one_buffer(two):
    schema = {
        "done": rb.Field((), "bool"),
        "edge": rb.Field((None, None), "uint16", pad="edge"),
        "zero": rb.Field((None,), "bfloat16", pad="zero"),
        "listed": rb.Field((None, 2), "int32"),
        "text": rb.Field((), "str"),
    }

    def episode(length, width):
        return {
            "done": np.arange(length) == length - 1,
            "edge": [np.arange(width * t).reshape(width, t) + 1 for t in range(length)],
            "zero": [np.ones(width + t) for t in range(length)],
            "listed": [np.full((t, 2), width) for t in range(length)],
            "text": ["é" * (width + t) for t in range(length)],
        }

    buffers = two({"schema": dict(reversed(schema.items()))}, schema=schema, view=rb.Episodes())
    whole = rb.Buffer(rb.Spec(8, schema, view=rb.Episodes()))
    for buffer, rows in zip(buffers, (episode(2, 5), episode(4, 1)), strict=True):
        resolve(buffer.store(rows))
        whole.store(rows)
    batch, (expected,) = one(buffers, 2), whole.epochs(2)
    for name in ("done", "edge", "zero"):
        assert_same(batch[name], expected[name])
    for name in ("edge", "zero"):
        assert_same(batch.lengths[name], expected.lengths[name])
    assert_same(batch.mask, expected.mask)
    assert_same(batch.row_ids != -1, expected.mask)
    assert batch["text"] == expected["text"]
    for ours, theirs in zip(batch["listed"], expected["listed"], strict=True):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)


def test_episodes_are_padded_to_the_longest_of_each_batch(two):
    buffers = two(view=rb.Episodes())
    resolve(buffers[0].store(steps([1, 2], terminated=[2])))
    for episode in ([3], [4, 5, 6]):
        resolve(buffers[1].store(steps(episode, terminated=episode[-1:])))
    with rb.mix(buffers, [1, 1]).batches(2, prefetch=8, timeout=PATIENCE) as batches:
        drawn = [batch.to("cpu") for batch in islice(batches, 40)]
    assert {str(batch["obs"].int().tolist()) for batch in drawn} == {
        "[[1, 2], [3, 0]]",
        "[[1, 2, 0], [4, 5, 6]]",
    }
    for batch in drawn:
        assert_same(batch.mask, batch["obs"] > 0)
        assert_same(batch.row_ids != -1, batch.mask)


@pytest.mark.parametrize("options", [{"frames": 4}, {"compress": "lz4"}])
def test_images_are_read_alike_however_they_are_stored(options):
    images = np.random.default_rng(0).integers(256, size=(2, 9, 9, 4), dtype=np.uint8)
    fields = [rb.Field((9, 9, 4), "uint8", **each) for each in ({"frames": 4}, options)]
    buffers = [rb.Buffer(rb.Spec(4, {"image": field})) for field in fields]
    for buffer, image in zip(buffers, images, strict=True):
        buffer.store({"image": image[None]})
    assert_same(one(buffers, 2)["image"], images)


@pytest.mark.parametrize("two", ["handle handle", "buffer handle"], indirect=True)
def test_no_row_is_torn_by_writes_to_a_small_ring(two):
    buffers = two(schema={"x": rb.Field((4096,), "int32")})
    resolve(buffers[0].store({"x": np.full((1, 4096), -1, np.int32)}))

    def write_quickly():
        for value in range(30):
            resolve(buffers[1].store({"x": np.full((200, 4096), value, np.int32)}))

    writing = threading.Thread(target=write_quickly)
    writing.start()
    with rb.mix(buffers, [1, 3]).batches(64, prefetch=4, timeout=PATIENCE) as batches:
        while writing.is_alive():
            batch = next(batches)
            assert (batch["x"] == batch["x"][:, :1]).all()
            assert_same(batch["x"][:, 0] >= 0, batch.sources == 1)


@pytest.mark.parametrize("two", ["handle handle", "buffer handle"], indirect=True)
def test_rows_that_are_evicted_before_they_are_copied_are_drawn_again(two):
    buffers = two({"sampler": rb.Uniform()}, sampler=rb.Queue())
    wide = {"x": np.zeros((100, 2**16), np.uint8)}  # so that few batches are copied at once
    resolve(buffers[0].store(steps(range(100)) | wide))
    taken = []
    with rb.mix(buffers, [1, 9]).batches(10, prefetch=8, timeout=PATIENCE) as batches:
        for turn in range(4):
            resolve(buffers[1].clear())
            resolve(buffers[1].store(steps([FAR + turn] * 100) | wide))
            for batch in islice(batches, 10):
                taken += batch["obs"][batch.sources == 0].tolist()
            assert batch["obs"][batch.sources == 1].tolist() == [FAR + turn] * 9
    assert taken == [*range(40)]


@ALIKE
def test_fields_and_newest_apply_to_every_source(two):
    batch = one(filled(two()), 200, fields=["obs"], newest=2)
    assert "reward" not in batch
    assert set(batch["obs"].tolist()) == {6, 7, FAR + 6, FAR + 7}


@pytest.mark.parametrize("two", [*PAIRS, "cuda-handle handle"], indirect=True)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_all_of_a_batch_is_on_the_device(stand_in, two, device):
    buffers = filled(two({"sampler": rb.Prioritized()}, view=rb.Window(2)))
    with rb.mix(buffers, [1, 1]).batches(4, device=device, timeout=PATIENCE) as batches:
        for batch in islice(batches, 4):
            tensors = batch["obs"], batch.sources, batch.weights, batch.ids, batch.row_ids
            assert {tensor.device.type for tensor in tensors} == {device}
            assert (batch["obs"].cpu()[:, 0] >= FAR).tolist() == [False, True] * 2


@ALIKE
def test_a_batch_belongs_to_its_caller(two):
    with rb.mix(filled(two()), [1, 1]).batches(4, prefetch=8, timeout=PATIENCE) as batches:
        for batch in islice(batches, 20):
            copy = pickle.loads(pickle.dumps(batch))
            assert copy.sources.tolist() == [0, 1, 0, 1]
            assert copy["reward"].tolist() == [1] * 4
            batch.sources.zero_()
            batch["reward"].zero_()


@ALIKE
def test_a_mix_serves_async_for_until_it_is_closed(two):
    async def read(batches):
        values = []
        async for batch in batches:
            values += batch["obs"].tolist()
            if len(values) == 6:
                batches.close()
        return values

    batches = rb.mix(filled(two(), 1), [1, 1]).batches(2, timeout=PATIENCE)
    assert asyncio.run(read(batches)) == [0, FAR] * 3
    assert list(islice(batches, 1)) == []


# Waiting


@pytest.mark.parametrize("two", [*PAIRS[:3], "handle buffer"], indirect=True)
@pytest.mark.parametrize("closes", [False, True])
def test_a_queue_loses_nothing_to_a_source_that_is_not_ready(two, closes):
    buffers = two(sampler=rb.Queue())
    filled(buffers[:1])
    batches = rb.mix(buffers, [1, 1]).batches(4, timeout=BRIEFLY)
    for _ in range(2):
        with pytest.raises(rb.NotReady, match=r"buffers\[1\].*waits for rows"):
            next(batches)
    if closes:
        batches.close()
        assert resolve(buffers[0].sample(8, timeout=PATIENCE))["obs"].tolist() == [*range(8)]
    else:
        resolve(buffers[1].store(steps([FAR] * 4)))
        assert [next(batches)["obs"][::2].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
        batches.close()


@ALIKE
def test_a_ratio_is_charged_only_for_batches_that_were_given(two):
    buffers = two({"limit": rb.Limit()}, limit=rb.Limit(samples_per_insert=1, slack=100))
    filled(buffers[:1])
    with rb.mix(buffers, [1, 1]).batches(4, prefetch=4, timeout=BRIEFLY) as batches:
        with pytest.raises(rb.NotReady, match=r"buffers\[1\]"):
            next(batches)
        resolve(buffers[1].store(steps([FAR])))
        next(batches)
    assert stats(buffers, "sampled") == [2, 2]


@ALIKE
def test_no_stale_batch_follows_set_version_and_no_other_source_loses_by_it(two):
    schema = STEP | {"version": rb.Field((), "int64", role="version")}
    queue, lagging = two(
        {"sampler": rb.Uniform(), "limit": rb.Limit(max_lag=0)}, schema=schema, sampler=rb.Queue()
    )
    resolve(queue.store(steps(range(200)) | {"version": np.zeros(200, int)}))
    resolve(lagging.store(steps(range(12)) | {"version": np.arange(12)}))
    taken = []
    with rb.mix([queue, lagging], [1, 1]).batches(16, prefetch=16, timeout=PATIENCE) as batches:
        for version in range(12):
            lagging.set_version(version)
            for batch in islice(batches, 2):
                assert batch["version"][batch.sources == 1].min() >= version
                taken += batch["obs"][batch.sources == 0].tolist()
    assert taken == [*range(192)]


# The way back


def test_priorities_reach_their_own_buffers(two):
    buffers = filled(two(sampler=rb.Prioritized(1, 0, 0)), 2)
    mixed = rb.mix(buffers, [1, 1])
    batch = first_batch(mixed, 200, timeout=PATIENCE).to("cpu")
    order = torch.randperm(200)
    wanted = {0: 1, 1: 3, FAR: 7, FAR + 1: 1}
    mixed.update_priorities(batch.ids[order], [wanted[obs] for obs in batch["obs"][order].tolist()])
    assert [[*dict(sorted(chances(b).items())).values()] for b in buffers] == [
        [0.25, 0.75],
        [0.875, 0.125],
    ]
    assert stats(buffers, "stale_updates") == [0, 0]


@ALIKE
def test_only_a_mix_without_any_priorities_warns_of_them(two):
    buffers = filled(two({"sampler": rb.Prioritized()}))
    mixed = rb.mix(buffers, [1, 1])
    ids = first_batch(mixed, 4, timeout=PATIENCE).ids
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mixed.update_priorities(ids, [1, 2, 3, 4])
    assert stats(buffers, "stale_updates") == [0, 0]
    with pytest.warns(UserWarning, match="no effect"):
        rb.mix(buffers[:1], [1]).update_priorities(ids[:1], [1])


@ALIKE
def test_ids_that_are_gone_or_foreign_count_as_stale_once(two):
    buffers = filled(two(sampler=rb.Prioritized()))
    mixed = rb.mix(buffers, [1, 1])
    ids = first_batch(mixed, 6, timeout=PATIENCE).ids
    resolve(buffers[1].clear())
    mixed.update_priorities(ids, np.ones(6))
    assert stats(buffers, "stale_updates") == [0, 3]
    mixed.update_priorities([5, 6], [1, 1])
    assert stats(buffers, "stale_updates") == [2, 3]


@ALIKE
def test_ids_that_the_mix_never_gave_find_their_buffers(two):
    buffers = filled(two(schema=LATENT), latent=np.zeros((8, 2)))
    ids = torch.cat([resolve(buffer.ids())[:1] for buffer in reversed(buffers)])
    assert resolve(rb.mix(buffers, [1, 1]).update(ids, {"latent": [[1, 1], [2, 2]]})) == 2
    held = [resolve(buffer.get(resolve(buffer.ids())[:2]))["latent"][:, 0] for buffer in buffers]
    assert torch.stack(held).tolist() == [[2, 0], [1, 0]]


def test_update_writes_each_row_of_each_window_in_its_own_buffer(two):
    buffers = filled(two(schema=LATENT, view=rb.Window(3, pad=True)), latent=np.zeros((8, 2)))
    mixed = rb.mix(buffers, [1, 1])
    batch = first_batch(mixed, 200, timeout=PATIENCE)
    changed = mixed.update(batch.row_ids, {"latent": torch.stack([batch["next_obs"]] * 2, -1)})
    assert isinstance(changed, int if all(type(b) is rb.Buffer for b in buffers) else ray.ObjectRef)
    assert resolve(changed) == 16
    for buffer in buffers:
        rows = resolve(buffer.get(resolve(buffer.ids()))).to("cpu")
        assert_same(rows["latent"][:, 1].contiguous(), rows["next_obs"])
    assert stats(buffers, "stale_updates") == [0, 0]


@ALIKE
def test_an_update_that_one_buffer_refuses_changes_none(two):
    frozen = STEP | {"latent": rb.Field((2,), "float32")}
    buffers = filled(two({"schema": frozen}, schema=LATENT), 1, latent=np.zeros((1, 2)))
    mixed = rb.mix(buffers, [1, 1])
    ids = first_batch(mixed, 2, timeout=PATIENCE).ids
    with pytest.raises(rb.SchemaError, match="not mutable"):
        mixed.update(ids, {"latent": np.ones((2, 2))})
    assert not resolve(buffers[0].get(ids[:1]))["latent"].any()
    assert resolve(mixed.update(ids[:1], {"latent": np.ones((1, 2))})) == 1


def test_bad_priorities_change_no_buffer():
    buffers = filled([rb.Buffer(rb.Spec(8, sampler=rb.Prioritized())) for _ in range(2)], 2)
    mixed = rb.mix(buffers, [1, 1])
    ids = first_batch(mixed, 2).ids
    with pytest.raises(rb.SchemaError, match="finite"):
        mixed.update_priorities(ids, [9, np.nan])
    for sources in ([0], [0, 2], [0, -1], [0.5, 1], [True, False], "01", 1):
        with pytest.raises(rb.SchemaError, match="sources must"):
            mixed.update_priorities(ids, [9, 9], sources=sources)
    assert set(chances(buffers[0]).values()) == {0.5}


def test_a_buffer_and_its_copy_each_get_their_own_updates(tmp_path):
    (original,) = filled([rb.Buffer(rb.Spec(8, LATENT, view=rb.Window(2)))], 2, latent=np.eye(2))
    original.save(tmp_path)
    buffers = [original, rb.Buffer.load(tmp_path)]
    mixed = rb.mix(buffers, [1, 1])
    batch = first_batch(mixed, 4)
    marks = batch.sources[:, None, None].expand(4, 2, 2) + 5

    def latents():
        return [buffer.get(original.ids())["latent"].unique().tolist() for buffer in buffers]

    assert mixed.update(batch.row_ids, {"latent": marks}) == 4
    assert latents() == [[5], [6]]
    with pytest.raises(rb.SchemaError, match=r"more than one of the buffers.*sources="):
        mixed.update(batch.row_ids[1:], {"latent": marks[1:] + 2})
    assert latents() == [[5], [6]]
    mixed.update(batch.row_ids[3:], {"latent": marks[3:] + 2}, sources=batch.sources[3:])
    assert latents() == [[5], [8]]


@ALIKE
def test_a_buffer_that_is_given_twice_is_updated_once(two):
    buffer = filled(two(schema=LATENT)[:1], 1, latent=np.zeros((1, 2)))[0]
    again = buffer if isinstance(buffer, rb.Buffer) else pickle.loads(pickle.dumps(buffer))
    mixed = rb.mix([buffer, again], [1, 1])
    ids = first_batch(mixed, 4, timeout=PATIENCE).ids[1:]
    assert resolve(mixed.update(ids, {"latent": np.arange(6).reshape(3, 2)})) == 1
    assert resolve(buffer.get(ids[:1]))["latent"].tolist() == [[4, 5]]


# Bad input


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ({"schema": LATENT}, r'"latent" is absent in buffers\[0\]'),
        ({"schema": STEP | {"obs": rb.Field((2,), "float32")}}, r'"obs".*shape \(2,\)'),
        ({"schema": STEP | {"obs": rb.Field((), "float64")}}, '"obs".*float64'),
        ({"view": rb.Window(2)}, "same axes"),
        ({"view": rb.NStep(2, 0.9)}, r"NStep\(1, gamma\)"),
    ],
)
def test_unlike_buffers_are_refused(second, complaint):
    buffers = [rb.Buffer(rb.Spec(8, **{"schema": STEP} | each)) for each in ({}, second)]
    with pytest.raises(rb.ConfigError, match=complaint):
        rb.mix(buffers, [1, 1])


@ALIKE
def test_fields_that_prove_unlike_later_are_refused_and_nothing_is_taken(two):
    buffers = two(sampler=rb.Queue())
    mixed = rb.mix(buffers, [1, 1])
    filled(buffers[:1])
    resolve(buffers[1].store({"obs": np.zeros(8, np.float32)}))
    with pytest.raises(rb.ConfigError, match=r"absent in buffers\[1\]"):
        first_batch(mixed, 4, timeout=PATIENCE)
    assert [len(resolve(buffer.sample(8, timeout=PATIENCE))) for buffer in buffers] == [8, 8]


@pytest.mark.parametrize("shares", [[1], [1, -1], [0, 0], [1, np.nan], [1, "1"], 0.5, None, {1, 2}])
def test_bad_shares_are_refused(shares):
    with pytest.raises(rb.ConfigError, match="shares"):
        rb.mix([rb.Buffer(rb.Spec(8))] * 2, shares)


def test_only_a_list_of_buffers_is_mixed():
    for buffers in ([], rb.Buffer(rb.Spec(8)), [rb.Spec(8)]):
        with pytest.raises(rb.ConfigError, match="buffers"):
            rb.mix(buffers, [1])
