"""The stand-in is as strict as CUDA. Where there is a real GPU, it is held to the same tables."""

import numpy as np
import pytest
import torch

REFUSED = {
    "numpy": lambda gpu, host: gpu.numpy(),
    "asarray": lambda gpu, host: np.asarray(gpu),
    "sum of two devices": lambda gpu, host: gpu + host,
    "cat of two devices": lambda gpu, host: torch.cat([gpu, host]),
    "an index from the host": lambda gpu, host: gpu.index_select(0, host),
    "an index from the GPU": lambda gpu, host: host[gpu],
    "pinning": lambda gpu, host: gpu.pin_memory(),
}
WAITING = {
    "item": lambda gpu, host: gpu[0].item(),
    "truth": lambda gpu, host: bool(gpu.any()),
    "cpu": lambda gpu, host: gpu.cpu(),
    "upload": lambda gpu, host: host.to("cuda"),
    "assignment": lambda gpu, host: gpu.__setitem__(slice(None), host),
    "an array as an index": lambda gpu, host: gpu[host.numpy()],
    "a mask": lambda gpu, host: gpu[gpu > 0],
    "nonzero": lambda gpu, host: gpu.nonzero(),
    "repeats": lambda gpu, host: gpu.repeat_interleave(gpu),
}
NOT_WAITING = {
    "pinned upload": lambda gpu, host: host.pin_memory().to("cuda", non_blocking=True),
    "pinned download": lambda gpu, host: host.pin_memory().copy_(gpu, non_blocking=True),
    "gather": lambda gpu, host: gpu[gpu] * 2,
    "counted repeats": lambda gpu, host: gpu.repeat_interleave(gpu, output_size=6),
}


def tensors():
    return torch.arange(4, device="cuda"), torch.arange(4)


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_cuda_refuses(any_gpu, name):
    with pytest.raises((TypeError, RuntimeError), match=r"(?i)device|CPU"):
        REFUSED[name](*tensors())


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_it_moves_wide_unsigned_integers_and_does_no_more_with_them(stand_in, dtype):
    index = tensors()[0]
    values = index.to(dtype)
    assert torch.cat([values, values[:1]]).double().tolist() == [0, 1, 2, 3, 0]
    for use in (lambda: values[index], lambda: values.index_select(0, index), values.sum):
        with pytest.raises(NotImplementedError):
            use()


@pytest.mark.parametrize("name", WAITING | NOT_WAITING)
def test_it_counts_a_wait(stand_in, name):
    given = tensors()
    with stand_in.costs() as costs:
        (WAITING | NOT_WAITING)[name](*given)
    assert len(costs.waits) == (name in WAITING)


@pytest.mark.cuda
@pytest.mark.parametrize("name", WAITING | NOT_WAITING)
def test_a_real_gpu_waits_where_it_does(outlasts, name):
    given = tensors()
    assert outlasts(lambda: (WAITING | NOT_WAITING)[name](*given)) == (name in NOT_WAITING)


def test_a_copy_to_the_host_arrives_only_when_it_is_waited_for(stand_in):
    gpu, host = tensors()
    target = host.pin_memory().copy_(gpu + 5, non_blocking=True)
    assert target.tolist() != [5, 6, 7, 8]
    torch.cuda.current_stream().synchronize()
    assert target.tolist() == [5, 6, 7, 8]
