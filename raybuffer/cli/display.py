"""Tables and spinners. Results go to standard output, and progress to standard error."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def console(stderr: bool = False) -> Console:
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = 10_000  # a pipe gets each row on one line
    return screen


def plain(value: Any) -> str:
    """Text in which no character can steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> Table:
    cells = [[Text(f"{v:,}" if type(v) is int else plain(v)) for v in row] for row in rows]
    names = header or [""] * len(cells[0])
    columns = [Column(name, overflow="fold") for name in names]
    result = Table(*columns, box=None, show_header=bool(header), pad_edge=False)
    for row in cells:
        result.add_row(*row)
    return result


def show(*tables: Table) -> None:
    screen = console()
    for index, each in enumerate(tables):
        if index:
            screen.line()
        screen.print(each)


def show_json(value: Any) -> None:
    click.echo(json.dumps(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


@contextlib.contextmanager
def working(task: str) -> Iterator[None]:
    """Says what is being waited for: with a spinner on a terminal, and as a line in a log."""
    screen = console(stderr=True)
    if not screen.is_terminal:
        screen.print(f"{plain(task)}...")
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=screen, transient=True) as progress:
        progress.add_task(plain(task), total=None)
        yield
