"""Real Atari steps: played once at random, cached under out/atari, and replayed from there.

    python scripts/bench/atari.py ms_pacman 1000000     # needs ale-py

The preprocessing is DQN's: a frame skip of 4 with max-pooling, 84x84 greys, stacks of four, and an
episode's first frame repeated to fill its first stacks.
"""

import sys
from pathlib import Path

import numpy as np

CACHE = Path(__file__).resolve().parents[2] / "out" / "atari"
FRAME_SKIP = 4
STACK = 4
STEPS_A_FILE = 10_000  # at least: a file holds whole episodes


def files(game, steps):
    return [CACHE / game / f"{number:04}.npz" for number in range(-(-steps // STEPS_A_FILE))]


def play(game, steps):
    """Plays whichever files are missing. Each is seeded by its number, so the order is free."""
    from ale_py.vector_env import AtariVectorEnv

    for number, path in enumerate(files(game, steps)):
        if path.exists():
            continue
        env = AtariVectorEnv(game, 1, num_threads=1, stack_num=1, frameskip=FRAME_SKIP)
        played = _play_episodes(env, seed=number)
        env.close()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez_compressed(partial, **played)
        partial.rename(path)
        print(f"{game}: played {path.name}", file=sys.stderr)


def episodes(game, steps):
    """Yields dicts of arrays, one an episode, with `steps` rows in all."""
    for path in files(game, steps):
        with np.load(path, allow_pickle=False) as saved:
            played = dict(saved)
        start = 0
        for number, length in enumerate(played["lengths"]):
            kept = min(int(length), steps)
            frames = played["frames"][start + number :][: kept + 1]
            stacks = frames[np.maximum(np.arange(kept + 1)[:, None] + np.arange(1 - STACK, 1), 0)]
            yield {
                "obs": stacks[:-1],
                "next_obs": stacks[1:],
                **{name: played[name][start:][:kept] for name in ("action", "reward", "done")},
            }
            start, steps = start + length, steps - kept
            if not steps:
                return


def _play_episodes(env, seed):
    """An episode of T steps leaves T + 1 frames."""
    rng = np.random.default_rng(seed)
    frames, actions, rewards, dones, lengths = [], [], [], [], []
    while len(actions) < STEPS_A_FILE:
        obs, _ = env.reset(seed=int(rng.integers(2**30)))
        frames.append(obs[0, 0].copy())
        start, done = len(actions), False
        while not done:
            action = rng.integers(env.single_action_space.n, size=1)
            obs, reward, terminated, truncated, _ = env.step(action)
            done = bool(terminated[0] or truncated[0])
            frames.append(obs[0, 0].copy())
            actions.append(action[0])
            rewards.append(reward[0])
            dones.append(done)
        lengths.append(len(actions) - start)
    return {
        "frames": np.stack(frames),
        "action": np.array(actions, np.int64),
        "reward": np.array(rewards, np.float32),
        "done": np.array(dones),
        "lengths": np.array(lengths),
    }


if __name__ == "__main__":
    play(sys.argv[1], int(sys.argv[2]))
