"""A clock, a list of what is due, and processes that can be paused or killed.

Only one thing ever runs at a time, and the seed decides all that is left to chance. Every event
loop runs on one thread. A caller may block, so it has a thread for the sake of its stack, which
runs only while all the others stand still.
"""

import contextlib
import heapq
import itertools
import logging
import math
import random
import secrets
import threading
import time
from unittest import mock

from numpy.random import bit_generator

_TICK = 1e-9  # that an event takes, so that no two readings of the clock are quite the same
_here = threading.local()


class Stuck(AssertionError):
    """The run has used up its time or its events."""


class _Over(BaseException):
    """Unwinds a caller's thread when the run ends."""


class Process:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.is_alive, self.born = True, world.now
        self.paused_until = self.paused_seconds = 0.0
        self.clock_skew = 0.0  # since each machine counts from its own start
        self.log = []  # what raybuffer logged here

    def after(self, seconds, work, *arguments):
        self.world.schedule(self.world.now + seconds, self, work, arguments)

    def pause(self, seconds):
        until = max(self.paused_until, self.world.now + seconds)
        self.paused_seconds += until - max(self.paused_until, self.world.now)
        self.paused_until = until


class Caller:
    """A thread of the user's program."""

    def __init__(self, process):
        self.process, self.is_done = process, False
        self._turn = 0
        self._may_run = _held_lock()

    def wait(self, seconds):
        """Lets the world go on for that long, or until `wake`."""
        world = self.process.world
        if not world.is_over:
            self.wake(seconds)
            world.may_step.release()
            self._may_run.acquire()
        if world.is_over:
            raise world.failure if self is world.main else _Over

    def wake(self, seconds=0.0):
        if seconds < math.inf:
            self.process.after(seconds, self._resume, self._turn)

    def _resume(self, turn):
        if turn == self._turn:
            self._turn += 1
            self._may_run.release()
            self.process.world.may_step.acquire()


class World(contextlib.ExitStack):
    """Within its block, the thread that entered it is a caller that is never paused or killed."""

    def __init__(self, seed, most_seconds=600, most_events=400_000):
        super().__init__()
        self.rng = random.Random(seed)
        self.now = self.began = 1000.0
        self.outside = self.running = Process(self, "outside")
        self.main = Caller(self.outside)
        self.may_step = _held_lock()
        self.is_over, self.failure = False, None
        self._most_seconds, self._most_events = most_seconds, most_events
        self._due, self._order, self._threads = [], itertools.count(), {}

    def __enter__(self):
        _here.world, _here.caller = self, self.main
        self.callback(vars(_here).clear)
        self._replace(time, "monotonic", lambda: self.now + self.running.clock_skew)
        self._replace(time, "monotonic_ns", lambda: int(self.now * 1e9))
        self._replace(time, "time", lambda: self.now + 1.7e9)
        self._replace(secrets, "randbits", self.rng.getrandbits)
        self._replace(secrets, "token_bytes", self.rng.randbytes)
        self._replace(bit_generator, "randbits", self.rng.getrandbits)  # unseeded generators
        logger = logging.getLogger("raybuffer")
        logger.addFilter(self._keep_log)
        self.callback(logger.removeFilter, self._keep_log)
        self._stepper = threading.Thread(target=self._step_all, daemon=True)
        self._stepper.start()
        return self

    def __exit__(self, *error):
        self.is_over = True
        self.may_step.release()
        self._stepper.join()
        for caller, thread in self._threads.items():
            caller._may_run.release()
            thread.join()
        return super().__exit__(*error)

    @property
    def caller(self):
        """None on the thread of the event loops."""
        return getattr(_here, "caller", None)

    def schedule(self, when, process, work, arguments):
        heapq.heappush(self._due, (when, next(self._order), process, work, arguments))

    def start(self, process, work, *arguments):
        """Runs a function as a new caller. An error that it raises ends the run."""
        caller = Caller(process)

        def run():
            _here.world, _here.caller = self, caller
            caller._may_run.acquire()
            try:
                if not self.is_over:
                    work(*arguments)
            except BaseException as error:
                self.fail(error)
            caller.is_done = True
            if not self.is_over:
                self.may_step.release()

        self._threads[caller] = threading.Thread(target=run, daemon=True)
        self._threads[caller].start()
        caller.wake()
        return caller

    def sleep(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.caller.wait(until - self.now)

    def finish(self, callers, seconds=120):
        """Waits for those whose process lives."""
        until = self.now + seconds
        while waiting := [c.process.name for c in callers if c.process.is_alive and not c.is_done]:
            if self.now > until:
                raise Stuck(f"No progress: {', '.join(waiting)} did not finish in {seconds} s.")
            self.sleep(0.25)

    def fail(self, error):
        self.failure = self.failure or error

    def _step_all(self):
        _here.world = self
        self.may_step.acquire()
        for events in itertools.count():
            if self.is_over:
                return
            if events > self._most_events or self.now > self.began + self._most_seconds:
                seconds = self.now - self.began
                self.fail(Stuck(f"No end after {events:,} events and {seconds:,.1f} s."))
            if self.failure is not None:
                self.is_over = True
                self.main._may_run.release()
                return
            try:
                self._step()
            except BaseException as error:
                self.fail(error)

    def _step(self):
        when, _, process, work, arguments = heapq.heappop(self._due)
        if when < process.paused_until:
            self.schedule(process.paused_until, process, work, arguments)
        elif process.is_alive:
            self.now, self.running = max(self.now, when) + _TICK, process
            work(*arguments)

    def _replace(self, module, name, simulated):
        """Only for this world's threads: the process may also have a real Ray and real clients."""
        real = getattr(module, name)

        def either(*arguments):
            return (simulated if getattr(_here, "world", None) is self else real)(*arguments)

        self.enter_context(mock.patch.object(module, name, either))

    def _keep_log(self, record):
        if getattr(_here, "world", None) is not self:
            return True
        self.running.log.append(record.getMessage())
        if record.levelno >= logging.ERROR:
            self.fail(record.exc_info[1] if record.exc_info else AssertionError(record.msg))
        return False


def _held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock
