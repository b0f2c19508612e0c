"""Clients in processes of their own, to put a service under load.

They are Ray drivers, forked from one process that has done the imports. As many actors would take
minutes to start, and several times the memory.
"""

import multiprocessing
import os
import signal
import time
from contextlib import ExitStack, closing, contextmanager

import ray
from contestants import served

import raybuffer as rb
from raybuffer.service.cluster import private_ray

NAME = "crowded"  # the service must have this name
STEPS_A_TURN = 16
LONGEST = 120  # seconds of work, in case nobody says stop
_AT_ONCE = 4  # if all started together, they would time out as they join Ray
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["crowd", "numba", "tensordict"])


class Shift:
    """One spell of work. `turns_a_second` is known once it has ended."""

    def __init__(self, turns):
        self._turns = turns
        self.count_from_now()

    def count_from_now(self):
        self._before, self._start = sum(self._turns), time.perf_counter()

    def end(self):
        turns = sum(self._turns) - self._before
        self.turns_a_second = turns / (time.perf_counter() - self._start)
        self.rows_a_second = STEPS_A_TURN * self.turns_a_second


class Crowd:
    """Clients that are not working are paused: even an idle Ray process takes processor time."""

    def __init__(self, count):
        self.is_working, self.turns = _CONTEXT.RawValue("b"), _CONTEXT.RawArray("q", count)
        self.clients = []

    @contextmanager
    def working(self, count=None):
        """Sets that many to work. The `Shift` ends when all that they wrote is acknowledged."""
        clients, shift = self.clients[:count], Shift(self.turns)
        self.is_working.value = True
        _signal(clients, signal.SIGCONT)
        for _, pipe in clients:
            pipe.send(None)
        try:
            yield shift
        finally:
            self.is_working.value = False
        for _, pipe in clients:
            pipe.recv()
        shift.end()
        _signal(clients, signal.SIGSTOP)


@contextmanager
def crowd_of(count, replay, workload, reads):
    """In a turn, a client adds 16 steps and, if it `reads`, takes one batch from `batches()`."""
    crowd, address = Crowd(count), ray.get_runtime_context().gcs_address
    # Ray lowers its workers' priority. Clients get the same, as they would as actors.
    niceness = os.getpriority(os.PRIO_PROCESS, served.shard_pids(replay)[0])
    given = (crowd.is_working, crowd.turns, address, niceness, workload, reads)
    try:
        for first in range(0, count, _AT_ONCE):
            newcomers = [_start(number, *given) for number in range(count)[first:][:_AT_ONCE]]
            crowd.clients += newcomers
            for _, pipe in newcomers:
                pipe.recv()
        _signal(crowd.clients, signal.SIGSTOP)
        yield crowd
    finally:
        for process, _ in crowd.clients:
            process.kill()
            process.join()


def _start(*given):
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_client, args=(theirs, *given), daemon=True)
    with theirs:
        process.start()
    return process, ours


def _signal(clients, number):
    for process, _ in clients:
        os.kill(process.pid, number)


def _client(pipe, number, is_working, turns, address, niceness, workload, reads):
    os.setpriority(os.PRIO_PROCESS, 0, niceness)
    private_ray.init_on_loopback(address=address, log_to_driver=False)
    replay, step = rb.connect(NAME), workload.step()
    with ExitStack() as stack:
        writer = stack.enter_context(replay.writer())
        batches = stack.enter_context(closing(replay.batches(workload.batch))) if reads else None

        def turn():
            for _ in range(STEPS_A_TURN):
                writer.add(step)
            return next(batches).data if reads else None

        for _ in range(32):  # the first reads map the shard's memory and load compiled code
            turn()
        while True:
            writer.flush()
            pipe.send(None)
            pipe.recv()
            deadline = time.perf_counter() + LONGEST
            while is_working.value and time.perf_counter() < deadline:
                turn()
                turns[number] += 1
