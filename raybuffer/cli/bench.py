"""`raybuffer bench`: how fast a config's buffer is under load."""

import dataclasses
import time
from typing import Any

import click
from rich.progress import BarColumn, Progress, TaskProgressColumn

import raybuffer as rb
from raybuffer.cli import display
from raybuffer.cli.cluster import join
from raybuffer.cli.display import counted, json_option, working
from raybuffer.cli.load import Load, Tally
from raybuffer.cli.synthetic import DEFAULT_SCHEMA
from raybuffer.core import checks

PERCENTILES = (50, 90, 99)
STALL_SECONDS = 60
# By then a reader has mapped the shards and its updates have arrived, so every kernel is compiled.
WARM_BATCHES = 16


def _count(flag: str, default: int, least: int, most: int, meaning: str) -> Any:
    kind = click.IntRange(least, most)
    return click.option(flag, default=default, type=kind, show_default=True, help=meaning)


@click.command()
@click.argument("config")
@_count("--writers", 1, 1, 1024, "Processes that write.")
@_count("--readers", 1, 0, 1024, "Processes that read.")
@_count("--chunk", 64, 1, 65_536, "Rows in each write.")
@_count("--batch", 256, 1, 2**20, "Samples in each batch.")
@click.option("--seconds", default=10.0, show_default=True, help="How long to measure.")
@json_option
@click.option(
    "--address",
    metavar="HOST:PORT",
    envvar="RAY_ADDRESS",
    help='The cluster\'s head, or "auto".  [default: RAY_ADDRESS, or else a private Ray]',
)
def bench(
    config: str,
    writers: int,
    readers: int,
    chunk: int,
    batch: int,
    seconds: float,
    as_json: bool,
    address: str | None,
) -> None:
    """Measure a config's throughput and latency.

    Starts a buffer of its own from CONFIG, writes random rows with writer().extend and reads with
    batches(), as fast as the config's limit allows. It touches no named buffer and no checkpoint.
    """
    checks.real("--seconds", seconds, 0.1, 86_400)
    loaded = rb.load_config(config)
    spec = loaded.spec
    if spec.schema is None:
        click.echo("The config has no schema, so the rows are MuJoCo-sized steps.", err=True)
        spec = dataclasses.replace(spec, schema=DEFAULT_SCHEMA)
    if address:
        join(address)
    with working("Starting the buffer"):
        replay = rb.serve(spec, loaded.placement)
    with replay:
        results = _run(replay, writers, readers, chunk, batch, seconds)
    if as_json:
        display.show_json(results)
        return
    rows = [
        (side, each["processes"], round(each["rate"]), each["calls"], *map(_milliseconds, times))
        for side, each in results.items()
        for times in [each["latency_seconds"].values()]
    ]
    header = ("", "PROCESSES", "PER SECOND", "CALLS", *(f"P{each}" for each in PERCENTILES))
    display.show(display.table(rows, header))


def _run(
    replay: "rb.Handle", writers: int, readers: int, chunk: int, batch: int, seconds: float
) -> dict[str, Any]:
    import ray

    # They reserve no CPUs, so that any number of them fits any cluster.
    actor: Any = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Load)
    loads = [actor.remote() for _ in range(writers + readers)]
    try:
        with working(f"Warming up {counted(writers, 'writer')} and {counted(readers, 'reader')}"):
            schema = replay.spec.schema
            started = [
                w.write.remote(replay, schema, chunk, n) for n, w in enumerate(loads[:writers])
            ]
            ray.get(started + [reader.read.remote(replay, batch) for reader in loads[writers:]])
            _warm_up(replay, loads, [1] * writers + [WARM_BATCHES] * readers)
        _take(loads)
        _pass(seconds)
        taken = _take(loads)
    finally:
        for load in loads:
            ray.kill(load)
    return {"written": _summary(taken[:writers]), "sampled": _summary(taken[writers:])}


def _take(loads: list[Any]) -> list[tuple[Tally, float]]:
    import ray

    return ray.get([load.take.remote() for load in loads])


def _warm_up(replay: "rb.Handle", loads: list[Any], calls: list[int]) -> None:
    """Waits until rows are stored and each process has finished its calls, or nothing moves."""
    import ray

    seen, deadline = None, 0.0
    while True:
        taken = zip(calls, _take(loads), strict=True)
        calls = [max(left - tally.buckets.total(), 0) for left, (tally, _) in taken]
        stats = ray.get(replay.stats())
        if stats.stored and not any(calls):  # not its size, since readers may keep a queue empty
            return
        if (stats.size, calls) != seen:
            seen, deadline = (stats.size, calls), time.monotonic() + STALL_SECONDS
        if time.monotonic() > deadline:
            raise rb.NotReady(
                f"{sum(map(bool, calls))} of the processes finished no call in {STALL_SECONDS} s, "
                f"with {stats.size:,} rows stored. "
                f"Can the buffer hold a whole --batch and a whole --chunk?"
            )
        time.sleep(0.1)


def _pass(seconds: float) -> None:
    screen, start = display.console(stderr=True), time.monotonic()
    columns = "Measuring", BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task("", total=seconds)
        while (passed := time.monotonic() - start) < seconds:
            bar.update(task, completed=passed)
            time.sleep(min(0.1, seconds - passed))


def _summary(taken: list[tuple[Tally, float]]) -> dict[str, Any]:
    together = Tally()
    for tally, _ in taken:
        together.buckets += tally.buckets
    return {
        "processes": len(taken),
        "rate": sum(tally.rows / seconds for tally, seconds in taken),
        "calls": together.buckets.total(),
        "latency_seconds": {f"p{each}": together.percentile(each) for each in PERCENTILES},
    }


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.3f} ms"
