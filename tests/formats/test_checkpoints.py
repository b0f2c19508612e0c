"""Checkpoints that a release wrote still open, whole."""

import numpy as np
import pytest
import ray

import raybuffer as rb
from raybuffer.core.checkpoint.manifest import VERSION
from raybuffer.core.rows.chunk import FIRST
from tests.contract.holders import Resolved
from tests.contract.rollouts import counts
from tests.formats import contents
from tests.formats.releases import FIXTURES, RELEASES


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_checkpoint_of_each_version_opens_whole(version):
    """Each holds steps 0 to 11 in a capacity of 10, and step t has priority t."""
    buffer = rb.Buffer.load(FIXTURES / f"checkpoint-v{version}")

    contents.assert_holds_windows(buffer)
    assert buffer.sample(8).ids.tolist() == [4, 7, 8, 8, 7, 7, 2, 9]  # as the saved buffer did


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_stacks_on_the_last_axis_open_whole_and_share_their_frames(version):
    """Each holds steps 4 to 23 of one trajectory. From version 2 on, they also have text."""
    buffer = rb.Buffer.load(FIXTURES / f"last-axis-v{version}", view=rb.Window(20))

    window = buffer.sample(1)
    for index, t in enumerate(range(4, 24)):
        for name, value in contents.last_axis_step(t).items():
            assert window[name][0][index].tolist() == np.asarray(value).tolist()
        for name, value in contents.text_step(t).items() if version > 1 else ():
            assert window[name][0][index] == value
    assert buffer.stats().bytes / 20 < 700  # unshared, the stacks alone take 1,024


def test_mutable_values_episodes_and_the_version_open_whole():
    """It took steps 0 to 8, in episodes that end at 1, 3, 6 and 8. Step t has the policy t // 2.

    Every row was then given a latent of -t, all but the last a note, and the version set to 3.
    """
    buffer = rb.Buffer.load(FIXTURES / "mutable-v3")

    assert buffer.spec == contents.CHANGING
    ids, episode = buffer.ids(), buffer.sample(1)
    assert buffer.get(ids[:-1])["latent"].tolist() == [[-t] * 3 for t in range(1, 8)]
    assert (episode["t"].tolist(), episode["note"]) == ([[4, 5, 6]], [["é" * t for t in (4, 5, 6)]])
    assert (buffer.stats().drawable, buffer.stats().expired) == (1, 1)
    buffer.update(ids[-1:], {"note": [""]})
    assert buffer.stats().drawable == 2


@pytest.mark.parametrize("shards", [None, 1, 2])
def test_groups_and_the_places_of_consumers_open_whole(shards, request):
    """It has two shards. The groups of prompts 1, which is short, to 6 were whole.

    The scorer did 1 to 4 and kept all but 3. It had 5 on its second lease. The trainer had 1 on
    lease, and had acknowledged 2. Rollouts 12, 70, 71, 80 and 90 waited for their groups.
    """
    path = FIXTURES / "consumers-v4"
    if shards is None:
        queue = Resolved(rb.Buffer.load(path))
    else:
        queue = Resolved(request.getfixturevalue("pooled")(contents.ROLLOUTS, shards, restore=path))

    assert queue.spec == contents.ROLLOUTS
    assert (len(queue), queue.stats().incomplete) == (16, 4)
    assert counts(queue, "score") == {
        "ready": 2,
        "acknowledged": 4,
        "redelivered": 1,
        "filtered": 1,
    }
    assert counts(queue, "train") == {"ready": 2, "unfilled": 2, "acknowledged": 1}
    batch = queue.sample(2, consumer="train")
    assert sorted(batch["score"].tolist()) == [[-40, -41, -42], [-10, -11, 0]]
    for group, numbers in enumerate(batch["t"].tolist()):
        written = contents.rollouts(*filter(None, numbers))
        rows = slice(batch.mask[group].sum().item())
        assert batch["prompt"][group][rows] == written["prompt"]
        assert [each.tolist() for each in batch["tokens"][group][rows]] == written["tokens"]

    queue.store(contents.rollouts(13, 14, 72, 81, 82, 91, 92))  # to the shards of their groups
    with queue.batches(6, consumer="score") as batches:
        firsts = 12, 50, 60, 70, 80, 90
        assert sorted(next(batches)["t"].tolist()) == [[t, t + 1, t + 2] for t in firsts]
    assert queue.stats().consumers["score"].dropped == 1  # that was the third attempt at 5


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_version_knows_where_its_whole_episodes_begin(version):
    """Steps 2 to 6 are the end of an episode, and steps 7 to 11 the start of the next."""
    buffer = rb.Buffer.load(FIXTURES / f"checkpoint-v{version}", view=rb.Episodes())
    assert buffer.stats().drawable == 0
    rows = rb.Buffer.load(FIXTURES / f"checkpoint-v{version}")._scan(0, 0, None, 1 << 20).chunk
    assert np.flatnonzero(rows.flags & FIRST).tolist() == [5]


@pytest.mark.parametrize("release", RELEASES, ids=str)
@pytest.mark.parametrize("shards", [1, 2])
def test_a_sharded_checkpoint_keeps_its_rows_trajectories_and_priorities(release, shards, pooled):
    """It holds four trajectories of six steps, from step 1 on, and step t has priority t."""
    replay = pooled(contents.SHARDED, shards, restore=release.folder / "sharded")

    ids = ray.get(replay.ids())
    rows = ray.get(replay.get(ids))
    numbers = rows["info/step"].tolist()
    contents.assert_holds_steps(rows, numbers)
    assert sorted(numbers) == list(range(1, 25))
    if shards == 2:
        assert (ids.tolist(), numbers) == (release.drawn["sharded"], release.drawn["sharded steps"])
    starts = [t for t in range(1, 25) if (t - 1) % 6 < 4]
    windows = ray.get(next(iter(replay.epochs(100))))["info/step"].tolist()
    assert sorted(windows) == [[t, t + 1, t + 2] for t in starts]
    batch = ray.get(replay.sample(50))
    expected = batch["info/step"][:, 0] / sum(starts)
    assert batch.probabilities.tolist() == pytest.approx(expected.tolist())


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_a_queues_checkpoint_gives_the_rows_that_were_still_unread(release):
    queue = rb.Buffer.load(release.folder / "queue")

    assert queue.spec == contents.QUEUE
    assert (queue.stats().stored, queue.stats().sampled) == (12, 5)
    rows = queue.sample(7)
    contents.assert_holds_steps(rows, range(5, 12))
    assert rows.ids.tolist() == release.drawn["queue"] and len(queue) == 0


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_a_compressed_checkpoint_gives_its_frames_bit_for_bit(release):
    buffer = rb.Buffer.load(release.folder / "compressed")

    assert buffer.spec == contents.PIXELS
    assert buffer.ids().tolist() == release.drawn["compressed"]
    rows, written = buffer.get(buffer.ids()), list(map(contents.pixel_step, range(4, 24)))
    for name in contents.PIXELS.schema:
        assert np.array_equal(rows[name], [step[name] for step in written])
    returns = next(iter(buffer.epochs(20)))["reward"].tolist()
    assert returns[8:11] == [12 + 13 / 2 + 14 / 4, 13 + 14 / 2, 14]  # the episode ends at step 14


def test_rows_that_a_migration_pushes_past_max_bytes_are_warned_of():
    """It holds 12 rows of frames that are stacked one above the other, with as many channels."""
    with pytest.warns(UserWarning, match="of 12 rows fit max_bytes"):
        rb.Buffer.load(FIXTURES / "tall-stacks-v1")
    whole = rb.Buffer.load(FIXTURES / "tall-stacks-v1", max_bytes=None)
    assert whole.get(whole.ids())["obs"][:, ::8, 0, 0].tolist() == [
        [t, t + 1, t + 2] for t in range(12)
    ]
