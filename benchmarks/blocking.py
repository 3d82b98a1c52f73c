"""As blocking.cc, from Python: blocking.py DEVICE ADDRESS."""

import sys
import time

import fenceline
from fenceline import rpc

device, address = sys.argv[1:]
start = time.monotonic()
with fenceline.Engine(device) as engine:
    opening = time.monotonic() - start
    with rpc.Client(engine, address) as client:
        request = bytes(64)
        client.call(request)
        times = []
        first = last = time.monotonic()
        while last - first < 1:
            client.call(request)
            now = time.monotonic()
            times.append(now - last)
            last = now
print(1e3 * opening, 1e6 * (last - first) / len(times), 1e6 * sorted(times)[len(times) * 99 // 100])
