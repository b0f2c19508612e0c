"""Joins a running Ray cluster, or says why not. Left to itself, Ray would retry for minutes."""

import logging
import re
import socket

import click
import psutil

from raybuffer.cli.display import plain

CONNECT_SECONDS = 5

address_option = click.option(
    "--address",
    metavar="HOST:PORT",
    envvar="RAY_ADDRESS",
    help="The cluster's head.  [default: RAY_ADDRESS, or else the cluster on this machine]",
)

_NO_CLUSTER = """\
No Ray cluster is running on this machine. A named buffer lives in one, so that it can outlast
the command that serves it. Start one with:

  ray get-auth-token --generate
  ray start --head

or run this command on a node of your cluster."""


def join(address: str | None) -> None:
    import ray

    if ray.is_initialized():
        return
    address = None if address == "auto" else address
    if address:
        _knock(address)
    if not _is_a_node():
        elsewhere = (
            f"The cluster at {address} answers, but this machine is not one of its nodes. Run the "
            f"command on one, or join this machine first: ray start --address={address}"
        )
        raise click.ClickException(elsewhere if address else _NO_CLUSTER)
    try:
        ray.init(address=address or "auto", logging_level=logging.ERROR, log_to_driver=False)
    except (ray.exceptions.AuthenticationError, ConnectionError, RuntimeError) as error:
        raise click.ClickException(f"Cannot join the Ray cluster: {error}") from None


def join_to_find(name: str, address: str | None) -> None:
    """For an argument that could have been a checkpoint, and is not."""
    try:
        join(address)
    except click.UsageError:
        raise
    except click.ClickException as error:
        raise click.ClickException(
            f'"{plain(name)}" is no checkpoint, so it is taken as a name. {error.message}'
        ) from None


def _knock(address: str) -> None:
    parts = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if not parts or int(parts[2]) > 65_535:
        raise click.BadParameter(f"must be HOST:PORT, not {address!r}.", param_hint="--address")
    try:
        socket.create_connection((parts[1], int(parts[2])), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"No Ray cluster answers at {address}: {error}.") from None


def _is_a_node() -> bool:
    processes = psutil.process_iter(["name", "status"])
    return any(
        each.info["name"] in ("raylet", "raylet.exe")
        and each.info["status"] != psutil.STATUS_ZOMBIE
        for each in processes
    )
