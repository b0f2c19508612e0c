"""PPO on CartPole-v1: three collectors, and a queue that drops whatever an older policy made.

    python scripts/examples/ppo_cartpole.py

The collectors never wait for new weights, so some of their rows come too late. `max_lag=0` keeps
those from the learner. It stops when the greedy policy has a mean return of 475 over 100 episodes.
"""

import argparse
import sys

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn
from tqdm import tqdm

import raybuffer as rb

ENV = "CartPole-v1"
COLLECTORS = 3
UNROLL, UNROLLS = 64, 16  # the steps of one write, and the writes that one update learns from
EPOCHS, MINIBATCH = 8, 256
LEARNING_RATE, GAMMA, LAMBDA, CLIP = 2e-3, 0.98, 0.9, 0.2
TEST_EVERY = 5

SCHEMA = {
    "obs": rb.Field(4, "float32"),
    "action": rb.Field((), "int64"),
    "chance": rb.Field((), "float32"),  # of that action, under the policy that took it
    "reward": rb.Field((), "float32"),
    "next_obs": rb.Field(4, "float32"),
    "terminated": rb.Field((), "bool"),
    "truncated": rb.Field((), "bool"),
    "version": rb.Field((), "int64", role="version"),
}


@ray.remote(num_cpus=0)
class Board:
    """Where the learner leaves its policy for the collectors."""

    def __init__(self, weights):
        self.policy = 0, weights

    def publish(self, version, weights):
        self.policy = version, weights

    def fetch(self):
        return self.policy


def chances(weights, obs):
    """The policy in NumPy, which is quicker than torch for one observation."""
    w1, b1, w2, b2, w3, b3 = weights
    odds = np.exp(np.tanh(np.tanh(obs @ w1.T + b1) @ w2.T + b2) @ w3.T + b3)
    return odds / odds.sum(-1, keepdims=True)


@ray.remote(num_cpus=0)
class Collector:
    def run(self, replay, board, seed):
        env, rng = gym.make(ENV), np.random.default_rng(seed)
        obs, _ = env.reset(seed=seed)
        while True:
            (version, weights), steps = ray.get(board.fetch.remote()), []
            for _ in range(UNROLL):
                left, right = chances(weights, obs)
                action, chance = (0, left) if rng.random() < left else (1, right)
                after, reward, terminated, truncated, _ = env.step(action)
                steps.append((obs, action, chance, reward, after, terminated, truncated, version))
                obs = env.reset()[0] if terminated or truncated else after
            columns = map(np.array, zip(*steps, strict=True))
            ray.get(replay.store(dict(zip(SCHEMA, columns, strict=True))))  # waits while it is full


def network(outputs):
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


class Learner:
    def __init__(self):
        self.policy, self.value = network(2), network(1)
        parameters = [*self.policy.parameters(), *self.value.parameters()]
        self.adam = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)

    def weights(self):
        return [parameter.detach().numpy().copy() for parameter in self.policy.parameters()]

    def chance_of(self, obs, action):
        return self.policy(obs).softmax(-1).gather(-1, action[..., None])[..., 0]

    @torch.no_grad()
    def targets(self, batch):
        """Each step's generalized advantage, and the return that it implies."""
        value, future = (self.value(batch[name])[..., 0] for name in ("obs", "next_obs"))
        advantage = batch["reward"] + GAMMA * future * ~batch["terminated"] - value
        goes_on = ~(batch["terminated"] | batch["truncated"])
        for t in reversed(range(UNROLL - 1)):
            advantage[:, t] += GAMMA * LAMBDA * goes_on[:, t] * advantage[:, t + 1]
        return (advantage - advantage.mean()) / advantage.std(), advantage + value

    def update(self, batch):
        columns = batch["obs"], batch["action"], batch["chance"], *self.targets(batch)
        columns = [column.flatten(0, 1) for column in columns]
        for _ in range(EPOCHS):
            for rows in torch.randperm(UNROLLS * UNROLL).split(MINIBATCH):
                obs, action, chance, advantage, goal = (column[rows] for column in columns)
                ratio = self.chance_of(obs, action) / chance
                gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                self.adam.zero_grad()
                ((self.value(obs)[:, 0] - goal) ** 2 - gain).mean().backward()
                self.adam.step()


def evaluate(weights, seed, episodes=100):
    envs = gym.make_vec(ENV, episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, rewards, terminated, truncated, _ = envs.step(chances(weights, obs).argmax(-1))
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns.mean()


def train(updates, target, seed):
    spec = rb.Spec(
        capacity=UNROLLS * UNROLL,
        schema=SCHEMA,
        view=rb.Window(UNROLL, cross_episodes=True),
        sampler=rb.Queue(),
        limit=rb.Limit(max_lag=0),
    )
    learner = Learner()
    with rb.serve(spec) as replay:
        board = Board.remote(learner.weights())
        collectors = [Collector.remote() for _ in range(COLLECTORS)]
        runs = [each.run.remote(replay, board, seed + i) for i, each in enumerate(collectors)]

        try:
            with tqdm(range(1, updates + 1), unit=" updates") as progress:
                for update in progress:  # which turns the policy before it into version `update`
                    batch = ray.get(replay.sample(UNROLLS, timeout=300))
                    # The weights themselves confirm what the rows' versions say.
                    now = learner.chance_of(batch["obs"], batch["action"])
                    is_current = torch.allclose(now, batch["chance"], atol=1e-4)
                    if not is_current or (batch["version"] != update - 1).any():
                        sys.exit(f"Update {update} got a row of an older policy.")

                    learner.update(batch)
                    ray.get(board.publish.remote(update, learner.weights()))
                    ray.get(replay.set_version(update))
                    if update % TEST_EVERY == 0 or update == updates:
                        score = evaluate(learner.weights(), seed + update)
                        progress.set_postfix(mean_return=round(score))
                        if score >= target:
                            break
        finally:
            ray.get(ray.wait(runs, timeout=0)[0])  # raises a failed worker's own error
        for collector in collectors:
            ray.kill(collector)
        return score, update, ray.get(replay.stats())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=300, help="when to give up")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", type=float, default=475, help="the mean return to reach")
    args = parser.parse_args()
    if args.updates < 1:
        parser.error("--updates must be at least 1")

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    score, updates, stats = train(args.updates, args.target, args.seed)
    print(
        f"Mean return over 100 episodes: {score:.0f}, after {updates:,} updates. It learned from "
        f"{stats.sampled:,} unrolls, all of the current policy, and {stats.expired:,} expired."
    )
    if score < args.target:
        sys.exit(f"The agent did not learn: the target is {args.target:.0f}.")


if __name__ == "__main__":
    main()
