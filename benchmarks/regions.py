"""What many regions cost a request in Python, and what an array of page numbers does.

Run it with a Python that has the package and NumPy. Both engines are in this process.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy

import fenceline
from fenceline import transfer

BLOCKS = 16384
PAGE_BYTES = 4096
ROUNDS = 21


def seconds(*works: Callable[[], object]) -> list[float]:
    """They take turns, and each figure is a median."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(ROUNDS):
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def requests(device: str) -> list[float]:
    with fenceline.Engine(device) as decode, fenceline.Engine(device) as prefill:
        lender, agent, address = transfer.Agent(decode), transfer.Agent(prefill), decode.listen()
        theirs, ours = (numpy.ones(BLOCKS * PAGE_BYTES, numpy.uint8) for _ in range(2))

        def request(cache: fenceline.Memory, source: fenceline.Memory, pages: object) -> None:
            with lender.lend(cache, PAGE_BYTES, pages) as loan:
                segment = agent.open(address, loan.name)
                segment.write(source, transfer.pages(PAGE_BYTES, pages), notify=b"").result()

        return seconds(
            *(
                partial(
                    request,
                    decode.register(numpy.split(theirs, regions)),
                    prefill.register(numpy.split(ours, regions)),
                    numpy.random.default_rng(1).permutation(BLOCKS // regions),
                )
                for regions in (1, 256)
            )
        )


def main() -> None:
    print("| For each of 16,384 | | |\n|---|---|---|")
    for device in ("tcp", "shm"):
        one, many = (1e9 * each / BLOCKS for each in requests(device))
        print(f"| blocks on `{device}`, in 1 region and in 256 | {one:.0f} ns | {many:.0f} ns |")
    array = numpy.random.default_rng(1).permutation(BLOCKS)
    kinds = (partial(transfer.pages, PAGE_BYTES, pages) for pages in (array.tolist(), array))
    listed, arrayed = (1e9 * each / BLOCKS for each in seconds(*kinds))
    print(f"| page numbers, in a list and in an array | {listed:.1f} ns | {arrayed:.1f} ns |")


if __name__ == "__main__":
    main()
