"""The description of a buffer: what it holds, what a sample is, and who must wait."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError, SchemaError
from raybuffer.core.field import Key, Name, Schema, flatten, label, name_of, nest, under
from raybuffer.core.rows.layout import Layout, fields_to_json, schema_from_json

MAX_CAPACITY = 2**40
MAX_LENGTH = 65_536
# The storage that holds CUDA rows, on CPU tensors: it lets tests cover that code without a GPU.
TORCH_ON_CPU = "torch:cpu"


@dataclass(frozen=True)
class Rows:
    """A sample is one row."""

    span = steps = 1
    serves_tails = crosses_episodes = needs_neighbours = False


@dataclass(frozen=True)
class NStep:
    """A sample is a row that looks up to `n` steps ahead, and never past an episode's end or a cut.

    Its `sums` fields are discounted sums. Its `lasts` fields and end flags are the last step's.
    """

    n: int
    gamma: float
    sums: tuple[Name, ...] = ("reward",)
    lasts: tuple[Name, ...] = ("next_obs",)

    steps = 1
    serves_tails = needs_neighbours = True
    crosses_episodes = False

    def __post_init__(self) -> None:
        checks.settle(
            self,
            n=checks.whole("n", self.n, 1, MAX_LENGTH),
            gamma=checks.real("gamma", self.gamma, 0, 1),
            sums=field_names("sums", self.sums),
            lasts=field_names("lasts", self.lasts),
        )
        if both := set(self.sums) & set(self.lasts):
            raise ConfigError(f'field "{label(both.pop())}" cannot be in both sums and lasts.')

    @property
    def span(self) -> int:
        return self.n


@dataclass(frozen=True)
class Window:
    """A sample is `length` consecutive steps of one stream.

    `pad=True` also serves windows that an episode's end or a cut leaves short, filled with zeros.
    """

    length: int
    cross_episodes: bool = False
    pad: bool = False

    needs_neighbours = True

    def __post_init__(self) -> None:
        checks.settle(
            self,
            length=checks.whole("length", self.length, 1, MAX_LENGTH),
            cross_episodes=checks.flag("cross_episodes", self.cross_episodes),
            pad=checks.flag("pad", self.pad),
        )

    @property
    def span(self) -> int:
        return self.length

    @property
    def steps(self) -> int:
        return self.length

    @property
    def serves_tails(self) -> bool:
        return self.pad

    @property
    def crosses_episodes(self) -> bool:
        return self.cross_episodes


@dataclass(frozen=True)
class Uniform:
    """Every drawable sample is as likely as any other. `replace=False`: none twice in a batch."""

    replace: bool = True

    takes_rows = uses_priorities = False

    def __post_init__(self) -> None:
        checks.settle(self, replace=checks.flag("replace", self.replace))

    @property
    def is_distinct(self) -> bool:
        return not self.replace


@dataclass(frozen=True)
class Prioritized:
    """Probability is proportional to `(priority + eps) ** alpha`."""

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    takes_rows = is_distinct = False
    uses_priorities = True

    def __post_init__(self) -> None:
        names = ("alpha", "beta", "eps")
        checks.settle(self, **{name: checks.real(name, getattr(self, name)) for name in names})


@dataclass(frozen=True)
class Queue:
    """Oldest first, each row once. Writes wait while it is full."""

    takes_rows = is_distinct = True
    uses_priorities = False


@dataclass(frozen=True)
class Limit:
    """Reads wait for `min_size` samples. With a ratio, each side also waits for the other."""

    min_size: int = 1
    samples_per_insert: float | None = None
    slack: float | None = None

    def __post_init__(self) -> None:
        checks.settle(self, min_size=checks.whole("min_size", self.min_size, 0))
        if self.samples_per_insert is not None:
            ratio = checks.positive("samples_per_insert", self.samples_per_insert)
            checks.settle(self, samples_per_insert=ratio)
        if self.slack is not None:
            checks.settle(self, slack=checks.real("slack", self.slack))
            if self.samples_per_insert is None:
                raise ConfigError("slack means nothing without samples_per_insert.")


@dataclass(frozen=True)
class Disk:
    """Rows live in memory-mapped files in `directory`, which vanish with the buffer."""

    directory: Any

    def __post_init__(self) -> None:
        checks.settle(self, directory=checks.path("directory", self.directory))


View = Rows | NStep | Window
Sampler = Uniform | Prioritized | Queue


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
        checks.instance("view", self.view, Rows, NStep, Window)
        checks.instance("sampler", self.sampler, Uniform, Prioritized, Queue)
        checks.instance("limit", self.limit, Limit)
        checks.settle(
            self,
            capacity=checks.whole("capacity", self.capacity, 1, MAX_CAPACITY),
            schema=None if self.schema is None else nest(flatten(self.schema)),
            storage=_storage(self.storage),
        )
        if self.seed is not None:
            checks.settle(self, seed=checks.whole("seed", self.seed, 0, 2**64 - 1))
        if self.max_bytes is not None:
            checks.settle(self, max_bytes=checks.whole("max_bytes", self.max_bytes))
        if self.sampler.takes_rows and self.limit.samples_per_insert is not None:
            raise ConfigError("A Queue serves each row once, so it takes no samples_per_insert.")
        if self.sampler.takes_rows and self.max_bytes is not None:
            raise ConfigError("A Queue never evicts, so it takes no max_bytes.")
        check_room(self, 1)
        if self.schema is not None:
            _check_fields(self, Layout(self.schema))

    def __hash__(self) -> int:
        return hash((self.capacity, self.view, self.sampler, self.limit, self.storage, self.seed))


def field_names(argument: str, names: Any) -> tuple[Name, ...]:
    """References to fields, given as one name or several."""
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, tuple | list | set | frozenset):
        raise ConfigError(f"{argument} must be field names, not {checks.shown(names)}.")
    return tuple(name_of(argument, name) for name in names)


def device_of(storage: str | Disk) -> str | None:
    """The torch device that holds the rows, or None if they are in host memory."""
    if isinstance(storage, Disk) or storage == "cpu":
        return None
    return "cpu" if storage == TORCH_ON_CPU else storage


def spec_to_json(spec: Spec) -> dict[str, Any]:
    """Everything but the storage, which belongs to a machine rather than to the rows."""
    parts = {"view": spec.view, "sampler": spec.sampler}
    return {
        "capacity": spec.capacity,
        "fields": None if spec.schema is None else fields_to_json(flatten(spec.schema)),
        **{k: {"kind": type(v).__name__} | dataclasses.asdict(v) for k, v in parts.items()},
        "limit": dataclasses.asdict(spec.limit),
        "seed": spec.seed,
        "max_bytes": spec.max_bytes,
    }


def spec_from_json(entries: dict[str, Any]) -> Spec:
    kinds = {kind.__name__: kind for kind in (Rows, NStep, Window, Uniform, Prioritized, Queue)}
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
    if spec.sampler.takes_rows:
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
    """Checks that a view asked for by one call differs from the spec's only in its reach."""
    if view is None or view == spec.view:
        return spec.view
    checks.instance("view", view, Rows, NStep, Window)
    if not isinstance(spec.sampler, Uniform):
        raise ConfigError(f"A view for one call needs Uniform, but the sampler is {spec.sampler}.")
    reach = {name: getattr(view, name) for name in ("n", "gamma", "length") if hasattr(view, name)}
    if type(view) is not type(spec.view) or view != dataclasses.replace(spec.view, **reach):
        raise ConfigError(f"view may differ from {spec.view} only in n, gamma or length: {view}.")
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
    fields = layout.fields
    if device_of(spec.storage) and any(field.compress for field in fields.values()):
        raise ConfigError('compress="lz4" needs CPU or disk storage: the GPU cannot expand it.')
    rows = max(spec.limit.min_size, spec.view.span)
    if spec.max_bytes is not None and spec.max_bytes < layout.least_bytes * rows:
        raise ConfigError(
            f"max_bytes is {spec.max_bytes:,}, but the {rows:,} rows that min_size and the view "
            f"need take at least {layout.least_bytes * rows:,} bytes."
        )
    if not spec.view.needs_neighbours:
        return
    for key in layout.unusable_flags:
        raise ConfigError(
            f'field "{label(key)}" marks the end of an episode, so it needs one value a row, '
            f"not shape {fields[key].shape}. Rename it, or give its role to another field."
        )
    if isinstance(spec.view, NStep):
        named: dict[str, list[Key]] = {"sums": [], "lasts": []}
        for argument, keys in named.items():
            for name in getattr(spec.view, argument):
                if not (found := under(name, fields)):
                    raise ConfigError(
                        f'NStep {argument} names "{label(name)}", but the fields are '
                        f"{layout.names}. Pass {argument}=(...) to NStep."
                    )
                keys += found
        for key in named["sums"]:
            column = layout.by_key[key]
            if not column.is_inline or column.dtype.kind == "c" or key in named["lasts"]:
                raise ConfigError(
                    f'NStep cannot sum field "{label(key)}": it must be real, of fixed size, '
                    f"not in lasts, and without compress, next_of or frames."
                )
