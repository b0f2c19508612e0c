"""A link with a delay, for kernels without netem: python delay.py SECONDS DEVICE DEVICE

It makes two TUN devices, and gives each the other's packets that much later. Copying them costs
processor time, so the link is also slower than loopback, alike for all that use it.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

MTU = 65_000  # large, since each packet passes through Python
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def device(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(
        descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI)
    )
    return descriptor


def relay(delay, one, other):
    opposite, on_the_way = {one: other, other: one}, deque()
    while True:
        wait = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for end in select.select(opposite, [], [], wait)[0]:
            on_the_way.append((time.monotonic() + delay, opposite[end], os.read(end, MTU)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(*on_the_way.popleft()[1:])


if __name__ == "__main__":
    ends = [device(name) for name in sys.argv[2:]]
    print("up", flush=True)
    relay(float(sys.argv[1]), *ends)
