"""Each local kind beside the plain buffer it replaces: tensor indexing into preallocated arrays.

    python scripts/bench/kinds.py [--json PATH] [--only KIND]

Both sides get the same input, are full when timed, and give the same shapes and dtypes. The plain
buffers check nothing. A kind should sample no slower, and add within 1.5x.
"""

import argparse
import itertools
import json
import os
from functools import partial
from pathlib import Path

from timing import ONE_THREAD, machine, markdown, timed_together

os.environ.update(ONE_THREAD)

import gymnasium as gym
import torch
from tensordict import TensorDict

from raybuffer import kinds

TARGETS = {"sample": 1.0, "add": 1.5}
ROWS = 100_000


class Plain:
    """A ring of preallocated tensors."""

    def __init__(self, capacity, row, dtype=None):
        self.arrays = {
            name: torch.zeros(capacity, *value.shape, dtype=dtype or value.dtype)
            for name, value in row.items()
        }
        self.capacity, self.head = capacity, 0

    def add(self, row):
        for name, value in row.items():
            self.arrays[name][self.head] = value
        self.head = (self.head + 1) % self.capacity

    def extend(self, rows, count):
        before_end = min(count, self.capacity - self.head)
        for name, value in rows.items():
            array = self.arrays[name]
            array[self.head : self.head + before_end] = value[:before_end]
            if before_end < count:
                array[: count - before_end] = value[before_end:]
        self.head = (self.head + count) % self.capacity

    def take(self, slots):
        return {name: array[slots] for name, array in self.arrays.items()}

    def sample(self, n):
        return self.take(torch.randint(self.capacity, (n,)))


def transitions(*count):
    shapes = {"obs": (17,), "act": (6,), "reward": (), "cost": (), "done": (), "next_obs": (17,)}
    return {name: torch.rand((*count, *shape)) for name, shape in shapes.items()}


def ring(count=4096):
    """Discriminator observations of 200 floats: add 4,096, sample 4,096."""
    rows = {"amp_obs": torch.rand(count, 200)}
    ours, plain = kinds.RingBuffer(ROWS, "cpu"), Plain(ROWS, {"amp_obs": rows["amp_obs"][0]})
    while len(ours) < ROWS:
        ours.store(rows)
    add = partial(ours.store, rows), partial(plain.extend, rows, count)
    return add, (partial(ours.sample, count), partial(plain.sample, count))


def small_ring():
    """Discriminator observations of 200 floats: add 256, sample 256."""
    return ring(256)


def tensor_dict():
    """Control transitions: add 1, sample 256."""
    step = TensorDict(transitions(), [])
    ours, plain = kinds.TensorDictBuffer("cpu", "cpu", ROWS), Plain(ROWS, step)
    ours.add_batch(TensorDict(transitions(ROWS), [ROWS]))

    def sample():
        slots = torch.randint(ROWS, (256,))
        return TensorDict(plain.take(slots) | {"index": slots}, [256])

    add = partial(ours.add, step), partial(plain.add, step)
    return add, (partial(ours.sample_batch, 256), sample)


def off_policy():
    """Control transitions: add 1, sample 256."""
    spaces, step = (gym.spaces.Box(-1, 1, (size,)) for size in (17, 6)), transitions()
    ours, plain = kinds.OffPolicyBuffer(*spaces, ROWS, 256), Plain(ROWS, step)
    ours.buffer.store(transitions(ROWS))
    add = lambda: ours.store(**step), lambda: plain.add(dict(**step))
    return add, (ours.sample_batch, partial(plain.sample, 256))


def vector_off_policy():
    """Control transitions of 4 environments: add 1 of each, sample 256 of each."""
    spaces, step = (gym.spaces.Box(-1, 1, (size,)) for size in (17, 6)), transitions(4)
    ours, plain = kinds.VectorOffPolicyBuffer(*spaces, ROWS, 256, 4), Plain(ROWS, step)
    ours.buffer.store(transitions(ROWS, 4))

    def sample():
        return plain.take((torch.randint(ROWS, (4 * 256,)), torch.arange(4 * 256) % 4))

    add = lambda: ours.store(**step), lambda: plain.add(dict(**step))
    return add, (ours.sample_batch, sample)


def episode():
    """Episodes of 20 to 200 steps of 64 floats, and automata of 2 to 8 states: add 1, sample 32."""
    capacity, episodes = 1000, []
    for steps in torch.randint(20, 201, (100,)).tolist():
        states = 2 + steps % 7
        shapes = (steps + 1, 64), (steps,), (states, 16, states), (states, 16)
        episodes.append([torch.rand(shape) for shape in shapes])
    arrays = [torch.zeros(capacity, *shape) for shape in ((201, 64), (200,), (8, 16, 8), (8, 16))]
    sizes, slots = torch.zeros(capacity, 3, dtype=torch.long), itertools.cycle(range(capacity))

    def push(obss, rews, trans, dfa_rews):
        slot, states = next(slots), len(trans)
        arrays[0][slot, : len(obss)] = obss
        arrays[1][slot, : len(rews)] = rews
        arrays[2][slot, :states, :, :states] = trans
        arrays[3][slot, :states] = dfa_rews
        sizes.numpy()[slot] = len(obss), len(rews), states

    def sample():
        picks = torch.randperm(capacity)[:32]
        obs_lengths, rew_lengths, states = sizes[picks].T
        padded = [
            array[picks[:, None], torch.arange(lengths.max()).minimum(lengths[:, None] - 1)]
            for array, lengths in zip(arrays, (obs_lengths, rew_lengths), strict=False)
        ]
        pairs = list(zip(picks.tolist(), states.tolist(), strict=True))
        trans = [arrays[2][slot, :n, :, :n].clone() for slot, n in pairs]
        return *padded, trans, [arrays[3][slot, :n].clone() for slot, n in pairs]

    ours, source = kinds.EpisodeBuffer(capacity, "cpu"), itertools.cycle(episodes)
    for each in itertools.islice(source, capacity):
        ours.push(*each)
        push(*each)
    add = lambda: ours.push(*next(source)), lambda: push(*next(source))
    return add, (partial(ours.sample, 32), sample)


def sequence():
    """uint8 frames of 3x64x64: add 1, sample 16 windows of 64."""
    capacity, frames = 5000, torch.randint(256, (100, 3, 64, 64), dtype=torch.uint8)
    action, reward, done = torch.rand(6), torch.rand(1), torch.zeros(1)
    names = "observations", "actions", "rewards", "nextObservations", "dones"
    steps = [(frames[t - 1], action, reward, frames[t], done) for t in range(len(frames))]
    ours = kinds.SequenceBuffer((3, 64, 64), 6, capacity, "cpu")
    plain = Plain(capacity, dict(zip(names, steps[0], strict=True)), torch.float32)
    source = itertools.cycle(steps)
    for step in itertools.islice(source, capacity):
        ours.add(*step)

    def sample():
        starts = plain.head + torch.randint(capacity - 63, (16, 1))
        return plain.take((starts + torch.arange(64)) % capacity)

    add = (
        lambda: ours.add(*next(source)),
        lambda: plain.add(dict(zip(names, next(source), strict=True))),
    )
    return add, (partial(ours.sample, 16, 64), sample)


WORKLOADS = {
    "RingBuffer": ring,
    "RingBuffer, small batches": small_ring,
    "TensorDictBuffer": tensor_dict,
    "OffPolicyBuffer": off_policy,
    "VectorOffPolicyBuffer": vector_off_policy,
    "EpisodeBuffer": episode,
    "SequenceBuffer": sequence,
}


def measure(name):
    add, sample = WORKLOADS[name]()
    for verb, (ours, plain) in {"sample": sample, "add": add}.items():
        times = timed_together({"kind_us": ours, "plain_us": plain}, seconds=0.06, windows=5)
        ratio = times["kind_us"] / times["plain_us"]
        result = {"kind": name, "workload": WORKLOADS[name].__doc__, "verb": verb, **times}
        yield result | {"ratio": ratio, "target": TARGETS[verb], "met": ratio <= TARGETS[verb]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--only", choices=WORKLOADS)
    args = parser.parse_args()

    torch.manual_seed(0)
    results = [row for name in ([args.only] if args.only else WORKLOADS) for row in measure(name)]
    lines = [
        (
            *(row[key] for key in ("kind", "verb")),
            *(f"{row[key]:,.1f}" for key in ("kind_us", "plain_us")),
            f"{row['ratio']:.2f}",
            f"{row['target']:.1f}" + ("" if row["met"] else " (missed)"),
        )
        for row in results
    ]
    print(markdown(("Kind", "Verb", "Kind, µs", "Plain, µs", "Ratio", "At most"), lines))
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"machine": machine(), "results": results}, indent=1))


if __name__ == "__main__":
    main()
