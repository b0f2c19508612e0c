"""What the fixtures hold. They were written from these values, so never change one."""

import copy

import numpy as np
import torch

import raybuffer as rb

SCHEMA = {
    "obs": rb.Field((2, 3), "uint8", frames=2, compress="lz4"),
    "next_obs": rb.Field((2, 3), "uint8", next_of="obs"),
    "info": {"step": rb.Field((), "int64"), "half": rb.Field((), "bfloat16")},
    "words": rb.Field((None,), "int16"),
    "done": rb.Field((), "bool"),
}
BY_PRIORITY = rb.Prioritized(1, 0.4, 0)
WINDOWS = rb.Spec(10, SCHEMA, rb.Window(3), BY_PRIORITY, seed=7)
SHARDED = rb.Spec(60, SCHEMA, rb.Window(3), BY_PRIORITY, seed=7)
QUEUE = rb.Spec(16, SCHEMA, sampler=rb.Queue())
PIXELS = rb.Spec(
    20,
    {
        "obs": rb.Field((4, 32, 32), "uint8", frames=4, compress="lz4"),
        "next_obs": rb.Field((4, 32, 32), "uint8", next_of="obs"),
        "reward": rb.Field((), "float32"),
        "done": rb.Field((), "bool"),
    },
    rb.NStep(3, 0.5),
    seed=7,
)
LAST_AXIS = {
    "obs": rb.Field((8, 8, 4), "uint8", frames=4, compress="lz4"),
    "next_obs": rb.Field((8, 8, 4), "uint8", next_of="obs"),
    "depth": rb.Field((8, 8, 4), "int16", frames=4),
    "words": rb.Field((None,), "int16"),
}
CHANGING = rb.Spec(
    8,
    {
        "t": rb.Field((), "int64"),
        "policy": rb.Field((), "int16", role="version"),
        "done": rb.Field((), "bool"),
        "latent": rb.Field((3,), "float32", mutable=True),
        "note": rb.Field((), "str", mutable=True),
    },
    rb.Episodes(max_length=5),
    limit=rb.Limit(max_lag=1),
)
ROLLOUTS = rb.Spec(
    40,
    {
        "t": rb.Field((), "int64"),
        "prompt": rb.Field((), "str"),
        "tokens": rb.Field((None,), "int32"),
        "score": rb.Field((), "float32", mutable=True),
    },
    rb.Group(3, "prompt", wait=3600),
    rb.Queue({"score": ["t", "tokens"], "train": None}, lease=900, attempts=3),
    max_bytes=100_000,
)
PLACEMENT = rb.Placement(2, 0.5, 0.25, "PACK", {"ssd": 1})
CHECKPOINTS = rb.Checkpoints("series", 60, 3)


def step(t):
    obs = np.arange(t, t + 2, dtype=np.uint8).repeat(3).reshape(2, 3)
    info = {"step": t, "half": t / 2}
    return {"obs": obs, "next_obs": obs + 1, "info": info, "words": [t] * (t % 3), "done": t == 6}


def pixel_step(t):
    frames = np.add.outer(np.arange(t, t + 5), np.eye(32, dtype=int)).astype(np.uint8)
    return {"obs": frames[:4], "next_obs": frames[1:], "reward": float(t), "done": t == 14}


def last_axis_step(t):
    frames = np.add.outer(np.arange(64).reshape(8, 8), 7 * np.arange(t, t + 5)).astype(np.uint8)
    obs, depth = frames[..., :4], frames[..., :4].astype(np.int16) * 99
    return {"obs": obs, "next_obs": frames[..., 1:], "depth": depth, "words": [t] * (t % 3)}


def text_step(t):
    return {"task": f"tâche\0{t}\udcff", "raw": bytes(t)}


def rollouts(*numbers):
    """Number 72 is for the prompt "tâche 7"."""
    prompts, tokens = [f"tâche {t // 10}" for t in numbers], [[t] * (1 + t % 3) for t in numbers]
    return {"t": list(numbers), "prompt": prompts, "tokens": tokens}


def transition(t):
    """Its observations are large enough for a kind to share them between steps."""
    obs = torch.full((1024,), float(t))
    scalars = {"reward": t / 2, "cost": t / 4, "done": float(t == 6)}
    return {"obs": obs, "act": torch.tensor([t, -t]).float(), "next_obs": obs + 1, **scalars}


def episode(t):
    obss = torch.arange(2.0 * (t + 2)).view(-1, 2)
    return obss, torch.full((t + 1,), float(t)), torch.eye(t + 1), torch.ones(t + 1)


def picture(t):
    return np.full((1, 64, 64), t, np.uint8)


def assert_holds_steps(rows, numbers):
    """`rows` is a Batch of single rows, which must be these steps in this order."""
    assert len(rows) == len(numbers)
    for index, written in enumerate(map(step, numbers)):
        for name in ("obs", "next_obs", "words", "done"):
            assert rows[name][index].tolist() == np.asarray(written[name]).tolist()
        assert {k: v[index].item() for k, v in rows["info"].items()} == written["info"]


def assert_holds_windows(buffer):
    """`buffer` is of WINDOWS, and took steps 0 to 11, of which step t had priority t."""
    assert buffer.spec == WINDOWS
    assert buffer.ids().tolist() == list(range(2, 12)) and buffer.stats().stored == 12
    assert_holds_steps(buffer.get(buffer.ids()), range(2, 12))
    starts = [2, 3, 4, 7, 8, 9]  # no window crosses the episode's end
    assert next(iter(buffer.epochs(10)))["info/step"][:, 0].tolist() == starts
    batch = copy.deepcopy(buffer).sample(8)  # a copy, so that the caller can check the next draw
    assert np.allclose(batch.probabilities, batch.ids / sum(starts))
