"""How a client reaches shards that are Ray actors: by a socket, or else by Ray calls."""

import asyncio
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import ray
from ray._private import worker
from ray.exceptions import RayActorError, RayTaskError

from raybuffer.core.errors import Closed, Error
from raybuffer.service import notices
from raybuffer.service.carriers import Carrier, frames
from raybuffer.service.carriers.sockets import Door, SocketCarrier
from raybuffer.service.client.background import Background, Bell, stand_still_until
from raybuffer.service.protocol import SHUT_DOWN, Call, Reply, Unreachable
from raybuffer.service.recipe import Recipe, find_actor, is_through_client, is_up
from raybuffer.service.shared_memory import Whereabouts
from raybuffer.service.wait import Wait

FORKED = (
    "This process was forked from one that was connected to Ray, which does not survive a fork. "
    'Start it with the "spawn" method, or make it a Ray task.'
)
_RAY_ENDED = "Ray was shut down in this process, so this handle can no longer reach its buffer."
_HOLD_CPU_SECONDS = 0.2
_TRIES = 2  # at a door that a living shard still gives, before it is taken to be blocked

_forks = {"is_from_ray": False}
_links: "weakref.WeakSet[RayLink]" = weakref.WeakSet()  # made since Ray was last shut down

# A thread that is inside Ray while another shuts it down crashes the process. Ray offers no hook
# for its shutdown, so the step after which it counts as down is made to wait for this lock.
_USING_RAY = threading.RLock()


def _disconnect(*args: Any, disconnect: Any = worker.disconnect, **kwargs: Any) -> None:
    with _USING_RAY:
        _links.clear()
        disconnect(*args, **kwargs)
    # Even dropping a ref enters Ray, until its core worker is gone or there is a new one.
    stand_still_until(
        lambda: not hasattr(worker.global_worker, "core_worker") or ray.is_initialized()
    )


worker.disconnect = _disconnect


def check_process() -> None:
    """Before any use of Ray, which would start a new cluster by itself, or hang."""
    if _forks["is_from_ray"]:
        raise Closed(FORKED)
    if not ray.is_initialized():
        raise Closed(_RAY_ENDED)


def plain(error: BaseException) -> BaseException:
    """A shard's error without Ray's wrapping, which would bury the message under a traceback."""
    if isinstance(error, RayTaskError) and isinstance(error.cause, Error):
        return error.cause
    return Closed(SHUT_DOWN) if isinstance(error, RayActorError) else error


def result_of(ref: Any, hint: str = "It may be starting, busy or down.") -> Any:
    """As `ray.get`, but with plain errors, and saying so if the shard is slow to answer."""
    wait, why = Wait(None), lambda: f"A shard has not answered. {hint}"
    while True:
        try:
            return ray.get(ref, timeout=wait.check(why))
        except (RayTaskError, RayActorError) as error:
            raise plain(error) from None
        except ray.exceptions.GetTimeoutError:
            continue


class RayLink:
    """Actors that are not given are found by name. A shard gives the carrier to itself."""

    def __init__(
        self, recipe: Recipe, actors: dict[int, Any], own: tuple[int, Carrier] | None = None
    ) -> None:
        self.service, self.shards = recipe.token, recipe.shards
        self._recipe, self._actors, self._own = recipe, actors, dict([own] if own else [])
        self._doors: dict[int, Door] = {}
        self._blocked: set[Door] = set()
        _links.add(self)

    def check(self) -> None:
        check_process()
        if self not in _links:
            raise Closed(_RAY_ENDED)

    def is_up(self, shard: int) -> bool:
        with _USING_RAY:
            is_known = shard in self._actors and ray.is_initialized()
            return not is_known or is_up(self._actors[shard])

    async def connect(self, shard: int) -> Carrier:
        if shard in self._own:
            return self._own[shard]
        if os.environ.get("RAYBUFFER_SOCKETS") == "0":
            return RayCalls(self, shard)
        if not isinstance(opened := await self._open_socket(shard), str):
            return opened
        notices.say_once(self.service, notices.no_sockets(opened))
        return RayCalls(self, shard)

    async def leads_to(self, shard: int, carrier: Carrier) -> bool:
        if not isinstance(carrier, SocketCarrier):
            return True
        if (door := await self.call(shard, "door")) != carrier.door:
            self._doors.pop(shard, None)
        return door == carrier.door

    async def whereabouts(self, shard: int, gpu: str | None) -> Whereabouts | str | None:
        return await self.call(shard, "whereabouts", gpu)

    def run(self, shard: int, job: bytes, on_failure: Callable[[Any], None] | None) -> Any:
        if on_failure is None:
            return self._actors[shard].run.remote(job)
        ref, witness = self._actors[shard].run_witnessed.remote(job)
        witness.future().add_done_callback(
            lambda done: done.exception() and on_failure(plain(done.exception()))
        )
        return ref

    def pause(self, seconds: float) -> Any:
        return self._actors[0].pause.remote(seconds)

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def silence(self, ref: Any) -> None:
        with _USING_RAY:
            if ray.is_initialized():
                ref.future()

    def ready(self, refs: list[Any], seconds: float = 0) -> list[Any]:
        return _finished(refs, seconds, is_fetched=False)

    def safe(self, refs: list[Any]) -> list[Any]:
        return _finished(refs, 0, is_fetched=self._recipe.has_replicas)

    async def call(self, shard: int, method: str, *arguments: Any) -> Any:
        """Ray repeats it after a crash, so it fails only if the shard has gone for good."""
        try:
            with _USING_RAY:
                result = getattr(self._actor(shard), method).remote(*arguments).future()
            return await asyncio.wrap_future(result)
        except Closed:
            raise
        except RayActorError:
            raise Closed(SHUT_DOWN) from None
        except Exception as error:
            raise Closed(f"Ray can no longer call shard {shard}: {error}") from None

    async def _open_socket(self, shard: int) -> Carrier | str:
        """Text says why it cannot. A restart changes the door, so a failure first asks again."""
        if is_through_client(self._actor(shard)):
            return "this process reaches the cluster through Ray Client. Run it on the cluster"
        door: Any = self._doors.get(shard) or await self.call(shard, "door")
        tries = 0
        while isinstance(door, Door):
            tried = self._doors[shard] = door
            with contextlib.suppress(Unreachable):
                if door not in self._blocked:
                    return await SocketCarrier.open(door)
            door = await self.call(shard, "door")
            if (tries := tries + 1 if door == tried else 0) == _TRIES:
                self._blocked.add(door)
                return (
                    f"this process cannot connect to a shard at {door.host}. Open the ports that "
                    f"RAYBUFFER_PORTS names on the shards' nodes"
                )
        return door

    def _actor(self, shard: int) -> Any:
        self.check()
        if shard not in self._actors:
            try:
                self._actors[shard] = find_actor(self._recipe.shard_name(shard))
            except ValueError:
                raise Closed(SHUT_DOWN) from None
        return self._actors[shard]


class TaskBackground(Background):
    """Ray lends a task's CPU to other tasks only while it waits for a ref, and the task that this
    one waits for may need that CPU. So here a long wait is also a wait for a ref."""

    def __init__(self, shared: Background, link: RayLink) -> None:
        self.loop, self._tasks, self._link = shared.loop, shared._tasks, link

    def block(self, bell: Bell, is_over: Callable[[], bool], seconds: float) -> None:
        end = time.monotonic() + seconds
        super().block(bell, is_over, min(seconds, _HOLD_CPU_SECONDS))
        if is_over() or (left := end - time.monotonic()) <= 0:
            return
        if not _is_plain_task():
            return super().block(bell, is_over, left)
        pause = [self._link.pause(left)]
        while not (is_over() or self._link.ready(pause, 0.02)) and time.monotonic() < end:
            continue


def _is_plain_task() -> bool:
    if not ray.is_initialized() or ray.util.client.ray.is_connected():
        return False
    context = ray.get_runtime_context()
    return context.worker.mode == ray.WORKER_MODE and context.worker.actor_id.is_nil()


class RayCalls:
    is_open = True

    def __init__(self, link: RayLink, shard: int) -> None:
        self._link, self._shard = link, shard

    async def exchange(self, call: Call) -> Reply:
        reply = await self._link.call(self._shard, "carry", frames.to_bytes(call))
        return frames.from_bytes(reply, Reply)

    def close(self) -> None:
        self.is_open = False


def _finished(refs: list[Any], seconds: float, is_fetched: bool) -> list[Any]:
    with contextlib.nullcontext() if seconds else _USING_RAY:  # only a caller's thread waits
        if not ray.is_initialized():
            return refs
        return ray.wait(refs, num_returns=len(refs), timeout=seconds, fetch_local=is_fetched)[0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.update(is_from_ray=ray.is_initialized()))
