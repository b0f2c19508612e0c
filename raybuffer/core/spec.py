"""The description of a buffer: what it holds, what a sample is, and who must wait."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError, SchemaError
from raybuffer.core.field import Schema, flatten, label, nest, under
from raybuffer.core.rows.layout import Layout, fields_to_json, schema_from_json

# Stored pickles look for these descriptions here.
from raybuffer.core.samplers import SAMPLERS, Prioritized, Queue, Sampler, Uniform  # noqa: F401
from raybuffer.core.views import VIEWS, NStep, Rows, View, Window  # noqa: F401

MAX_CAPACITY = 2**40
MAX_VERSION = 2**61
# The storage that holds CUDA rows, on CPU tensors: it lets tests cover that code without a GPU.
TORCH_ON_CPU = "torch:cpu"


@dataclass(frozen=True)
class Limit:
    """Reads wait for `min_size` samples. With a ratio, each side also waits for the other.

    With `max_lag`, a sample expires once `set_version` is more than that ahead of any of its rows.
    """

    min_size: int = 1
    samples_per_insert: float | None = None
    slack: float | None = None
    max_lag: int | None = None

    def __post_init__(self) -> None:
        checks.normalize(self, min_size=checks.whole("min_size", self.min_size, 0))
        if self.samples_per_insert is not None:
            ratio = checks.positive("samples_per_insert", self.samples_per_insert)
            checks.normalize(self, samples_per_insert=ratio)
        if self.max_lag is not None:
            checks.normalize(self, max_lag=checks.whole("max_lag", self.max_lag, 0, MAX_VERSION))
        if self.slack is not None:
            checks.normalize(self, slack=checks.real("slack", self.slack))
            if self.samples_per_insert is None:
                raise ConfigError("slack means nothing without samples_per_insert.")


@dataclass(frozen=True)
class Disk:
    """Rows live in memory-mapped files in `directory`, which vanish with the buffer."""

    directory: Any

    def __post_init__(self) -> None:
        checks.normalize(self, directory=checks.path("directory", self.directory))


@dataclass(frozen=True)
class Spec:
    """A whole buffer. `capacity` is in rows; `schema=None` takes it from the first write."""

    capacity: int
    schema: Schema | None = None
    view: View = Rows()
    sampler: Sampler = Uniform()
    limit: Limit = Limit()
    storage: str | Disk = "cpu"
    seed: int | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        checks.instance("view", self.view, *VIEWS)
        checks.instance("sampler", self.sampler, *SAMPLERS)
        checks.instance("limit", self.limit, Limit)
        checks.normalize(
            self,
            capacity=checks.whole("capacity", self.capacity, 1, MAX_CAPACITY),
            schema=None if self.schema is None else nest(flatten(self.schema)),
            storage=_storage(self.storage),
        )
        if self.seed is not None:
            checks.normalize(self, seed=checks.whole("seed", self.seed, 0, 2**64 - 1))
        if self.max_bytes is not None:
            checks.normalize(self, max_bytes=checks.whole("max_bytes", self.max_bytes))
        if self.sampler.takes_rows and self.limit.samples_per_insert is not None:
            raise ConfigError("A Queue serves each row once, so it takes no samples_per_insert.")
        if self.sampler.takes_rows and not self.sampler.consumers and self.max_bytes is not None:
            raise ConfigError("A Queue never evicts, so it takes no max_bytes without consumers.")
        if self.sampler.consumers and self.view.needs_neighbours and not self.view.shape:
            raise ConfigError(
                f"consumers let samples leave in any order, but those of {self.view} share rows. "
                f"Use Window, Episodes, Group or Rows."
            )
        check_room(self, 1)
        if self.schema is not None:
            _check_fields(self, Layout(self.schema))

    def __hash__(self) -> int:
        return hash((self.capacity, self.view, self.sampler, self.limit, self.storage, self.seed))


def device_of(storage: str | Disk) -> str | None:
    """The torch device that holds the rows, or None if they are in host memory."""
    if isinstance(storage, Disk) or storage == "cpu":
        return None
    return "cpu" if storage == TORCH_ON_CPU else storage


def is_timed(spec: Spec) -> bool:
    """Whether it matters when a row came."""
    return spec.view.is_timed or spec.sampler.consumers is not None


def spec_to_json(spec: Spec) -> dict[str, Any]:
    """Everything but the storage, which belongs to a machine rather than to the rows."""
    parts: dict[str, Any] = {"view": spec.view, "sampler": spec.sampler}
    return {
        "capacity": spec.capacity,
        "fields": None if spec.schema is None else fields_to_json(flatten(spec.schema)),
        **{k: {"kind": type(v).__name__} | dataclasses.asdict(v) for k, v in parts.items()},
        "limit": dataclasses.asdict(spec.limit),
        "seed": spec.seed,
        "max_bytes": spec.max_bytes,
    }


def spec_from_json(entries: dict[str, Any]) -> Spec:
    kinds = {kind.__name__: kind for kind in (*VIEWS, *SAMPLERS)}
    arguments = dict(entries)
    for name in ("view", "sampler"):
        part = dict(arguments[name])
        arguments[name] = kinds[part.pop("kind")](**part)
    fields = arguments.pop("fields")
    arguments["schema"] = None if fields is None else schema_from_json(fields)
    arguments["limit"] = Limit(**arguments["limit"])
    return Spec(**arguments)


def with_layout(spec: Spec, layout: Layout) -> Spec:
    """The spec with the schema that a first write brought."""
    try:
        return dataclasses.replace(spec, schema=layout.schema)
    except ConfigError as error:
        raise SchemaError(f"{error} Nothing was stored.") from None


def share(total: int, shard: int, shards: int) -> int:
    """One shard's part of a quantity that is divided as evenly as it can be."""
    return total // shards + (shard < total % shards)


def most_samples(spec: Spec, view: View, shards: int) -> int:
    """How many samples a full buffer can have drawable at once."""
    if view.serves_tails:
        return spec.capacity
    if spec.sampler.takes_rows or not view.follows_streams:  # samples share no rows
        return spec.capacity // view.span
    return spec.capacity - shards * (view.span - 1)


def check_room(spec: Spec, shards: int) -> None:
    """Refuses a spec that could never be read when divided among that many shards."""
    smallest, length = spec.capacity // shards, spec.view.span
    where = f"capacity {spec.capacity:,}" + (f" over {shards} shards" if shards > 1 else "")
    if smallest < length:
        raise ConfigError(f"{where} cannot hold one sample of {length:,} rows in each shard.")
    most = most_samples(spec, spec.view, shards)
    if spec.limit.min_size > most:
        raise ConfigError(
            f"min_size is {spec.limit.min_size:,}, but {where} holds at most {most:,} samples."
        )


def view_for_call(spec: Spec, view: Any) -> View:
    """Checks that a view asked for by one call differs from the spec's only where it may."""
    if view is None or view == spec.view:
        return spec.view
    checks.instance("view", view, *VIEWS)
    if not spec.sampler.serves_other_views:
        raise ConfigError(f"A view for one call needs Uniform, but the sampler is {spec.sampler}.")
    changes = {name: getattr(view, name) for name in view.per_call}
    if type(view) is not type(spec.view) or view != type(view)(**vars(spec.view) | changes):
        *names, last = (name for kind in VIEWS for name in kind.per_call)
        raise ConfigError(
            f"view may differ from {spec.view} only in {', '.join(names)} or {last}: {view}."
        )
    if view.span > spec.capacity:
        raise ConfigError(f"{view} is longer than the capacity of {spec.capacity:,} rows.")
    return view


def _storage(storage: Any) -> str | Disk:
    if isinstance(storage, Disk):
        return storage
    text = str(storage) if type(storage).__module__ == "torch" else storage
    if not isinstance(text, str) or not re.fullmatch(rf"cpu|cuda(:\d+)?|{TORCH_ON_CPU}", text):
        raise ConfigError(
            f'storage must be "cpu", "cuda", "cuda:N" or Disk(directory), '
            f"not {checks.shown(storage)}."
        )
    return text


def _check_fields(spec: Spec, layout: Layout) -> None:
    if device_of(spec.storage) and any(field.compress for field in layout.fields.values()):
        raise ConfigError('compress="lz4" needs CPU or disk storage: the GPU cannot expand it.')
    rows = max(spec.limit.min_size, spec.view.span)
    if spec.max_bytes is not None and spec.max_bytes < layout.least_bytes * rows:
        raise ConfigError(
            f"max_bytes is {spec.max_bytes:,}, but the {rows:,} rows that min_size and the view "
            f"need take at least {layout.least_bytes * rows:,} bytes."
        )
    if spec.limit.max_lag is not None and layout.version is None:
        raise ConfigError(
            f"max_lag needs each row's version, but the fields are {layout.names}. "
            f'Add Field((), "int64", role="version").'
        )
    for consumer, names in (spec.sampler.consumers or {}).items():
        for name in names or ():
            if not under(name, layout.fields):
                raise ConfigError(
                    f'consumers[{consumer!r}] names "{label(name)}", '
                    f"but the fields are {layout.names}."
                )
    spec.view.check_fields(layout)
