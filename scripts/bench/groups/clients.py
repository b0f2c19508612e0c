"""Readers and writers in other processes, to put a service under load."""

import time
from contextlib import ExitStack, closing, contextmanager

import ray
from ray import cloudpickle

LONGEST = 120  # seconds, in case nobody says stop


@ray.remote(num_cpus=0, max_concurrency=2)
class Clients:
    """Some writers and readers that take turns. Each has a handle of its own."""

    def open(self, replay, workload, writers, readers):
        handles = [cloudpickle.loads(cloudpickle.dumps(replay)) for _ in range(writers + readers)]
        self.step, self.running, self.opened = workload.step(), True, ExitStack()
        enter = self.opened.enter_context
        self.writers = [enter(handle.writer()) for handle in handles[:writers]]
        self.readers = [enter(closing(h.batches(workload.batch))) for h in handles[writers:]]
        self._turn(1)

    def run(self, steps_a_turn, turns_a_second):
        """Returns rows written and batches read, a second."""
        turns, start = 0, time.perf_counter()
        while self.running and time.perf_counter() - start < LONGEST:
            self._turn(steps_a_turn)
            turns += 1
            if turns_a_second:
                time.sleep(max(0, start + turns / turns_a_second - time.perf_counter()))
        for writer in self.writers:
            writer.flush()
        rate = turns / (time.perf_counter() - start)
        self.opened.close()
        return rate * steps_a_turn * len(self.writers), rate * len(self.readers)

    def stop(self):
        self.running = False

    def _turn(self, steps):
        for writer in self.writers:
            for _ in range(steps):
                writer.add(self.step)
        for reader in self.readers:
            _data = next(reader).data


@contextmanager
def running(processes, replay, workload, writers=0, readers=0, steps_a_turn=16, turns_a_second=0):
    """Runs that many clients in each process. Gives a dict, which on exit holds their rates."""
    ray.get([process.open.remote(replay, workload, writers, readers) for process in processes])
    runs = [process.run.remote(steps_a_turn, turns_a_second) for process in processes]
    rates = {}
    try:
        yield rates
    finally:
        ray.get([process.stop.remote() for process in processes])
    rates["rows"], rates["batches"] = map(sum, zip(*ray.get(runs), strict=True))
