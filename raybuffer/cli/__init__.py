"""The `raybuffer` command. Each subcommand loads Ray and torch only if it needs them."""

import io
import sys
from collections.abc import Sequence
from typing import Any

import click

from raybuffer.cli import bench, datasets, describing, files, served
from raybuffer.core.errors import Error


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as after `| head`
        except (Error, OSError) as error:
            # An error that came through Ray prints as the remote traceback; its cause does not.
            raise click.ClickException(str(getattr(error, "cause", error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raybuffer")
def commands() -> None:
    """Replay buffers for reinforcement learning, served on Ray.

    \b
    From a config to a running buffer:
      raybuffer plan configs/dqn.yaml
      raybuffer serve configs/dqn.yaml
      raybuffer stats dqn --watch
    """


for _command in (
    served.serve,
    served.ls,
    served.stats,
    served.save,
    served.stop,
    files.plan,
    files.inspect,
    describing.describe,
    datasets.import_,
    datasets.export,
    bench.bench,
):
    commands.add_command(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 1 on a failure, and 2 if the command line itself is wrong."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    commands.main(arguments, prog_name="raybuffer")
