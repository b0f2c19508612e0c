"""Uses a buffer that something else serves: Ray tasks play CartPole into it while one reads.

raybuffer serve configs/cluster/replay.yaml
python scripts/examples/named_buffer.py replay
"""

import argparse
import socket

import gymnasium as gym
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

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


@ray.remote(num_cpus=0)  # it must fit on the shard's node, which may have no CPU to spare
def learn(name, count):
    replay = rb.connect(name)
    storage = replay.spec.storage
    device = None if isinstance(storage, rb.Disk) or storage == "cpu" else storage
    samples = 0
    batches = replay.batches(64, device=device, timeout=120)
    for _ in range(count):
        samples += len(next(batches))  # a learner's update goes here
    batches.close()
    return socket.gethostname(), samples


def beside_first_shard(replay):
    """Options for a task that is to read the shard's memory, rather than ask it for copies."""
    nodes = [shard.node_id for shard in ray.get(replay.stats()).shards]
    # Ray puts a fraction of a GPU on the fullest one with room, so ask for what the shards left.
    taken = replay.placement.gpus * nodes.count(nodes[0])
    return {
        "scheduling_strategy": NodeAffinitySchedulingStrategy(nodes[0], soft=False),
        "num_gpus": round(1 - taken, 4) if 0 < taken < 1 else 0,
    }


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
    options = beside_first_shard(replay)
    if options["num_gpus"]:
        print(f"The learner starts once {options['num_gpus']} of a GPU is free beside the shard.")
    learner, samples = ray.get(learn.options(**options).remote(args.name, args.batches))

    hosts = sorted(set(ray.get(collectors)))
    stats = ray.get(replay.stats())
    nodes = len({shard.node_id for shard in stats.shards})
    print(f"Workers on {', '.join(hosts)} wrote; this job read {samples:,} samples.")
    print(f"Its learner ran on {learner}, beside the first shard.")
    print(f'"{args.name}" holds {stats.size:,} rows on {nodes} node(s).')


if __name__ == "__main__":
    main()
