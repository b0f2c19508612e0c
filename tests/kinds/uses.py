"""One small use of each kind, for the tests that hold for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

from raybuffer import kinds


class Use(NamedTuple):
    """How to make a kind, write the number n to it, and draw some numbers back."""

    kind: type
    arguments: Callable
    write: Callable
    sample: Callable
    numbers: Callable

    def fill(self, buffer, numbers):
        return [self.write(buffer, torch.tensor([float(n)])) for n in numbers]


def step_of_two_envs(n):
    vectors = dict.fromkeys(["obs", "act", "next_obs"], n.expand(2, 1))
    return vectors | dict.fromkeys(["reward", "cost", "done"], torch.zeros(2))


SPACE = Box(0, 99, (1,))
USES = [
    Use(
        kinds.RingBuffer,
        lambda device: (40, device),
        lambda buffer, n: buffer.store({"n": n}),
        lambda buffer: buffer.sample(8),
        lambda batch: batch["n"],
    ),
    Use(
        kinds.TensorDictBuffer,
        lambda device: (device, "cpu", 40),
        lambda buffer, n: buffer.add(TensorDict(n=n)),
        lambda buffer: buffer.sample_batch(8),
        lambda batch: batch["n"],
    ),
    Use(
        kinds.OffPolicyBuffer,
        lambda device: (SPACE, SPACE, 40, 8, device),
        lambda buffer, n: buffer.store(obs=n, act=n, reward=0, cost=0, done=0, next_obs=n),
        lambda buffer: buffer.sample_batch(),
        lambda batch: batch["obs"],
    ),
    Use(
        kinds.VectorOffPolicyBuffer,
        lambda device: (SPACE, SPACE, 40, 4, 2, 0.5, device),
        lambda buffer, n: buffer.store(**step_of_two_envs(n)),
        lambda buffer: buffer.sample_batch(),
        lambda batch: batch["obs"],
    ),
    Use(
        kinds.EpisodeBuffer,
        lambda device: (40, device),
        lambda buffer, n: buffer.push(n, n, n, n),
        lambda buffer: buffer.sample(8),
        lambda batch: batch[0],
    ),
    Use(
        kinds.SequenceBuffer,
        lambda device: ((1,), 1, 40, device),
        lambda buffer, n: buffer.add(n, n, 0, n, False),
        lambda buffer: buffer.sample(4, 2),
        lambda batch: batch.observations,
    ),
]
every_kind = pytest.mark.parametrize("use", USES, ids=lambda use: use.kind.__name__)


def drawn(use, device="cpu", **options):
    buffer = use.kind(*use.arguments(device), **options)
    use.fill(buffer, range(30))
    return use.numbers(use.sample(buffer))
