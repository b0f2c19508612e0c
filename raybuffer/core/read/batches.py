"""The endless iterator that `batches()` gives."""

from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import Self

from raybuffer.core.batch import Batch
from raybuffer.core.tensors import usable_device


class Batches:
    """Ready batches, for `for` and `async for`. It can be read on after an error."""

    def __init__(
        self,
        device: str | None,
        read: Callable[[Any], Batch] | None = None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        """`read` is given the function that moves a batch to the device."""
        self._read: Any = read
        self._on_close = on_close
        self._device = None if device is None else usable_device(device)
        self._copies: Any = None
        if self._device is not None and self._device.type == "cuda":
            self._copies = torch.cuda.Stream(self._device, priority=-1)
        self._is_closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._is_closed:
            raise StopIteration
        return self._read(self._moved)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        if self._is_closed:
            raise StopAsyncIteration
        return next(self)

    def close(self) -> None:
        """Ends the iteration, and gives back the rate credit of batches drawn ahead.

        Whatever it gave a consumer that is not yet acknowledged is ready to be given again.
        """
        self._is_closed = True
        self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _moved(self, batch: Batch) -> Batch:
        if self._device is None or batch._device == self._device:
            return batch
        if self._copies is None or batch._device.type != "cpu":
            return batch.to(self._device)
        return self._beside_the_learner(lambda: batch)

    def _beside_the_learner(self, read: Callable[[], Any]) -> Any:
        """Reads a batch, or None, on a stream of its own, where the learner's work is not."""
        learner = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._copies):
            if (batch := read()) is None:
                return None
            if batch._device != self._device:
                batch = batch.to(self._device)
        learner.wait_stream(self._copies)

        def hand_over(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(learner)
            return tensor

        return batch._mapped(hand_over)
