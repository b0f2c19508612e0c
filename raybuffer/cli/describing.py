"""The command that shows what a buffer's rows hold: describe."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np
from rich.table import Table

import raybuffer as rb
from raybuffer.cli import display
from raybuffer.cli.cluster import address_option, join_to_find
from raybuffer.cli.display import counted, json_option, plain, working
from raybuffer.core import checks

if TYPE_CHECKING:
    from raybuffer.core.describing.description import Description, FieldDescription
    from raybuffer.core.rows.chunk import Chunk

FRAMES = 8
PICTURES = (".png", ".svg", ".pdf")
_FIGURES = ("min", "max", "mean", "std")
_COUNTS = ("nans", "infinities", "unfilled")


def _picture_file(_: click.Context, __: click.Parameter, given: str | None) -> Path | None:
    if given is None:
        return None
    path = Path(checks.absolute("--plot", given))
    if path.suffix.lower() not in PICTURES or path.is_dir():
        raise click.BadParameter(f"must be a file whose name ends in {', '.join(PICTURES)}.")
    if not path.parent.is_dir():
        raise click.BadParameter(f"the directory {plain(path.parent)} does not exist.")
    return path


@click.command()
@click.argument("source", metavar="NAME|DIR")
@click.option(
    "--plot",
    metavar="FILE",
    callback=_picture_file,
    help="Also draw it, with a few frames of each image field, in a .png, .svg or .pdf file.",
)
@json_option
@address_option
def describe(source: str, plot: Path | None, as_json: bool, address: str | None) -> None:
    """Show the values that a buffer holds.

    Gives each field's range and NaNs, the episodes' returns and lengths, and the priorities'
    quantiles. NAME is a served buffer, and DIR a checkpoint or a directory of periodic ones.
    """
    from raybuffer.integrations._common import needs_extra
    from raybuffer.integrations.offline._export import means_checkpoint

    if plot:
        with needs_extra("plot"):
            from raybuffer.cli.plotting import draw
    frames = FRAMES if plot else 0
    if means_checkpoint(source):
        found, rows = _saved(source, frames)
    else:
        join_to_find(source, address)
        found, rows = _served(source, frames)
    if as_json:
        display.show_json(_as_data(found))
    else:
        display.show(*_tables(found))
    if plot:
        draw(source, found, rows, plot)


def _spread(rows: int, count: int) -> np.ndarray:
    return np.linspace(0, rows - 1, min(count, rows)).round().astype(np.int64)


def _saved(directory: str, count: int) -> tuple[Description, list[Chunk]]:
    """Also gives that many rows, evenly spread. One segment is in memory at a time."""
    from raybuffer.core.checkpoint.manifest import read_manifest
    from raybuffer.core.checkpoint.segments import read_chunks
    from raybuffer.core.describing.description import described
    from raybuffer.core.describing.survey import Surveyor
    from raybuffer.core.rows.layout import layout_of

    manifest = read_manifest(checks.absolute("DIR", directory))
    spec, wanted = manifest.spec, _spread(manifest.rows, count)
    if spec.schema is None:
        return described(spec, []), []
    surveys, rows = [], []
    with working(f"Reading {counted(manifest.rows, 'row')}"):
        for index, shard in enumerate(manifest.shards):
            surveyor = Surveyor(spec)
            for chunk in read_chunks(manifest, index, layout_of(spec.schema), shard.rows):
                for _ in surveyor.add(chunk):
                    pass
                rows += [chunk.take(slice(at, at + 1)) for at in wanted if 0 <= at < len(chunk)]
                wanted -= len(chunk)
            surveys.append(surveyor.result())
    return described(spec, surveys), rows


def _served(name: str, count: int) -> tuple[Description, list[Chunk]]:
    import ray

    from raybuffer.core.ring.ids import shards_of

    replay = rb.connect(name)
    try:
        with working(f'Reading "{name}"'):
            found = ray.get(replay.describe())
            ids = ray.get(replay.ids()).numpy() if count else np.empty(0, np.int64)
    except ray.exceptions.RayActorError:
        raise rb.Error(f'"{name}" has been stopped.') from None
    ids = ids[_spread(len(ids), count)]
    starts = zip(shards_of(ids, replay._shards).tolist(), ids.tolist(), strict=True)
    chunks = (replay._scan(shard, start, None, 1).chunk for shard, start in starts)
    return found, [chunk for chunk in chunks if chunk is not None]


def _tables(found: Description) -> list[Table]:
    from raybuffer.core.describing.description import figures_of, number_text

    def cells(figures: dict[str, Any]) -> list[str]:
        return [number_text(figures[name]) if name in figures else "" for name in _FIGURES]

    totals: list[tuple[str, Any]] = [("rows", found.rows)]
    if found.lengths is not None:
        totals.append(("episodes", f"{len(found.lengths):,} whole, {found.partial_episodes:,} not"))
    tables, header = [display.table(totals)], [name.upper() for name in _FIGURES]
    if fields := found.fields:
        counts = [n for n in _COUNTS if n == "nans" or any(getattr(f, n) for f in fields.values())]
        rows = [
            (
                name,
                list(each.field.shape),
                each.field.dtype.name,
                *cells(each.overall()),
                *(getattr(each, count) for count in counts),
            )
            for name, each in fields.items()
        ]
        names = "FIELD", "SHAPE", "DTYPE", *header, *(count.upper() for count in counts)
        tables.append(display.table(rows, names))
    if found.lengths is not None and len(found.lengths):
        rows = [("length", *cells(figures_of(found.lengths)))]
        rows += [(name, *cells(figures_of(each))) for name, each in found.named_returns().items()]
        tables.append(display.table(rows, ("EPISODES", *header)))
    if found.priorities is not None:
        row = "priority", *map(number_text, found.priorities.values())
        tables.append(display.table([row], ("QUANTILE", *(f"{at:.0%}" for at in found.priorities))))
    return [*tables, *(display.table([(notice,)]) for notice in found.notices)]


def _as_data(found: Description) -> dict[str, Any]:
    priorities = {f"{at:g}": value for at, value in (found.priorities or {}).items()}
    return vars(found) | {
        "fields": {str(name): _field_as_data(each) for name, each in found.fields.items()},
        "lengths": _strict(found.lengths),
        "returns": _strict(found.returns),
        "priorities": priorities or None,
    }


def _field_as_data(each: FieldDescription) -> dict[str, Any]:
    figures = {name: _strict(getattr(each, name)) for name in (*_FIGURES, "count", *_COUNTS)}
    return {"shape": each.field.shape, "dtype": each.field.dtype.name, **figures}


def _strict(value: Any) -> Any:
    """JSON has no NaN, no infinity and no complex number."""
    if isinstance(value, np.ndarray):
        is_plain = value.dtype.kind != "c" and np.isfinite(value).all()
        return value.tolist() if is_plain else _strict(value.tolist())
    if isinstance(value, list):
        return [_strict(each) for each in value]
    if isinstance(value, complex):
        return _strict([value.real, value.imag])
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
