"""Doing something in the middle of a call: Ctrl-C, or a switch to the other threads.

CPython does either only as a function starts, as a call returns, or as a loop goes round. The
first two are what a profiler hears of, and every loop here makes a call.
"""

import contextlib
import dis
import inspect
import sys
from pathlib import Path
from unittest import mock

import raybuffer as rb
from raybuffer.core.memory.storage import Source

# The code that keeps state. What it calls is pure, and often cached, so that the number of points
# in it would depend on earlier runs.
_STATEFUL = "service/client/", "core/write/writer.py", "core/write/stage.py", "core/verbs.py"
_SOURCES = tuple(f"{Path(rb.__file__).parent}/{name}" for name in _STATEFUL)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE
_CALLS = {code for name, code in dis.opmap.items() if name.startswith(("CALL", "PRECALL"))}


def ctrl_c():
    raise KeyboardInterrupt


@contextlib.contextmanager
def at_point(number, act):
    """Calls `act` at that point of the block, counted from 0, if it has so many."""

    def hear(frame, event, _):
        nonlocal number
        if _is_point(frame, event) and (number := number - 1) == -1:
            act()

    sys.setprofile(hear)
    try:
        yield
    finally:
        sys.setprofile(None)


def stalls_in_copies(world):
    """A reader's process may be paused between finding where values lie and copying them."""
    copy = Source.host_blobs

    def stalling(source, refs):
        if world.caller not in (None, world.main) and world.rng.random() < 0.1:
            world.caller.process.pause(0.1)
            world.sleep(0.1)
        return copy(source, refs)

    return mock.patch.object(Source, "host_blobs", stalling)


def _is_point(frame, event):
    if frame.f_code.co_flags & _RESUMABLE:  # it may be the garbage collector that resumes it
        return False
    if event == "return":  # Python 3.10 looks for signals after any call
        is_called = frame.f_code.co_filename.startswith(_SOURCES)
        frame = frame.f_back
        if not is_called or frame.f_code.co_code[frame.f_lasti] not in _CALLS | {0}:  # 0: a cache
            return False
    elif event not in ("call", "c_return"):
        return False
    return frame.f_code.co_filename.startswith(_SOURCES)
