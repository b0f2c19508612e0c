"""From what a caller gives a Buffer or a Handle to checked chunks. `Verbs` builds on this."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from raybuffer.core import checks
from raybuffer.core.errors import SchemaError
from raybuffer.core.field import Schema
from raybuffer.core.ring.budget import check_max_bytes, check_write_load
from raybuffer.core.ring.limit import check_write_size
from raybuffer.core.rows.checking import left_out, many_values
from raybuffer.core.rows.chunk import CUT, ENDED, Chunk, mark_firsts
from raybuffer.core.rows.converting import to_priorities
from raybuffer.core.rows.encoding import encode
from raybuffer.core.rows.gpu_values import on_host
from raybuffer.core.rows.groups import has_no_rows
from raybuffer.core.rows.inferring import infer_schema
from raybuffer.core.rows.layout import Layout, layout_of
from raybuffer.core.rows.unfilled import mark_unfilled
from raybuffer.core.spec import Spec, with_layout
from raybuffer.core.views.passed_flags import warn_of_passed_flags
from raybuffer.core.write.lanes import stream_name
from raybuffer.core.write.overlap import OverlapCheck
from raybuffer.core.write.revising import revision

Checked = TypeVar("Checked")
Undo = Callable[[], None]

_ONE_PIECE = np.zeros(1, np.int64)  # the stream of a store that names none; it is cut each time
_AFTER_A_CUT = np.full(1, CUT, np.uint8)


class Storing(ABC):
    _spec: Spec
    _layout: Layout | None
    _midway: set[int]  # the named streams that are in the middle of an episode
    _shards = 1
    _stream_salt = b""
    _is_on_gpu = False  # whether its rows are on a GPU, in this process

    def _store(
        self, rows: Any, priorities: Any, stream: Any, timeout: float | None, want_ids: bool
    ) -> Any:
        if (chunk := self._chunk(rows, priorities, stream)) is None:
            return self._at_once(np.empty(0, np.int64) if want_ids else None)
        if stream is None:
            mark_firsts(chunk.flags, chunk.lanes, _AFTER_A_CUT.copy())
            return self._write(chunk, timeout, want_ids)
        before = 0 if (key := chunk.keys.item()) in self._midway else CUT
        mark_firsts(chunk.flags, chunk.lanes, after := np.array([before], np.uint8))
        self._note_last_flags(key, after.item())
        self._latest_stores[key] = after
        return self._write(chunk, timeout, want_ids, partial(self._take_back, key, before, after))

    def _take_back(self, key: int, before: int, after: np.ndarray) -> None:
        """The caller may well repeat a store that failed, unless it has already gone on."""
        if self._latest_stores.get(key) is after:
            self._note_last_flags(key, before)

    @cached_property
    def _latest_stores(self) -> WeakValueDictionary[int, np.ndarray]:
        """The flags that each named stream's latest store left, for as long as that may fail."""
        return WeakValueDictionary()

    def _note_last_flags(self, key: int, flags: int) -> None:
        (self._midway.discard if flags & (ENDED | CUT) else self._midway.add)(key)

    def _revision(self, ids: Any, values: Any) -> Chunk:
        """Checks the arguments of `update`, and changes nothing."""
        if self._layout is None:
            self._current_spec()
        if self._layout is None:
            raise SchemaError("The buffer has no fields yet, so there is none to update.")
        chunk = revision(self._layout, ids, values, self._encode)
        check_max_bytes(self._spec, self._shards, self._layout, chunk.rows.refs)
        return chunk

    def _declare(self, schema: Schema) -> None:
        """Offers a schema, which the buffer takes if it has none yet."""
        if self._current_spec().schema is None:
            warn_of_passed_flags(with_layout(self._spec, layout_of(schema)))
            self._agree(layout_of(schema))

    @abstractmethod
    def _current_spec(self) -> Spec:
        """Brings `_spec` and `_layout` up to date."""

    @abstractmethod
    def _agree(self, layout: Layout) -> None:
        """Takes this layout, unless another writer was first with its own."""

    @abstractmethod
    def _count_refusal(self) -> None: ...

    @abstractmethod
    def _write(
        self, chunk: Chunk, timeout: float | None, want_ids: bool, undo: Undo = lambda: None
    ) -> Any:
        """Calls `undo` if the write fails, now or later."""

    @abstractmethod
    def _at_once(self, ids: np.ndarray | None) -> Any:
        """The result of a write that needed no ring."""

    def _fit(
        self, rows: Any, leading: tuple[int, ...], check: Callable[[Layout], Checked]
    ) -> tuple[Layout, Checked] | None:
        """Runs a check of the rows against the layout. The first rows to pass set the schema.

        `leading` has the sizes of the axes that count rows, with -1 for any. None means that there
        are no rows, in a form such as `[]`, which does not show what a row would be.
        """
        count = leading[0] if leading else 1
        if (known := self._layout) is not None:
            try:
                return known, check(known)
            except SchemaError:
                if count < 0 and has_no_rows(rows):
                    return None
                self._current_spec()  # another copy of a handle may have reset the buffer
                if self._layout is known:
                    raise
        elif count < 0 and has_no_rows(rows):
            return None
        else:
            self._current_spec()
        if self._layout is None:
            schema = infer_schema(rows, len(leading), self._spec.view.sums, max(count, 0) or None)
            spec = with_layout(self._spec, inferred := layout_of(schema))
            checked = check(inferred)
            warn_of_passed_flags(spec)
            self._agree(inferred)
            if self._layout is inferred:
                return inferred, checked
        assert self._layout is not None
        return self._layout, check(self._layout)

    def _chunk(self, rows: Any, priorities: Any, stream: Any) -> Chunk | None:
        keys = _ONE_PIECE if stream is None else self._stream_key(stream)

        def check(layout: Layout) -> Chunk:
            (n,), values = many_values(layout, rows, 1, keep_tensors=True)
            check_write_size(self._spec, self._shards, n)
            given = None if priorities is None else to_priorities(priorities, (n,))
            chunk = self._encode(layout, values, keys, np.zeros(n, np.int32))
            chunk.priorities = given
            if layout.mutable:
                mark_unfilled(chunk, left_out(layout, rows), travels=True)
            check_write_load(self._spec, self._shards, chunk)
            return chunk

        if (fitted := self._fit(rows, (-1,), check)) is None:
            return None
        chunk = fitted[1]
        if chunk.priorities is not None and not self._takes_priorities():
            chunk.priorities = None
        self._check_max_bytes(chunk)
        if stream is None and (n := len(chunk)):
            view = self._spec.view
            if view.is_too_short(n, bool(chunk.flags[-1] & ENDED)):
                checks.warn(
                    f"store() got a piece shorter than {view}, and each call is a trajectory of "
                    f"its own. To continue one over calls, use writer() or pass stream=."
                )
            chunk.flags[-1] |= CUT
        self._overlap.look_at(chunk)
        return chunk

    def _encode(
        self, layout: Layout, values: list[Any], keys: np.ndarray, lanes: np.ndarray
    ) -> Chunk:
        """Packs what `many_values` gave. It may yet refuse a value that was on a GPU."""
        return encode(layout, on_host(layout, values), keys, lanes)

    @cached_property
    def _overlap(self) -> OverlapCheck:
        return OverlapCheck()

    def _check_max_bytes(self, chunk: Chunk) -> None:
        try:
            check_max_bytes(self._spec, self._shards, chunk.layout, chunk.rows.refs)
        except SchemaError:
            self._count_refusal()
            raise

    def _stream_key(self, stream: Any) -> np.ndarray:
        """Named streams have negative keys, and writers' streams positive ones."""
        name = repr(stream_name(stream)).encode()
        digest = hashlib.blake2b(name, digest_size=8, salt=self._stream_salt).digest()
        return np.array([-1 - (int.from_bytes(digest, "little") >> 1)])

    def _takes_priorities(self) -> bool:
        if self._spec.sampler.uses_priorities:
            return True
        checks.warn(
            f"Priorities have no effect under {self._spec.sampler}. Use sampler=Prioritized()."
        )
        return False
