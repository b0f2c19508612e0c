"""Several workers play Atari into one SequenceBuffer, and a small world model learns from windows.

    python scripts/examples/dreamer_windows.py

The model sees frames and actions, and predicts each next frame.
"""

import argparse
import itertools
import sys

import ale_py
import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn
from tqdm import tqdm

from raybuffer.kinds import SequenceBuffer

GAME, ACTIONS = "ALE/MsPacman-v5", 9
FRAME = (3, 64, 64)
BATCH, LENGTH = 4, 16


def shrink(screen):
    rows = np.linspace(0, screen.shape[0] - 1, FRAME[1]).astype(int)
    columns = np.linspace(0, screen.shape[1] - 1, FRAME[2]).astype(int)
    return screen[rows][:, columns].transpose(2, 0, 1)


@ray.remote(num_cpus=0)
def play(replay, steps, seed):
    """This task's copy of `replay` is a stream of its own, so no window mixes two workers."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env, rng = gym.make(GAME), np.random.default_rng(seed)
    frame, stored = shrink(env.reset(seed=seed)[0]), []
    for action in rng.integers(ACTIONS, size=steps):
        screen, reward, terminated, truncated, _ = env.step(action)
        after = shrink(screen)
        stored.append(replay.add(frame, np.eye(ACTIONS)[action], reward, after, terminated))
        frame = shrink(env.reset()[0]) if terminated or truncated else after
    ray.get(stored)


class WorldModel(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 4, 4),
            nn.ELU(),
            nn.Conv2d(16, 32, 4, 4),
            nn.ELU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, width),
        )
        self.memory = nn.GRU(width + ACTIONS, width, batch_first=True)
        self.decoder = nn.Sequential(
            nn.Linear(width, 32 * 8 * 8),
            nn.ELU(),
            nn.Unflatten(1, (32, 8, 8)),
            nn.ConvTranspose2d(32, 3, 8, 8),
        )

    def forward(self, frames, actions):
        codes = self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        states, _ = self.memory(torch.cat([codes, actions], -1))
        return self.decoder(states.flatten(0, 1)).view_as(frames)


def train(workers, steps, updates, seed):
    model, losses = WorldModel(), []
    adam = torch.optim.Adam(model.parameters(), 2e-3)
    with SequenceBuffer.remote(
        FRAME, ACTIONS, 20_000, "cpu", seed=seed, read_timeout=300
    ) as replay:
        players = [play.remote(replay, steps, seed + index) for index in range(workers)]
        # The first sample waits for one full window. Each later one is fetched during an update.
        refs = (replay.sample(BATCH, LENGTH) for _ in range(updates + 1))
        progress = tqdm(itertools.pairwise(refs), total=updates, unit=" updates")
        try:
            for ref, _ in progress:
                windows = ray.get(ref)
                predicted = model(windows.observations / 255 - 0.5, windows.actions)
                loss = nn.functional.mse_loss(predicted, windows.nextObservations / 255 - 0.5)
                adam.zero_grad()
                loss.backward()
                adam.step()
                losses.append(loss.item())
                progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
        finally:
            ray.get(ray.wait(players, timeout=0)[0])  # raises a failed worker's own error
        ray.get(players)
        return losses, ray.get(replay.buffer.stats())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1500, help="for each worker")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.workers < 1 or args.steps < LENGTH or args.updates < 10:
        parser.error(f"it takes at least 1 worker, {LENGTH} steps and 10 updates")

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    losses, stats = train(args.workers, args.steps, args.updates, args.seed)
    first, last = np.mean(losses[:5]), np.mean(losses[-5:])
    print(
        f"The loss went from {first:.4f} to {last:.4f}. "
        f"The buffer holds {stats.size:,} steps, at {stats.bytes / stats.size / 1000:.1f} KB each."
    )
    if not last < first / 2:
        sys.exit("The model did not learn: its loss should at least halve.")


if __name__ == "__main__":
    main()
