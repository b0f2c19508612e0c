"""The values of refs.

Each is plain arrays on the way, and becomes a Batch or a tensor while Ray unpickles it. That is how
a handle gives real ObjectRefs of torch values from shards that never import torch.
"""

import pickle
import secrets
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.exceptions import RayTaskError

from raybuffer.core.read.parts import Part
from raybuffer.core.read.requests import Delivery
from raybuffer.core.spec import View
from raybuffer.service.protocol import Samples

_SMALL_BYTES = 1 << 17
_PROCESS = secrets.token_hex(8)


class Arriving:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def for_wire(delivery: Delivery) -> Delivery:
    """A shard only passes it on, and must not import what `finish` needs."""
    if delivery.finish is not None:
        delivery = delivery._replace(finish=cloudpickle.dumps(delivery.finish))
    if delivery.device == "cuda":
        import torch

        # An awaited ref is opened on a thread of Ray's, whose current GPU is the first.
        if torch.cuda.is_initialized():
            return delivery._replace(caller=(_PROCESS, f"cuda:{torch.cuda.current_device()}"))
    return delivery


def batch(view: View, parts: list[Samples], delivery: Delivery, evicted: int = 0) -> Arriving:
    """A small one is pickled here, which is quicker. Ray spares a large one a copy."""
    value = Arriving(_open_batch, view, parts, delivery, evicted)
    nbytes = sum(array.nbytes for part in parts for array in part.rows or ())
    return Arriving(pickle.loads, pickle.dumps(value, 5)) if nbytes < _SMALL_BYTES else value


def ids(array: np.ndarray) -> Arriving:
    return Arriving(_open_ids, array)


def _open_batch(view: View, parts: list[Any], delivery: Delivery, evicted: int) -> Any:
    from raybuffer.core.read.assembling import deliver

    if delivery.finish is not None:
        delivery = delivery._replace(finish=pickle.loads(delivery.finish))
    opened = [Part(each.source(), each.selection(), each.places) for each in parts]
    if delivery.caller is not None and delivery.caller[0] == _PROCESS:
        delivery = delivery._replace(device=delivery.caller[1])
    try:
        return deliver(view, opened, delivery, evicted)
    except Exception as error:  # raised here, Ray would report it as a fault of its own
        return RayTaskError("read", traceback.format_exc(), error)


def _open_ids(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array.copy())  # Ray's own copy is shared with every other reader
