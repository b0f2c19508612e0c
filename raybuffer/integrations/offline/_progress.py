"""The progress bar of an import or an export."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def progress_bar(is_shown: bool) -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=Console(stderr=True), disable=not is_shown)
