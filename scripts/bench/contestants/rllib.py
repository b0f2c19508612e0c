"""RLlib's buffers in an actor, with calls kept in flight so that the two sides overlap.

Rows go to its column buffers, and windows to the episode buffer that its DreamerV3 uses.
"""

from collections import deque
from functools import cache

import numpy as np
import ray
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import replay_buffers
from workloads import ALPHA, BETA, EPISODE, Operation, tensors

MOST_ROWS = 20_000  # each is a Python object, so a million would take minutes to fill
IN_FLIGHT = 4


@ray.remote
class Holder:
    def fill(self, workload):
        self.workload = workload
        if workload.window:
            self.buffer = replay_buffers.EpisodeReplayBuffer(workload.held)
            self.buffer.add([_episode(workload) for _ in range(workload.held // EPISODE)])
            return
        if workload.prioritized:
            self.buffer = replay_buffers.PrioritizedReplayBuffer(workload.held, alpha=ALPHA)
        else:
            self.buffer = replay_buffers.ReplayBuffer(workload.held)
        for block in workload.blocks():
            self.add({name: column.copy() for name, column in block.items()})

    def add(self, columns):
        self.buffer.add(SampleBatch(columns))

    def sample(self):
        if not self.workload.window:
            return dict(self.buffer.sample(self.workload.batch, beta=BETA))
        batch = self.buffer.sample(self.workload.batch, batch_length_T=self.workload.window)
        return {
            "obs": batch["obs"],
            "action": batch["actions"],
            "reward": batch["rewards"].astype(np.float32),
            "done": batch["is_terminated"],
        }

    def update(self, indexes, priorities):
        self.buffer.update_priorities(indexes, priorities)


def operations(workload, wanted):
    note = f"holds {MOST_ROWS:,} rows" if workload.held > MOST_ROWS else ""
    holder = _holder()
    ray.get(holder.fill.remote(workload.holding(min(workload.held, MOST_ROWS))))
    pending, step, priorities = deque(), workload.rows(1), workload.priorities()

    def read():
        while len(pending) < IN_FLIGHT:
            pending.append(holder.sample.remote())
        batch = ray.get(pending.popleft())
        if workload.prioritized:
            holder.update.remote(batch["batch_indexes"], priorities)
        return tensors(batch)

    def add():
        pending.append(holder.add.remote(step))
        if len(pending) >= 64:
            drain()

    def drain():
        ray.get(list(pending))
        pending.clear()

    yield Operation("rllib", *((read, None) if workload.batch else (add, drain)), note)


@cache
def _holder():
    """One actor for all workloads, since importing RLlib takes seconds."""
    ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
    return Holder.remote()


def _episode(workload):
    rows = workload.rows(EPISODE + 1)
    return SingleAgentEpisode(
        observations=list(rows["obs"]),
        actions=list(rows["action"][1:]),
        rewards=list(rows["reward"][1:]),
        terminated=True,
        len_lookback_buffer=0,
    )
