"""The program that holds a shard's files while the shard's own process is away.

It is no Ray worker, since Ray kills those whenever anything runs their node short of memory. So it
must end by itself, which it does when its shard says so, when Ray has given the shard up for good,
or when the node's Ray has gone. It loads only the standard library, and takes a few megabytes.

Each message on its socket is JSON, with the files that it names attached.
"""

import contextlib
import importlib
import json
import os
import select
import signal
import socket
import struct
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

_MOST_FILES = 16
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 2


class Orders(NamedTuple):
    listener: int  # the descriptor of the socket on which the shard calls
    raylet: int  # the pid of the node's Ray
    cluster: str  # the address of Ray's head
    actor: str  # the shard's id
    notes: tuple[str, str]  # the namespace and the prefix of the shard's notes in Ray's store
    path: list[str]  # where to import Ray from


def send(peer: socket.socket, files: dict[str, Any], **facts: Any) -> None:
    message = json.dumps({"names": list(files), **facts}).encode()
    socket.send_fds(peer, [message], [file.fileno() for file in files.values()])


def receive(peer: socket.socket) -> tuple[dict[str, Any], dict[str, Any]]:
    """The files and the facts of the next message."""
    message, descriptors, _, _ = socket.recv_fds(peer, 4096, _MOST_FILES)
    files = [open(descriptor, "r+b", buffering=0) for descriptor in descriptors]  # noqa: SIM115
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not message:
        raise ConnectionResetError("the other process has ended")
    facts = json.loads(message)
    return dict(zip(facts.pop("names"), files, strict=True)), facts


def check_user(peer: socket.socket) -> None:
    """The socket has no file, and so no permissions: any user on the machine can call it."""
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise PermissionError("its socket is another user's")


def is_readable(peer: socket.socket, seconds: float) -> bool:
    poll = select.poll()  # `select` itself fails on a descriptor above 1,023
    poll.register(peer, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def keep(orders: Orders) -> None:
    listener, held = socket.socket(fileno=orders.listener), dict[str, Any]()
    raylet = os.open(f"/proc/{orders.raylet}/stat", os.O_RDONLY)  # which no later process can be
    while wait_for_shard(listener, raylet, orders):
        with listener.accept()[0] as shard, contextlib.suppress(OSError):
            check_user(shard)
            send(shard, held)
            while True:
                held, facts = receive(shard)
                if facts.get("end"):
                    return
                send(shard, {}, pid=os.getpid(), parent=os.getppid())


def wait_for_shard(listener: socket.socket, raylet: int, orders: Orders) -> bool:
    """False if no shard will ever call again."""
    asker, ask_at = 0, 0.0
    try:
        while not is_readable(listener, _POLL_SECONDS):
            if not is_running(raylet):
                return False
            if not asker and time.monotonic() >= ask_at:
                asker = start_asking(orders)
            if asker and (ended := os.waitpid(asker, os.WNOHANG))[0]:
                asker, ask_at = 0, time.monotonic() + _RETRY_SECONDS
                if ended[1] == 0:
                    return False
        return True
    finally:
        if asker:
            os.kill(asker, signal.SIGKILL)
            os.waitpid(asker, 0)


def is_running(stat: int) -> bool:
    try:
        return os.pread(stat, 4096, 0).rpartition(b")")[2].split()[0] != b"Z"
    except ProcessLookupError:
        return False


def start_asking(orders: Orders) -> int:
    """In a child, since Ray's client is large, and ends its process if the head stays silent."""
    keeper = os.getpid()
    try:
        return os.fork() or exit_once_given_up(orders, keeper)
    except OSError:  # the node has no room for a process just now
        return 0


def exit_once_given_up(orders: Orders, keeper: int) -> NoReturn:
    """Exits with 0 only on Ray's word that the shard will not restart."""
    try:
        os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))
        sys.path[:] = orders.path
        ask_until_given_up(orders, keeper)
        os._exit(0)
    finally:
        os._exit(1)


def ask_until_given_up(orders: Orders, keeper: int) -> None:
    import asyncio

    from ray._private.state import GlobalState

    client: Any = importlib.import_module("ray._raylet")
    head, actor = client.GcsClient(address=orders.cluster), client.ActorID.from_hex(orders.actor)
    groups = GlobalState()
    groups._initialize_global_state(
        client.GcsClientOptions.create(orders.cluster, None, True, False)
    )

    async def look_up() -> Any:
        return (await head.async_get_all_actor_info(actor_id=actor, timeout=10)).get(actor)

    while (shard := asyncio.run(look_up())) is not None and shard.state != shard.DEAD:
        # Ray calls an actor whose group was removed "restarting", for ever.
        group = groups.placement_group_table(client.PlacementGroupID(shard.placement_group_id))
        if group.get("state") == "REMOVED":
            if shard.is_detached:  # it keeps its name, and `raybuffer stop` needs its notes
                return
            break
        if os.getppid() != keeper:
            raise ProcessLookupError(keeper)
        time.sleep(_POLL_SECONDS)
    namespace, prefix = orders.notes
    head.internal_kv_del(prefix.encode(), True, namespace.encode(), timeout=10)


def main(orders: Orders) -> None:
    # Ray has its workers, and so their children, marked as the kernel's first victims.
    with contextlib.suppress(OSError):
        as_raylet = Path(f"/proc/{orders.raylet}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(as_raylet)
    if not os.fork():  # an orphan, since Ray kills a worker's children with it
        keep(orders)


if __name__ == "__main__":
    main(Orders(*json.loads(sys.argv[1])))
