"""What a user is told when a guarantee is off: once, with the cause and the remedy."""

import logging

logger = logging.getLogger("raybuffer")

_SAID: set[tuple[str, str]] = set()


def no_crash_survival(cause_and_remedy: str) -> str:
    return (
        f"Rows will not survive a crash of their shard's process, since {cause_and_remedy}, "
        f"or limit the loss with checkpoints."
    )


def no_shared_memory(cause_and_remedy: str) -> str:
    return (
        f"Rows are sent to the reader, which is slower than shared memory, since "
        f"{cause_and_remedy}, "
        f"or set RAYBUFFER_SHARED_MEMORY=0 for the reader to accept that."
    )


def no_sockets(cause_and_remedy: str) -> str:
    return (
        f"Rows travel in Ray calls, which is slower than a direct connection, since "
        f"{cause_and_remedy}, or set RAYBUFFER_SOCKETS=0 for the client to accept that."
    )


def one_copy(shard: int) -> str:
    return (
        f"Shard {shard} has one copy of its rows, which would not survive the loss of its node. "
        f"It makes another as soon as a second node has room."
    )


def say_once(service: str, notice: str) -> None:
    """Once in this process, however many shards and readers the service has."""
    if (service, notice) not in _SAID:
        _SAID.add((service, notice))
        logger.warning("%s", notice)
