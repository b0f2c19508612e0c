"""What every adapter needs: its library, and a buffer to work on."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import raybuffer as rb
from raybuffer.core.checks import shown
from raybuffer.core.verbs import Verbs

AGENT = ("agent",)  # the field that says whose step a row is, where there are several agents


class MissingExtra(rb.Error, ImportError):
    """An adapter's library is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import inside the block into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f'This needs the "{extra}" extra ({error}). '
            f'In a clone of raybuffer, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def open_buffer(
    buffer: rb.Buffer | rb.Handle | rb.Spec | str | None, default: rb.Spec | None = None
) -> rb.Buffer | rb.Handle:
    """The buffer that an adapter's `buffer` argument means.

    A `Buffer` or `Handle` is itself, and a string names a served buffer. An adapter that can make
    its own passes `default`: then None is a new `Buffer` of that spec, and a `Spec` is a new
    `Buffer` that takes the default's schema if it has none.
    """
    if isinstance(buffer, str):
        return rb.connect(buffer)
    if default is not None and buffer is None:
        return rb.Buffer(default)
    if default is not None and isinstance(buffer, rb.Spec):
        return rb.Buffer(dataclasses.replace(buffer, schema=buffer.schema or default.schema))
    if isinstance(buffer, Verbs):  # naming Handle here would load Ray for a Buffer too
        return buffer
    raise rb.ConfigError(
        f"buffer must be a Buffer, a Handle or the name of a served buffer, not {shown(buffer)}."
    )
