"""Writes a release's fixtures: python -m tests.formats.write tests/fixtures/<its commit>

Run it at a release that changed what is stored. `drawn.json` has what each buffer drew next, and
the ids that the checkpoints' rows had.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import ray
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict

import raybuffer as rb
from raybuffer import kinds
from raybuffer.integrations import sb3
from tests.formats import contents


def written(buffer, steps, priorities=False):
    with buffer.writer() as writer:
        for t, row in steps.items():
            writer.add(row, t if priorities else None)
    return buffer


def steps(numbers, step=contents.step):
    return {t: step(t) for t in numbers}


def objects():
    """Yields each one's name, itself, and a function that says what it draws next."""
    buffer = written(rb.Buffer(contents.WINDOWS), steps(range(12)), priorities=True)
    yield "batch", buffer.sample(4), None
    yield "descriptions", (buffer.spec, contents.PLACEMENT, contents.CHECKPOINTS), None
    yield "stats", buffer.stats(), None
    yield "buffer", buffer, lambda: buffer.sample(8).ids

    ring = kinds.RingBuffer(10, "cpu", seed=7)
    for start in (0, 6):
        ring.store({"x": torch.arange(start, start + 6)})
    yield "ring", ring, lambda: ring.sample(8)["x"]

    memory = kinds.TensorDictBuffer("cpu", "cpu", 10, seed=7)
    for t in range(12):
        memory.add(TensorDict(x=torch.tensor(t), more={"y": torch.tensor([t, 0.5])}))
    yield "tensor_dict", memory, lambda: memory.sample_batch(8)["x"]

    safe = kinds.OffPolicyBuffer(Box(0, 99, (1024,)), Box(-99, 99, (2,)), 10, 8, seed=7)
    safe.add_field("t", (), torch.int64)
    for t in range(12):
        safe.store(t=t, **contents.transition(t))
    yield "off_policy", safe, lambda: safe.sample_batch()["t"]

    episodes = kinds.EpisodeBuffer(4, "cpu", seed=7)
    for t in range(6):
        episodes.push(*contents.episode(t))
    yield "episode", episodes, lambda: episodes.sample(3)[1][:, 0]

    sequences = kinds.SequenceBuffer((1, 64, 64), 2, 10, "cpu", seed=7)
    for t in range(12):
        sequences.add(contents.picture(t), np.array([t, -t]), t, contents.picture(t + 1), t == 6)
    yield "sequence", sequences, lambda: sequences.sample(4, 3).rewards

    np.random.seed(7)
    adapter = sb3.ReplayBuffer(20, Box(0, 999, (1,)), Discrete(20), "cpu", 2, n_steps=2, gamma=0.5)
    for t in range(12):
        obs = np.array([[t], [100 + t]], np.float32)
        adapter.add(obs, obs + 1, np.array([t, t]), np.ones(2), np.array([t == 6, False]), [{}, {}])
    yield "sb3", adapter, lambda: adapter.sample(8).observations


def checkpoints(folder):
    """Gives the ids of each one's rows."""
    pixels = written(rb.Buffer(contents.PIXELS), steps(range(24), contents.pixel_step))
    pixels.save(folder / "compressed")
    ids = {"compressed": pixels.ids().tolist()}
    with rb.serve(contents.SHARDED, rb.Placement(2)) as sharded:
        for start in range(1, 25, 6):
            written(sharded, steps(range(start, start + 6)), priorities=True)
        ray.get(sharded.save(folder / "sharded"))
        ids["sharded"] = ray.get(sharded.ids()).tolist()
        ids["sharded steps"] = ray.get(sharded.get(ids["sharded"]))["info/step"].tolist()
    with rb.serve(contents.QUEUE) as queue:
        ray.get(written(queue, steps(range(12))).sample(5))
        ray.get(queue.save(folder / "queue"))
        ids["queue"] = ray.get(queue.ids()).tolist()
    return ids


def main(folder):
    folder.mkdir()  # fixtures that exist are never written again
    drawn = checkpoints(folder)
    for name, value, draw in objects():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
        if draw is not None:
            drawn[name] = draw().tolist()
    (folder / "drawn.json").write_text(json.dumps(drawn) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
