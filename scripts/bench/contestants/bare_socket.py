"""The limit for a read from another machine: a request, and a reply of a batch's bytes, over TCP.

The sender's bytes are ready and the receiver's memory is reused, so only the kernel copies them.
"""

import os
import socket
from contextlib import contextmanager

import ray
from workloads import Operation


@ray.remote(num_cpus=0)
class Sender:
    """An actor only so that Ray puts it on the shard's node."""

    def listen(self, host):
        self.listener = socket.create_server((host, 0))
        return self.listener.getsockname()

    def answer(self, size):
        reply = os.urandom(size)
        with self.listener, _undelayed(self.listener.accept()[0]) as connection:
            while connection.recv(1):
                connection.sendall(reply)


@contextmanager
def exchange(workload, host, resources=None):
    """The operation, whose `run()` gives the bytes received. `host` is the sender's address."""
    reply = memoryview(bytearray(workload.batch_bytes))
    sender = Sender.options(resources=resources).remote()
    address = ray.get(sender.listen.remote(host))
    sender.answer.remote(len(reply))

    def run():
        connection.sendall(b"?")
        rest = reply
        while rest:
            if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("The sender closed the socket within a reply.")
            rest = rest[count:]
        return reply

    with _undelayed(socket.create_connection(address)) as connection:
        yield Operation("socket", run)
    ray.kill(sender)


def _undelayed(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
