"""A shard or its replica is stopped at every step of every change, and a good copy must remain."""

import asyncio

import msgspec
import numpy as np
import pytest

import raybuffer as rb
from raybuffer.service import protocol as p
from raybuffer.service.carriers import frames
from raybuffer.service.replication.replica import Replica, is_whole
from raybuffer.service.replication.shipments import Shipments
from tests.faults.images import Host, every_image
from tests.faults.test_each_step import HISTORIES, ask, observe, start  # noqa: F401
from tests.simulation.replicas.run import bytes_of

REPLICATED = rb.Placement(replicas=2)


class Pair:
    """A replica on some files, and the shipments to it."""

    def __init__(self, host):
        self.host, self._replica, self._calls = host, Replica("cpu", host, 0), 0

    async def ask(self, request):
        self._calls += 1
        call = frames.from_bytes(frames.to_bytes(p.Call(1, self._calls, [request])), p.Call)
        return p.unwrap((await self._replica.answer(call)).results[0])

    async def follow(self, shard):
        self._shipments = Shipments(shard.durable, await self.ask(p.Join(keeps_files=True)))
        await self.catch_up()

    async def catch_up(self):
        while True:
            await self.ask(shipment := self._shipments.next())
            self._shipments.arrived()
            if shipment.journal:
                return


@pytest.mark.parametrize("name", HISTORIES)
def test_the_trails_make_the_copies_equal_whichever_the_shard_goes_on_from(start, name):  # noqa: F811
    spec, calls = HISTORIES[name]

    async def run():
        shard, host = start(spec, placement=REPLICATED)
        await (pair := Pair(Host())).follow(shard)
        crashes = []
        for number, call in enumerate(calls):
            change, copy = call(spec), pair.host.image()._replace(notes=host.notes)
            with every_image(host, lambda: None) as images:
                await ask(shard, change, number)
            crashes += [(image, copy) for image in images[1:]]
            await pair.catch_up()
        for image, copy in crashes:
            for own, other in ((image, copy), (copy, image)):
                shard, host = start(spec, own, placement=REPLICATED)
                await (pair := Pair(Host(other))).follow(shard)
                assert bytes_of(host.files) == bytes_of(pair.host.files), image.line
        return len(crashes)

    assert asyncio.run(run()) > 3 * len(calls)


@pytest.mark.parametrize("name", ["inferred", "updates", "queue"])
def test_a_replica_that_is_stopped_has_a_whole_copy_or_knows_that_it_has_none(start, name):  # noqa: F811
    spec, calls = HISTORIES[name]

    async def contents(shard):
        seen = await observe(shard)
        return seen | {"counts": seen["counts"][1:]}  # but for the next id

    async def run():
        shard, host = start(spec, placement=REPLICATED)
        await (pair := Pair(Host())).follow(shard)
        before, notes, verdicts = await contents(shard), dict(host.notes), []
        stops = []
        for number, call in enumerate(calls):
            await ask(shard, call(spec), number)
            with every_image(pair.host, lambda: None) as images:
                await pair.catch_up()
            after = await contents(shard)
            stops += [(image, before, after) for image in images]
            before = after
        for image, *either in stops:
            verdicts.append(is_whole(Host(image).files, "cpu"))
            if verdicts[-1]:
                moved, _ = start(spec, image._replace(notes=notes), placement=REPLICATED)
                assert await contents(moved) in either, image.line
        return set(verdicts)

    assert asyncio.run(run()) == {False, True}


SOUND = p.Patch("1/table", 64, np.array([8]), np.array([4]), np.ones(4, np.uint8))
UNSOUND = {
    "past the end": {"offsets": np.array([61])},
    "before the start": {"offsets": np.array([-1])},
    "too few bytes": {"data": np.ones(3, np.uint8)},
    "a negative size": {"offsets": np.array([8, 0]), "sizes": np.array([8, -4])},
    "another dtype": {"sizes": np.array([4], np.int32)},
    "another file": {"file": "seal"},
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_a_patch_that_does_not_fit_is_refused_and_changes_nothing(fault):
    async def run():
        pair = Pair(Host())
        await pair.ask(p.Join(keeps_files=False))
        await pair.ask(p.Ship([SOUND], (1, 0, np.ones(8, np.uint8))))
        before = pair.host.image()
        with pytest.raises(rb.Error, match="do not fit"):
            await pair.ask(p.Ship([msgspec.structs.replace(SOUND, **UNSOUND[fault])], None))
        assert pair.host.image() == before

    asyncio.run(run())
