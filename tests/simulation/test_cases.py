"""Faults that the service once had, each with its right answer. `bugs.py` puts them back."""

import asyncio
import contextlib
import itertools
from collections import Counter

import pytest

import raybuffer as rb
from tests.simulation.cluster import served
from tests.simulation.history import columns, row, samples_in, schema
from tests.simulation.interrupts import at_point, ctrl_c
from tests.simulation.network import Weather
from tests.simulation.workloads import drain

QUEUE = rb.Queue()


def rows(serials):
    return columns([row(serial) for serial in serials])


def serials_of(samples):
    return [[step["serial"] for step in each.steps] for each in samples]


def held(cluster, handle):
    return cluster.get(handle.get(cluster.get(handle.ids())))["serial"].tolist()


def at_every_point(trial):
    """Gives a trial a block in which Ctrl-C comes, at a later point each time."""
    for point in itertools.count():
        interrupted = []

        @contextlib.contextmanager
        def interruption(point=point, interrupted=interrupted):
            try:
                with at_point(point, ctrl_c):
                    yield
            except KeyboardInterrupt:
                interrupted.append(point)

        trial(interruption())
        if not interrupted:
            assert point > 10
            return


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("view", [rb.Window(4), rb.NStep(4, 1.0)], ids=["windows", "n-step"])
def test_an_episode_stays_whole_while_a_full_queue_holds_its_end(view, restarts):
    with served(rb.Spec(16, schema(), view, QUEUE)) as cluster:
        actor, learner = cluster.program(), cluster.program()
        writer = actor.handle.writer()
        writer.extend(rows(range(14)))
        writer.flush()
        writer.extend(columns([row(serial, terminated=serial == 19) for serial in range(14, 20)]))
        closing = actor.start(writer.close)
        if restarts:  # and forgets whose stream this is
            cluster.shards[0].kill()
        cluster.world.sleep(13)
        assert not closing.is_done
        seen = drain(cluster, learner.handle)
    if isinstance(view, rb.Window):
        assert serials_of(seen) == [list(range(start, start + 4)) for start in range(0, 20, 4)]
    else:
        ends = [row(min(start + 3, 19))["next_obs"] for start in range(20)]
        assert [each.steps[0]["next_obs"] for each in seen] == ends


def interrupted_trajectory(interrupt):
    """Gives the windows of eight steps that had a break after the third, and the writer's log."""
    with served(rb.Spec(100, schema(), rb.Window(4, pad=True), QUEUE)) as cluster:
        actor = cluster.program()
        with actor.handle.writer() as writer:
            writer.extend(rows(range(3)))
            writer.flush()
            interrupt(actor)
            cluster.world.sleep(15)
            writer.extend(rows(range(3, 8)))
        return serials_of(drain(cluster, actor.handle)), actor.process.log


def test_a_stopped_writer_keeps_its_trajectory():
    windows, log = interrupted_trajectory(lambda actor: actor.process.pause(15))
    assert (windows, log) == ([[0, 1, 2, 3], [4, 5, 6, 7]], [])


def test_a_writer_that_was_out_of_reach_is_cut_and_told():
    windows, log = interrupted_trajectory(lambda actor: actor.link.cut_off(15))
    assert windows == [[0, 1, 2], [3, 4, 5, 6], [7]]
    assert sum("took it for dead" in line for line in log) == 1


def test_a_cut_writer_is_told_even_if_its_next_store_fails():
    with served(rb.Spec(4, schema(), rb.Window(2, pad=True), QUEUE)) as cluster:
        actor = cluster.program()
        cluster.get(actor.handle.store(rows(range(3)), stream="a"))
        actor.link.cut_off(15)
        cluster.world.sleep(20)
        with pytest.raises(rb.NotReady):
            cluster.get(actor.handle.store(rows([3, 4]), stream="a", timeout=0.1))
        drain(cluster, actor.handle)
        cluster.get(actor.handle.store(rows([5]), stream="a"))
    assert sum("took it for dead" in line for line in actor.process.log) == 1


def test_a_cancelled_wait_for_a_batch_loses_no_row():
    with served(rb.Spec(3000, schema(), sampler=QUEUE), shards=2) as cluster:
        learner, seen, cancelled = cluster.program(), [], 0
        cluster.get(learner.handle.store(rows(range(3000))))
        with learner.handle.batches(30) as batches:
            for _ in range(120):
                patience = cluster.world.rng.uniform(0, 0.002)
                try:
                    batch = learner.run_async(asyncio.wait_for(anext(batches), patience))
                    seen += batch["serial"].tolist()
                except asyncio.TimeoutError:
                    cancelled += 1
        seen += [each.serial for each in drain(cluster, learner.handle)]
    assert cancelled > 20
    assert sorted(seen) == list(range(3000))


def test_ctrl_c_in_a_loop_of_add_loses_no_step():
    with served(rb.Spec(8, schema(), sampler=QUEUE)) as cluster:  # its chunks are of two rows
        handle, steps = cluster.program().handle, [row(serial) for serial in range(5)]

        def trial(interruption):
            writer, added = handle.writer(), 0
            with interruption:
                for step in steps[:3]:
                    writer.add(step)
                    added += 1
            writer.add(steps[4])
            writer.close()
            stored = held(cluster, handle)
            assert stored in ([*range(added), 4], [*range(added + 1), 4])
            cluster.get(handle.clear())

        at_every_point(trial)


def test_a_store_after_an_interrupted_one_is_stored():
    with served(rb.Spec(100, schema())) as cluster:
        handle = cluster.program().handle

        def trial(interruption):
            with interruption:
                handle.store(rows([0, 1]))
            ids = cluster.get(handle.store(rows([2, 3])))
            assert cluster.get(handle.get(ids))["serial"].tolist() == [2, 3]
            assert held(cluster, handle) in ([2, 3], [0, 1, 2, 3])
            cluster.get(handle.clear())

        at_every_point(trial)


def test_ctrl_c_in_a_read_of_a_queue_loses_no_row():
    with served(rb.Spec(100, schema(), sampler=QUEUE)) as cluster:
        handle = cluster.program().handle

        def trial(interruption):
            cluster.get(handle.store(rows(range(4))))
            batches, seen = handle.batches(2), []
            with interruption:
                seen += next(batches)["serial"].tolist()
                batches.close()
            batches.close()
            assert seen + [each.serial for each in drain(cluster, handle)] == [0, 1, 2, 3]

        at_every_point(trial)


def test_ctrl_c_in_a_readers_close_loses_no_credit():
    with served(rb.Spec(100, schema(), limit=rb.Limit(1, 1))) as cluster:
        handle = cluster.program().handle
        cluster.get(handle.store(rows(range(4))))
        used = itertools.count(2, 2)

        def trial(interruption):
            next(batches := handle.batches(2, prefetch=4))
            with interruption:
                batches.close()
            batches.close()
            assert cluster.get(handle.stats()).sampled == next(used)

        at_every_point(trial)


@pytest.mark.parametrize("killed", [0, 1])
def test_a_reader_pays_once_for_what_it_read_while_a_shard_was_down(killed):
    with served(rb.Spec(128, schema(), limit=rb.Limit(1, 1)), shards=2) as cluster:
        handle = cluster.program().handle
        cluster.get(handle.store(rows(range(64))))
        with handle.batches(2, prefetch=2) as batches:
            cluster.shards[killed].kill(down=10)
            next(batches)
            cluster.world.sleep(10)
            next(batches)
        cluster.world.sleep(30)
        assert cluster.get(handle.stats()).sampled == 4


@pytest.mark.parametrize("killed", [0, 1])
def test_credit_returns_though_the_shard_that_was_paid_is_down(killed):
    with served(rb.Spec(128, schema(), limit=rb.Limit(1, 1)), shards=2) as cluster:
        handle = cluster.program().handle
        cluster.get(handle.store(rows(range(64))))
        with handle.batches(2, prefetch=2) as batches:
            next(batches)
            cluster.world.sleep(0.1)
            cluster.shards[killed].kill(down=10)
            assert len(handle) == 32
        cluster.world.sleep(10)
        assert sum(each.server.host.shard.ring.state.drawn for each in cluster.shards) == 2


def test_a_write_whose_reply_is_lost_is_stored_once():
    with served(rb.Spec(1000, schema())) as cluster:
        handle = cluster.program().handle
        cluster.network.weather = Weather(drop=0.2, repeat=0.2)
        for serial in range(50):
            cluster.get(handle.store(rows([serial])))
        assert held(cluster, handle) == list(range(50))


def test_a_seeded_queue_serves_equal_writers_equally():
    with served(rb.Spec(2000, schema(), rb.Window(2), QUEUE, seed=0), shards=2) as cluster:
        handle = cluster.program().handle
        writers = [handle.writer(), handle.writer()]
        for start, writer in zip((0, 1000), writers, strict=True):
            writer.extend(rows(range(start, start + 1000)))
            writer.flush()
        batches = itertools.islice(handle.batches(1), 200)
        shares = Counter(samples_in(batch)[0].serial // 1000 for batch in batches)
    assert 70 < shares[0] < 130  # over four standard deviations


def test_a_shard_that_cannot_open_its_rows_keeps_trying_while_the_other_serves():
    with served(rb.Spec(128, schema()), shards=2) as cluster:
        handle = cluster.program().handle
        cluster.get(handle.store(rows(range(64))))
        cluster.shards[1].kill(unusable=30)
        cluster.world.sleep(2)
        for _ in range(4):
            assert len(cluster.get(handle.sample(8, timeout=10))) == 8
        cluster.get(handle.store(rows(range(64, 70))))
        assert len(handle) == 32 + 6
        cluster.world.sleep(30)
        assert sorted(held(cluster, handle)) == list(range(70))


def test_a_shard_that_was_down_does_not_starve_the_other():
    with served(rb.Spec(400, schema(), rb.Window(2)), shards=2) as cluster:
        handle, serials = cluster.program().handle, itertools.count()

        def write(seconds):
            """A thousand steps a second, in episodes of ten."""
            for _ in range(10 * seconds):
                steps = [row(n, terminated=n % 10 == 9) for n in itertools.islice(serials, 100)]
                writer.extend(columns(steps))
                cluster.world.sleep(0.1)

        with handle.writer() as writer:
            write(1)
            cluster.shards[1].kill(down=8)
            write(10)
        assert sorted(held(cluster, handle)) == list(range(11_000 - 400, 11_000))


@contextlib.contextmanager
def times_out(cluster, stopped):
    began = cluster.world.now
    with pytest.raises(rb.NotReady, match=f"Shard {stopped} is running, but has not answered"):
        yield
    assert 2 <= cluster.world.now - began < 2.6


@pytest.mark.parametrize("is_writing", [False, True])
@pytest.mark.parametrize("sampler", [rb.Uniform(), QUEUE], ids=["uniform", "queue"])
def test_sample_times_out_while_another_shard_than_its_leader_is_stopped(sampler, is_writing):
    with served(rb.Spec(100, schema(), sampler=sampler), shards=2) as cluster:
        program = cluster.program(is_near=False)
        cluster.get(program.handle.store(rows(range(50))))
        cluster.shards[stopped := 1 - program.client.lead()].pause(15)
        if is_writing:  # which the read must see
            program.handle.store(rows(range(50, 60)))
        with times_out(cluster, stopped):
            cluster.get(program.handle.sample(4, timeout=2))


@pytest.mark.parametrize("stopped", [0, 1])
def test_batches_times_out_whichever_shard_is_stopped(stopped):
    with served(rb.Spec(100, schema()), shards=2) as cluster:
        handle = cluster.program().handle
        cluster.get(handle.store(rows(range(50))))
        cluster.shards[stopped].pause(15)
        with times_out(cluster, stopped):
            next(handle.batches(4, timeout=2))


def test_a_sample_that_times_out_at_its_leader_costs_no_credit():
    with served(rb.Spec(128, schema(), limit=rb.Limit(1, 1)), shards=2) as cluster:
        program = cluster.program()
        cluster.get(program.handle.store(rows(range(64))))
        leader = cluster.shards[program.client.lead()]
        ref = program.handle.sample(4, timeout=2)
        while not leader.server.host.shard.ring.state.drawn:  # until it has been paid for
            cluster.world.sleep(1e-5)
        cluster.shards[1 - program.client.lead()].pause(15)
        with pytest.raises(rb.NotReady):
            cluster.get(ref)
        leader.kill()
        cluster.world.sleep(20)
        assert cluster.get(program.handle.stats()).sampled == 0
