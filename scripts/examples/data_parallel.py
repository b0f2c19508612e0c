"""Two data-parallel learners clone a CartPole controller from one served buffer.

    python scripts/examples/data_parallel.py

Each learner is a Ray task and a rank of `torch.distributed`, over gloo on loopback.
`EpochDataset` gives them disjoint rows and equally many batches, so their all-reduces pair up.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import ray
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import raybuffer as rb
from raybuffer.integrations.gymnasium import record
from raybuffer.integrations.pytorch import EpochDataset

LEARNERS = 2


def demonstrate(replay, steps):
    """Pushes the cart the way that the pole is falling."""
    with record(gym.make("CartPole-v1"), replay) as env:
        obs, _ = env.reset(seed=0)
        for _ in range(steps):
            obs, _, terminated, truncated, _ = env.step(int(obs[2] + obs[3] > 0))
            if terminated or truncated:
                obs, _ = env.reset()


def train(replay, epochs):
    torch.manual_seed(dist.get_rank())
    policy = nn.parallel.DistributedDataParallel(nn.Linear(4, 2, bias=False))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.5)
    loader = DataLoader(EpochDataset(replay, batch_size=250), batch_size=None)

    for _ in range(epochs):
        rows, right = [], 0
        for batch in loader:
            logits = policy(batch["obs"])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, batch["action"]).backward()
            optimizer.step()
            rows += batch.ids.tolist()
            right += (logits.argmax(1) == batch["action"]).sum().item()

    return set(rows), right / len(rows), policy.module.weight.tolist()


@ray.remote
def learn(replay, rank, rendezvous, epochs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=LEARNERS)
    result = train(replay, epochs)
    # Only once the model is gone: freeing one that outlives its group can deadlock gloo.
    dist.destroy_process_group()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    with rb.serve(rb.Spec(capacity=args.steps)) as replay, tempfile.TemporaryDirectory() as scratch:
        demonstrate(replay, args.steps)
        rendezvous = Path(scratch, "ranks").as_uri()
        # Fractions of a CPU, because a rank waits for the other and both must run at once.
        task = learn.options(num_cpus=1 / LEARNERS)
        results = ray.get(
            [task.remote(replay, r, rendezvous, args.epochs) for r in range(LEARNERS)]
        )

    rows, accuracies, weights = zip(*results, strict=True)
    for rank in range(LEARNERS):
        print(f"rank {rank}: {len(rows[rank])} rows an epoch, accuracy {accuracies[rank]:.2f}")
    print(f"rows read by both: {len(set.intersection(*rows))}")
    print(f"same weights: {all(each == weights[0] for each in weights)}")


if __name__ == "__main__":
    main()
