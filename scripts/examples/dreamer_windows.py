"""Several workers play Atari into one buffer, and a small world model learns from windows.

    python scripts/examples/dreamer_windows.py

The model sees frames and actions, and predicts each next frame. As in DreamerV3, each row keeps the
model's latent state after that step. A window starts from the latent in its first row, and the
learner writes the ones that it computes back to the others.
"""

import argparse
import sys

import ale_py
import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn
from tqdm import tqdm

import raybuffer as rb

GAME, ACTIONS = "ALE/MsPacman-v5", 9
FRAME = (3, 64, 64)
BATCH, LENGTH = 4, 1 + 16  # a window's first row only gives its latent
WIDTH = 128

SCHEMA = {
    "frame": rb.Field(FRAME, "uint8"),
    "action": rb.Field((), "int64"),
    "next_frame": rb.Field(FRAME, "uint8", next_of="frame"),  # so each frame is stored once
    "done": rb.Field((), "bool"),
    "latent": rb.Field(WIDTH, "float32", mutable=True),
}


def shrink(screen):
    rows = np.linspace(0, screen.shape[0] - 1, FRAME[1]).astype(int)
    columns = np.linspace(0, screen.shape[1] - 1, FRAME[2]).astype(int)
    return screen[rows][:, columns].transpose(2, 0, 1)


@ray.remote(num_cpus=0)
def play(replay, steps, seed):
    """Each writer is a stream of its own, so no window mixes two workers."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env, rng = gym.make(GAME), np.random.default_rng(seed)
    frame = shrink(env.reset(seed=seed)[0])
    # An agent would store the latent that it acted on. A row without one could not be drawn yet.
    blank = np.zeros(WIDTH, np.float32)
    with replay.writer() as writer:
        for action in rng.integers(ACTIONS, size=steps):
            screen, _, terminated, truncated, _ = env.step(action)
            after, done = shrink(screen), terminated or truncated
            step = {"frame": frame, "action": action, "next_frame": after, "done": done}
            writer.add(step | {"latent": blank})
            frame = shrink(env.reset()[0]) if done else after


class WorldModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 4, 4),
            nn.ELU(),
            nn.Conv2d(16, 32, 4, 4),
            nn.ELU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, WIDTH),
        )
        self.memory = nn.GRUCell(WIDTH + ACTIONS, WIDTH)
        self.decoder = nn.Sequential(
            nn.Linear(WIDTH, 32 * 8 * 8),
            nn.ELU(),
            nn.Unflatten(1, (32, 8, 8)),
            nn.ConvTranspose2d(32, 3, 8, 8),
        )

    def forward(self, windows, latent):
        """From the latent after the first step: each later step's error, and its latent."""
        frames, targets = (windows[name][:, 1:] / 255 - 0.5 for name in ("frame", "next_frame"))
        codes = self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        inputs = torch.cat([codes, nn.functional.one_hot(windows["action"][:, 1:], ACTIONS)], -1)
        latents = []
        for t in range(LENGTH - 1):
            latent = self.memory(inputs[:, t], latent * ~windows["done"][:, t, None])
            latents.append(latent)
        latents = torch.stack(latents, 1)
        predicted = self.decoder(latents.flatten(0, 1)).view_as(targets)
        return ((predicted - targets) ** 2).flatten(2).mean(2), latents


@torch.no_grad()
def first_errors(model, windows):
    """The error of a window's first prediction from its stored latent, and from a blank one."""
    stored = windows["latent"][:, 0]
    return [model(windows, start)[0][:, 0].mean().item() for start in (stored, 0 * stored)]


def train(workers, steps, updates, seed):
    model, losses = WorldModel(), []
    adam = torch.optim.Adam(model.parameters(), 2e-3)
    spec = rb.Spec(20_000, SCHEMA, rb.Window(LENGTH, cross_episodes=True), seed=seed)
    with rb.serve(spec) as replay:
        players = [play.remote(replay, steps, seed + index) for index in range(workers)]
        batches, written = replay.batches(BATCH, timeout=300), []
        try:
            with tqdm(range(updates), unit=" updates") as progress:
                for _ in progress:
                    windows = next(batches)
                    errors, latents = model(windows, windows["latent"][:, 0])
                    ids = windows.row_ids[:, 1:]
                    written.append(replay.update(ids, {"latent": latents.detach()}))
                    adam.zero_grad()
                    errors.mean().backward()
                    adam.step()
                    losses.append(errors.mean().item())
                    progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
        finally:
            ray.get(ray.wait(players, timeout=0)[0])  # raises a failed worker's own error
        batches.close()
        ray.get(players + written)
        return losses, first_errors(model, ray.get(replay.sample(64))), ray.get(replay.stats())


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
    losses, (stored, blank), stats = train(args.workers, args.steps, args.updates, args.seed)
    first, last = np.mean(losses[:5]), np.mean(losses[-5:])
    print(
        f"The loss went from {first:.4f} to {last:.4f}. A window's first error is {stored:.5f} "
        f"from its stored latent, and {blank:.5f} from a blank one.\n"
        f"The buffer holds {stats.size:,} steps, at {stats.bytes / stats.size / 1000:.1f} KB each."
    )
    if not last < first / 2:
        sys.exit("The model did not learn: its loss should at least halve.")


if __name__ == "__main__":
    main()
