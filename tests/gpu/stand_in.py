"""A strict stand-in for two CUDA GPUs, in this process and in the shards that it starts.

    python -m tests.gpu.stand_in SCRIPT [ARGUMENT...]    # runs a script on it

It shows which calls, copies and waits a GPU would be asked for. It says nothing of their speed.
"""

import functools
import inspect
import os
import runpy
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ray
import torch

from raybuffer.service import cuda_ipc
from raybuffer.service.cluster import launch, nodes
from raybuffer.service.cluster.actor import Shard
from tests.gpu.stand_in_tensors import Stream, gpu, plainly, transferred

FACTORIES = ("empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "randperm")
FROM_HOST = ("tensor", "as_tensor")


@contextmanager
def installed(room_file=None):
    """Gives the `Machine`. Shards read from `room_file` how many bytes their GPU has free."""
    if is_installed():
        yield gpu
        return
    gpu.reset()
    with ExitStack() as stack:
        for owner, replacements in _replacements(room_file):
            for name, value in replacements.items():
                stack.enter_context(mock.patch.object(owner, name, value))
        yield gpu


def is_installed():
    return torch.cuda.Stream is Stream


def _replacements(room_file):
    cuda = {
        "is_available": lambda: gpu.count > 0,
        "is_initialized": lambda: gpu.count > 0,
        "device_count": lambda: gpu.count,
        "init": lambda: None,
        "current_device": gpu.current_device,
        "set_device": gpu.set_device,
        "get_device_name": lambda device=None: "a stand-in",
        "get_device_properties": lambda device: SimpleNamespace(uuid=gpu.resolved(device)),
        "Stream": Stream,
        "stream": gpu.stream,
        "current_stream": gpu.current_stream,
        "synchronize": lambda device=None: gpu.current_stream(device).synchronize(),
        "set_sync_debug_mode": functools.partial(setattr, gpu, "sync_debug_mode"),
        "ipc_collect": lambda: None,
        "empty_cache": lambda: gpu.current_stream().synchronize(),
        "is_current_stream_capturing": lambda: False,
    }
    methods = {
        "to": _to,
        "cuda": lambda tensor, device=None: tensor.to(gpu.resolved(device)),
        "pin_memory": lambda tensor: gpu.pin(tensor.clone()),
        "is_pinned": lambda tensor: gpu.is_pinned(tensor),
    }
    real_nodes = nodes.nodes
    return [
        (torch.cuda, cuda),
        (torch.Tensor, methods),
        (torch, {name: _factory(getattr(torch, name)) for name in FACTORIES + FROM_HOST}),
        (torch.__future__, {"_overwrite_module_params_on_conversion": True}),
        (cuda_ipc, {"reduce_tensor": _share, "rebuild_cuda_tensor": _open_shared}),
        (nodes, {"nodes": lambda: [_with_gpus(node) for node in real_nodes()]}),
        (launch, {"_actor_class": functools.partial(_actor_class, room_file)}),
    ]


def _to(tensor, *args, **kwargs):
    places = [getattr(each, "device", each) for each in (*args, *kwargs.values())]
    if any(str(place).startswith("cuda") for place in places):
        return transferred(tensor, *args, **kwargs)
    return torch._C.TensorBase.to(tensor, *args, **kwargs)


def _factory(real):
    @functools.wraps(real)
    def make(*args, device=None, pin_memory=False, **kwargs):
        if not str(device).startswith("cuda"):
            made = real(*args, device=device, **kwargs)
            return gpu.pin(made) if pin_memory else made
        if real.__name__ in FROM_HOST:
            return real(*args, device="cpu", **kwargs).to(device)
        gpu.note("calls", real.__name__)
        if real.__name__ == "zeros":  # before the host tries, in case it is far too much
            gpu.make_room(real(*args, device="meta", **kwargs).nbytes)
        return gpu.adopt(real(*args, device="cpu", **kwargs), gpu.resolved(device))

    return make


# CUDA IPC, by way of shared memory. The arguments keep the places that they have in torch's own.

_SIGNATURE = inspect.signature(cuda_ipc.rebuild_cuda_tensor)


def _share(tensor):
    with plainly():
        descriptor, size = tensor.untyped_storage()._share_fd_cpu_()
    arguments = dict.fromkeys(_SIGNATURE.parameters) | {
        "tensor_size": tensor.shape,
        "tensor_stride": tensor.stride(),
        "tensor_offset": tensor.storage_offset(),
        "dtype": tensor.dtype,
        "storage_device": tensor.device.index,
        "storage_handle": f"/proc/{os.getpid()}/fd/{descriptor}",
        "storage_size_bytes": size,
    }
    return _open_shared, tuple(arguments.values())


def _open_shared(*arguments):
    given = SimpleNamespace(**_SIGNATURE.bind(*arguments).arguments)
    with open(given.storage_handle, "r+b") as file:
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), given.storage_size_bytes)
    place = given.tensor_offset, given.tensor_size, given.tensor_stride
    tensor = torch.empty(0, dtype=given.dtype).set_(storage, *place)
    return gpu.adopt(tensor, gpu.resolved(given.storage_device))


_open_shared.__signature__ = _SIGNATURE


def _with_gpus(node):
    return node | {"Resources": node["Resources"] | {"GPU": gpu.count}}


@functools.cache
def _actor_class(room_file):
    class ShardOnAStandIn(Shard):
        def _open(self):
            if str(self.recipe.spec.storage).startswith("cuda"):
                from tests.gpu.stand_in import prepare_shard  # only now: it imports torch

                prepare_shard(room_file)
            super()._open()

    return ray.remote(ShardOnAStandIn)


_for_good = ExitStack()


def prepare_shard(room_file):
    _for_good.enter_context(installed())
    if room_file is not None:
        gpu.room = int(Path(room_file).read_text())


if __name__ == "__main__":
    from tests.gpu import stand_in  # under the name by which a shard finds it

    del sys.argv[0]
    with stand_in.installed():
        runpy.run_path(sys.argv[0], run_name="__main__")
