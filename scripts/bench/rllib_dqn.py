"""RLlib's DQN on CartPole-v1, with its own buffer and with raybuffer's.

python scripts/bench/rllib_dqn.py [learning | share] [--json PATH]
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

from timing import ONE_THREAD, machine, markdown

os.environ.update(ONE_THREAD)

import numpy as np
import ray
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2

import raybuffer as rb
from raybuffer.service.cluster import private_ray

OURS = "raybuffer.integrations.rllib.EpisodeReplayBuffer"
UNIFORM = {"capacity": 50_000}
PRIORITIZED = UNIFORM | {"alpha": 0.6, "beta": 0.4}
THEIRS_UNIFORM = UNIFORM | {"type": "EpisodeReplayBuffer"}
OURS_UNIFORM = UNIFORM | {"type": OURS}
THEIRS_PRIORITIZED = PRIORITIZED | {"type": "PrioritizedEpisodeReplayBuffer"}
OURS_PRIORITIZED = PRIORITIZED | {"type": OURS}


def dqn(buffer, seed=0):
    config = DQNConfig().environment("CartPole-v1").debugging(seed=seed, log_sys_usage=False)
    return config.training(replay_buffer_config=dict(buffer))


def learn(buffer, n_step, seed, steps, every):
    """The mean return of the last 20 training episodes, after each `every` environment steps."""
    returns = []
    config = (
        dqn(buffer, seed)
        .env_runners(num_envs_per_env_runner=2)
        .training(
            n_step=n_step,
            lr=1e-3,
            train_batch_size_per_learner=64,
            target_network_update_freq=100,
            epsilon=[(0, 1.0), (4_000, 0.02)],
        )
        .rl_module(model_config={"fcnet_hiddens": [256], "head_fcnet_hiddens": [256]})
        .reporting(min_sample_timesteps_per_iteration=every)
        .callbacks(on_episode_end=lambda *, episode, **_: returns.append(episode.t))
    )
    algorithm = config.build_algo()
    if buffer["type"] != OURS:
        algorithm.local_replay_buffer.rng = np.random.default_rng(seed)  # RLlib does not seed it
    curve, start = [], time.process_time()
    for _ in range(steps // every):
        taken = algorithm.train()["num_env_steps_sampled_lifetime"]
        curve.append({"steps": int(taken), "return": statistics.fmean(returns[-20:])})
    algorithm.stop()
    return {"seed": seed, "curve": curve, "cpu_seconds": time.process_time() - start}


def learning(n_step, is_uniform, seeds, steps, every=1_000):
    buffers = {
        "raybuffer": OURS_UNIFORM if is_uniform else OURS_PRIORITIZED,
        "RLlib": THEIRS_UNIFORM if is_uniform else THEIRS_PRIORITIZED,
    }
    runs = {name: [] for name in buffers}
    for seed in range(seeds):
        for name, buffer in buffers.items():
            runs[name].append(run := learn(buffer, n_step, seed, steps, every))
            print(name, f"seed {seed}:", *(round(p["return"]) for p in run["curve"]), flush=True)
    rows = []
    for name, each in runs.items():
        curves = [[point["return"] for point in run["curve"]] for run in each]
        summaries = statistics.fmean, max, lambda curve: curve[-1]
        rows.append([name, *(listed([f(curve) for curve in curves]) for f in summaries)])
    print(markdown(["Buffer", "Mean return over the run", "Best", "Last"], rows))
    return runs


def listed(values):
    return f"{statistics.fmean(values):.0f} ({', '.join(f'{value:.0f}' for value in values)})"


class Idle(ConnectorV2):
    """Any connector of the user's own makes the learner need episodes."""

    def __call__(self, *, batch, **_):
        return batch


class Clocked:
    """An algorithm that adds up the seconds in its training steps, and in its buffer's methods."""

    def __init__(self, config, episodes):
        config.training(
            train_batch_size_per_learner=256, num_steps_sampled_before_learning_starts=0
        )
        self.algorithm = config.reporting(min_sample_timesteps_per_iteration=20).build_algo()
        replay = self.algorithm.local_replay_buffer
        replay.add(episodes)
        self.algorithm.train()  # compiles and connects
        self.steps, self.buffer_calls = [], []
        self._clock(self.algorithm, "training_step", self.steps)
        for name in ("add", "sample", "get_metrics", "update_priorities"):
            if hasattr(replay, name):
                self._clock(replay, name, self.buffer_calls)

    def window(self):
        """Milliseconds a training step: in all, and in the buffer."""
        self.steps.clear()
        self.buffer_calls.clear()
        self.algorithm.train()
        return [1e3 * sum(times) / len(self.steps) for times in (self.steps, self.buffer_calls)]

    @staticmethod
    def _clock(owner, name, times):
        method = getattr(owner, name)

        def clocked(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            times.append(time.perf_counter() - start)
            return result

        setattr(owner, name, clocked)


def share(rows=20_000, windows=7):
    player = dqn(THEIRS_PRIORITIZED).build_algo()
    episodes = player.env_runner.sample(num_timesteps=rows, random_actions=True)
    player.stop()
    configs = {
        "RLlib, prioritized": dqn(THEIRS_PRIORITIZED),
        "raybuffer, prioritized": dqn(OURS_PRIORITIZED),
        "raybuffer, prioritized, served": dqn(OURS_PRIORITIZED | {"placement": rb.Placement()}),
        "raybuffer, prioritized, custom connector": dqn(OURS_PRIORITIZED).learners(
            learner_connector=lambda *_: Idle()
        ),
        "RLlib, uniform": dqn(THEIRS_UNIFORM),
        "raybuffer, uniform": dqn(OURS_UNIFORM),
    }
    clocked = {name: Clocked(config, episodes) for name, config in configs.items()}
    # They take turns, so that drift harms all of them alike.
    rounds = [{name: each.window() for name, each in clocked.items()} for _ in range(windows)]
    results = {}
    for name, each in clocked.items():
        each.algorithm.stop()
        step, buffer = np.array([times[name] for times in rounds]).T
        medians = np.median([step, buffer, buffer / step], axis=1).tolist()
        results[name] = dict(zip(("step_ms", "buffer_ms", "share"), medians, strict=True))
    table = [
        [name, f"{r['step_ms']:.1f}", f"{r['buffer_ms']:.2f}", f"{r['share']:.1%}"]
        for name, r in results.items()
    ]
    print(markdown(["Buffer", "Step (ms)", "In the buffer (ms)", "Share"], table))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["learning", "share"], help="default: both")
    parser.add_argument("--n-step", type=int, nargs="+", default=[1], help="N, or LOW HIGH")
    parser.add_argument("--uniform", action="store_true", help="learn without priorities")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8_000, help="environment steps in each run")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    results = {"machine": machine(), "ray": ray.__version__, "n_step": args.n_step}
    private_ray.start()  # or RLlib would start one that looks beyond loopback
    if args.part != "learning":
        results["share"] = share()
    if args.part != "share":
        n_step = tuple(args.n_step) if len(args.n_step) > 1 else args.n_step[0]
        results["learning"] = learning(n_step, args.uniform, args.seeds, args.steps)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
