"""What the five kinds share: holding a `Buffer` or a `Handle`, and `.remote`."""

import uuid
from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import Self

from raybuffer.core import checks
from raybuffer.core.buffer import Buffer
from raybuffer.core.errors import ConfigError
from raybuffer.core.spec import Disk, Spec
from raybuffer.kinds._steps import Shapes, Step, as_rows, fit, shapes_of
from raybuffer.service.options import Checkpoints, Placement

Device = torch.device | str
Storage = str | Disk | None


def to_device(name: str, value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError):
        raise ConfigError(
            f'{name} must be a torch.device or a string such as "cpu", not {checks.shown(value)}.'
        ) from None


class Kind:
    """A vocabulary over `buffer`, which holds every row and counter.

    A kind that `remote` made has the same methods, but those that read or write rows return
    ObjectRefs, and its iterators yield them.
    """

    buffer: Any
    device: torch.device

    _launch: Callable[[Spec], Any] | None = None
    _served = False
    _read_timeout: float | None = None
    _shapes: Shapes = None
    _writer: Any = None
    _stream: str | None = None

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
        **kwargs: Any,
    ) -> Self:
        """The same buffer on Ray actors. Takes the constructor's arguments and those of `serve`.

        A sample that finds too few rows waits for the writers, and its ref raises `NotReady` after
        `read_timeout` seconds.
        """

        def launch(spec: Spec) -> Any:
            from raybuffer.service.launch import serve

            where = Placement() if placement is None else placement
            return serve(spec, where, name, detached, restore, checkpoints, timeout)

        return cls._served_by(launch, read_timeout, *args, **kwargs)

    @classmethod
    def _served_by(
        cls, launch: Callable[[Spec], Any], read_timeout: float | None, /, *args: Any, **kwargs: Any
    ) -> Self:
        kind = cls.__new__(cls)
        kind._launch, kind._served = launch, True
        kind._read_timeout = checks.seconds("read_timeout", read_timeout)
        cls.__init__(kind, *args, **kwargs)
        del kind._launch
        return kind

    def _open(self, spec: Spec, device: Device) -> None:
        """Ends every constructor, so that no actor starts before the arguments are checked."""
        self.device = to_device("device", device)
        if self.device.type == "cuda" and not self._has_gpu():
            raise ConfigError(f"device is {self.device}, but CUDA offers no such device here.")
        self.buffer = (self._launch or Buffer)(spec)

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
        return len(self.buffer)

    def shutdown(self) -> None:
        """Frees a served buffer's actors and memory. A local one has neither, and is left as is."""
        if self._served:
            self.buffer.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._served:
            self.buffer.__exit__(*error)

    def __getstate__(self) -> dict[str, Any]:
        """Each copy is a stream of its own."""
        return self.__dict__ | {"_writer": None, "_stream": None}

    def _draw(self, n: int, finish: Callable[[Any], Any], **options: Any) -> Any:
        return self.buffer._sample(
            n, device=self.device, timeout=self._read_timeout, finish=finish, **options
        )

    def _refresh_shapes(self) -> None:
        self._shapes = shapes_of(self.buffer._current_spec().schema)

    def _add(self, step: Step) -> Any:
        """Continues this copy's stream by one step."""
        step = fit(step, self._shapes)
        if self._served:
            self._stream = self._stream or uuid.uuid4().hex
            return self.buffer._append(as_rows(step), stream=self._stream)
        return self._local_writer().add(step)

    def _local_writer(self) -> Any:
        """What it stages, any later call on the buffer sees."""
        if self._writer is None:
            self._writer = self.buffer.writer()
        return self._writer
