"""Ape-X DQN on CartPole-v1: three collectors, two shards, n-step returns and priorities.

    python scripts/examples/apex_cartpole.py

It stops when the greedy policy solves the task: a mean return of 475 over 100 episodes.
"""

import argparse
import copy
import sys

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn
from tqdm import tqdm

import raybuffer as rb
from raybuffer.integrations.gymnasium import record

ENV = "CartPole-v1"
EPSILONS = (0.4, 0.1, 0.02)  # one collector for each: some explore, and some exploit
BATCH = 128
STEPS_PER_UPDATE = 4
SLACK = 100 * BATCH  # either side may run this many samples ahead of the other
GAMMA, LEARNING_RATE, TAU = 0.99, 5e-3, 0.2
SYNC_EVERY = 100  # steps of a collector, or updates of the learner
TEST_EVERY = 250


@ray.remote(num_cpus=0)
class Board:
    """Where the learner leaves its weights for the collectors."""

    def __init__(self, weights):
        self.weights = weights

    def publish(self, weights):
        self.weights = weights

    def fetch(self):
        return self.weights


def greedy(weights, obs):
    """The Q-network in NumPy, which is quicker than torch for one observation."""
    w1, b1, w2, b2, w3, b3 = weights
    return (np.tanh(np.tanh(obs @ w1.T + b1) @ w2.T + b2) @ w3.T + b3)[..., 1:].argmax(-1)


@ray.remote(num_cpus=0)
class Collector:
    def run(self, replay, board, epsilon, seed):
        env = record(gym.make(ENV), replay)  # every step now becomes a row
        rng = np.random.default_rng(seed)
        obs, _ = env.reset(seed=seed)
        while True:
            weights = ray.get(board.fetch.remote())
            for _ in range(SYNC_EVERY):
                action = rng.integers(2) if rng.random() < epsilon else greedy(weights, obs)
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    obs, _ = env.reset()


class Dueling(nn.Module):
    """Learns a state's value apart from its actions' advantages, which are far smaller."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)
        )

    def forward(self, obs):
        value, advantages = self.layers(obs).split([1, 2], -1)
        # An output of 0 is the return of a pole that never falls, and -1 is no return at all.
        return (1 + value + advantages - advantages.mean(-1, keepdim=True)) / (1 - GAMMA)


class Learner:
    def __init__(self):
        self.q = Dueling()
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self.adam = torch.optim.Adam(self.q.parameters(), LEARNING_RATE, fused=True)

    def weights(self):
        return [parameter.detach().numpy().copy() for parameter in self.q.parameters()]

    def update(self, batch):
        """One step of double Q-learning. Returns the size of each row's error."""
        with torch.no_grad():
            best = self.q(batch["next_obs"]).argmax(1, keepdim=True)
            future = self.target(batch["next_obs"]).gather(1, best).squeeze(1)
            # The view has summed the rewards, and knows how many steps each sample spans.
            goal = batch["reward"] + batch.discounts * future
        value = self.q(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
        self.adam.zero_grad()
        (batch.weights * (value - goal) ** 2).mean().backward()
        self.adam.step()
        with torch.no_grad():
            for target, source in zip(self.target.parameters(), self.q.parameters(), strict=True):
                target.lerp_(source, TAU)
        return (value.detach() - goal).abs()


def evaluate(weights, seed, episodes=100):
    envs = gym.make_vec(ENV, episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, rewards, terminated, truncated, _ = envs.step(greedy(weights, obs))
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns.mean()


def train(updates, target, seed):
    spec = rb.Spec(
        capacity=100_000,
        view=rb.NStep(3, GAMMA),
        sampler=rb.Prioritized(alpha=0.6, beta=0.4),
        limit=rb.Limit(min_size=1000, samples_per_insert=BATCH / STEPS_PER_UPDATE, slack=SLACK),
        seed=seed,
    )
    learner = Learner()
    with rb.serve(spec, rb.Placement(shards=2)) as replay:
        board = Board.remote(learner.weights())
        collectors = [Collector.remote() for _ in EPSILONS]
        runs = [
            collector.run.remote(replay, board, EPSILONS[index], seed + index)
            for index, collector in enumerate(collectors)
        ]

        batches = replay.batches(BATCH, timeout=300)
        try:
            with tqdm(range(1, updates + 1), unit=" updates") as progress:
                for update in progress:
                    batch = next(batches)
                    replay.update_priorities(batch.ids, learner.update(batch))
                    if update % SYNC_EVERY == 0:
                        board.publish.remote(learner.weights())
                    if update % TEST_EVERY == 0 or update == updates:
                        score = evaluate(learner.weights(), seed + update)
                        progress.set_postfix(mean_return=round(score))
                        if score >= target:
                            break
        finally:
            ray.get(ray.wait(runs, timeout=0)[0])  # raises a failed worker's own error
        batches.close()
        for collector in collectors:
            ray.kill(collector)
        return score, update, ray.get(replay.stats())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=40_000, help="when to give up")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", type=float, default=475, help="the mean return to reach")
    args = parser.parse_args()
    if args.updates < 1:
        parser.error("--updates must be at least 1")

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    score, updates, stats = train(args.updates, args.target, args.seed)
    print(
        f"Mean return over 100 episodes: {score:.0f}, after {updates:,} updates and "
        f"{stats.stored:,} steps. The shards hold {[shard.size for shard in stats.shards]} rows."
    )
    if score < args.target:
        sys.exit(f"The agent did not learn: the target is {args.target:.0f}.")


if __name__ == "__main__":
    main()
