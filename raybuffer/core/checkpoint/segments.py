"""Reading a checkpoint's arrays. Kernels check no bounds, so nothing read here is trusted."""

import hashlib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from raybuffer.core.checkpoint.manifest import MANIFEST, File, Manifest, read_file
from raybuffer.core.checkpoint.migrating import migrated
from raybuffer.core.errors import CheckpointError
from raybuffer.core.ring.ids import SHARD_SHIFT
from raybuffer.core.rows.chunk import Chunk, Packed, aligned
from raybuffer.core.rows.layout import Layout
from raybuffer.core.rows.soundness import refs_fit


def read_chunks(manifest: Manifest, shard: int, layout: Layout, newest: int) -> Iterator[Chunk]:
    """The `newest` rows of one saved shard, oldest first."""
    return migrated(_saved_chunks(manifest, shard, layout, newest), manifest, shard, newest)


def _saved_chunks(manifest: Manifest, shard: int, layout: Layout, newest: int) -> Iterator[Chunk]:
    saved, rows = manifest.shards[shard], manifest.shards[shard].rows
    shapes: dict[str, Any] = {"flags": (np.uint8, (rows,))}
    if rows and (consumers := manifest.spec.sampler.consumers):
        shapes["places"] = np.int32, (rows, len(consumers))
    has_places = "places" in shapes
    index = _arrays(manifest, saved.index, shapes, {"priorities": (np.float64, (rows,))})
    priorities = index.get("priorities")
    if priorities is not None and not (np.isfinite(priorities) & (priorities >= 0)).all():
        raise _damaged(manifest.data / saved.index.name, "a priority is negative or not finite")
    stop = rows - sum(file.rows for file in saved.segments)  # rows before 0 were already evicted
    if stop > 0:
        raise _damaged(manifest.path / MANIFEST, f"shard {shard} lacks {stop:,} of its rows")
    if len(saved.mutable) != len(saved.segments) * bool(layout.mutable):
        raise _damaged(manifest.path / MANIFEST, f"shard {shard}'s mutable files do not fit it")
    least_id = shard << SHARD_SHIFT
    for file, values in zip_longest(saved.segments, saved.mutable):
        start, stop = stop, stop + file.rows
        first = max(start, rows - newest)
        if first >= stop:
            continue
        shapes = {
            "records": (np.uint8, (file.rows, layout.row_bytes)),
            "refs": (np.int64, (file.rows, layout.references, 2)),
            "blobs": (np.uint8, None),
            "ids": (np.int64, (file.rows,)),
            "streams": (np.int64, (file.rows,)),
        }
        arrays = _arrays(manifest, file, shapes, {})
        path, blobs = manifest.data / file.name, arrays.pop("blobs")
        records, refs, ids, streams = (
            arrays[name][first - start :] for name in ("records", "refs", "ids", "streams")
        )
        is_rising = least_id <= ids[0] and (ids[1:] > ids[:-1]).all()
        if not is_rising or ids[-1] >= saved.counters.next_id or ids[-1] >> SHARD_SHIFT != shard:
            raise _damaged(path, "its ids are out of order")
        least_id = ids[-1] + 1
        if values is not None:
            shapes = {"refs": (np.int64, (stop - max(start, 0), len(layout.mutable_references), 2))}
            own = _arrays(manifest, values, shapes | {"blobs": (np.uint8, None)}, {})
            refs, blobs = _joined(layout, refs, blobs, own["refs"][-len(refs) :], own["blobs"])
        if not refs_fit(layout, refs, len(blobs)):
            raise _damaged(path, "a reference does not fit its field")
        keys, lanes = np.unique(streams, return_inverse=True)
        given = None if priorities is None else priorities[first:stop]
        packed, flags = Packed(records, refs, blobs), index["flags"][first:stop]
        places = index["places"][first:stop] if has_places else None
        labels = flags, keys, lanes.astype(np.int32), given
        yield Chunk(layout, packed, *labels, ids=ids, places=places)


def _joined(
    layout: Layout, refs: np.ndarray, blobs: np.ndarray, mutable: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A segment's references and blobs, with those of its mutable values."""
    refs, start = refs.copy(), aligned(len(blobs))
    refs[:, layout.mutable_references] = mutable + np.array([start, 0]) * (mutable[..., 1:] > 0)
    return refs, np.concatenate([np.pad(blobs, (0, start - len(blobs))), values])


def _arrays(
    manifest: Manifest, file: File, required: dict[str, Any], optional: dict[str, Any]
) -> dict[str, np.ndarray]:
    path = manifest.data / file.name
    if manifest.data.is_symlink():
        raise CheckpointError(f"{manifest.data} is a link, which could lead out of the checkpoint.")
    content = read_file(path, file.bytes)
    if len(content) < file.bytes:
        raise CheckpointError(f"{path} is truncated: {len(content):,} of {file.bytes:,} bytes.")
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise _damaged(path, "it does not match its checksum")
    try:
        arrays = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise _damaged(path, str(error)) from None
    for name, (dtype, shape) in (
        required | {k: optional[k] for k in optional if k in arrays}
    ).items():
        array = arrays.get(name)
        if array is None or array.dtype != dtype or array.shape != (shape or (array.size,)):
            raise _damaged(path, f'its array "{name}" is not what the manifest describes')
    return arrays


def _damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}.")
