"""Compares mooncake.engine with the same calls in C++: two processes, and the same blocks.

Run it with a Python that has ./bindings/mooncake installed. The two take turns, and each figure,
also the ratio, is the median of its rounds.
"""

import argparse
import ctypes
import mmap
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mooncake.engine import TransferEngine

ROOT = Path(__file__).resolve().parent.parent
# Regions, blocks for each, a block's bytes, and threads.
SHAPES = {
    "long prompt": (64, 64, 32768, 1),
    "one page": (64, 1, 32768, 1),
    "ten threads": (64, 8, 32768, 10),
    "token slices": (1, 4096, 256, 1),
    "one block": (1, 1, 32768, 1),
}


def side(device: str, *words: str) -> None:
    """As drop_in.cc, and with its arguments. An address also has the regions' own."""
    regions, blocks, size, threads = map(int, words[:4])
    os.environ["FENCELINE_DEVICE"] = device
    engine = TransferEngine()
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    maps = [mmap.mmap(-1, 2 * size * blocks * threads, flags) for _ in range(regions)]
    bases = [ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in maps]
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") != 0:
        sys.exit(1)
    if engine.batch_register_memory(bases, map(len, maps)) != 0:
        sys.exit(1)
    if len(words) == 4:
        print(f"127.0.0.1:{engine.get_rpc_port()}", *bases, flush=True)
        sys.stdin.read()
        return
    session, *their_bases = words[4].split()

    def work(thread: int, end: float) -> int:
        offsets = [2 * size * (thread * blocks + block) for block in range(blocks)]
        ours = [base + offset for base in bases for offset in offsets]
        theirs = [base + offset for base in map(int, their_bases) for offset in offsets]
        lengths = [size] * len(ours)
        calls = 0
        while calls == 0 or time.monotonic() < end:
            if engine.batch_transfer_sync_write(session, ours, theirs, lengths) != 0:
                sys.exit(1)
            calls += 1
        return calls

    work(0, 0)
    start = time.monotonic()
    with ThreadPoolExecutor(threads) as pool:
        calls = sum(pool.map(work, range(threads), [start + float(words[5])] * threads))
    print(calls / (time.monotonic() - start))


def calls_a_second(command: list[str], seconds: float) -> float:
    """Each side has half of the processors. Linux may otherwise keep both on one for a run."""
    cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
    serve, drive = (["taskset", "-c", ",".join(cpus[half::2]), *command] for half in (0, 1))
    with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        address = server.stdout.readline().decode().strip()
        return float(subprocess.check_output([*drive, address, str(seconds)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", help="drop_in.cc, built. Default: Bazel builds it")
    parser.add_argument("--devices", nargs="+", default=["tcp", "shm"])
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if not options.program:
        subprocess.run(["ci/bazel", "build", "//benchmarks:drop_in"], cwd=ROOT, check=True)
    program = options.program or str(ROOT / "bazel-bin/benchmarks/drop_in")

    print("| Device | Shape | Blocks in a call | C++, GB/s | Drop-in, GB/s | Ratio | Its range |")
    print("|---|---|---|---|---|---|---|")
    for device in options.devices:
        for name in options.shapes:
            regions, blocks, size, _ = SHAPES[name]
            words = [device, *map(str, SHAPES[name])]
            commands = [program, *words], [sys.executable, __file__, "side", *words]
            rounds = [
                [calls_a_second(command, options.seconds) for command in commands]
                for _ in range(options.rounds)
            ]
            plain, drop_in = (
                statistics.median(rates) * regions * blocks * size / 1e9
                for rates in zip(*rounds, strict=True)
            )
            ratios = [second / first for first, second in rounds]
            print(
                f"| {device} | {name} | {regions * blocks} of {size} B | {plain:.2f} "
                f"| {drop_in:.2f} | {statistics.median(ratios):.2f} "
                f"| {min(ratios):.2f} to {max(ratios):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    side(*sys.argv[2:]) if sys.argv[1:2] == ["side"] else main()
