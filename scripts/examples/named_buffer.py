"""Uses a buffer that something else serves: Ray tasks play CartPole into it while this job reads.

raybuffer serve configs/cluster/replay.yaml
python scripts/examples/named_buffer.py replay
"""

import argparse
import socket

import gymnasium as gym
import ray

import raybuffer as rb


@ray.remote(scheduling_strategy="SPREAD")
def collect(name, steps, seed):
    env = gym.make("CartPole-v1")
    env.action_space.seed(seed)
    obs, _ = env.reset(seed=seed)
    with rb.connect(name).writer() as writer:
        for _ in range(steps):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
            writer.add(step | {"terminated": terminated, "truncated": truncated})
            obs = env.reset()[0] if terminated or truncated else next_obs
    return socket.gethostname()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", help="a served buffer with CartPole's fields")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2_000, help="for each worker")
    parser.add_argument("--batches", type=int, default=100)
    args = parser.parse_args()

    ray.init(address="auto")
    replay = rb.connect(args.name)
    collectors = [collect.remote(args.name, args.steps, seed) for seed in range(args.workers)]

    samples = 0
    batches = replay.batches(64, timeout=120)
    for _ in range(args.batches):
        samples += len(next(batches))  # a learner's update goes here
    batches.close()

    hosts = sorted(set(ray.get(collectors)))
    stats = ray.get(replay.stats())
    nodes = len({shard.node_id for shard in stats.shards})
    print(f"Workers on {', '.join(hosts)} wrote; this job read {samples:,} samples.")
    print(f'"{args.name}" holds {stats.size:,} rows on {nodes} node(s).')


if __name__ == "__main__":
    main()
