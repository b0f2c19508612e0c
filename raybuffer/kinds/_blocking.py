"""The writes of a blocking kind: none is waited for as it is sent, and none fails unheard."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

import ray

from raybuffer.core.errors import Error, NotReady
from raybuffer.service.cluster.ray_link import plain
from raybuffer.service.wait import Wait


class Unacknowledged:
    """One copy's writes whose outcome it has not yet seen. The handle bounds their number."""

    def __init__(self) -> None:
        self._writes: deque[tuple[Any, Future[Any]]] = deque()
        self._lock = threading.RLock()

    def add(self, ref: Any) -> None:
        with self._lock:
            self._writes.append((ref, ref.future()))

    def check(self) -> None:
        """Raises if a write is known to have failed. Otherwise it waits for nothing."""
        with self._lock:
            while self._writes and (oldest := self._writes[0][1]).done():
                if oldest.exception() is not None:
                    self.settle()
                self._writes.popleft()

    def settle(self, timeout: float | None = None) -> None:
        """Waits for every write, and raises once for all that failed."""
        with self._lock:
            self._wait(timeout)
            errors = [error for _, future in self._writes if (error := future.exception())]
            self._writes.clear()
        if not errors:
            return
        if not isinstance(first := plain(errors[0]), Error):
            raise first
        count = "An earlier write" if len(errors) == 1 else f"{len(errors):,} earlier writes"
        raise type(first)(f"{count} failed, and this call only reports it: {first}")

    def __reduce__(self) -> Any:
        """A copy must see these writes. Their failures stay with the original."""
        self._wait(None)
        return Unacknowledged, ()

    def _wait(self, timeout: float | None) -> None:
        """Unlike `ray.get`, this unpickles nothing, so it is safe while Ray pickles a task."""
        with self._lock:
            refs = [ref for ref, future in self._writes if not future.done()]
        wait = Wait(timeout)

        def why() -> str:
            return f"{len(refs):,} writes are unacknowledged. Is a shard's node down?"

        while refs:
            if not ray.is_initialized():  # or `ray.wait` would start another Ray
                raise NotReady(f"Ray was shut down with {len(refs):,} writes unacknowledged.")
            refs = ray.wait(refs, num_returns=len(refs), timeout=wait.check(why))[1]
