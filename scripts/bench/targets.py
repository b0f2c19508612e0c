"""The speed and memory targets, and whether a run's figures meet them."""

from typing import NamedTuple

from contestants import CONTESTANTS
from timing import markdown
from workloads import WORKLOADS

AS_FAST, THE_TIME, SHARE = "x as fast", "x the time", "% of the rate"
NO_SLOWER = 1.25  # for two sides that should cost the same


class Target(NamedTuple):
    """A bound on the figure named `ours`, or on its ratio to the figure named `theirs`."""

    title: str
    ours: str
    theirs: str | None
    bound: float
    faster: bool = False  # theirs / ours is at least the bound; else ours / theirs is at most it
    unit: str = ""  # where `ours` is already a ratio

    def measured(self, values):
        if self.ours not in values or (self.theirs and self.theirs not in values):
            return None
        ours, theirs = values[self.ours], values[self.theirs] if self.theirs else 1
        ratio = theirs / ours if self.faster else ours / theirs
        return 100 * ratio if self.unit == SHARE else ratio

    def is_met(self, measured):
        return measured >= self.bound if self.faster else measured <= self.bound


def _ratio(title, figure, bound, unit=THE_TIME):
    """A target for a ratio of costs that `Job.compare` recorded."""
    return Target(title, figure, None, bound, unit != THE_TIME, unit)


def _against(workload, peer, bound):
    title = f"{workload}, against {CONTESTANTS[peer].title}"
    return _ratio(title, f"peers/{workload}/time/raybuffer:{peer}", bound, AS_FAST)


def _eight_shards(group, bound, how=""):
    reads = {"control": "batches()", "prioritized": "prioritized", "awaited": "awaited sample"}
    for case, title in reads.items():
        yield _ratio(f"{title}{how}: eight shards over one", f"{group}/{case}/time/8:1", bound)


def _images(group, limit, bound, title):
    for name in ("atari", "dreamer"):
        yield _ratio(f"{name}{title}", f"{group}/{name}/time/raybuffer:{limit}", bound)


def _algorithm(title, case, sides, bound, served=None, unit=THE_TIME):
    for holder, where, own in (
        ("local", "in process", bound),
        ("served", "served", served or bound),
    ):
        yield _ratio(f"{title}, {where}", f"algorithms/{case}/{holder}/time/{sides}", own, unit)


def _replicas():
    writes = {"add": "control steps", "store": "large stores", "add-atari": "Atari steps"}
    for case, title in writes.items():
        yield _ratio(f"{title}: two replicas against one", f"replicas/{case}/time/2:1", 50, SHARE)
    for case in ("control", "atari", "prioritized"):
        yield _ratio(f"{case}: two replicas over one", f"replicas/{case}/time/2:1", NO_SLOWER)
    for part, title in (("files", "files of rows"), ("process", "process")):
        figure = f"replicas/memory/{part}/replica:shard"
        yield Target(f"a replica's {title} over its shard's", figure, None, 1, unit="x the memory")


TARGETS = (
    _against("control", "torchrl-ray-default", 100),
    _against("control", "cpprb", 2),
    _against("add", "cpprb", 6),
    _against("prioritized", "torchrl-ray-default", 60),
    _against("prioritized", "cpprb", 3),
    *_images("images", "numpy", 1.25, ", over numpy.take"),
    _ratio(
        "prioritized: beside two unthrottled writers, against alone",
        "contended/prioritized/time/two-writers:alone",
        33,
        SHARE,
    ),
    *_eight_shards("shards", 2),
    *_eight_shards("shards-unshared", 3, ", no shared memory"),
    *_images("away", "socket", 1.5, ", no shared memory: over a bare socket"),
    _ratio("add and flush, over an empty Ray call", "away/add/time/raybuffer:ray-call", 1),
    _ratio("64 writers over one, in processor time", "writers/64-steps/cpu/64:1", 2),
    _ratio("64 client processes against 8", "processes/turn/time/64:8", 50, SHARE),
    *_algorithm("Hindsight, against SB3's", "hindsight", "raybuffer:sb3", 5, unit=AS_FAST),
    *_algorithm("update, over NumPy's assignment", "update", "raybuffer:numpy", 3, served=6),
    *_algorithm("control: a mix of two over one buffer", "mix-control", "two:one", 2),
    *_algorithm("prioritized: a mix of two over one buffer", "mix-prioritized", "two:one", 2),
    *_algorithm("atari: a mix of two over one buffer", "mix-atari", "two:one", 2),
    *_algorithm("Episodes with 10x the rows", "episodes-growth", "10x:1x", 1.5),
    *_algorithm("Hindsight with 10x the rows", "hindsight-growth", "10x:1x", 1.5),
    *_algorithm("max_lag with 10x the rows, most expired", "expired-growth", "10x:1x", 1.5),
    _ratio(
        "a pipeline round, against TransferQueue",
        "pipeline/round/time/raybuffer:transferqueue",
        8,
        AS_FAST,
    ),
    _ratio("a group, with 10x the groups in flight", "pipeline/growth/time/10x:1x", 1.5),
    _ratio("a group, with 10x the groups incomplete", "pipeline/scattered-growth/time/10x:1x", 1.5),
    *_replicas(),
)


def bounds(values):
    """What should stay true besides: on the oldest stack, in process, and as a buffer grows."""
    for name, workload in WORKLOADS.items():
        if workload.batch:
            yield _speed(name, "raybuffer-oldest", NO_SLOWER, "raybuffer")
        for peer in ("cpprb", "torchrl-local"):
            yield _speed(name, "raybuffer-local", 1, peer, faster=True)
    yield from size_targets(values)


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
        unit = target.unit or (AS_FAST if target.faster else THE_TIME if target.theirs else "")
        bound = f"at {'least' if target.faster else 'most'} {target.bound:,g}{unit}"
        verdict = "met" if target.is_met(measured) else "**falls short**"
        rows.append((target.title, bound, f"{measured:,.2f}{unit[:1]}", verdict))
    met = sum(row[-1] == "met" for row in rows)
    summary = f"{met} met, {len(rows) - met} short, {missing} not measured."
    return f"{markdown(('What', 'Target', 'Measured', 'Verdict'), rows)}\n\n{summary}"


def _speed(workload, ours, bound, theirs, faster=False):
    title = f"{workload}: {CONTESTANTS[ours].title} against {CONTESTANTS[theirs].title}"
    return Target(title, f"speed/{workload}/{ours}", f"speed/{workload}/{theirs}", bound, faster)
