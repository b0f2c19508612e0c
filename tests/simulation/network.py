"""What lies between processes: connections that carry real frames, and Ray's calls and refs."""

import pickle
from collections import Counter
from dataclasses import dataclass

import raybuffer as rb
from raybuffer.service import protocol as p
from raybuffer.service.carriers import InMemory, frames

ELSEWHERE = "a shard is on another machine than its reader"


@dataclass
class Weather:
    """The chance that each of these befalls a message."""

    delay: float = 0.0
    drop: float = 0.0
    repeat: float = 0.0


class Network:
    def __init__(self, world):
        self.world, self.weather = world, Weather()
        self.was_slow = False  # whether any message was delayed
        self.messages, self.bytes = Counter(), Counter()  # both ways, by the process that called

    def latency(self, seconds=1e-4):
        """No two messages keep their order."""
        rng = self.world.rng
        if self.befalls(self.weather.delay):
            self.was_slow = True
            return 2 * rng.random() ** 4
        return seconds * rng.uniform(0.5, 2)

    def befalls(self, chance):
        return chance > 0 and self.world.rng.random() < chance

    def count(self, process, payload):
        self.messages[process.name] += 1
        self.bytes[process.name] += len(payload)


class Wire:
    """A `Carrier`: one connection, to one process of a shard."""

    def __init__(self, link, server):
        self.link, self.server, self._network = link, server, link.network
        self.is_open = True
        self._client = None  # once the shard has had a call
        self._replies = {}
        link.wires[self] = server.wires[self] = None

    async def exchange(self, call):
        if not self.is_open:
            raise p.Unreachable("the connection was closed")
        network, frame, reply = self._network, frames.to_bytes(call), self.link.loop.create_future()
        network.count(self.link.process, frame)
        self._replies[reply] = None
        if network.befalls(network.weather.repeat):
            self.server.process.after(network.world.rng.random() ** 4 * 5, self._arrive, frame)
        if network.befalls(network.weather.drop):
            self.close()
        if self.is_open or network.befalls(0.5):  # it may yet arrive, even after its repeat
            self.server.process.after(network.latency(), self._arrive, frame, reply)
        try:
            return frames.from_bytes(await reply, p.Reply)
        finally:
            del self._replies[reply]

    def close(self):
        if not self.is_open:
            return
        self.is_open = False
        del self.link.wires[self], self.server.wires[self]
        if self._client is not None:
            self.server.connected -= Counter([self._client])
        for reply in self._replies:
            if not reply.done():
                reply.set_exception(p.Unreachable("the connection was closed"))

    def _arrive(self, frame, reply=None):
        call = frames.from_bytes(frame, p.Call)
        if self.is_open and self._client is None and self.link.has_sockets:
            self._client = call.client
            self.server.connected[call.client] += 1
        self.server.loop.create_task(self._answer(call, reply))

    async def _answer(self, call, reply):
        network, frame = self._network, frames.to_bytes(await self.server.host.answer(call))
        if reply is not None:
            network.count(self.link.process, frame)
            if network.befalls(network.weather.drop):
                self.close()
            self.link.process.after(network.latency(), _settle, reply, frame)


class Ref:
    """An ObjectRef. Like Ray's, it holds its value pickled."""

    def __init__(self, pickled=None, leader=None):
        self.pickled, self.waiters = pickled, []
        self.leader = leader  # the process that was first given its call
        self.call = None  # unless its value was put

    def set(self, pickled):
        if self.pickled is not None:
            return
        self.pickled = pickled
        for wake in list(self.waiters):
            wake()

    def value(self):
        if isinstance(value := pickle.loads(self.pickled), Exception):
            raise value
        return value


class Cancelled(Exception):
    """What a ref holds after `ray.cancel`."""


class RayCall:
    """It is started again by each new process of its shard, until one has sent the result."""

    def __init__(self, link, shard, work):
        self._link, self._shard, self._work = link, shard, work
        self.ref = Ref(leader=shard.server)
        self.ref.call = self
        self.submit()

    def submit(self):
        server, self._shard.calls[self] = self._shard.server, None
        server.process.after(self._latency(), lambda: server.loop.create_task(self._run(server)))

    def cancel(self):
        """As `ray.cancel`, at its worst: the ref fails even if its value is on its way."""
        self._link.process.after(self._latency(), self._finish, pickle.dumps(Cancelled()))

    def lose_value(self):
        """Ray then runs the call again."""
        self.ref.pickled = None
        self.submit()

    async def _run(self, server):
        try:
            value = await self._work(server.host)
        except rb.Error as error:
            value = error
        if server is self._shard.server:  # Ray takes no result from a process that it has replaced
            server.process.after(self._latency(), self._finish, pickle.dumps(value, 5))

    def _finish(self, pickled):
        self._shard.calls.pop(self, None)
        self.ref.set(pickled)

    def _latency(self):
        network = self._link.network
        return max(self._link.cut_off_until - network.world.now, 0) + network.latency(7e-4)


class SimulatedLink:
    """A `Link`. Without sockets, a shard cannot tell that the client is still connected."""

    service = "simulated"

    def __init__(self, cluster, loop, own=None, is_near=True, has_sockets=True):
        self.network, self.loop, self.process = cluster.network, loop, loop.process
        self.shards, self._shards, self._own = len(cluster.shards), cluster.shards, own
        self.is_near, self.has_sockets = is_near, has_sockets
        self.wires, self.own_server = {}, None
        self.cut_off_until = self.cut_off_seconds = 0.0

    def check(self):
        pass

    def is_up(self, shard):
        return self._shards[shard].is_up

    async def connect(self, shard):
        if shard == self._own:
            return InMemory(self.own_server.host.answer)
        while True:
            await self._call(shard, _door)
            server = self._shards[shard].server
            if server.process.is_alive and self.cut_off_until <= self.network.world.now:
                return Wire(self, server)

    async def leads_to(self, shard, carrier):
        if shard != self._own:
            await self._call(shard, _door)
        return shard == self._own or carrier.server is self._shards[shard].server

    async def whereabouts(self, shard, gpu):
        where = await self._call(shard, lambda host: host.whereabouts(gpu))
        return where if self.is_near else ELSEWHERE

    def run(self, shard, job, on_failure):
        ref = RayCall(self, self._shards[shard], lambda host: host.run(job)).ref
        self.network.count(self.process, job)
        ref.waiters.append(lambda: self.network.count(self.process, ref.pickled))

        def witness():
            ref.waiters.remove(witness)
            try:
                ref.value()
            except (rb.Error, Cancelled) as error:
                self.process.after(self.network.latency(), on_failure, error)

        ref.waiters += [witness] if on_failure else []
        return ref

    def put(self, value):
        return Ref(pickle.dumps(value, 5))

    def silence(self, ref):
        pass

    def ready(self, refs, seconds=0):
        world = self.process.world
        end = world.now + seconds
        while world.now < end and any(ref.pickled is None for ref in refs):
            world.sleep(0.002)
        return [ref for ref in refs if ref.pickled is not None]

    safe = ready

    def hang_up(self):
        for wire in list(self.wires):
            wire.close()

    def cut_off(self, seconds):
        """The process runs on, but nothing reaches it or leaves it."""
        self.cut_off_until = max(self.cut_off_until, self.network.world.now + seconds)
        self.cut_off_seconds += seconds
        self.hang_up()

    async def _call(self, shard, work):
        ref, done = RayCall(self, self._shards[shard], work).ref, self.loop.create_future()
        ref.waiters.append(lambda: _settle(done, None))
        await done
        return ref.value()


async def _door(host):
    pass


def _settle(future, value):
    if not future.done():
        future.set_result(value)
