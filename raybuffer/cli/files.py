"""The commands that describe a file: plan and inspect."""

import dataclasses
from datetime import datetime, timezone

import click
from rich.table import Table

import raybuffer as rb
from raybuffer.cli import display
from raybuffer.cli.display import json_option, working
from raybuffer.core.field import flatten, label
from raybuffer.core.memory.machine import size_text
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.spec import spec_to_json
from raybuffer.core.views.passed_flags import warn_of_passed_flags


@click.command()
@click.argument("config")
@json_option
def plan(config: str, as_json: bool) -> None:
    """Check a config, and show what it will need.

    Starts nothing. The sizes are those of one copy of the full buffer.
    """
    loaded = rb.load_config(config)
    spec, placement = loaded.spec, loaded.placement
    warn_of_passed_flags(spec)
    needs = None if spec.schema is None else rb.footprint(spec)
    if as_json:
        sizes = dataclasses.asdict(needs) if needs else None
        facts = {"name": loaded.name, "shards": placement.shards, "bytes": sizes}
        display.show_json(facts | {"replicas": placement.replicas, "nodes": placement.least_nodes})
        return
    on_disk = isinstance(spec.storage, rb.Disk)
    place = "disk" if on_disk else "memory" if spec.storage == "cpu" else "GPU memory"
    amounts = {"CPU": placement.cpus, "GPU": placement.gpus, **(placement.resources or {})}
    each = [f"{amount:g} {resource}" for resource, amount in amounts.items() if amount]
    total = str(needs or "not known: the config has no schema")
    if needs and spec.schema:
        each.insert(0, f"{size_text(needs.expected / placement.shards)} of {place}")
        if any(column.axes for column in layout_of(spec.schema).columns):
            bound = f"up to {size_text(needs.most)} in all" if needs.most else "without bound"
            total = f"{size_text(needs.expected)} and the fields whose size varies, {bound}"
    rows = [
        *_described(spec),
        (place, total),
        ("shards", f"{placement.shards} ({placement.strategy})"),
        ("each shard", ", ".join(each) or "reserves nothing that is known yet"),
    ]
    if placement.replicas > 1:
        rows += _replicas(loaded, "disk" if on_disk else "memory")
    display.show(display.table(rows), *_fields(spec))


def _replicas(config: "rb.Config", place: str) -> list[tuple[str, object]]:
    spec, placement = config.spec, config.placement
    more = f"as much {place} again"
    if isinstance(spec.storage, str) and spec.storage != "cpu":
        more = "as much again in host memory, which both of a shard's nodes reserve"
    elif spec.schema is not None and (needs := rb.footprint(spec)).least == needs.most:
        more += f", {size_text(placement.replicas * needs.least)} in all"
    return [
        ("replicas", f"{placement.replicas} copies of each shard: {more}"),
        ("nodes", f"at least {placement.least_nodes}, each with what a shard reserves"),
    ]


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--verify", is_flag=True, help="Also read every row, and check the checksums.")
@json_option
def inspect(directory: str, verify: bool, as_json: bool) -> None:
    """Describe a checkpoint.

    DIR is a checkpoint, or a directory of periodic ones, of which the newest is described.
    """
    from raybuffer.core.checkpoint.manifest import read_manifest
    from raybuffer.core.checkpoint.segments import read_chunks

    manifest = read_manifest(directory)
    if verify and manifest.spec.schema:
        layout = layout_of(manifest.spec.schema)
        with working(f"Reading {size_text(manifest.bytes)}"):
            for index, shard in enumerate(manifest.shards):
                for _ in read_chunks(manifest, index, layout, shard.rows):
                    pass  # reading a chunk checks it
    facts = {
        "path": str(manifest.path),
        "created": datetime.fromtimestamp(manifest.created, timezone.utc).isoformat(
            timespec="seconds"
        ),
        "version": manifest.version,
        "rows": manifest.rows,
        "bytes": manifest.bytes,
        "shards": len(manifest.shards),
        "verified": verify,
    }
    if as_json:
        display.show_json(facts | {"spec": spec_to_json(manifest.spec)})
        return
    facts |= {"bytes": size_text(manifest.bytes), "verified": "yes" if verify else "manifest only"}
    rows = [*facts.items(), *_described(manifest.spec)]
    display.show(display.table(rows), *_fields(manifest.spec))


def _described(spec: rb.Spec) -> list[tuple[str, object]]:
    return [(name, getattr(spec, name)) for name in ("capacity", "view", "sampler", "limit")]


def _fields(spec: rb.Spec) -> list[Table]:
    if spec.schema is None:
        return []
    rows = [
        (label(key), list(field.shape), field.dtype.name, _options(field))
        for key, field in flatten(spec.schema).items()
    ]
    return [display.table(rows, ("FIELD", "SHAPE", "DTYPE", ""))]


def _options(field: rb.Field) -> str:
    names = (each.name for each in dataclasses.fields(field) if each.kw_only)
    return " ".join(f"{name}={value}" for name in names if (value := getattr(field, name)))
