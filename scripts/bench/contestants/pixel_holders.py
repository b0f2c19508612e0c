"""Each library's way of saving memory on Atari steps. Each is imported only where it is used."""

import numpy as np
from workloads import WORKLOADS, tensors

BATCH, FIELDS = WORKLOADS["atari"].batch, WORKLOADS["atari"].fields
STACK_SHAPE = FIELDS["obs"][0]


def spec_of(mode, steps):
    """`mode` is "plain", "frames" (with next_of), or "lz4" (on top of both)."""
    import raybuffer as rb

    schema = {name: rb.Field(*field) for name, field in FIELDS.items()}
    if mode != "plain":
        saving = {"frames": STACK_SHAPE[0], "compress": "lz4" if mode == "lz4" else None}
        schema["obs"] = rb.Field(*FIELDS["obs"], **saving)
        schema["next_obs"] = rb.Field(*FIELDS["next_obs"], next_of="obs")
    return rb.Spec(steps, schema, seed=0)


class Raybuffer:
    def __init__(self, steps, mode):
        import raybuffer as rb

        self.buffer = rb.Buffer(spec_of(mode, steps))
        self.write = self.buffer.store

    def sample(self):
        return self.buffer.sample(BATCH).data

    def check(self, first_episodes):
        """Memory saved counts for nothing unless the steps read back bit for bit."""
        ids, start = self.buffer.ids(), 0
        for episode in first_episodes:
            end = start + len(episode["done"])
            batch = self.buffer.get(ids[start:end])
            for name, written in episode.items():
                if not np.array_equal(batch[name].numpy(), written):
                    raise ValueError(f"{name} of steps {start} to {end} did not read back.")
            start = end


class Cpprb:
    """`next_of` and `stack_compress`, which wants the stack on the last axis."""

    def __init__(self, steps):
        import cpprb

        columns = {name: {"dtype": FIELDS[name][1]} for name in ("action", "reward", "done")}
        columns["obs"] = {"shape": (*STACK_SHAPE[1:], STACK_SHAPE[0]), "dtype": "uint8"}
        self.buffer = cpprb.ReplayBuffer(steps, columns, next_of="obs", stack_compress="obs")

    def write(self, episode):
        stacks = {name: np.moveaxis(episode[name], 1, -1) for name in ("obs", "next_obs")}
        self.buffer.add(**episode | stacks)
        self.buffer.on_episode_end()

    def sample(self):
        return tensors(self.buffer.sample(BATCH))


class Sb3:
    """`optimize_memory_usage`, which drops the next observation but keeps whole stacks."""

    def __init__(self, steps):
        from gymnasium import spaces
        from stable_baselines3.common.buffers import ReplayBuffer

        self.buffer = ReplayBuffer(
            steps,
            spaces.Box(0, 255, STACK_SHAPE, np.uint8),
            spaces.Discrete(18),
            device="cpu",
            optimize_memory_usage=True,
            handle_timeout_termination=False,
        )

    def write(self, episode):
        columns = [
            episode[name][:, None] for name in ("obs", "next_obs", "action", "reward", "done")
        ]
        for step in zip(*columns, strict=True):
            self.buffer.add(*step, infos=[{}])

    def sample(self):
        return self.buffer.sample(BATCH)
