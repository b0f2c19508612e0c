import pytest
import torch

pytest.register_assert_rewrite("tests.gpu.steps")


@pytest.fixture
def outlasts():
    """On a real GPU: whether work that was queued before a call is still running after it."""

    def run(call):
        for _ in range(3):  # loading a kernel, or taking new memory, may wait
            call()
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)  # clock cycles
        queued = torch.cuda.current_stream().record_event()
        call()
        is_running = not queued.query()
        torch.cuda.synchronize()
        return is_running

    return run
