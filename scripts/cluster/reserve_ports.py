"""Usage: reserve_ports.py COUNT. Prints that many free ports, for one job on a shared node.

They are not offered to another job for as long as the pipe that they were printed to is open.
"""

import select
import socket
import sys

LOWEST, HIGHEST = 20_000, 32_767  # Linux hands out the ports above these by itself


def bound(port):
    holder = socket.socket()
    try:
        holder.bind(("", port))
    except OSError:
        holder.close()
        raise
    return holder


count = int(sys.argv[1])
for first in range(LOWEST, HIGHEST - count, count + 1):
    ports = range(first + 1, first + 1 + count)
    try:
        claim = bound(first)  # held, since Ray binds the others only many seconds later
        for port in ports:
            bound(port).close()
    except OSError:
        continue
    print(*ports, flush=True)
    pipe = select.poll()
    pipe.register(sys.stdout, select.POLLERR)
    pipe.poll()
    break
else:
    sys.exit(f"error: no {count + 1} ports in a row are free from {LOWEST} to {HIGHEST}.")
