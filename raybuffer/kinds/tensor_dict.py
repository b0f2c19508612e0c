"""General replay of TensorDicts, with the interface of ObjectRL's buffer."""

import dataclasses
import gc
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tensordict import TensorDict

from raybuffer.core import checks
from raybuffer.core.batch import Batch
from raybuffer.core.errors import CheckpointError, ConfigError, EmptySlot, SchemaError
from raybuffer.core.spec import Disk, Rows, Spec, Uniform
from raybuffer.kinds._kind import Device, Kind, Storage, to_device
from raybuffer.kinds._tensordict_rows import as_fields, as_tensordict, with_notes


class UnsupportedDevice(ConfigError, NotImplementedError):
    """A `storing_device` that is neither the CPU nor CUDA."""


class TensorDictBuffer(Kind):
    """Rows live on `storing_device`, and are read as TensorDicts on `device`.

    The k-th row written since `reset` is in slot `k % buffer_size`. Several shards have no slots:
    there, ids stand in for them.
    """

    def __init__(
        self,
        device: Device,
        storing_device: Device,
        buffer_size: int,
        print_gc_warning: bool = False,
        *,
        seed: int | None = None,
        storage: Storage = None,
    ) -> None:
        self.storing_device = to_device("storing_device", storing_device)
        if self.storing_device.type not in ("cpu", "cuda"):
            raise UnsupportedDevice(f"storing_device must be cpu or cuda, not {storing_device}.")
        if storage is None:
            on_gpu = self.storing_device.type == "cuda"
            storage = str(self.storing_device) if on_gpu else Disk(tempfile.gettempdir())
        self.print_gc_warning = print_gc_warning
        self.epoch_iterator: Iterator[Any] | None = None
        capacity = checks.whole("buffer_size", buffer_size)
        self._open(Spec(capacity, storage=storage, seed=seed), device)
        self._shards = self.buffer.placement.shards if self._served else 1

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"epoch_iterator": None}

    @property
    def size(self) -> int:
        return len(self)

    data_size = size

    @property
    def buffer_size(self) -> int:
        return self._settled()._current_spec().capacity

    @property
    def pointer(self) -> int:
        """The slot that the next row will fill."""
        self._need_slots("pointer")
        return self._settled()._written() % self.buffer_size

    def add(self, experience: TensorDict) -> Any:
        """Stores one step."""
        batch_size = getattr(experience, "batch_size", ())
        if batch_size == (1,):
            return self.add_batch(experience)
        if batch_size:
            raise SchemaError(
                f"add takes one step, but this has batch_size {list(batch_size)}: use add_batch. "
                f"Nothing was stored."
            )
        experience = as_fields(experience, self.buffer)
        if self._shapes is None or (self._served and not _has_shapes(experience, self._shapes)):
            self._refresh_shapes()  # any copy may have reset the fields
        return self._retrying(self._add, experience)

    def add_batch(self, batch: TensorDict) -> Any:
        """Stores a batch of steps."""
        if getattr(batch, "batch_size", None) == ():
            raise SchemaError(
                "add_batch takes a batch, but this has batch_size []: use add. Nothing was stored."
            )
        return self._retrying(self._append, as_fields(batch, self.buffer))

    def sample_batch(self, batch_size: int) -> Any:
        """Uniform with replacement. `index` holds the slots, or with several shards the ids."""
        if self._shards > 1:
            return self._draw(batch_size, _with_ids)
        return self._draw(batch_size, _with_slots, slots=True)

    def sample_random(self, batch_size: int) -> Any:
        """Another name for `sample_batch`."""
        return self.sample_batch(batch_size)

    def sample_by_index(self, indices: Any) -> Any:
        """The rows in these slots. An unfilled slot raises `IndexError`."""
        return self.sample_by_index_fields(indices, None)

    def sample_by_index_fields(self, indices: Any, fields: Any) -> Any:
        """Some fields, or one, of the rows in these slots."""
        self._need_slots("Sampling by index")
        if isinstance(indices, range):
            indices = self._slots_in(indices)
        if fields is not None:
            fields = with_notes(fields, self._settled())
        return self._in_slots(indices, fields)

    def sample_all(self) -> Any:
        """Every row, in slot order."""
        return self._in_slots(None, None)

    def create_epoch_iterator(self, batch_size: int, n_epochs: int = 1) -> Iterator[Any]:
        """Batches of the slots now filled, in order. It is also kept for `get_next_batch`."""
        self.epoch_iterator = self._plan_epochs(batch_size, n_epochs)[1]
        return self.epoch_iterator

    def get_next_batch(self, batch_size: int) -> Any:
        """The kept iterator's next batch, or a random batch if there is no iterator."""
        if self.epoch_iterator is None:
            return self.sample_batch(batch_size)
        return next(self.epoch_iterator)

    def calculate_num_batches(self, batch_size: int) -> int:
        return -(-len(self) // checks.whole("batch_size", batch_size))

    def get_steps_and_iterator(self, n_epochs: int, max_iter: int, batch_size: int) -> int:
        """Sets up `get_next_batch` for epochs or random batches, and says how often to call it."""
        if checks.whole("n_epochs", n_epochs, -checks.LARGEST) <= 0:
            self.epoch_iterator = None
            return max_iter
        steps, self.epoch_iterator = self._plan_epochs(batch_size, n_epochs)
        return steps

    def reset(self, buffer_size: int | None = None) -> Any:
        """Drops the rows, the fields and the iterator, and may change the capacity."""
        spec = self._settled()._current_spec()
        size = spec.capacity if buffer_size is None else checks.whole("buffer_size", buffer_size)
        # The generator starts again too, and under the old seed would repeat its draws.
        seed = self._global_seed() if self._has_global_seed else spec.seed
        return self._afresh(
            self.buffer._reset, dataclasses.replace(spec, capacity=size, schema=None, seed=seed)
        )

    def save(self, path: Any) -> Any:
        """Writes the rows and the counters as a checkpoint, which is a directory."""
        return self._given(self._settled().save(path))

    def load(self, path: Any) -> Any:
        """Replaces the rows, the counters and `buffer_size` with a checkpoint's."""
        from raybuffer.core.checkpoint.manifest import read_manifest

        saved = read_manifest(checks.absolute("path", path)).spec
        if (saved.view, saved.sampler) != (Rows(), Uniform()):
            raise CheckpointError(
                f"{path} holds a buffer with {saved.view} and {saved.sampler}, but this one draws "
                f"single rows uniformly. Open it with Buffer.load. Nothing was changed."
            )
        return self._afresh(self._settled()._restore, path)

    def _afresh(self, replace_rows: Callable[[Any], Any], source: Any) -> Any:
        result = replace_rows(source)
        self._shapes = self._writer = self.epoch_iterator = None
        return self._given(result)

    def _in_slots(self, slots: Any, fields: Any) -> Any:
        rows = self._settled()._get_slots(slots, fields, device=self.device, finish=as_tensordict)
        return self._given(rows)

    def _retrying(self, write: Callable[[Any], Any], rows: Any) -> Any:
        try:
            return write(rows)
        except OSError as error:
            if self._unacknowledged is not None:  # an earlier write's, which a retry would hide
                raise
            if self.print_gc_warning:
                warnings.warn(f"Collecting garbage and trying again: {error}", stacklevel=3)
        gc.collect()  # unreachable buffers still hold their files
        return write(rows)

    def _plan_epochs(self, batch_size: int, n_epochs: int) -> tuple[int, Iterator[Any]]:
        """The number of batches and their iterator, from one count, so that the two agree."""
        batch_size = checks.whole("batch_size", batch_size)
        n_epochs = checks.whole("n_epochs", n_epochs, 0)
        if self._shards > 1 and n_epochs:
            epochs = self._settled()._epochs(
                batch_size, n_epochs, device=self.device, finish=as_tensordict
            )
            return len(epochs), self._each(epochs)
        size = len(self)
        starts = range(0, size, batch_size)
        batches = (
            self.sample_by_index(np.arange(start, min(start + batch_size, size)))
            for _ in range(n_epochs)
            for start in starts
        )
        return n_epochs * len(starts), batches

    def _slots_in(self, slots: range) -> np.ndarray:
        if slots[2**20 :]:  # so long that it is worth asking before filling memory with it
            last, capacity = max(abs(slots[0]), abs(slots[-1])), self.buffer_size
            if last >= capacity:
                raise EmptySlot(f"{slots} reaches past the buffer_size of {capacity:,}.")
        return np.arange(slots.start, slots.stop, slots.step)

    def _need_slots(self, what: str) -> None:
        if self._shards > 1:
            raise ConfigError(
                f"{what} needs slots, which mean nothing across {self._shards} shards. "
                f"Use .buffer.ids() and .buffer.get()."
            )


def _has_shapes(step: Any, shapes: Any) -> bool:
    if not isinstance(shapes, dict):
        return getattr(step, "shape", ()) == shapes
    if not hasattr(step, "items"):
        return False
    return all(name in shapes and _has_shapes(part, shapes[name]) for name, part in step.items())


def _with_slots(batch: Batch) -> TensorDict:
    assert batch._slots is not None
    return as_tensordict(batch, batch._placed(batch._slots))


def _with_ids(batch: Batch) -> TensorDict:
    return as_tensordict(batch, batch.ids)
