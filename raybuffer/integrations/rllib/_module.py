"""One module's rows: the buffer that holds them, and the last batch drawn from it."""

from __future__ import annotations

import dataclasses
import logging
import tempfile
from typing import Any

import raybuffer as rb
from raybuffer.core.checkpoint.manifest import read_manifest
from raybuffer.core.spec import View
from raybuffer.core.verbs import resolve
from raybuffer.integrations.rllib import _nstep
from raybuffer.integrations.rllib._episodes import EpisodeWriter

logger = logging.getLogger(__name__)


class ModuleBuffer:
    """A buffer that was given, and so may have other users."""

    def __init__(self, buffer: rb.Buffer | rb.Handle, timeout: float | None) -> None:
        self.writer, self._timeout = EpisodeWriter(buffer, timeout), timeout
        self.last_ids: Any = None
        self._has_begun = False

    @property
    def buffer(self) -> rb.Buffer | rb.Handle:
        return self.writer.buffer

    def stats(self) -> rb.Stats:
        return resolve(self.buffer.stats())

    def has_begun(self) -> bool:
        """Whether it has had a transition to give. A service is asked only until it has."""
        self._has_begun = self._has_begun or self.stats().drawable > 0
        return self._has_begun

    def view_for(self, steps: range, gamma: float) -> View:
        return _nstep.view_to_ask(self.buffer.spec, steps, gamma)

    def draw(self, size: int, beta: float | None, view: View) -> rb.Batch:
        batch = resolve(self.buffer.sample(size, beta=beta, view=view, timeout=self._timeout))
        self.last_ids = batch.ids
        return batch

    def save(self, path: str) -> None:
        resolve(self.buffer.save(path))

    def restore(self, path: str) -> None:
        self._load(path)
        self._start_again()

    def get_state(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            rows = rb.Buffer.load(folder)
        return {"rows": rows, "dicts": set(self.writer.dicts), "agents": dict(self.writer.agents)}

    def set_state(self, state: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            state["rows"].save(folder)
            self.restore(folder)
        self.writer.dicts.update(state.get("dicts", ()))
        self.writer.agents.update(state.get("agents", ()))

    def forget(self) -> None:
        """Goes back to a checkpoint from before its module had rows."""
        self._start_again()

    def close(self) -> None:
        pass

    def _start_again(self) -> None:
        self.writer = EpisodeWriter(self.buffer, self._timeout)  # saved episodes do not go on
        self.last_ids, self._has_begun = None, False

    def _load(self, path: str) -> None:
        if _may_take(self.buffer, read_manifest(path).spec):
            resolve(self.buffer._restore(path))
        else:
            logger.warning(
                "The given buffer keeps its rows, because it is not empty or has another spec than "
                "the checkpoint's. To load those, serve it with restore=%r.",
                path,
            )


class OwnBuffer(ModuleBuffer):
    """A buffer of the adapter's own making: in this process, or served if it has a placement."""

    def __init__(self, spec: rb.Spec, placement: rb.Placement | None, timeout: float | None):
        self._placement = placement
        buffer = rb.Buffer(spec) if placement is None else rb.serve(spec, placement)
        super().__init__(buffer, timeout)

    def view_for(self, steps: range, gamma: float) -> View:
        """If it must, it changes to a view that serves any n up to the largest, and any gamma."""
        if not _nstep.serves(view := self.buffer.spec.view, steps, gamma):
            with tempfile.TemporaryDirectory() as folder:
                self.save(folder)
                self._reopen(folder, rb.Window(max(steps[-1], view.span), pad=True))
        return self.buffer.spec.view

    def forget(self) -> None:
        resolve(self.buffer.clear())
        super().forget()

    def close(self) -> None:
        if self._placement is not None:
            self.buffer.shutdown()  # type: ignore[union-attr]

    def _load(self, path: str) -> None:
        self._reopen(path, self.buffer.spec.view)

    def _reopen(self, path: str, view: View) -> None:
        """Replaces the buffer with a checkpoint's rows. If that fails, the old one stays."""
        spec = dataclasses.replace(self.buffer.spec, view=view)
        opened: rb.Buffer | rb.Handle
        if self._placement is None:
            opened = rb.Buffer.load(path, **vars(spec))
        else:
            opened = rb.serve(spec, self._placement, restore=path)
        self.close()
        self.writer.buffer, self._has_begun = opened, False


def _may_take(buffer: rb.Buffer | rb.Handle, saved: rb.Spec) -> bool:
    """Whether restoring would cost the others who use a buffer neither rows nor their spec."""
    spec = buffer.spec
    spec = dataclasses.replace(spec, schema=spec.schema or saved.schema, storage=saved.storage)
    return spec == saved and not len(buffer)
