"""The ways of holding a buffer, which must all behave alike."""

from dataclasses import dataclass

import pytest

from raybuffer.core.verbs import resolve

PATIENCE = 20  # seconds after which a call that should not wait fails its test
BRIEFLY = 0.02  # the timeout of a call that should wait for ever


@dataclass(frozen=True)
class Holder:
    storage: str = "cpu"
    shards: int | None = None  # None for a Buffer
    shared_memory: bool = True
    seed: int | None = 0
    is_stand_in: bool = False  # for a GPU


HOLDERS = {
    "buffer": Holder(),
    "buffer_disk": Holder("disk"),
    "buffer_stand_in": Holder("cuda", is_stand_in=True),
    "buffer_cuda": Holder("cuda"),
    "handle": Holder(shards=1),
    "handle_calls": Holder(shards=1, shared_memory=False),
    "handle_stand_in": Holder("cuda", shards=1, is_stand_in=True),
    "handle_cuda": Holder("cuda", shards=1),
    "shards_stand_in": Holder("cuda", shards=2, is_stand_in=True),
    "shards_cuda": Holder("cuda", shards=2),
    "shards": Holder(shards=2),
    "shards_calls": Holder(shards=2, shared_memory=False),
    "handle_disk": Holder("disk", shards=1),
    "three_shards": Holder(shards=3),
    "unseeded": Holder(shards=1, seed=None),
    "unseeded_calls": Holder(shards=1, shared_memory=False, seed=None),
    "unseeded_shards": Holder(shards=2, seed=None),
    "unseeded_shards_calls": Holder(shards=2, shared_memory=False, seed=None),
}
BUFFERS = ("buffer", "buffer_disk", "buffer_stand_in", "buffer_cuda")
UNSHARDED = (*BUFFERS, "handle", "handle_calls", "handle_stand_in", "handle_cuda")
EVERY = (*UNSHARDED, "shards")
HANDLES = ("handle", "handle_calls", "handle_stand_in", "handle_cuda", "shards")
SHARDED = ("shards", "shards_calls")
SHARDED_ON_GPU = ("shards_stand_in", "shards_cuda")
# A seed turns off a handle's quickest ways of reading, which are the default.
UNSEEDED = ("unseeded", "unseeded_calls", "unseeded_shards", "unseeded_shards_calls")
IN_HOST_MEMORY = ("buffer", "buffer_disk", "handle", "handle_calls", "shards")
# For behaviour that cannot depend on where the rows lie.
BOTH = ("buffer", "handle")


def as_parameters(names):
    real = [n for n in names if HOLDERS[n].storage == "cuda" and not HOLDERS[n].is_stand_in]
    return [pytest.param(n, marks=[pytest.mark.cuda] * (n in real)) for n in names]


def held_by(*names):
    """Narrows the `make` fixture to these ways of holding a buffer."""
    return pytest.mark.parametrize("make", as_parameters(names), indirect=True)


class Resolved:
    """A Buffer or a Handle (`raw`) whose verbs give values, and fail rather than wait for ever."""

    def __init__(self, raw):
        self.raw = raw

    def __getattr__(self, name):
        verb = getattr(self.raw, name)
        if not callable(verb):
            return verb
        defaults = {"timeout": PATIENCE} if name in ("store", "sample", "batches", "writer") else {}
        return lambda *args, **kwargs: resolve(verb(*args, **defaults | kwargs))

    def __len__(self):
        return len(self.raw)

    def epoch_batches(self, *args, **kwargs):
        return [resolve(item) for item in self.raw.epochs(*args, **kwargs)]
