"""The fields of a random history's buffer, and the values that are written to them."""

import itertools

import numpy as np

import raybuffer as rb

STACK = (3, 8)


def schema_with(*, next_of, frames, compress, varying, mutable=(), has_goals=False, lags=False):
    """`mutable` has any of "latent", "reward" and "note"."""
    shared = {"frames": STACK[0] if frames else None, "compress": "lz4" if compress else None}
    schema = {
        "serial": rb.Field((), "int64"),
        "obs": rb.Field(STACK, "uint8", **shared),
        "next_obs": rb.Field(STACK, "uint8", next_of="obs" if next_of else None, **shared),
        "reward": rb.Field((), "float32", mutable="reward" in mutable),
        "terminated": rb.Field((), "bool"),
        "truncated": rb.Field((), "bool"),
    }
    sized = {"pad": None if varying == "list" else varying, "compress": shared["compress"]}
    if varying:
        schema["text"] = rb.Field((None,), "int16", **sized)
    if "note" in mutable:
        schema["note"] = rb.Field((None,), "int16", mutable=True, **sized)
    if "latent" in mutable or has_goals:
        is_mutable = "latent" in mutable
        schema["latent"] = rb.Field(STACK, "uint8", compress=sized["compress"], mutable=is_mutable)
    if has_goals:
        schema["goal"] = rb.Field(STACK, "uint8")
    if lags:
        schema["version"] = rb.Field((), "int64", role="version")
    return schema


def stacked(rows):
    """Lists of rows, nested to any depth, as one dict of nested lists."""
    if isinstance(rows, dict):
        return rows
    rows = [stacked(row) for row in rows]
    return {name: [row[name] for row in rows] for name in rows[0]}


class Steps:
    def __init__(self, schema, rng):
        self._schema, self._rng = schema, rng
        self._serials, self._stacks = itertools.count(), {}
        self.version = 0  # of the policy. A row's is near it

    def step(self, stream, left_out):
        """Mostly a stack that moves on by a frame; at times one that jumps, or stands still."""
        luck = self._rng.random(5)
        noise = self._rng.integers(256, size=(2, *STACK), dtype=np.uint8)
        obs = self._stacks.get(stream, noise[0]) if luck[0] < 0.8 else noise[0][[0, 0, 0]]
        next_obs = np.concatenate([obs[1:], obs[-1:] if luck[1] < 0.2 else noise[1][:1]])
        self._stacks[stream] = next_obs = next_obs if luck[2] < 0.9 else noise[1]
        row = {"serial": next(self._serials), "obs": obs, "next_obs": next_obs}
        row |= {"terminated": luck[3] < 0.1, "truncated": luck[4] < 0.1}
        return row | self.values([n for n in self._schema if n not in row and n not in left_out])

    def values(self, names):
        return {name: self._value(name) for name in names}

    def _value(self, name):
        rng = self._rng
        if name == "reward":
            return float(rng.integers(-8, 9))
        if name == "version":
            return self.version + [-1, 0, 0, 0, 0, 1, 1, 2][rng.integers(8)]
        if name in ("text", "note"):
            return rng.integers(1, 1000, [0, 1, 5, 200][rng.integers(4)], dtype=np.int16)
        return rng.integers(256, size=STACK, dtype=np.uint8)
