"""The commands for named buffers on a cluster: serve, ls, stats, save and stop."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Group
from rich.live import Live
from rich.table import Table

import raybuffer as rb
from raybuffer.cli import display
from raybuffer.cli.cluster import address_option, join
from raybuffer.cli.display import counted, json_option, plain, working
from raybuffer.core import checks
from raybuffer.core.memory.machine import size_text
from raybuffer.core.stats import ConsumerStats

ANSWER_SECONDS = 30


@click.command()
@click.argument("config")
@click.option("--name", help="The buffer's name.  [default: the config's, or else the file's]")
@click.option("--restore", metavar="DIR", help="Start from this checkpoint.")
@click.option(
    "--timeout",
    default=60.0,
    metavar="SECONDS",
    show_default=True,
    help="How long to wait for the cluster to have room.",
)
@address_option
def serve(
    config: str, name: str | None, restore: str | None, timeout: float, address: str | None
) -> None:
    """Start a buffer on a running cluster.

    Returns once the buffer that the YAML file CONFIG describes is up. It stays up until
    `raybuffer stop`, and any job on the cluster finds it with `raybuffer.connect(NAME)`.
    """
    loaded = rb.load_config(config)
    if name is None:
        name = loaded.name or Path(config).stem
    join(address)
    with working(f'Starting "{name}"'):
        replay = rb.serve(
            loaded.spec,
            loaded.placement,
            name=name,
            detached=True,
            restore=restore or _saved_rows(loaded),
            checkpoints=loaded.checkpoints,
            timeout=timeout,
        )
        now = _ask(replay)
    homes = {node for shard in now.shards for node in (shard.node_id, shard.replica_node_id)}
    replicas = loaded.placement.replicas
    copies = f" of {replicas} copies" if replicas > 1 else ""
    click.echo(
        f'Serving "{plain(name)}": {now.size:,} of {now.capacity:,} rows, '
        f"in {counted(len(now.shards), 'shard')}{copies} on {counted(len(homes - {None}), 'node')}."
    )


@click.command()
@json_option
@address_option
def ls(as_json: bool, address: str | None) -> None:
    """List the cluster's named buffers."""
    join(address)
    from raybuffer.service.cluster.launch import names

    found: dict[str, tuple[rb.Stats, int] | None] = dict.fromkeys(sorted(names()))
    for name in found:
        # One that is stopping, or has lost a node, must not hide the others.
        with contextlib.suppress(rb.Error):
            replay = rb.connect(name)
            found[name] = _ask(replay, seconds=5), replay.placement.replicas
    if as_json:
        display.show_json(
            [_as_data(name, *each) if each else {"name": name} for name, each in found.items()]
        )
    elif found:
        rows = [
            _listed(name, *each) if each else (name, "not answering", "", "", "", "")
            for name, each in found.items()
        ]
        header = "NAME", "ROWS", "CAPACITY", "BYTES", "SHARDS", "REPLICAS"
        display.show(display.table(rows, header))
    else:
        click.echo("The cluster has no named buffers.", err=True)


@click.command()
@click.argument("name")
@click.option("--watch", is_flag=True, help="Keep refreshing, until Ctrl-C.")
@click.option(
    "--every", default=1.0, metavar="SECONDS", show_default=True, help="The pace of --watch."
)
@json_option
@address_option
def stats(name: str, watch: bool, every: float, as_json: bool, address: str | None) -> None:
    """Show a buffer's size, rates, waits, consumers and shards.

    With both --watch and --json, prints one JSON object a line.
    """
    checks.real("--every", every, 0.01, 86_400)
    join(address)
    replay = rb.connect(name)
    readings = _readings(replay, every) if watch else [_ask(replay)]
    screen, replicas = display.console(), replay.placement.replicas
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            for now in readings:
                display.show_json(_as_data(name, now, replicas))
        elif watch and screen.is_terminal:
            with Live(console=screen, auto_refresh=False) as live:
                for now in readings:
                    live.update(_tables(name, now, replicas), refresh=True)
        else:
            for now in readings:
                screen.print(_tables(name, now, replicas))


@click.command()
@click.argument("name")
@click.argument("directory", metavar="DIR")
@address_option
def save(name: str, directory: str, address: str | None) -> None:
    """Write a checkpoint of a buffer.

    Every node that holds a shard must be able to reach DIR. An older checkpoint there is replaced;
    anything else there is an error.
    """
    directory = checks.absolute("DIR", directory)
    join(address)
    import ray

    replay = rb.connect(name)
    with working(f'Saving "{name}"'):
        ray.get(replay.save(directory))
    click.echo(f'Saved "{plain(name)}" in {plain(directory)}.')


@click.command()
@click.argument("name")
@address_option
def stop(name: str, address: str | None) -> None:
    """Stop a buffer and free all that it holds.

    Its rows are gone, unless they were saved.
    """
    join(address)
    from raybuffer.service.cluster import launch

    launch.stop(name)
    click.echo(f'Stopped "{plain(name)}".')


def _saved_rows(config: "rb.Config") -> str | None:
    """A config that restores from its own checkpoints has none on its first start."""
    from raybuffer.core.checkpoint.manifest import series

    if config.restore and config.checkpoints:
        own = checks.absolute("directory", config.checkpoints.directory)
        if checks.absolute("restore", config.restore) == own and not series(Path(own)):
            click.echo(f"{plain(own)} has no checkpoint yet, so the buffer starts empty.", err=True)
            return None
    return config.restore


def _ask(replay: "rb.Handle", seconds: float = ANSWER_SECONDS) -> rb.Stats:
    import ray

    try:
        return ray.get(replay.stats(), timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise rb.NotReady(
            f'"{replay.name}" did not answer in {seconds} s. Has one of its nodes died?'
        ) from None
    except ray.exceptions.RayActorError:
        raise rb.Error(f'"{replay.name}" has been stopped.') from None


def _readings(replay: "rb.Handle", every: float) -> Iterator[rb.Stats]:
    while True:
        yield _ask(replay)
        time.sleep(every)


def _listed(name: str, now: rb.Stats, replicas: int) -> tuple[Any, ...]:
    fewest = min(shard.replicas for shard in now.shards)
    copies = str(replicas) if fewest == replicas else f"{fewest} of {replicas}"
    return name, now.size, now.capacity, size_text(now.bytes), len(now.shards), copies


def _as_data(name: str, now: rb.Stats, replicas: int) -> dict[str, Any]:
    return {
        "name": name,
        **dataclasses.asdict(now),
        "restarts": now.restarts,
        "notices": now.notices,
        "replicas": replicas,  # as asked for; each shard says how many it has
    }


def _tables(name: str, now: rb.Stats, replicas: int) -> Group:
    totals = [
        ("name", name),
        ("rows", f"{now.size:,} of {now.capacity:,} ({now.size / now.capacity:.0%})"),
        ("drawable", now.drawable),
        *[("incomplete groups", now.incomplete)] * bool(now.incomplete),
        ("bytes", size_text(now.bytes)),
        ("stored", f"{now.stored:,} ({now.insert_rate:,.0f} a second)"),
        ("sampled", f"{now.sampled:,} ({now.sample_rate:,.0f} a second)"),
        ("writers waited", f"{now.write_wait_seconds:,.1f} s"),
        ("readers waited", f"{now.read_wait_seconds:,.1f} s"),
        ("age of samples", f"{now.sample_age_seconds:,.1f} s"),
        ("expired", now.expired),
        ("stale updates", now.stale_updates),
        ("rejected writes", now.rejected_writes),
    ]
    notices = [f"\n{plain(notice)}" for notice in now.notices]
    return Group(display.table(totals), "", *_consumers(now), _shards(now, replicas), *notices)


def _shards(now: rb.Stats, replicas: int) -> Table:
    header = ["SHARD", "ROWS", "NODE", "PID", "RESTARTS"]
    rows = [
        [index, shard.size, _short(shard.node_id), str(shard.pid or "down"), shard.restarts]
        for index, shard in enumerate(now.shards)
    ]
    if replicas > 1:
        header += ["REPLICAS", "REPLICA NODE"]
        for row, shard in zip(rows, now.shards, strict=True):
            row += [f"{shard.replicas} of {replicas}", _short(shard.replica_node_id)]
    return display.table(rows, header)


def _short(node_id: str | None) -> str:
    return (node_id or "")[:12]


def _consumers(now: rb.Stats) -> list[Any]:
    rows = [(name, *dataclasses.astuple(own)) for name, own in now.consumers.items()]
    header = "CONSUMER", *(field.name.upper() for field in dataclasses.fields(ConsumerStats))
    return [display.table(rows, header), ""] if rows else []
