"""The commands for other tools' files: import and export."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import raybuffer as rb
from raybuffer.cli.cluster import address_option, join_to_find
from raybuffer.cli.display import counted, plain

quiet_option = click.option("--quiet", is_flag=True, help="Show no progress bar.")


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    names: dict[str, str] = {}
    for pair in given:
        field, _equals, array = pair.partition("=")
        if not (field and array):
            raise click.BadParameter(f"must be FIELD=NAME, as in obs=pixels, not {pair!r}.")
        if names.setdefault(field, array) != array:
            raise click.BadParameter(f"gives {field!r} twice.")
    return names


@click.command("import")
@click.argument("source")
@click.argument("directory", metavar="DIR")
@click.option(
    "--config",
    metavar="CONFIG",
    help="Describes the checkpoint's buffer. With disk storage, the dataset may exceed memory.  "
    "[default: one that just fits the rows, or the one that was exported]",
)
@click.option(
    "--map",
    "names",
    metavar="FIELD=NAME",
    multiple=True,
    callback=_pairs,
    help="Fill this field from this array or group. Repeatable.",
)
@click.option(
    "--skip", metavar="NAME", multiple=True, help="Leave out this array or field. Repeatable."
)
@click.option(
    "--extra", "extras", metavar="NAME", multiple=True, help="Also keep this field. Repeatable."
)
@click.option(
    "--layout", metavar="NAME", help="How the files are laid out.  [default: told by their names]"
)
@click.option(
    "--max-episode-steps",
    type=click.IntRange(1),
    metavar="N",
    help="Where episodes are truncated, for a file without timeouts.",
)
@quiet_option
def import_(source: str, directory: str, config: str | None, quiet: bool, **options: Any) -> None:
    """Turn an offline dataset into a checkpoint.

    SOURCE is an .npz, HDF5 or Parquet file, a folder of them, or a Minari dataset (its directory,
    or the id of one on this machine). `raybuffer serve CONFIG --restore DIR` then serves it.
    """
    spec = None if config is None else rb.load_config(config).spec
    from raybuffer.integrations.offline import import_dataset

    with _telling():
        rows = import_dataset(source, directory, progress=not quiet, spec=spec, **options)
    click.echo(f"Imported {counted(rows, 'row')} into {plain(directory)}.")


@click.command()
@click.argument("source", metavar="NAME|DIR")
@click.argument("file")
@quiet_option
@address_option
def export(source: str, file: str, quiet: bool, address: str | None) -> None:
    """Write a buffer or a checkpoint to one file.

    NAME is a served buffer, and DIR a checkpoint. FILE ends in .npz, .h5, .hdf5 or .parquet, and
    is replaced if it exists. `raybuffer import` reads it back.
    """
    from raybuffer.integrations.offline import export_dataset
    from raybuffer.integrations.offline._export import format_for, means_checkpoint

    format_for(Path(file))
    if not means_checkpoint(source):
        join_to_find(source, address)
    with _telling():
        rows = export_dataset(source, file, progress=not quiet)
    click.echo(f"Exported {counted(rows, 'row')} to {plain(file)}.")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(plain(record.getMessage()), err=True)


@contextlib.contextmanager
def _telling() -> Iterator[None]:
    """Shows warnings and notes as plain lines, without the place in the code that they are from."""
    logger, handler = logging.getLogger("raybuffer"), _Notes(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = lambda text, *_, **__: click.echo(
                f"Warning: {plain(text)}", err=True
            )
            yield
    finally:
        logger.removeHandler(handler)
