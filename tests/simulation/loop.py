"""An asyncio event loop on the world's clock, and the `Background` that runs on one."""

import asyncio
import contextlib

from raybuffer.service.client.background import Background


class Loop(asyncio.AbstractEventLoop):
    """It stands still while its process is paused, and for good once that is killed."""

    def __init__(self, process):
        self.process, self._world = process, process.world
        self._tasks = {}  # those under way, and those that failed

    def time(self):
        return self._world.now

    def call_soon(self, callback, *arguments, context=None):
        return self.call_later(0, callback, *arguments, context=context)

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self.process.after(max(delay, 0), self._run, handle)
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        return self.call_later(when - self.time(), callback, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._forget)
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """Only a callback's errors. A task's are reported when the garbage collector pleases."""
        if "handle" in context:
            self._world.fail(context["exception"])

    def unnoticed_errors(self):
        """Those that ended a task, and that no one has asked for."""
        return [task.exception() for task in self._tasks if task.done() and task._log_traceback]

    def close(self):
        """Unwinds every coroutine now, rather than in the middle of a later run."""
        while self._tasks:
            with contextlib.suppress(Exception):
                self._tasks.popitem()[0].get_coro().close()

    def _forget(self, task):
        if not task._log_traceback:
            del self._tasks[task]

    def _run(self, handle):
        if not handle.cancelled():
            asyncio._set_running_loop(self)
            handle._run()
            asyncio._set_running_loop(None)


class SimulatedBackground(Background):
    def block(self, bell, is_over, seconds):
        caller = self.loop.process.world.caller
        bell.add(caller.wake)
        try:
            if not is_over():
                caller.wait(seconds)
        finally:
            bell.discard(caller.wake)
