"""The ring that a GPU simulator's users write for themselves: a tensor for each field.

It checks nothing and keeps no books, so it is the least that a buffer on a GPU can cost.
"""

import torch


class PlainRing:
    """Step t of environment e is row `t * envs + e`, around the ring."""

    def __init__(self, step, steps):
        self.envs, self.device = len(step["reward"]), step["reward"].device
        self.capacity, self.written = steps * self.envs, 0
        self.columns = {
            name: values.new_zeros((self.capacity, *values.shape[1:]))
            for name, values in step.items()
        }

    def add(self, step):
        start = self.written % self.capacity
        for name, column in self.columns.items():
            column[start : start + self.envs] = step[name]
        self.written += self.envs

    def sample(self, n):
        rows = torch.randint(min(self.written, self.capacity), (n,), device=self.device)
        return {name: column[rows] for name, column in self.columns.items()}

    def n_step_sampler(self, steps, gamma):
        """For a full ring. A sample ends with its episode, and never runs past the newest step."""
        ahead = torch.arange(steps, device=self.device)
        offsets, powers, columns = ahead * self.envs, gamma**ahead, self.columns

        def sample(n):
            newest = self.written - (steps - 1) * self.envs
            firsts = torch.randint(self.written - self.capacity, newest, (n, 1), device=self.device)
            rows = (firsts + offsets) % self.capacity
            ends = columns["terminated"][rows] | columns["truncated"][rows]
            counts = (ends.cumsum(1) - ends.long()) == 0
            taken = counts.sum(1, keepdim=True)
            first, last = rows[:, 0], rows.gather(1, taken - 1)[:, 0]
            batch = {name: columns[name][first] for name in ("obs", "action")}
            batch |= {name: columns[name][last] for name in ("next_obs", "terminated", "truncated")}
            batch["reward"] = (columns["reward"][rows] * powers * counts).sum(1)
            batch["discounts"] = gamma ** taken[:, 0] * ~batch["terminated"]
            return batch

        return sample
