"""The handle on a served buffer."""

import os
import weakref
from typing import Any

import ray
import torch
from typing_extensions import Self

from raybuffer.core.errors import Closed
from raybuffer.core.read.requests import Delivery
from raybuffer.core.spec import Spec, View
from raybuffer.core.tensors import parse_device, usable_device
from raybuffer.service.client import background
from raybuffer.service.client.client import Client
from raybuffer.service.client.remote import Remote
from raybuffer.service.client.results import Arriving
from raybuffer.service.cluster import nodes, private_ray
from raybuffer.service.cluster.ray_link import FORKED, RayLink, TaskBackground, check_process
from raybuffer.service.cluster.teardown import tear_down
from raybuffer.service.options import Placement
from raybuffer.service.protocol import SHUT_DOWN
from raybuffer.service.recipe import Recipe, is_through_client

# A task that is given a handle finds the connections that the worker's last task opened.
_CLIENTS: "weakref.WeakValueDictionary[tuple[str, Any], Client]" = weakref.WeakValueDictionary()


class Handle(Remote):
    """A buffer on Ray actors. It pickles cheaply, and threads may share it.

    A read sees this handle's earlier stores and its flushed writers. Each copy has its own order of
    calls and its own names for streams.
    """

    def __init__(
        self, recipe: Recipe, actors: list[Any], spec: Spec, is_owner: bool = False
    ) -> None:
        self._recipe, self._actors, self._is_owner = recipe, actors, is_owner
        self._is_shut_down = False
        super().__init__(_client_of(recipe, actors), spec)

    @property
    def name(self) -> str | None:
        return self._recipe.name

    @property
    def placement(self) -> Placement:
        return self._recipe.placement

    def shutdown(self) -> None:
        """Fails every waiting call, and frees the actors, their memory and the placement group."""
        if self._client.ended == FORKED:
            raise Closed(FORKED)
        if not self._is_shut_down:
            self._is_shut_down = True
            self._client.end(SHUT_DOWN)
            if ray.is_initialized():
                tear_down(self._recipe, self._actors, self._recipe.own_groups)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        """Only the handle that `serve` returned shuts the buffer down."""
        if self._is_owner:
            self.shutdown()

    def __reduce__(self) -> Any:
        state = {"_seeds_shuffles": self._seeds_shuffles}
        # The recipe's placement group and the actors can be unpickled only once Ray is there.
        joined = Arriving(_join_ray, nodes.session())
        return _unpickled, (joined, self._recipe, self._actors, self._spec), state

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        return f"Handle({name}capacity {self._spec.capacity:,}, {self._shards} shards)"

    def _draw(
        self, n: int, view: View, newest: int | None, timeout: float | None, delivery: Delivery
    ) -> Any:
        if self._spec.sampler.takes_rows and delivery.device is not None:
            # Or the rows might be taken for a ref that no process can open.
            usable_device(delivery.device)
        return super()._draw(n, view, newest, timeout, delivery)

    def _device(self, device: Any) -> str | None:
        """The ref may be meant for another process, so a GPU anywhere in the cluster will do."""
        if device is None:
            return None
        found = parse_device(device)
        if found.type == "cuda" and not torch.cuda.is_available() and not _cluster_has_gpus():
            usable_device(found)
        return str(found)


def _client_of(recipe: Recipe, actors: list[Any]) -> Client:
    check_process()
    is_far = is_through_client(actors[0])
    key = recipe.token, id(actors[0]) if is_far else ray.get_runtime_context().get_job_id()
    if (client := _CLIENTS.get(key)) is None or client.ended is not None:
        link = RayLink(recipe, dict(enumerate(actors)))
        client = _CLIENTS[key] = Client(link, TaskBackground(background.of_this_process(), link))
        if recipe.noted(0, "restarts") is None:  # or a call to its actors might never end
            client.end(SHUT_DOWN)
    return client


def _join_ray(session: str | None) -> None:
    if ray.is_initialized():
        check_process()
    elif not private_ray.join(or_start=False):
        raise Closed(
            "A handle was unpickled in a process that finds no Ray cluster to join. Make that "
            "process a Ray task or actor, or set RAY_ADDRESS."
        )
    if session is not None and nodes.session() not in (session, None):
        raise Closed("This handle's buffer is on another Ray cluster than this process.")


def _unpickled(_: None, recipe: Recipe, actors: list[Any], spec: Spec) -> Handle:
    return Handle(recipe, actors, spec)


def _cluster_has_gpus() -> bool:
    return ray.cluster_resources().get("GPU", 0) > 0


def _end_inherited_clients() -> None:
    for client in _CLIENTS.values():
        client.ended = FORKED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_inherited_clients)
