"""The ways in which RLlib packs arrays into the cells of a table."""

import base64
from typing import Any

import lz4.frame
import msgspec
import numpy as np

from raybuffer.core.field import Key, label
from raybuffer.integrations._steps import Arrays, leaves
from raybuffer.integrations.offline._pickled import array_in
from raybuffer.integrations.offline._source import BadDataset, Column, stacked, to_skip

_PACKED = "BCJNG"  # how an lz4 frame begins, in base64


class Unpacked:
    """A column, with the arrays that `output_compress_columns` made into text as arrays again."""

    def __init__(self, key: Key, column: Column) -> None:
        self._key, self._column, self.shape = key, column, column.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = self._column[rows]
        if not (len(values) and isinstance(values[0], str) and values[0].startswith(_PACKED)):
            return values
        try:
            return stacked([array_in(lz4.frame.decompress(base64.b64decode(v))) for v in values])
        except (ValueError, RuntimeError) as error:
            name = label(self._key)
            raise BadDataset(
                f'"{name}" is packed by RLlib, and cannot be read without unpickling ({error}). '
                f"Record it with output_compress_columns=[], or pass {to_skip(name)}"
            ) from None


def episode_in(packed: bytes) -> Arrays:
    """The arrays of an episode that `output_write_episodes` packed with msgpack."""
    state, flags = msgspec.msgpack.decode(packed), ("is_terminated", "is_truncated")
    arrays: Arrays = {(name,): np.array(_decoded(state[name])) for name in flags}
    buffers = {name: state[name] for name in ("observations", "actions", "rewards")}
    for name, buffer in (buffers | (state.get("extra_model_outputs") or {})).items():
        steps = [leaves(_decoded(step), (name,)) for step in buffer["data"][buffer["lookback"] :]]
        for key in steps[0] if steps else [(name,)]:
            values = [
                np.array(v, object) if isinstance(v := s[key], str) else np.asarray(v)
                for s in steps
            ]
            arrays[key] = stacked(values) if values else np.empty(0)
    return arrays


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if b"nd" not in value:
        return {name: _decoded(part) for name, part in value.items()}
    if value.get(b"kind"):
        raise BadDataset(
            "its episodes hold objects, which only unpickling could read. "
            "Record them with output_write_episodes=False and output_compress_columns=[]"
        )
    return np.frombuffer(value[b"data"], value[b"type"]).reshape(value.get(b"shape", ()))
