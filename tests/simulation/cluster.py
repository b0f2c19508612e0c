"""A served buffer and its clients' processes, with the real code on both sides and no Ray."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field

import raybuffer as rb
from raybuffer.core.errors import StorageFull
from raybuffer.service.client.client import Client
from raybuffer.service.client.remote import Remote
from raybuffer.service.host import Host
from raybuffer.service.recipe import Recipe
from tests.faults import images
from tests.simulation.loop import Loop, SimulatedBackground
from tests.simulation.network import Network, SimulatedLink
from tests.simulation.world import Process, World


@dataclass(frozen=True)
class _Recipe(Recipe):
    notes: dict = field(default_factory=dict)

    def note(self, index, key, value):
        self.notes[index, key] = value

    def noted(self, index, key):
        return self.notes.get((index, key))


class Keeper(images.Host):
    def __init__(self, world):
        super().__init__()
        self._world, self.unusable_until = world, 0.0

    def take_over(self):
        if self._world.now < self.unusable_until:
            raise StorageFull("The disk is unusable.")
        return super().take_over()


class _Handle(Remote):
    def _device(self, device):
        return device


class Server:
    """One process of a shard."""

    def __init__(self, cluster, index, keeper, node, arbiter=lambda server: None):
        self.process = Process(cluster.world, f"shard {index}")
        self.loop = cluster.new_loop(self.process)
        self.link = SimulatedLink(cluster, self.loop, own=index)
        self.link.own_server, self.wires, self.connected = self, {}, Counter()
        self._opens_at = keeper.unusable_until + 2  # by when its clients have tried again
        self.loop.call_soon(self._start, cluster.recipe, index, keeper, node, arbiter(self))

    def has_served_since(self, then):
        return self.process.is_alive and max(self.process.paused_until, self._opens_at) < then

    def hang_up(self):
        self.link.hang_up()
        for wire in list(self.wires):
            wire.close()

    def _start(self, recipe, index, keeper, node, arbiter):
        self.host = Host(recipe, index, keeper, self.link, node, arbiter)
        self.host.connected = self.connected


class Shard:
    """What Ray keeps of an actor from one process to the next."""

    def __init__(self, cluster, index):
        self._cluster, self._index, self._world = cluster, index, cluster.world
        self._keeper = Keeper(self._world)
        self.node = f"node {index}"
        self.is_up = True  # as Ray has it
        self.calls = {}  # Ray's, until they have their results

    def start(self):
        self.server = Server(self._cluster, self._index, self._keeper, self.node)
        self.is_up = True
        for call in self.calls:
            call.submit()

    def pause(self, seconds):
        self.server.process.pause(seconds)

    def kill(self, down=1.0, unusable=0.0, is_silent=False):
        """Its memory is kept. Its next process starts after `down` seconds, and cannot open the
        rows for `unusable` more. A silent death closes no socket, as when a node is cut off."""
        server, outside = self.server, self._world.outside
        server.process.is_alive = False
        self._keeper.unusable_until = self._world.now + down + unusable
        outside.after(down if is_silent else 0, server.hang_up)
        outside.after(min(down / 2, 0.5), setattr, self, "is_up", False)
        outside.after(down, self.start)


class Program:
    """A client's process, and its handle."""

    def __init__(self, cluster, name, **options):
        self.process = Process(cluster.world, name)
        loop = cluster.new_loop(self.process)
        self.own_loop = cluster.new_loop(self.process)  # the user's, for `async for`
        self.link = SimulatedLink(cluster, loop, **options)
        self.client = Client(self.link, SimulatedBackground(loop))
        self.handle = _Handle(self.client, cluster.recipe.spec)

    @property
    def absent_seconds(self):
        return self.process.paused_seconds + self.link.cut_off_seconds

    def start(self, work, *arguments):
        return self.process.world.start(self.process, work, *arguments)

    def run_async(self, awaitable):
        """As `asyncio.run`."""
        caller, task = self.process.world.caller, self.own_loop.create_task(awaitable)
        task.add_done_callback(lambda _: caller.wake())
        while not task.done():
            caller.wait(math.inf)
        return task.result()

    def kill(self):
        self.process.is_alive = False
        self.link.hang_up()


class Cluster:
    shard_kind, replicas = Shard, 1

    def __init__(self, world, spec, shards=1):
        self.world, self.network, self._loops = world, Network(world), []
        placement = rb.Placement(shards, replicas=self.replicas)
        self.recipe = _Recipe("simulated", None, spec, placement, (), None, None)
        self.shards = [self.shard_kind(self, index) for index in range(shards)]
        for shard in self.shards:
            shard.start()
        world.push(self._close)
        world.sleep(0.001)

    def new_loop(self, process):
        self._loops.append(Loop(process))
        return self._loops[-1]

    def program(self, name="program", **options):
        """The options are those of its link."""
        return Program(self, name, **options)

    def get(self, ref):
        """As `ray.get`."""
        caller = self.world.caller
        ref.waiters.append(caller.wake)
        while ref.pickled is None:
            caller.wait(math.inf)
        return ref.value()

    def _close(self, _, failure, __):
        """A task's death is often the cause of whatever else went wrong."""
        errors = [error for loop in self._loops for error in loop.unnoticed_errors()]
        for loop in self._loops:
            loop.close()
        if errors:
            raise errors[0] from failure


@contextlib.contextmanager
def served(spec, shards=1, **bounds):
    """A cluster in a world of its own."""
    with World(0, **bounds) as world:
        yield Cluster(world, spec, shards)
