"""A prefill process writes a KV cache into the pages that a decode process has lent it.

python3 kv_cache.py [DEVICE]
"""

import multiprocessing
import queue
import sys

import numpy

import fenceline
from fenceline import rpc, transfer

PAGES = 64
PAGE_SHAPE = (2, 16, 8, 128)  # Keys and values, tokens, heads, and a head's size.


def prefill(device: str, decode_address: str) -> None:
    cache = numpy.random.default_rng(1).random((PAGES, *PAGE_SHAPE)).astype(numpy.float16)
    with fenceline.Engine(device) as engine, engine.register(cache) as memory:
        ticket = rpc.Client(engine, decode_address).call(timeout=60).decode()
        segment = transfer.Agent(engine).open(decode_address, ticket)
        blocks = transfer.pages(cache[0].nbytes, range(PAGES))
        segment.write(memory, blocks, timeout=60, notify=b"request 1").result()


def decode(device: str) -> bool:
    cache = numpy.zeros((2 * PAGES, *PAGE_SHAPE), numpy.float16)
    arrived: queue.Queue[bytes] = queue.Queue()
    with fenceline.Engine(device) as engine, engine.register(cache) as memory:
        agent = transfer.Agent(engine, on_notification=lambda _, payload: arrived.put(payload))
        # When `with` ends the pages are ours again, whatever has become of the other process.
        with agent.lend(memory, cache[0].nbytes, range(0, 2 * PAGES, 2)) as loan:
            with rpc.Server(engine, lambda _: loan.name.encode()):
                spawn = multiprocessing.get_context("spawn")
                peer = spawn.Process(target=prefill, args=(device, engine.listen()))
                peer.start()
                print("decode:", arrived.get(timeout=60).decode(), "has its cache")
                peer.join()
    expected = numpy.random.default_rng(1).random((PAGES, *PAGE_SHAPE)).astype(numpy.float16)
    return peer.exitcode == 0 and numpy.array_equal(cache[::2], expected) and not cache[1::2].any()


if __name__ == "__main__":
    sys.exit(0 if decode(sys.argv[1] if len(sys.argv) > 1 else "") else "the cache is wrong")
