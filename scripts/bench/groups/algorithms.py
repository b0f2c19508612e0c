"""What particular algorithms need, in process and served. `--only` chooses among the cases.

- hindsight: 256 relabelled rows and their new rewards, in turns with SB3's `HerReplayBuffer`. Both
  hold 100,000 rows. SB3's time grows with that number, and its default is ten times as many.
- update: 16 x 64 latents of 4 KB, in turns with `array[index] = values`. A window of them ends
  acknowledged. In update-awaited, each is acknowledged before the next is made.
- mix: half of each batch from each of two buffers, in turns with one buffer of all the rows.
- episodes-growth, hindsight-growth: writing an episode and reading a batch, with five million rows
  held in turns with half a million.
- expired-growth: reading at those two sizes, when all but the newest 1,000 rows have expired.
"""

import dataclasses
import itertools
from collections import deque
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np
from contestants import local, served
from workloads import FLAGS, Operation, Workload

import raybuffer as rb

HOLDERS = {"local": lambda spec: nullcontext(rb.Buffer(spec)), "served": served.serve}
LENGTH = 50  # of an episode
FRESH = 1000  # rows
GROWTH_HELD = 500_000

_SIZES = {"obs": 25, "achieved": 3, "goal": 3}  # those of the robot arm that HER was made for
_GOALS = {when + name: ((n,), "float32") for when in ("", "next_") for name, n in _SIZES.items()}
REACHING = Workload("reaching", "", {**_GOALS, "action": ((4,), "float32"), **FLAGS}, 100_000, 256)
HINDSIGHT = rb.Hindsight("next_achieved", ("goal", "next_goal"))
LATENTS = Workload("latents", "", {"latent": ((1024,), "float32"), **FLAGS}, 50_000, 16, 64)


def measure(job):
    for (case, sides_of), (holder, hold) in itertools.product(CASES.items(), HOLDERS.items()):
        if job.arguments["only"] in f"{case}/{holder}":
            with ExitStack() as stack:
                job.compare(f"algorithms/{case}/{holder}", sides_of(job, hold, stack))


def hindsight(job, hold, stack):
    from contestants import sb3_her  # only now: the other cases need no SB3

    workload = REACHING.holding(REACHING.held * job.scale)
    replay = stack.enter_context(hold(local.spec_of(workload, view=HINDSIGHT)))
    _fill(replay, workload)
    batches = stack.enter_context(replay.batches(workload.batch))

    def read():
        batch = next(batches)
        reward = _reward(batch["next_achieved"].numpy(), batch["goal"].numpy())
        batch["reward"].numpy()[:] = reward
        return batch.data

    theirs = sb3_her.sampler(workload, _episodes(workload, LENGTH), _reward)
    return {
        "raybuffer": job.side(_streamed(read, replay, workload), workload),
        "sb3": job.side(Operation("sb3", theirs)),
    }


def update(awaits_each, job, hold, stack):
    workload = LATENTS.holding(LATENTS.held * job.scale)
    schema = local.spec_of(workload).schema
    schema = {**schema, "latent": dataclasses.replace(schema["latent"], mutable=True)}
    replay = stack.enter_context(hold(local.spec_of(workload, schema=schema)))
    resolve = partial(local.resolve, local.filled(replay, workload))
    first, array = int(resolve(replay.ids())[0]), np.ones((workload.held, 1024), np.float32)
    drawn = [resolve(replay.sample(workload.batch)).row_ids for _ in range(64)]
    ids, places = itertools.cycle(drawn), itertools.cycle([each.numpy() - first for each in drawn])
    values = np.full((*workload.batch_shape, 1024), 2, np.float32)

    latest = deque(maxlen=1)

    def send():
        latest.append(replay.update(next(ids), {"latent": values}))

    def acknowledged():
        return resolve(latest[0])  # and so is every earlier one

    def awaited():
        send()
        return acknowledged()

    def theirs():
        array[next(places)] = values

    if not awaited() or (resolve(replay.get(drawn[0][0]))["latent"] != 2).any():
        raise RuntimeError("The update did not reach the rows.")
    ours = Operation("raybuffer", awaited if awaits_each else send, acknowledged)
    return {"raybuffer": job.side(ours), "numpy": job.side(Operation("numpy", theirs))}


def mix(name, job, hold, stack):
    workload = job.workload(name)
    half = workload.holding(workload.held / 2)
    one, *two = (
        local.filled(stack.enter_context(hold(local.spec_of(each))), each)
        for each in (workload, half, half)
    )

    def side(source, replays):
        batches = stack.enter_context(source.batches(workload.batch))
        operation = _streamed(
            local.reader(source, workload, batches.__next__), replays[0], workload
        )
        if workload.prioritized:
            settles = [local.settle(replay, workload) for replay in replays]
            operation = dataclasses.replace(operation, finish=lambda: [each() for each in settles])
        return job.side(operation, workload)

    return {"two": side(rb.mix(two, [0.5, 0.5]), two), "one": side(one, [one])}


def growth(operation_on, job, hold, stack):
    small = REACHING.holding(GROWTH_HELD * job.scale)
    sizes = {"10x": small.holding(10 * small.held), "1x": small}
    return {n: job.side(stack.enter_context(operation_on(hold, w))) for n, w in sizes.items()}


@contextmanager
def _writing_and_reading(view, n, hold, workload):
    episode = _episodes(workload, LENGTH)
    with hold(local.spec_of(workload, view=view)) as replay:
        _fill(replay, workload)
        with replay.writer() as writer, replay.batches(n) as batches:

            def cycle():
                writer.extend(episode)
                return next(batches).data

            yield Operation("raybuffer", cycle, writer.flush)


@contextmanager
def _reading_the_unexpired(hold, workload):
    schema = {**local.spec_of(workload).schema, "version": rb.Field((), "int64", role="version")}
    with hold(local.spec_of(workload, schema=schema, limit=rb.Limit(max_lag=0))) as replay:
        _fill(replay, workload, version=0)
        _fill(replay, dataclasses.replace(workload, held=min(FRESH, workload.held // 2)), version=1)
        local.resolve(replay, replay.set_version(1))
        with replay.batches(workload.batch) as batches:
            if (next(batches)["version"] != 1).any():
                raise RuntimeError("A batch held rows that had expired.")
            yield _streamed(lambda: next(batches).data, replay, workload)


def _reward(achieved, goal):
    """0 within reach of the goal, and otherwise -1."""
    return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)


def _episodes(workload, rows):
    return workload.rows(rows) | {"done": np.arange(1, rows + 1) % LENGTH == 0}


def _fill(replay, workload, **constants):
    block = _episodes(workload, size := min(workload.held, 200 * LENGTH))
    block |= {name: np.full(size, value) for name, value in constants.items()}
    for stored in [replay.store(block) for _ in range(-(-workload.held // size))]:
        local.resolve(replay, stored)


def _streamed(read, replay, workload):
    if isinstance(replay, rb.Buffer):
        return Operation("raybuffer", read)
    return served.at_full_speed(Operation("raybuffer", read), replay, workload)


CASES = {
    "hindsight": hindsight,
    "update": partial(update, False),
    "update-awaited": partial(update, True),
    **{f"mix-{name}": partial(mix, name) for name in ("control", "prioritized", "atari")},
    "episodes-growth": partial(growth, partial(_writing_and_reading, rb.Episodes(), 16)),
    "hindsight-growth": partial(growth, partial(_writing_and_reading, HINDSIGHT, 256)),
    "expired-growth": partial(growth, _reading_the_unexpired),
}
