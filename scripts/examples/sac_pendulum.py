"""Soft actor-critic on Pendulum-v1: two collectors fill a served buffer, and a learner reads it.

    python scripts/examples/sac_pendulum.py

A rate limit holds the learner to one update a step, however fast either side runs.
"""

import argparse
import copy
import math
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import raybuffer as rb
from raybuffer.integrations.gymnasium import record

ENV = "Pendulum-v1"
COLLECTORS = 2
RANDOM_STEPS = 500
BATCH = 128
GAMMA, TAU, LEARNING_RATE = 0.98, 0.02, 3e-3
MAX_TORQUE = 2.0
SYNC_EVERY = 25  # steps or updates between exchanges with the board


@ray.remote(num_cpus=0)
class Board:
    """Where the learner leaves its weights, and the collectors their returns."""

    def __init__(self):
        self.weights, self.returns = None, []

    def publish(self, weights):
        self.weights = weights
        return self.returns

    def report(self, returns):
        self.returns += returns
        return self.weights


def act(weights, obs, noise=0.0):
    """The policy in NumPy, which is quicker than torch for one observation."""
    w1, b1, w2, b2, w3, b3 = weights
    mean, log_std = w3 @ np.maximum(w2 @ np.maximum(w1 @ obs + b1, 0) + b2, 0) + b3
    action = np.tanh(mean + np.exp(np.clip(log_std, -5, 2)) * noise)
    return np.array([MAX_TORQUE * action], np.float32)


@ray.remote(num_cpus=0)
def collect(replay, board, steps, seed):
    env = record(gym.make(ENV), replay)  # every step now becomes a row
    env.action_space.seed(seed)
    rng = np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    total, returns = 0.0, []
    for step in range(steps):
        if step % SYNC_EVERY == 0:
            weights, returns = ray.get(board.report.remote(returns)), []
        action = env.action_space.sample() if weights is None else act(weights, obs, rng.normal())
        obs, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            returns.append(total)
            (obs, _), total = env.reset(), 0.0
    env.close()
    ray.get(board.report.remote(returns))


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Learner:
    def __init__(self):
        self.policy = mlp(3, 2)
        self.critics = nn.ModuleList([mlp(4, 1), mlp(4, 1)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.2)))
        self.critic_parameters = list(self.critics.parameters())
        self.policy_parameters = [*self.policy.parameters(), self.log_alpha]
        self.critic_adam = torch.optim.Adam(self.critic_parameters, LEARNING_RATE, fused=True)
        self.policy_adam = torch.optim.Adam(self.policy_parameters, LEARNING_RATE, fused=True)

    def weights(self):
        return [parameter.detach().numpy().copy() for parameter in self.policy.parameters()]

    def sample_action(self, obs):
        mean, log_std = self.policy(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        action = torch.tanh(mean + log_std.exp() * noise)
        log_density = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std
        return MAX_TORQUE * action, (log_density - torch.log(1 - action**2 + 1e-6)).squeeze(-1)

    @staticmethod
    def values(critics, obs, action):
        inputs = torch.cat([obs, action], -1)
        return [critic(inputs).squeeze(-1) for critic in critics]

    def update(self, batch):
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            action, log_prob = self.sample_action(batch["next_obs"])
            future = torch.min(*self.values(self.targets, batch["next_obs"], action))
            goal = batch["reward"] + GAMMA * ~batch["terminated"] * (future - alpha * log_prob)
        values = self.values(self.critics, batch["obs"], batch["action"])
        self.critic_adam.zero_grad()
        sum(nn.functional.mse_loss(value, goal) for value in values).backward()
        self.critic_adam.step()

        action, log_prob = self.sample_action(batch["obs"])
        value = torch.min(*self.values(self.critics, batch["obs"], action))
        alpha_loss = self.log_alpha * (1 - log_prob.detach())  # aims at an entropy of -1
        self.policy_adam.zero_grad()
        (alpha * log_prob - value + alpha_loss).mean().backward(inputs=self.policy_parameters)
        self.policy_adam.step()

        with torch.no_grad():
            for target, source in zip(
                self.targets.parameters(), self.critic_parameters, strict=True
            ):
                target.lerp_(source, TAU)


def train(steps, seed):
    limit = rb.Limit(min_size=RANDOM_STEPS, samples_per_insert=BATCH, slack=50 * BATCH)
    learner = Learner()
    with rb.serve(rb.Spec(capacity=100_000, limit=limit, seed=seed)) as replay:
        board = Board.remote()
        each = steps // COLLECTORS
        collectors = [collect.remote(replay, board, each, seed + i) for i in range(COLLECTORS)]
        batches = replay.batches(BATCH, timeout=300)
        progress = tqdm(range(each * COLLECTORS - RANDOM_STEPS), unit=" updates")
        try:
            for update in progress:
                learner.update(next(batches))
                if update % SYNC_EVERY == 0:
                    returns = ray.get(board.publish.remote(learner.weights()))
                    if returns:
                        progress.set_postfix(
                            mean_return=round(np.mean(returns[-5:])), refresh=False
                        )
        finally:
            ray.get(ray.wait(collectors, timeout=0)[0])  # raises a failed worker's own error
        batches.close()
        ray.get(collectors)
        return learner.weights(), ray.get(board.publish.remote(None))


def evaluate(weights, episodes=20):
    env, total = gym.make(ENV), 0.0
    for episode in range(episodes):
        (obs, _), truncated = env.reset(seed=10_000 + episode), False
        while not truncated:
            obs, reward, _, truncated, _ = env.step(act(weights, obs))
            total += reward
    return total / episodes


def plot(returns, path):
    figure = Figure(figsize=(6, 3.5), layout="tight")
    axes = figure.subplots()
    axes.plot(200 * np.arange(1, len(returns) + 1), returns, marker=".")
    axes.set(title=f"SAC on {ENV}", xlabel="steps, over all collectors", ylabel="episode return")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5000, help="over all collectors")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", type=float, default=-300, help="the mean return to beat")
    parser.add_argument("--plot", type=Path, default=Path("out/sac_pendulum.png"))
    args = parser.parse_args()
    if args.steps < RANDOM_STEPS + COLLECTORS:
        parser.error(f"--steps must be at least {RANDOM_STEPS + COLLECTORS}")

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    weights, returns = train(args.steps, args.seed)
    plot(returns, args.plot)
    score = evaluate(weights)
    print(f"Mean return over 20 new episodes: {score:.0f}. The learning curve is in {args.plot}.")
    if not score > args.target:
        sys.exit(f"The agent did not learn: the target is {args.target:.0f}.")


if __name__ == "__main__":
    main()
