"""The jobs of `pixels.py`: fills buffers with real Atari steps, and weighs and times them."""

import time
from contextlib import ExitStack, closing
from functools import partial

import atari
from contestants import pixel_holders
from timing import timed_together
from weighing import memory_in_use

MODES = ("plain", "frames", "lz4")
SB3_MOST_STEPS = 250_000  # it keeps whole stacks, so a million would take 28 GB


def compare(job):
    """The three ways of storing one game, side by side."""
    from contestants import served

    game, steps = job.arguments["game"], job.arguments["steps"]
    reads = {}
    for mode in MODES:
        holder = partial(pixel_holders.Raybuffer, mode=mode)
        reads[mode] = _weighed(job, f"games/{game}/{mode}", holder, game, steps).sample
    _time(job, game, "in-process", reads)
    reads.clear()
    with ExitStack() as stack:
        for mode in MODES:
            replay = stack.enter_context(served.serve(pixel_holders.spec_of(mode, steps)))
            for episode in atari.episodes(game, steps):
                replay.store(episode)
            batches = stack.enter_context(closing(replay.batches(pixel_holders.BATCH)))
            reads[mode] = lambda batches=batches: next(batches).data
        _time(job, game, "served", reads)


def hold_many(job):
    name, steps, note = job.arguments["holder"], job.arguments["steps"], ""
    if name == "sb3" and steps > SB3_MOST_STEPS:
        steps, note = SB3_MOST_STEPS, f"holds {SB3_MOST_STEPS:,} steps"
    peers = {"cpprb": pixel_holders.Cpprb, "sb3": pixel_holders.Sb3}
    holder = peers.get(name, partial(pixel_holders.Raybuffer, mode=name))
    filled = _weighed(job, f"million/{name}", holder, "ms_pacman", steps, note)
    job.time(f"million/{name}/sample", filled.sample, note=note)


def _weighed(job, name, holder, game, steps, note=""):
    _filled(holder, game, 1000)[0].sample()  # libraries and compiled code are not a step's cost
    before = memory_in_use()
    filled, seconds = _filled(holder, game, steps)
    for how, used in memory_in_use().items():
        job.record(f"{name}/{how}", (used - before[how]) / steps, "bytes a step", note=note)
    if isinstance(filled, pixel_holders.Raybuffer):
        job.record(f"{name}/stats", filled.buffer.stats().bytes / steps, "bytes a step")
        filled.check(atari.episodes(game, min(steps, atari.STEPS_A_FILE)))
    job.record(f"{name}/write", seconds / steps * 1e6, "us a step", note=note)
    return filled


def _filled(holder, game, steps):
    filled, seconds = holder(steps), 0
    for episode in atari.episodes(game, steps):
        start = time.perf_counter()
        filled.write(episode)
        seconds += time.perf_counter() - start
    return filled, seconds


def _time(job, game, way, reads):
    for mode, cost in timed_together(reads, job.seconds / 2, windows=5).items():
        job.record(f"games/{game}/{mode}/sample-{way}", cost, "us")
