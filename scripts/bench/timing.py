"""Timing shared by every benchmark. It needs only the standard library, so any environment can
import it."""

import ctypes
import os
import platform
import statistics
import time
from pathlib import Path

# Set before NumPy or torch loads: idle pool threads spin, and would take time from a server.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def timed(operation, seconds=0.3, windows=3, finish=None, least_calls=3):
    """Microseconds a call of `operation()`: the median of several windows, after one of warm-up."""
    return statistics.median(window_times(operation, seconds, windows, finish, least_calls))


def window_times(operation, seconds=0.3, windows=3, finish=None, least_calls=3):
    """Microseconds a call in each window.

    `finish()` ends each window inside the timing: a flush, so that writes count once they are
    acknowledged. Windows follow each other and the warm-up without a pause, so a reader cannot
    prefetch off the clock.
    """
    stride = _warm_up(operation, seconds, finish, least_calls)
    return [_window(operation, seconds, finish, least_calls, stride) for _ in range(windows)]


def one_window(operation, seconds, finish=None, pids=(), ramp=0):
    """Microseconds a call: its "time", and with `pids` also the "cpu" that those processes spent.

    The warm-up uses up what a reader prefetched while it waited for its turn. Before it come
    `ramp` calls, or as many as ten windows hold, in which the reader gets back to full speed.
    """
    deadline = time.perf_counter() + 10 * seconds
    for _ in range(ramp):
        if time.perf_counter() < deadline:
            operation()
    stride = _warm_up(operation, seconds, finish, least_calls=3)
    spent, start = processor_seconds(pids), time.perf_counter()
    cost = _window(operation, seconds, finish, 3, stride)
    cores = (processor_seconds(pids) - spent) / (time.perf_counter() - start)
    return {"time": cost, "cpu": cost * cores} if pids else {"time": cost}


def single_calls(operation, after_each, seconds):
    """Like `one_window`, for calls that leave nothing to do ahead. The first is a warm-up."""
    times = []
    while len(times) < 2 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        operation()
        times.append(time.perf_counter() - start)
        after_each()
    return {"time": statistics.fmean(times[1:]) * 1e6}


def in_turns(sides, rounds):
    """What each function of a dict gave in each round. Every other round goes backward, so that a
    steady drift favours none of them."""
    results = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(sides) if number % 2 else sides:
            results[name].append(sides[name]())
    return results


def processor_seconds(pids):
    """Spent by all their threads. /proc counts in ticks of 10 ms, too coarse for a short window."""
    seconds, clock = 0, ctypes.c_int()
    for pid in pids:
        if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, f"Process {pid} has no clock: {os.strerror(error)}")
        seconds += time.clock_gettime(clock.value)
    return seconds


def timed_together(operations, seconds=0.1, windows=7):
    """Like `timed` for a dict of operations. They take turns, so drift harms all of them alike."""
    rounds = [
        {name: timed(operation, seconds, windows=1) for name, operation in operations.items()}
        for _ in range(windows)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in operations}


def latencies(operation, seconds=1.0, between=None):
    """Percentiles of single calls, in microseconds. `between()` runs off the clock."""
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        operation()
        times.append((time.perf_counter() - start) * 1e6)
        if between:
            between()
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    return {"p50": cuts[49], "p99": cuts[98], "max": max(times), "calls": len(times)}


def machine():
    """What to record beside any figure."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
        "system": platform.system(),
        "python": platform.python_version(),
        "load": round(os.getloadavg()[0], 2),
    }


def markdown(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _warm_up(operation, seconds, finish, least_calls):
    """Gives the number of calls after which to read the clock: about a millisecond's worth."""
    operation()  # the first call may compile or connect
    return max(1, int(1000 / _window(operation, seconds / 2, finish, least_calls, stride=1)))


def _window(operation, seconds, finish, least_calls, stride):
    calls, start = 0, time.perf_counter()
    while calls < least_calls or time.perf_counter() - start < seconds:
        for _ in range(stride):
            _last = operation()  # held while the next is made, as in a learner's loop
        calls += stride
    if finish:
        finish()
    return (time.perf_counter() - start) / calls * 1e6
