"""Writing a checkpoint: arrays into a new folder, and then the manifest that names it."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from raybuffer.core.checkpoint.manifest import (
    DATA_FOLDER,
    FORMAT,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    Counters,
    File,
    Shard,
    manifest_bytes,
    read_file,
)
from raybuffer.core.errors import CheckpointError
from raybuffer.core.memory.table import Table
from raybuffer.core.ring.ring import Ring
from raybuffer.core.spec import Spec, spec_to_json

SEGMENT_BYTES = 8 << 20
_OWN_FILE = re.compile(rf"\d+-(index|(rows|mutable)-\d+)\.safetensors|{re.escape(MANIFEST)}")


class Segment(NamedTuple):
    """A file of consecutive rows. It has no mutable values, so later checkpoints can share it."""

    start: int  # the position of its first row
    path: Path
    file: File


class _Pending(NamedTuple):
    position: int  # of its first row
    rows: slice  # among the snapshot's
    is_linked: bool  # so that only its mutable values are left to write


class Snapshot:
    """One ring's rows as they were at one instant, written out while the ring goes on changing.

    Only the index and the references to mutable values are copied at once. The
    rows follow a segment at a time, oldest first, and a write that would overwrite unsaved rows
    saves those first. An update leaves the old values where they are until then.
    """

    def __init__(self, ring: Ring, folder: Path, earlier: Sequence[Segment] = ()) -> None:
        self._ring, self._folder = ring, folder
        self._counters = Counters(**{k: getattr(ring.state, k) for k in Counters.model_fields})
        self._generator = int(ring.rng[0])
        self._slots = ring.held()
        self._index = {"flags": np.empty(0, np.uint8)}
        self._pending: deque[_Pending] = deque()
        self._mutable: dict[int, File] = {}  # by position
        self._failure: OSError | None = None
        self.segments: list[Segment] = []
        if not len(self._slots):
            return
        table = ring.table
        self._index["flags"] = ring.flags_of(self._slots)
        if ring.spec.sampler.uses_priorities:
            self._index["priorities"] = table.priorities[self._slots]
        if (places := ring.places_of(self._slots)) is not None:
            self._index["places"] = places
        if table.mutables:
            references = table.storage.layout.mutable_references
            self._mutable_refs = table.storage.refs[self._slots[:, None], references]
            table.mutables.keep()
        rows = max(SEGMENT_BYTES * ring.size // ring.nbytes, 1)
        linked = 0 if ring.spec.sampler.takes_rows else self._link(earlier, rows)
        starts = np.arange(linked, len(self._slots), rows)
        positions = table.positions_of(self._slots[starts]).tolist()
        self._pending.extend(
            _Pending(position, slice(start, start + rows), is_linked=False)
            for position, start in zip(positions, starts.tolist(), strict=True)
        )
        table.before_overwrite = self.save_before

    def _link(self, earlier: Sequence[Segment], full: int) -> int:
        """Links the earlier segments that still hold live rows. Gives how many rows they cover."""
        reached = tail = self._ring.state.tail
        for segment in earlier:
            stop = segment.start + segment.file.rows
            if stop <= tail:
                continue
            # A short last segment is written again, or frequent saves would pile up tiny files.
            if segment.start > reached or (
                segment is earlier[-1] and segment.file.rows < full // 8
            ):
                break
            path = self._folder / segment.file.name
            try:
                if segment.path.stat().st_size != segment.file.bytes:
                    break
                os.link(segment.path, path)
            except OSError:
                break
            self.segments.append(segment._replace(path=path))
            if self._ring.table.mutables:
                self._pending.append(_Pending(reached, slice(reached - tail, stop - tail), True))
            reached = stop
        return reached - tail

    def next_job(self) -> Callable[[], None] | None:
        """Copies the next segment's rows. The job that writes them may run in any thread."""
        if not self._pending or self._failure:
            return None
        position, span, is_linked = self._pending.popleft()
        table, slots = self._ring.table, self._slots[span]
        rows = None if is_linked else _immutable_arrays(table, slots)
        values = table.storage.host_blobs(self._mutable_refs[span]) if table.mutables else None

        def write() -> None:
            try:
                if rows is not None:
                    file = self._write(f"rows-{position}", rows, len(slots))
                    self.segments.append(Segment(position, self._folder / file.name, file))
                if values is not None:
                    arrays = {"refs": values[0], "blobs": values[1]}
                    self._mutable[position] = self._write(f"mutable-{position}", arrays, len(slots))
            except OSError as error:  # it is the checkpoint that fails, never a user's write
                self._failure = error

        return write

    def save_before(self, position: float) -> None:
        while self._pending and self._pending[0].position < position and (job := self.next_job()):
            job()

    def release(self) -> None:
        if len(self._slots):
            table = self._ring.table
            table.before_overwrite = None
            if table.mutables:
                table.mutables.let_go()

    def finish(self) -> dict[str, Any]:
        """The shard's entry for the manifest, once every job has run. Safe in any thread."""
        with reporting(self._folder.parent):
            if self._failure:
                raise self._failure
            self.segments.sort(key=lambda segment: segment.start)
            index = self._write("index", self._index, len(self._slots))
            files = [segment.file for segment in self.segments]
            mutable = [file for _, file in sorted(self._mutable.items())]
            for file in (index, *files, *mutable):
                _sync(self._folder / file.name)
        return Shard(
            index=index,
            segments=files,
            mutable=mutable,
            counters=self._counters,
            generator=self._generator,
        ).model_dump()

    def _write(self, stem: str, arrays: dict[str, np.ndarray], rows: int) -> File:
        name, content = f"{self._ring.shard}-{stem}.safetensors", safetensors.numpy.save(arrays)
        path = self._folder / name
        path.unlink(missing_ok=True)  # a repeated call may find a link to another checkpoint's file
        path.write_bytes(content)
        digest = hashlib.sha256(content).hexdigest()
        return File(name=name, bytes=len(content), sha256=digest, rows=rows)


def _immutable_arrays(table: Table, slots: np.ndarray) -> dict[str, np.ndarray]:
    storage, refs = table.storage, table.storage.refs[slots]
    refs[:, storage.layout.mutable_references] = 0
    refs, blobs = storage.host_blobs(refs)
    arrays = {"records": storage.host_records(slots), "refs": refs, "blobs": blobs}
    return arrays | {"ids": table.ids[slots], "streams": table.streams[slots]}


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {error.filename or path}: {error.strerror}. "
            f"Any earlier checkpoint there is unchanged."
        ) from None


@contextlib.contextmanager
def draft(path: Path) -> Iterator[Path]:
    """A new folder for the arrays of a checkpoint at `path`. It is removed if the block fails."""
    with reporting(path):
        existed = path.exists()
        if existed and not _is_replaceable(path):
            raise CheckpointError(
                f"{path} holds something other than a checkpoint, which save() will not replace."
            )
        folder = path / f"data-{secrets.token_hex(8)}"
        folder.mkdir(parents=True)
    try:
        yield folder
    except BaseException:
        if not _is_current(folder):
            shutil.rmtree(folder, ignore_errors=True)
        if not existed:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def commit(folder: Path, spec: Spec, shards: list[dict[str, Any]], service: str | None) -> None:
    """Makes the arrays in a draft's folder the checkpoint, and removes those that they replace."""
    path = folder.parent
    body = {"created": time.time(), "service": service, "data": folder.name}
    with reporting(path):
        (folder / MANIFEST).write_bytes(
            manifest_bytes(body | {"spec": spec_to_json(spec), "shards": shards})
        )
        _sync(folder / MANIFEST)
        _sync(folder)
        os.replace(folder / MANIFEST, path / MANIFEST)
        _sync(path)
        for other in path.iterdir():
            if other != folder and _is_data(other):
                shutil.rmtree(other, ignore_errors=True)


def save_ring(ring: Ring, path: str, midway: set[int]) -> None:
    with draft(Path(path)) as folder:
        snapshot = Snapshot(ring, folder)
        try:
            snapshot.save_before(np.inf)
        finally:
            snapshot.release()
        commit(folder, ring.spec, [snapshot.finish() | {"midway": sorted(midway)}], None)


def _is_replaceable(path: Path) -> bool:
    """Whether a path is an empty directory, a checkpoint, or what an interrupted save left."""
    if not path.is_dir():
        return False
    names = {entry.name for entry in path.iterdir()}
    others = {name for name in names if not _is_data(path / name)}
    if not others or (others == {MANIFEST} and len(names) > 1):  # its manifest may be damaged
        return True
    return _manifest_entries(path).get("format") == FORMAT


def _is_data(folder: Path) -> bool:
    """Whether a save made this folder. Its name alone could be a user's."""
    if not DATA_FOLDER.fullmatch(folder.name) or folder.is_symlink() or not folder.is_dir():
        return False
    return all(_OWN_FILE.fullmatch(entry.name) for entry in folder.iterdir())


def _is_current(folder: Path) -> bool:
    return _manifest_entries(folder.parent).get("data") == folder.name


def _manifest_entries(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(read_file(path / MANIFEST, MAX_MANIFEST_BYTES))
    except (CheckpointError, ValueError, RecursionError):
        return {}
    return entries if isinstance(entries, dict) else {}


def _sync(path: Path) -> None:
    on_windows = sys.platform == "win32"  # which opens no folder, and syncs only what it may write
    if on_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
