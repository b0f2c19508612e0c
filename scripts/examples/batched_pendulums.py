"""A simulator written in torch swings a thousand pendulums, and DDPG learns to hold them up.

    python scripts/examples/batched_pendulums.py                  # on the CPU
    python scripts/examples/batched_pendulums.py --device cuda    # all of it on a GPU

On a GPU the steps never leave it: only their end flags reach the host, which keeps the books.
"""

import argparse
import copy
import math
import sys

import torch
from torch import nn
from tqdm import tqdm

import raybuffer as rb

EPISODE, STEPS_HELD, WARM_UP = 200, 400, 20  # in steps of every pendulum


class Pendulums:
    """Each starts anywhere, and earns more the nearer it is to standing still and upright."""

    def __init__(self, count, device):
        self.count, self.device = count, device
        self.angle, self.speed = self._starts()
        self.age = torch.randint(EPISODE, (count,), device=device)  # so that they end apart

    def observe(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed / 8], dim=1)

    def step(self, action):
        """Gives a row for each. Those whose episode has ended then start again."""
        obs, torque = self.observe(), 2 * action[:, 0]
        tilt = (self.angle + math.pi) % math.tau - math.pi
        reward = -(tilt**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + 0.05 * (15 * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle = self.angle + 0.05 * self.speed
        self.age = (self.age + 1) % EPISODE
        ended = self.age == 0
        row = {"obs": obs, "action": action, "reward": reward, "next_obs": self.observe()}
        angle, speed = self._starts()
        self.angle, self.speed = angle.where(ended, self.angle), speed.where(ended, self.speed)
        return row | {"truncated": ended}

    def _starts(self):
        angle, speed = 2 * torch.rand((2, self.count), device=self.device) - 1
        return math.pi * angle, speed


def network(inputs, *last):
    layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    return nn.Sequential(*layers, *last)


class Agent:
    def __init__(self, device):
        self.actor, critic = network(3, nn.Tanh()).to(device), network(4)
        self.critic, self.target = copy.deepcopy(critic).to(device), critic.to(device)
        self.optimizers = [
            torch.optim.Adam(n.parameters(), 2e-3) for n in (self.critic, self.actor)
        ]

    @torch.no_grad()
    def act(self, obs, noise=0.0):
        action = self.actor(obs)
        return (action + noise * torch.randn_like(action)).clamp(-1, 1)

    def learn(self, batch):
        def value(critic, obs, action):
            return critic(torch.cat([obs, action], dim=1))[:, 0]

        obs, later = batch["obs"], batch["next_obs"]
        with torch.no_grad():  # the reward is already a sum over up to three steps
            goal = batch["reward"] / 10 + batch.discounts * value(
                self.target, later, self.act(later)
            )
        self._descend(0, (value(self.critic, obs, batch["action"]) - goal).square().mean())
        self._descend(1, -value(self.critic, obs, self.actor(obs)).mean())
        with torch.no_grad():
            for slow, quick in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                slow.lerp_(quick, 0.02)

    def _descend(self, which, loss):
        self.optimizers[which].zero_grad()
        loss.backward()
        self.optimizers[which].step()


def mean_return(agent, device):
    pendulums = Pendulums(256, device)
    pendulums.age.zero_()
    rows = (pendulums.step(agent.act(pendulums.observe())) for _ in range(EPISODE))
    return sum(row["reward"] for row in rows).mean().item()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help='"cpu", "cuda" or "cuda:1"')
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--target", type=float, default=-300, help="the return that it must reach")
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    try:
        spec = rb.Spec(
            given.envs * STEPS_HELD, view=rb.NStep(3, 0.98), storage=given.device, seed=0
        )
        buffer = rb.Buffer(spec)
    except rb.Error as error:
        sys.exit(str(error))
    pendulums, agent = Pendulums(given.envs, given.device), Agent(given.device)
    with buffer.writer(streams=given.envs) as writer:
        for step in tqdm(range(given.steps), unit="step"):
            writer.add(pendulums.step(agent.act(pendulums.observe(), noise=0.3)))
            if step >= WARM_UP:
                agent.learn(buffer.sample(given.batch))

    score = mean_return(agent, given.device)
    print(
        f"After {buffer.stats().stored:,} rows on {given.device}, the mean return is {score:.0f}."
    )
    if score < given.target:
        sys.exit(f"It did not learn: the target is {given.target:.0f}.")


if __name__ == "__main__":
    main()
