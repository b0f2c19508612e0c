"""CPU tensors that pass for CUDA ones. They refuse what CUDA does, and count what costs there."""

import threading
import warnings
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

plainly = torch._C.DisableTorchFunctionSubclass
CPU = torch.device("cpu")

# These need a value on the host, or give a result whose size depends on the values.
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
READS |= {"equal", "allclose", "is_nonzero", "__format__", "__repr__"}
SIZES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
# These describe a tensor and touch no device, so they are not counted as calls.
DESCRIBES = {"__get__", "__set__", "__len__", "__hash__", "dim", "size", "stride", "numel"}
DESCRIBES |= {"is_contiguous", "is_conj", "is_neg", "is_floating_point", "is_complex"}
DESCRIBES |= {"element_size", "data_ptr", "untyped_storage", "storage_offset", "ndimension"}
DESCRIBES |= {"_has_compatible_shallow_copy_type"}
# All that CUDA's kernels are sure to do with uint16, uint32 and uint64: view, copy and convert.
WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}
MOVES = {"view", "reshape", "flatten", "as_strided", "contiguous", "clone", "detach", "copy_", "to"}
MOVES |= {"cat", "cpu", "cuda", "double", "float", "long", "unbind", "__iter__", "split_with_sizes"}
MOVES |= {"__getitem__", "__setitem__", "item", "tolist", "unsqueeze", "squeeze", "__repr__"}


@dataclass
class Costs:
    calls: list = field(default_factory=list)  # the name of each torch call on the GPU
    uploads: list = field(default_factory=list)  # the bytes of each copy
    downloads: list = field(default_factory=list)
    waits: list = field(default_factory=list)  # the stream that the host waited for, each time


class Stream:
    """Work is done at once, but a copy to the host arrives only when someone waits for it."""

    def __init__(self, device=None, priority=0):
        self.device, self._under_way, self._lock = gpu.resolved(device), [], threading.Lock()

    def synchronize(self):
        if gpu.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        self.record_event().synchronize()

    def record_event(self):
        return Event(self, list(self._under_way))

    def wait_stream(self, other):
        """The host does not wait for this."""

    def delay(self, target):
        values = target.clone()
        target.fill_(1)  # so that reading it too early shows
        with self._lock:
            self._under_way.append([target, values])

    def arrive(self, copies):
        with self._lock:
            for copy in filter(None, copies):
                target, source = copy
                target.copy_(source)
                copy.clear()
            self._under_way = list(filter(None, self._under_way))


@dataclass
class Event:
    stream: Stream
    copies: list

    def synchronize(self):
        gpu.note("waits", self.stream)
        self.stream.arrive(self.copies)

    def query(self):
        if not gpu.is_busy:
            self.stream.arrive(self.copies)
        return not any(self.copies)


class Machine:
    """The state of the stand-in's GPUs in this process."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.count, self.room, self.failure = 2, 1 << 40, None
        self.is_busy = False  # whether a copy stays under way until it is waited for
        self.sync_debug_mode, self._taken = "default", {}
        self._thread, self._default_streams = threading.local(), {}
        self.pinned = {}

    @property
    def taken(self):
        """The bytes that live tensors hold, with those that are mapped from another process."""
        return sum(list(self._taken.values()))

    @contextmanager
    def costs(self):
        """Counts what this thread does."""
        self._thread.costs = Costs()
        try:
            yield self._thread.costs
        finally:
            self._thread.costs = None

    def note(self, kind, entry):
        if (costs := getattr(self._thread, "costs", None)) is not None:
            getattr(costs, kind).append(entry)

    def current_device(self):
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self._thread.index = self.resolved(device).index

    def resolved(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if (index := self.current_device() if index is None else index) >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def current_stream(self, device=None):
        device = self.resolved(device)
        default = self._default_streams.setdefault(device, Stream(device))
        return vars(self._thread).get(str(device), default)

    @contextmanager
    def stream(self, stream):
        own, name = vars(self._thread), str(stream.device)
        before = {"index": self.current_device(), name: self.current_stream(stream.device)}
        own |= {"index": stream.device.index, name: stream}
        try:
            yield
        finally:
            own |= before

    def make_room(self, nbytes):
        if self.failure:
            raise RuntimeError(self.failure)
        if self.taken + nbytes > self.room:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")

    def adopt(self, tensor, device):
        """Makes a plain tensor one of that GPU's, and counts its memory."""
        storage, taken = tensor.untyped_storage(), self._taken
        if id(storage) not in taken:
            self.make_room(storage.nbytes())
            taken[id(storage)] = storage.nbytes()
            weakref.finalize(storage, taken.pop, id(storage))
        tensor = tensor.as_subclass(CudaTensor)
        tensor.gpu = device
        return tensor

    def pin(self, tensor):
        self.pinned[id(storage := tensor.untyped_storage())] = True
        weakref.finalize(storage, self.pinned.pop, id(storage), None)
        return tensor

    def is_pinned(self, tensor):
        return id(tensor.untyped_storage()) in self.pinned


gpu = Machine()


class CudaTensor(torch.Tensor):
    gpu = torch.device("cuda", 0)
    device = property(lambda self: self.gpu)
    is_cuda, is_cpu = True, False

    def record_stream(self, stream):
        assert stream.device == self.gpu

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.gpu} device type tensor to numpy.")
        return self.detach().cpu().resolve_conj().numpy()

    def __array__(self, *_, **__):
        return self.numpy()

    def pin_memory(self):
        raise RuntimeError("only dense CPU tensors can be pinned")

    def to(self, *args, **kwargs):
        return transferred(self, *args, **kwargs)

    def cpu(self):
        return self.to(CPU)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        device = next(each.gpu for each in tensors if isinstance(each, cls))
        with plainly():
            if name not in DESCRIBES:
                gpu.note("calls", name)
                _check_dtypes(name, tensors)
            if name == "copy_":
                return _copy(*args, **kwargs)
            if name in ("__getitem__", "__setitem__"):
                _check_indexing(*args)
            elif name not in DESCRIBES:
                _check_devices(name, tensors, device)
            is_sized = name == "repeat_interleave" and "output_size" not in kwargs
            if name in READS | SIZES or (is_sized and len(tensors) > 1):
                gpu.note("downloads", tensors[0].nbytes if name in READS else 8)
                gpu.current_stream(device).synchronize()
            result = function(*args, **kwargs)
            if isinstance(result, torch.Size):
                return result
            return tree_map(lambda each: _on(device, each), result)


def _on(device, value):
    return gpu.adopt(value, device) if type(value) is torch.Tensor else value


def transferred(tensor, *args, **kwargs):
    """`Tensor.to`, for a tensor anywhere."""
    args = [part for a in args for part in ((a.device, a.dtype) if torch.is_tensor(a) else (a,))]
    is_copy = kwargs.pop("copy", False)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    device = tensor.device if device is None else device
    device = gpu.resolved(device) if device.type == "cuda" else device
    with plainly():
        if device == tensor.device and dtype in (None, tensor.dtype) and not is_copy:
            return tensor
        gpu.note("calls", "to")
        result = torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=True)
        if device.type == "cuda":
            result = gpu.adopt(result, device)
        elif non_blocking:
            gpu.pin(result)
        _count_copy(result, tensor, non_blocking)
        return result


def _copy(target, source, non_blocking=False):
    torch._C.TensorBase.copy_(target, source)
    _count_copy(target, source, non_blocking)
    return target


def _count_copy(target, source, non_blocking):
    if target.is_cuda == source.is_cuda or not target.numel():
        return
    on_gpu, on_host = (target, source) if target.is_cuda else (source, target)
    stream = gpu.current_stream(on_gpu.device)
    gpu.note("uploads" if target.is_cuda else "downloads", target.nbytes)
    if not (non_blocking and gpu.is_pinned(on_host)):
        stream.synchronize()
    elif source.is_cuda:
        stream.delay(target)


def _check_dtypes(name, tensors):
    if name not in MOVES and (found := WIDE_UNSIGNED & {each.dtype for each in tensors}):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {found.pop()}')


def _check_devices(name, tensors, device):
    for each in tensors:
        if each.device != device and (each.is_cuda or each.ndim):
            raise RuntimeError(
                f"{name}: Expected all tensors to be on the same device, but found at least two "
                f"devices, {device} and {each.device}!"
            )


def _check_indexing(tensor, index, *value):
    """An index from the host is copied first, and a mask is counted. The host waits for both."""
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [each for each in parts if isinstance(each, torch.Tensor | np.ndarray | list)]
    if arrays and tensor.is_cuda:
        _check_dtypes("index", [tensor])
    for each in arrays:
        if not getattr(each, "is_cuda", False):
            if tensor.is_cuda:
                _count_copy(gpu.adopt(torch.as_tensor(each), tensor.device), torch.empty(0), False)
        elif each.device != tensor.device:
            raise RuntimeError("indices should be either on cpu or on the same device")
        elif each.dtype is torch.bool or not each.ndim:
            gpu.current_stream(each.device).synchronize()
    if value and torch.is_tensor(value[0]) and value[0].is_cuda != tensor.is_cuda:
        if arrays and value[0].ndim:
            _check_devices("index_put", [tensor, value[0]], tensor.device)
        gpu.note("uploads" if tensor.is_cuda else "downloads", value[0].nbytes)
        gpu.current_stream((tensor if tensor.is_cuda else value[0]).device).synchronize()
