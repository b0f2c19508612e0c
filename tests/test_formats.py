"""Checkpoints of every released format still open. Never write these fixtures again."""

from pathlib import Path

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.core.checkpoint.manifest import VERSION

FIXTURES = Path(__file__).parent / "fixtures"

SCHEMA = {
    "obs": rb.Field((2, 3), "uint8", frames=2, compress="lz4"),
    "next_obs": rb.Field((2, 3), "uint8", next_of="obs"),
    "info": {"step": rb.Field((), "int64"), "half": rb.Field((), "bfloat16")},
    "words": rb.Field((None,), "int16"),
    "done": rb.Field((), "bool"),
}


def step(t):
    obs = np.arange(t, t + 2, dtype=np.uint8).repeat(3).reshape(2, 3)
    info = {"step": t, "half": t / 2}
    return {"obs": obs, "next_obs": obs + 1, "info": info, "words": [t] * (t % 3), "done": t == 6}


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_checkpoint_of_each_version_opens_whole(version):
    """Each holds steps 0 to 11 in a capacity of 10, and step t has priority t."""
    buffer = rb.Buffer.load(FIXTURES / f"checkpoint-v{version}")

    assert buffer.spec == rb.Spec(10, SCHEMA, rb.Window(3), rb.Prioritized(1, 0.4, 0), seed=7)
    assert buffer.ids().tolist() == list(range(2, 12)) and buffer.stats().stored == 12
    rows = buffer.get(buffer.ids())
    for index, written in enumerate(map(step, range(2, 12))):
        for name in ("obs", "next_obs", "words", "done"):
            assert rows[name][index].tolist() == np.asarray(written[name]).tolist()
        assert {k: v[index].item() for k, v in rows["info"].items()} == written["info"]
    starts = [2, 3, 4, 7, 8, 9]  # no window crosses the episode's end
    assert next(iter(buffer.epochs(10)))["info/step"][:, 0].tolist() == starts
    batch = buffer.sample(8)
    assert batch.probabilities.tolist() == pytest.approx((batch.ids / sum(starts)).tolist())
    assert batch.ids.tolist() == [4, 7, 8, 8, 7, 7, 2, 9]  # what the saved buffer drew next
