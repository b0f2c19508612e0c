"""What would limit 64 shards and 1,000 writers, worked out from the costs of a few.

It takes a core for each shard and a network that is never the limit. It is not a measurement.
"""

SHARDS, WRITERS = 64, 1000
WRITERS_A_SHARD = -(-WRITERS // SHARDS)
STEPS_A_SECOND = 1000  # of each writer
SHARD_COUNTS = (1, 2, 4)
MANY_ROWS = 4096


def estimate(values):
    """Rows of (what, amount, unit), or none if the shards group did not run."""
    try:
        return list(_rows(values))
    except KeyError:
        return []


def _rows(values):
    for verb in ("write", "read"):
        one, many = (values[f"costs/{verb}-{count}/shard-cpu"] for count in (1, MANY_ROWS))
        a_row = (many - one) / (MANY_ROWS - 1)
        yield f"A shard's processor time for a {verb} call", one - a_row, "us"
        yield f"... and for each row that it {verb}s", a_row, "us"
    busy = values["costs/paced-writers/shard-cpu"]
    pace = values["costs/paced-writers/written"] / WRITERS_A_SHARD  # as reached, not as asked
    yield f"Each shard's load from {WRITERS:,} writers of {pace:,.0f} steps/s", busy, "cores"
    if a_step := values["shards/1/add/raybuffer/shard-cpu"]:
        yield f"Most that {SHARDS} shards take from busy writers", SHARDS * 1e6 / a_step, "rows/s"
    few, more = SHARD_COUNTS[0], SHARD_COUNTS[-1]
    for what, name in (
        ("A batch from batches()", "control/raybuffer"),
        ("A prioritized cycle", "prioritized/raybuffer"),
        ("An awaited sample", "control/raybuffer-awaited"),
    ):
        first, last = (values[f"shards/{count}/{name}/shard-cpu"] for count in (few, more))
        at_scale = last + max(0, last - first) / (more - few) * (SHARDS - more)
        yield f"{what}: processor time over {SHARDS} shards, extrapolated", at_scale, "us"
