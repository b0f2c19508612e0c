"""What defines a running service, and the little that it keeps in the cluster's own store."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.experimental import internal_kv

from raybuffer.core.spec import Spec
from raybuffer.service.options import Checkpoints, Placement

NAMESPACE = "raybuffer"
NAMED = "buffer/"


@dataclass(frozen=True)
class Identity:
    """Enough to find a service's actors and notes."""

    token: str  # tells this service from every other
    name: str | None

    def shard_name(self, index: int) -> str:
        """The first shard bears the buffer's name, so Ray sees to it that a name is taken once."""
        if index == 0 and self.name is not None:
            return NAMED + self.name
        return f"shard/{self.token}/{index}"

    def replica_name(self, index: int, node: str) -> str:
        return f"replica/{self.token}/{index}/{node}"

    # Each shard has notes, which outlive its node.

    def notes_of(self, index: int) -> str:
        return f"{self.token}/{index}/"

    def note(self, index: int, key: str, value: str) -> None:
        internal_kv._internal_kv_put(self.notes_of(index) + key, value, namespace=NAMESPACE)

    def noted(self, index: int, key: str) -> str | None:
        value = internal_kv._internal_kv_get(self.notes_of(index) + key, namespace=NAMESPACE)
        return None if value is None else value.decode()

    def note_first(self, index: int, key: str, value: str) -> str | None:
        """Unless there is such a note already. Gives the one that stands."""
        internal_kv._internal_kv_put(self.notes_of(index) + key, value, False, namespace=NAMESPACE)
        return self.noted(index, key)

    def last_epoch(self, index: int) -> int:
        """Of a shard's rosters, or 0."""
        keys = internal_kv._internal_kv_list(self.notes_of(index) + "roster/", namespace=NAMESPACE)
        return max((int(key.rpartition(b"/")[2]) for key in keys), default=0)

    def forget_notes(self) -> None:
        internal_kv._internal_kv_del(f"{self.token}/", del_by_prefix=True, namespace=NAMESPACE)


@dataclass(frozen=True)
class Recipe(Identity):
    spec: Spec  # as it was first served
    placement: Placement
    own_groups: tuple[Any, ...]  # the placement groups, but for the caller's
    restore: str | None
    checkpoints: Checkpoints | None

    @property
    def shards(self) -> int:
        return self.placement.shards

    @property
    def has_replicas(self) -> bool:
        return self.placement.replicas > 1


def tokens_with_note(index: int, key: str) -> list[str]:
    keys = [each.decode() for each in internal_kv._internal_kv_list("", namespace=NAMESPACE)]
    return [each.partition("/")[0] for each in keys if each.endswith(f"/{index}/{key}")]


def find_actor(name: str) -> Any:
    return ray.get_actor(name, namespace=NAMESPACE)


def actor_or_none(name: str) -> Any:
    try:
        return find_actor(name)
    except ValueError:
        return None


def bearer_of(name: str) -> str | None:
    """The id of the actor that has this name now."""
    actor = actor_or_none(name)
    return None if actor is None else actor._actor_id.hex()


def is_up(actor: Any) -> bool:
    """False once Ray has told us that the actor is restarting or dead. Makes no call."""
    if is_through_client(actor):  # which is told nothing
        return True
    return actor._get_local_state() not in (3, 4)  # RESTARTING and DEAD in Ray's ActorState


def is_through_client(actor: Any) -> bool:
    """Whether this process reaches the actor by way of Ray Client, from a `ray://` address."""
    return not isinstance(actor, ray.actor.ActorHandle)
