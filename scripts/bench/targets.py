"""The speed and memory targets, and whether a run's figures meet them."""

from typing import NamedTuple

from contestants import CONTESTANTS
from timing import markdown
from workloads import WORKLOADS

TORCHRL_ON_RAY = ("torchrl-ray", "torchrl-ray-default")


class Target(NamedTuple):
    """A bound on the figure named `ours`, or on its ratio to the figure named `theirs`."""

    title: str
    ours: str
    theirs: str | None
    bound: float
    faster: bool = False  # theirs / ours is at least the bound; else ours / theirs is at most it

    def measured(self, values):
        if self.ours not in values or (self.theirs and self.theirs not in values):
            return None
        ours, theirs = values[self.ours], values[self.theirs] if self.theirs else 1
        return theirs / ours if self.faster else ours / theirs

    def is_met(self, measured):
        return measured >= self.bound if self.faster else measured <= self.bound


def speed_targets():
    yield from _faster("control", "raybuffer", 75, *TORCHRL_ON_RAY)
    yield from _faster("control", "raybuffer", 1, "cpprb")
    yield from _faster("add", "raybuffer", 200, *TORCHRL_ON_RAY)
    yield from _faster("add", "raybuffer", 4, "cpprb")
    yield from _faster("prioritized", "raybuffer", 40, *TORCHRL_ON_RAY)
    yield from _faster("prioritized", "raybuffer", 2, "cpprb")
    yield _speed("atari", "raybuffer", 1.25, "numpy")
    yield _speed("dreamer", "raybuffer", 1.25, "numpy")
    yield from _faster("control", "raybuffer-awaited", 3, *TORCHRL_ON_RAY)
    yield _speed("control", "raybuffer-awaited", 2.2, "ray-call")
    for workload, bound in (("control", 25), ("atari", 3), ("dreamer", 3)):
        yield from _faster(workload, "raybuffer-calls", bound, *TORCHRL_ON_RAY)
    for name, workload in WORKLOADS.items():
        if workload.batch:
            yield _speed(name, "raybuffer-oldest", 1.25, "raybuffer")
    for name, workload in WORKLOADS.items():
        peers = ("torchrl-local",) if workload.window else ("cpprb", "torchrl-local")
        yield from _faster(name, "raybuffer-local", 1, *peers)


def size_targets(values):
    """One for each view and sampler that was measured."""
    for name in values:
        group, case, *how = name.split("/")
        if group == "growth" and how[-1] == "10x":
            title = f"growth, {case}: {how[0]} with 10x the rows"
            yield Target(title, name, name.removesuffix("10x") + "1x", 1.5)
        elif group == "memory":
            title = f"memory, {case}: bytes a row beyond its fields, by {how[0]}"
            yield Target(title, name, None, 64 if case.endswith("prioritized") else 32)


def table(targets, values):
    """Markdown. Targets whose figures are missing are counted, never taken as met."""
    rows, missing = [], 0
    for target in targets:
        if (measured := target.measured(values)) is None:
            missing += 1
            continue
        unit = "x as fast" if target.faster else "x the time" if target.theirs else ""
        bound = f"at {'least' if target.faster else 'most'} {target.bound:,g}{unit}"
        verdict = "met" if target.is_met(measured) else "**falls short**"
        rows.append((target.title, bound, f"{measured:,.2f}{unit[:1]}", verdict))
    met = sum(row[-1] == "met" for row in rows)
    summary = f"{met} met, {len(rows) - met} short, {missing} not measured."
    return f"{markdown(('What', 'Target', 'Measured', 'Verdict'), rows)}\n\n{summary}"


def _speed(workload, ours, bound, theirs, faster=False):
    title = f"{workload}: {CONTESTANTS[ours].title} against {CONTESTANTS[theirs].title}"
    return Target(title, f"speed/{workload}/{ours}", f"speed/{workload}/{theirs}", bound, faster)


def _faster(workload, ours, bound, *peers):
    return [_speed(workload, ours, bound, peer, faster=True) for peer in peers]
