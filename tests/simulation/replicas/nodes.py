"""Nodes that are lost, and a Ray that gives its verdicts on them, for shards with replicas."""

import itertools
from collections import Counter

from raybuffer.core.errors import Closed
from raybuffer.service.protocol import Vigil
from raybuffer.service.replication.replica import Replica, is_whole
from raybuffer.service.replication.roster import Roster
from tests.simulation.cluster import Cluster, Keeper, Server, Shard
from tests.simulation.network import SimulatedLink, Wire
from tests.simulation.world import Process


class Node:
    def __init__(self, world, name):
        self.name, self.keeper = name, Keeper(world)
        self.clock_skew = world.rng.choice([0, 300, 10**6])
        self.servers, self.replica = [], None
        self.is_doomed = self.is_dead = False  # Ray will give it up, and has
        self.headless_until = 0.0  # till when its calls to Ray's head are held up

    @property
    def living(self):
        return [each for each in self.servers if each.process.is_alive]

    def run(self, server):
        server.process.clock_skew = self.clock_skew
        self.servers.append(server)
        return server


class ShardServer(Server):
    """It serves no one while it moves in, and no client whose call it holds for its replica."""

    @property
    def has_opened(self):
        return hasattr(self, "host") and self.host.shard is not None

    def _start(self, *arguments):
        super()._start(*arguments)
        answer, world = self.host.answer, self.process.world
        self._opens_at = max(self._opens_at, world.now + 2)

        async def timed(call):
            began, reply = world.now, await answer(call)
            is_vigil = isinstance(call.requests[0], Vigil)
            if reply.obstacle or (world.now > began + 0.2 and not is_vigil):
                self._opens_at = max(self._opens_at, world.now + 1)
            return reply

        self.host.answer = timed


class ReplicaServer:
    """One process of a replica."""

    def __init__(self, shard, node):
        cluster = shard.cluster
        self.process = Process(cluster.world, f"replica on {node.name}")
        self.loop, self.host = cluster.new_loop(self.process), None
        self.wires, self.connected = {}, Counter()
        self.process.after(cluster.world.rng.uniform(0.05, 0.5), self._start, shard, node)

    def hang_up(self):
        for wire in list(self.wires):
            wire.close()

    def _start(self, shard, node):
        self.host = Replica(shard.cluster.recipe.spec.storage, node.keeper, max(shard.rosters))


class SimulatedArbiter:
    """An `Arbiter`. A call that is held up reaches the head late, whatever has happened there."""

    def __init__(self, shard, node, server):
        self._shard, self._node, self._server, self.node = shard, node, server, node.name
        self._link = SimulatedLink(shard.cluster, server.loop)

    async def roster(self):
        return await self._ask_head(lambda: self._shard.roster)

    async def enter(self, roster):
        rosters = self._shard.rosters
        return await self._ask_head(lambda: rosters.setdefault(roster.epoch, roster) is roster)

    async def is_alive(self, node):
        return await self._ask_head(lambda: not self._shard.nodes[node].is_dead)

    async def spare_node(self):
        others = (each.name for each in self._shard.bundles if each is not self._node)
        return await self._ask_head(lambda: next(others, None))

    async def has_replica(self, node):
        return await self._ask_head(lambda: self._shard.nodes[node].replica is not None)

    async def start_replica(self, node):
        await self._ask_head(lambda: self._shard.start_replica(self._shard.nodes[node]))

    async def end_replica(self, node):
        await self._ask_head(lambda: self._shard.kill_replica(self._shard.nodes[node]))

    async def connect(self, node):
        while replica := await self._ask_head(lambda: self._shard.nodes[node].replica):
            if replica.host is not None and replica.process.is_alive:
                return Wire(self._link, replica)
            await self._later(0.1)
        raise Closed("The replica has ended.")

    def resign(self):
        self._shard.end(self._server)

    async def _ask_head(self, answer):
        world = self._server.process.world
        await self._later(world.rng.uniform(2e-4, 2e-3))
        while world.now < self._node.headless_until:
            await self._later(min(self._node.headless_until - world.now, 5))
        result = answer()
        await self._later(world.rng.uniform(2e-4, 2e-3))
        return result

    def _later(self, seconds):
        future = self._server.loop.create_future()
        self._server.process.after(seconds, lambda: future.done() or future.set_result(None))
        return future


class ReplicatedShard(Shard):
    """Ray restarts it in either of its two bundles, and moves a bundle whose node has died."""

    def __init__(self, cluster, index):
        super().__init__(cluster, index)
        self.cluster, self.nodes, self._numbers = cluster, {}, itertools.count()
        self.next_home = None  # unless Ray is to choose
        self.bundles, self.rosters = [], {0: Roster()}
        self._add_node()
        self._add_node()

    @property
    def roster(self):
        return self.rosters[max(self.rosters)]

    @property
    def has_two_copies(self):
        shard = self.server.process.is_alive and self.server.has_opened and self.server.host.shard
        return shard and shard.replica_node and not any(each.is_doomed for each in self.bundles)

    def start(self):
        self.home = home = self.next_home or self._world.rng.choice(self.bundles)
        arbiter = lambda server: SimulatedArbiter(self, home, server)  # noqa: E731
        home.keeper.unusable_until = self._keeper.unusable_until
        self.server = home.run(
            ShardServer(self.cluster, self._index, home.keeper, home.name, arbiter)
        )
        self.server.process.is_alive = not home.is_doomed  # which Ray finds out with its verdict
        self.is_up, self._is_restarting = True, False
        for call in self.calls:
            call.submit()

    def kill(self, *arguments):
        self._is_restarting = True
        super().kill(*arguments)

    def end(self, server):
        server.process.is_alive = False
        server.hang_up()
        if server is self.server and not self._is_restarting and not self.home.is_doomed:
            self.kill(0.5)

    def start_replica(self, node):
        if node.replica is None and node in self.bundles:
            node.replica = node.run(ReplicaServer(self, node))
            node.replica.process.is_alive = not node.is_doomed

    def kill_replica(self, node):
        if replica := node.replica:
            replica.process.is_alive, node.replica = False, None
            self._world.outside.after(0, replica.hang_up)

    def can_spare(self, node):
        """Whether another node has a current copy."""
        others = [self.nodes[name] for name in self.roster.besides(node.name)]
        return any(not each.is_doomed and self._has_copy(each) for each in others)

    def _has_copy(self, node):
        """A device's is in the shard's process."""
        is_open = node is self.home and self.server.process.is_alive and self.server.has_opened
        return is_open or is_whole(node.keeper.files, self.cluster.recipe.spec.storage)

    def lose(self, node, how, verdict, replacement, return_):
        """The last three are seconds: until Ray's verdict, from it until the bundle has a new
        node, and from it until a node that was not powered off is in touch again."""
        node.is_doomed, node.headless_until = True, self._world.now + verdict + return_
        for server in node.living:
            if how == "powered off":
                server.process.is_alive = False
            elif how == "frozen":
                server.process.pause(verdict + return_)
            self._world.outside.after(verdict + return_ + 10, self._end_for_good, server)
        self._world.outside.after(verdict, self._give_up, node, replacement)

    def _give_up(self, node, replacement):
        node.is_dead, node.replica = True, None
        self.bundles.remove(node)
        self._world.outside.after(replacement, self._add_node)
        if node is self.home and not self._is_restarting:
            self.is_up, self._is_restarting = False, True
            self._world.outside.after(self._world.rng.uniform(0.1, 0.7), self.start)

    def _end_for_good(self, server):
        server.process.is_alive = False
        server.hang_up()

    def _add_node(self):
        node = Node(self._world, f"node {self._index}.{next(self._numbers)}")
        self.nodes[node.name] = node
        self.bundles.append(node)


class ReplicatedCluster(Cluster):
    shard_kind, replicas = ReplicatedShard, 2

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.await_two_copies()

    def await_two_copies(self, seconds=120):
        until = self.world.now + seconds
        while not all(shard.has_two_copies for shard in self.shards):
            assert self.world.now < until, f"A shard has had one copy for {seconds} s."
            self.world.sleep(0.25)
