"""Starting a service, and finding one that is running."""

import dataclasses
import functools
import os
import secrets
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raybuffer.core import checks
from raybuffer.core.errors import CheckpointError, Closed, ConfigError, NotReady, PlacementError
from raybuffer.core.spec import Disk, Spec, check_room
from raybuffer.core.views.passed_flags import warn_of_passed_flags
from raybuffer.service import notices
from raybuffer.service.cluster import private_ray
from raybuffer.service.cluster.actor import Conditions, Shard
from raybuffer.service.cluster.gpu_nodes import gpus_to_see
from raybuffer.service.cluster.placement import Seat, check_rooms, reserve
from raybuffer.service.cluster.ray_link import result_of
from raybuffer.service.cluster.teardown import (
    STARTED,
    actor_names,
    note_parts,
    replicas_of,
    tear_down,
    tear_down_named,
)
from raybuffer.service.handle import Handle
from raybuffer.service.options import Checkpoints, Placement
from raybuffer.service.recipe import NAMED, NAMESPACE, Recipe, find_actor
from raybuffer.service.wait import Wait

MAX_NAME_LENGTH = 256

_SHARD_OPTIONS = {
    "namespace": NAMESPACE,
    "max_restarts": -1,
    "max_task_retries": -1,
    "enable_task_events": False,
    # Calls that wait count against this, and at the limit would block those that they wait for.
    "max_concurrency": 100_000,
}
# An older Ray hides every GPU from an actor that reserves none.
_SEEING_EVERY_GPU = {
    "runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
}


def serve(
    spec: Spec,
    placement: Placement = Placement(),  # noqa: B008 (it is frozen)
    name: str | None = None,
    detached: bool = False,
    restore: Any = None,
    checkpoints: Checkpoints | None = None,
    timeout: float | None = 60,
) -> Handle:
    """Starts a buffer on Ray actors. With no Ray to join, it starts a private one on loopback.

    `restore` is a checkpoint, or a directory of them. A `detached` buffer outlives this process.
    `timeout` bounds the wait for the cluster to place the shards.
    """
    checks.instance("spec", spec, Spec)
    checks.instance("placement", placement, Placement)
    check_room(spec, placement.shards)
    timeout = checks.seconds("timeout", timeout)
    if checks.flag("detached", detached) and name is None:
        raise ConfigError("A detached buffer needs a name, or nothing could find it to stop it.")
    if name is not None:
        _check_name(name)
    if isinstance(spec.storage, Disk):
        directory = checks.absolute("directory", spec.storage.directory)
        spec = dataclasses.replace(spec, storage=Disk(directory))
    if restore is not None:
        spec, restore = _restored(spec, restore)
    warn_of_passed_flags(spec)
    if checkpoints is not None:
        checkpoints = _prepared(checks.instance("checkpoints", checkpoints, Checkpoints))

    private_ray.join(or_start=True)
    if name in names():
        raise _taken(name)
    seats = reserve(spec, placement, detached, timeout)
    groups = {seat.group.id: seat.group for seat in seats if placement.group is None}
    own_groups = tuple(groups.values())
    recipe = Recipe(secrets.token_hex(8), name, spec, placement, own_groups, restore, checkpoints)
    shards = STARTED[recipe.token] = []
    try:
        for index, seat in enumerate(seats):
            shards.append(_start_shard(recipe, index, seat, detached))
        note_parts(recipe, shards[0])
        found = _wait_until_started(recipe, shards, timeout)
        replicas = [node for _, node in replicas_of(recipe, recipe.shards)]
        check_rooms(spec, placement, [(each.node, each.room) for each in found], replicas)
        result_of(shards[0].begin.remote())
    except BaseException:
        tear_down(recipe, shards, own_groups, gently=False)
        raise
    for obstacle in filter(None, (each.crash_obstacle for each in found)):
        notices.say_once(recipe.token, notices.no_crash_survival(obstacle))
    return Handle(recipe, shards, spec, is_owner=True)


def connect(name: str) -> Handle:
    """A handle on a named buffer, from any job on its cluster."""
    _check_name(name)
    if not private_ray.join(or_start=False):
        raise ConfigError(
            f"There is no buffer named {name!r}, since no Ray cluster is running here. "
            f"Set RAY_ADDRESS, or call ray.init(address=...) first."
        )
    try:
        first = find_actor(NAMED + name)  # an older Ray calls only a handle that is still held
        recipe, spec = result_of(first.introduce.remote())
        shards = [find_actor(recipe.shard_name(index)) for index in range(recipe.shards)]
        return Handle(recipe, shards, spec)
    except (ValueError, Closed):
        raise _unknown(name) from None


def stop(name: str) -> None:
    """Ends a named buffer, even one whose shards cannot answer."""
    _check_name(name)
    try:
        tear_down_named(name)
    except ValueError:
        raise _unknown(name) from None


def names() -> list[str]:
    """The names of the cluster's buffers."""
    return sorted(name.removeprefix(NAMED) for name in actor_names() if name.startswith(NAMED))


@functools.cache
def _actor_class() -> Any:
    """Not made on import: it seeds an older Ray's ids, which forked children would all repeat."""
    return ray.remote(Shard)


def _start_shard(recipe: Recipe, index: int, seat: Seat, detached: bool) -> Any:
    placement = recipe.placement
    options = _actor_class().options(
        name=recipe.shard_name(index),
        lifetime="detached" if detached else "non_detached",
        scheduling_strategy=PlacementGroupSchedulingStrategy(*seat),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        resources=placement.resources,
        **_SHARD_OPTIONS,
        **(_SEEING_EVERY_GPU if gpus_to_see(recipe.spec, placement) else {}),
    )
    try:
        return options.remote(recipe, index)
    except ValueError:
        raise _taken(recipe.name) from None


def _wait_until_started(
    recipe: Recipe, shards: list[Any], timeout: float | None
) -> list[Conditions]:
    # In its own group a shard is sure of its place, and a restore may rightly take long.
    is_bounded = recipe.placement.group is not None and recipe.restore is None
    wait = Wait(timeout if is_bounded else None)
    why = "are being restored" if recipe.restore else "are starting"
    if is_bounded:
        why = "have not started. Is their group's room in use?"
    answers = pending = [shard.conditions.remote() for shard in shards]
    while pending:
        try:
            seconds = wait.check(lambda: f"{len(pending)} of {len(shards)} shards {why}")  # noqa: B023
        except NotReady as error:
            raise PlacementError(str(error)) from None
        done, pending = ray.wait(pending, timeout=seconds)
        for ref in done:
            try:
                ray.get(ref)
            except RayActorError as error:
                raise PlacementError(f"A shard could not start: {error}") from None
            except ray.exceptions.RayTaskError:
                result_of(ref)
    return ray.get(answers)


def _restored(spec: Spec, restore: Any) -> tuple[Spec, str]:
    from raybuffer.core.checkpoint.load import spec_for
    from raybuffer.core.checkpoint.manifest import read_manifest

    manifest = read_manifest(checks.absolute("restore", restore))
    return spec_for(manifest, spec), str(manifest.path)


def _prepared(checkpoints: Checkpoints) -> Checkpoints:
    directory = checks.absolute("directory", checkpoints.directory)
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise CheckpointError(
            f"Cannot keep checkpoints in {directory}: {error.strerror}."
        ) from None
    return dataclasses.replace(checkpoints, directory=directory)


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ConfigError(
            f"name must be printable text of 1 to {MAX_NAME_LENGTH} characters, "
            f"not {checks.shown(name)}."
        )


def _unknown(name: str) -> ConfigError:
    known = ", ".join(map(repr, names())) or "none"
    return ConfigError(f"There is no buffer named {name!r}. The cluster has: {known}.")


def _taken(name: str | None) -> ConfigError:
    return ConfigError(f"A buffer named {name!r} is already running. Use connect(), or stop it.")
