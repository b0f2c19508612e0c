"""What the kinds share: holding a `Buffer` or a `Handle`, and `.remote`."""

import dataclasses
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from typing_extensions import Self

from raybuffer.core import checks
from raybuffer.core.buffer import Buffer
from raybuffer.core.errors import ConfigError
from raybuffer.core.spec import Disk, Spec
from raybuffer.kinds import _seeds
from raybuffer.kinds._steps import Shapes, Step, as_rows, fit, shapes_of
from raybuffer.service.options import Checkpoints, Placement

if TYPE_CHECKING:
    from raybuffer.kinds._blocking import Unacknowledged

Device = torch.device | str
Storage = str | Disk | None

_LAST_WAIT_SECONDS = 30  # so that a buffer whose node is down can still be shut down


def to_device(name: str, value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError):
        raise ConfigError(
            f'{name} must be a torch.device or a string such as "cpu", not {checks.shown(value)}.'
        ) from None


class Kind:
    """A vocabulary over `buffer`, which holds every row and counter.

    A kind that `remote` made has the same methods. Unless it is blocking, those that read or write
    rows return ObjectRefs, and its iterators yield them.
    """

    buffer: Any
    device: torch.device

    _launch: Callable[[Spec], Any] | None = None
    _served = False
    _read_timeout: float | None = None
    _shapes: Shapes = None
    _writer: Any = None
    _stream: str | None = None
    _unacknowledged: "Unacknowledged | None" = None  # only a blocking kind has them
    _global_seed = staticmethod(_seeds.from_torch)
    _has_global_seed = False

    @classmethod
    def remote(
        cls,
        *args: Any,
        placement: Placement | None = None,
        name: str | None = None,
        detached: bool = False,
        restore: Any = None,
        checkpoints: Checkpoints | None = None,
        timeout: float = 60,
        read_timeout: float | None = 30,
        blocking: bool = False,
        **kwargs: Any,
    ) -> Self:
        """The same buffer on Ray actors. Takes the constructor's arguments and those of `serve`.

        A sample that finds too few rows waits for the writers, and raises `NotReady` after
        `read_timeout` seconds. With `blocking`, methods give values in place of refs. A write then
        returns once it is sent, and if it fails, a later call raises its error.
        """

        def launch(spec: Spec) -> Any:
            from raybuffer.service.cluster.launch import serve

            if restore is not None and kwargs.get("seed") is None:
                spec = _with_saved_seed(spec, restore)
            where = Placement() if placement is None else placement
            return serve(spec, where, name, detached, restore, checkpoints, timeout)

        return cls._served_by(launch, read_timeout, *args, blocking=blocking, **kwargs)

    @classmethod
    def _served_by(
        cls,
        launch: Callable[[Spec], Any],
        read_timeout: float | None,
        /,
        *args: Any,
        blocking: bool = False,
        **kwargs: Any,
    ) -> Self:
        kind = cls.__new__(cls)
        kind._launch, kind._served = launch, True
        kind._read_timeout = checks.seconds("read_timeout", read_timeout)
        if checks.flag("blocking", blocking):
            from raybuffer.kinds._blocking import Unacknowledged

            kind._unacknowledged = Unacknowledged()
        cls.__init__(kind, *args, **kwargs)
        del kind._launch
        return kind

    def _open(self, spec: Spec, device: Device) -> None:
        """Ends every constructor, so that no actor starts before the arguments are checked."""
        self.device = to_device("device", device)
        if self.device.type == "cuda" and not self._has_gpu():
            raise ConfigError(f"device is {self.device}, but CUDA offers no such device here.")
        if spec.seed is None:
            spec, self._has_global_seed = dataclasses.replace(spec, seed=self._global_seed()), True
        self.buffer = (self._launch or Buffer)(spec)
        if self._has_global_seed and self._served:  # nobody asked for its copies to shuffle alike
            self.buffer._epoch_seeds = np.random.default_rng(spec.seed)
            self.buffer._seeds_shuffles = False

    def _has_gpu(self) -> bool:
        if (self.device.index or 0) < torch.cuda.device_count():
            return True
        if not self._served:
            return False
        import ray

        # The learner that reads the batches may be on another node than this process.
        return ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0

    def _storage_beside(self, device: Device, storage: Storage) -> str | Disk:
        """Keeps rows on the GPU that reads them, unless replies pass through the host anyway."""
        if storage is not None:
            return storage
        device = to_device("device", device)
        return str(device) if device.type == "cuda" and not self._served else "cpu"

    def __len__(self) -> int:
        return len(self._settled())

    def flush(self) -> None:
        """Returns when every copy can see this one's writes. If blocking, raises their failure."""
        len(self._settled())  # a read comes after the writes

    def shutdown(self) -> None:
        """Frees a served buffer's actors and memory. A local one has neither, and is left as is."""
        if self._served:
            try:
                self._settled(_LAST_WAIT_SECONDS)
            finally:
                self.buffer.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._served:
            try:
                if not any(error):  # a failed write must not hide the error that ends the block
                    self._settled(_LAST_WAIT_SECONDS)
            finally:
                self.buffer.__exit__(*error)

    def __getstate__(self) -> dict[str, Any]:
        """Each copy is a stream of its own."""
        return self.__dict__ | {"_writer": None, "_stream": None}

    def _settled(self, timeout: float | None = None) -> Any:
        """`buffer`, for any call but a write. A blocking kind first raises a write's failure."""
        if self._unacknowledged is not None:
            self._unacknowledged.settle(timeout)
        return self.buffer

    def _given(self, result: Any) -> Any:
        """What `buffer` returned, in the form that this kind's methods give."""
        if self._unacknowledged is None:
            return result
        from raybuffer.service.cluster.ray_link import result_of

        return result_of(result, hint="It may be waiting for rows, saving, loading or down.")

    def _each(self, results: Iterable[Any]) -> Iterator[Any]:
        return (self._given(result) for result in results)

    def _append(self, rows: Any, stream: str | None = None) -> Any:
        if self._unacknowledged is None:
            return self.buffer._append(rows, stream=stream)
        self._unacknowledged.check()
        self._unacknowledged.add(self.buffer._append(rows, stream=stream))
        return None

    def _draw(self, n: int, finish: Callable[[Any], Any], **options: Any) -> Any:
        batch = self._settled()._sample(
            n, device=self.device, timeout=self._read_timeout, finish=finish, **options
        )
        return self._given(batch)

    def _refresh_shapes(self) -> None:
        self._shapes = shapes_of(self.buffer._current_spec().schema)

    def _add(self, step: Step) -> Any:
        """Continues this copy's stream by one step."""
        step = fit(step, self._shapes)
        if self._served:
            self._stream = self._stream or uuid.uuid4().hex
            return self._append(as_rows(step), self._stream)
        return self._local_writer().add(step)

    def _local_writer(self) -> Any:
        """What it stages, any later call on the buffer sees."""
        if self._writer is None:
            self._writer = self.buffer.writer()
        return self._writer


def _with_saved_seed(spec: Spec, checkpoint: Any) -> Spec:
    """A restored buffer goes on with the draws that it would have made only under its old seed."""
    from raybuffer.core.checkpoint.manifest import read_manifest

    seed = read_manifest(checks.absolute("restore", checkpoint)).spec.seed
    return spec if seed is None else dataclasses.replace(spec, seed=seed)
