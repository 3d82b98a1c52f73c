"""Our speed, in turns with the peers on the same work."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .programs import (
    FENCELINE,
    KIB,
    MIB,
    ON_FIRST,
    ON_SECOND,
    RUNS,
    await_listener,
    bench,
    figure,
    free_port,
    heading,
    in_turns,
    iperf3_bytes_per_s,
    memcpy_bytes_per_s,
    pingpong_bytes_per_s,
    pingpong_round_trip_us,
    processor_seconds,
    row,
    running,
    ucx_bytes_per_s,
    ucx_rate,
)


def latency() -> None:
    heading("Device", "64 B call, mean", "p50", "p99", "`fi_pingpong`, mean", "Ratio of means")
    for device in ("tcp", "shm"):
        ours, theirs = [], []
        for _ in range(RUNS):
            theirs.append(pingpong_round_trip_us(device, 64))
            ours.append(bench("rpc", "--device", device))
        rate, p50, p99 = (
            statistics.median(run[key] for run in ours) for key in ("ops_per_s", "p50_us", "p99_us")
        )
        mean, floor = 1e6 / rate, statistics.median(theirs)
        times = (f"{value:.2f} µs" for value in (mean, p50, p99, floor))
        row(f"`{device}`", *times, f"{mean / floor:.2f}")


def rates() -> None:
    heading("Device", "Work, of 64 B", "Ours, batched", "`ucp_am_bw`, unbatched", "Ratio")
    for device in ("tcp", "shm"):
        rate = partial(figure, "ops_per_s")
        works = {
            "calls, 64 in flight": partial(rate, "rpc", "--device", device, "--depth", 64),
            "coalesced messages": partial(rate, "messages", "--device", device),
            "copied messages": partial(rate, "messages", "--device", device, "--mode", "copied"),
        }
        theirs, *ours = in_turns(partial(ucx_rate, device, "ucp_am_bw", 64), *works.values())
        for work, our in zip(works, ours, strict=True):
            cells = (f"{each / 1e6:.2f} M/s" for each in (our, theirs))
            row(f"`{device}`", work, *cells, f"{our / theirs:.1f}")


def bandwidth() -> None:
    heading("Device", "Work", "Ours", "Against", "Ratio")
    for device in ("tcp", "shm"):
        moved = partial(figure, "bytes_per_s", "transfer", "--depth", 4, "--device", device)
        ucx = partial(ucx_bytes_per_s, device)
        ceiling = "`iperf3`" if device == "tcp" else "`memcpy`"
        rows = ["--size", 512, "--rows", 500, "--depth", 4]
        measures: dict[str, Callable[[], float]] = {
            "1 MiB writes": partial(moved, "--size", MIB, "--pool", MIB),
            "`fi_pingpong`": partial(pingpong_bytes_per_s, device, MIB),
            "`ucp_put_bw` 1m": partial(ucx, "ucp_put_bw", MIB),
            ceiling: iperf3_bytes_per_s if device == "tcp" else memcpy_bytes_per_s,
            "1 MiB reads": partial(moved, "--size", MIB, "--pool", MIB, "--op", "read"),
            "`ucp_get`": partial(ucx, "ucp_get", MIB),
            "64 KiB writes": partial(moved, "--size", "64k", "--batch", 8),
            "`ucp_put_bw` 64k": partial(ucx, "ucp_put_bw", 64 * KIB),
            "scattered 4 KiB writes": partial(moved, "--size", "4k", "--batch", 64),
            "`ucp_put_bw` 4k": partial(ucx, "ucp_put_bw", 4 * KIB),
            "embedding gets": partial(figure, "bytes_per_s", "rpc", "--device", device, *rows),
        }
        speeds = dict(zip(measures, in_turns(*measures.values()), strict=True))
        for work, peer in [
            ("1 MiB writes", "`fi_pingpong`"),
            ("1 MiB writes", "`ucp_put_bw` 1m"),
            ("1 MiB writes", ceiling),
            ("1 MiB reads", "`ucp_get`"),
            ("64 KiB writes", "`ucp_put_bw` 64k"),
            ("scattered 4 KiB writes", "`ucp_put_bw` 4k"),
            ("embedding gets", "1 MiB writes"),
        ]:
            ours, theirs = speeds[work] / 1e9, speeds[peer] / 1e9
            against = f"{peer.split()[0] if '`' in peer else 'our ' + peer} {theirs:.2f} GB/s"
            row(f"`{device}`", work, f"{ours:.2f} GB/s", against, f"{ours / theirs:.2f}")


def checkpoint() -> None:
    heading("Device", "`send`", "`cp`", "Ratio")
    size = 4 << 30
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        source, copy = Path(folder, "file"), Path(folder, "to/file")
        copy.parent.mkdir()
        with source.open("wb") as file:
            file.writelines([os.urandom(1 << 20)] * (size >> 20))

        def speed(*command: str) -> float:
            start = time.monotonic()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds = time.monotonic() - start
            copy.unlink()
            return size / seconds / 1e9

        def sent(device: str) -> float:
            address = f"127.0.0.1:{free_port()}"
            receive = [FENCELINE, "receive", str(copy.parent), "--listen", address]
            with running(*receive, "--device", device) as receiver:
                assert receiver.stderr is not None
                receiver.stderr.readline()
                return speed(FENCELINE, "send", str(source), "--to", address, "--device", device)

        copied, *ours = in_turns(
            partial(speed, "cp", str(source), str(copy)), partial(sent, "tcp"), partial(sent, "shm")
        )
    for device, rate in zip(("tcp", "shm"), ours, strict=True):
        print(f"| `{device}` | {rate:.2f} GB/s | {copied:.2f} GB/s | {rate / copied:.2f} |")


def perftest(flags: list[str], program: str, size: int, count: int) -> list[str]:
    """The columns of its result."""
    port = free_port()
    command = [FENCELINE, "exec", *flags, "--", program, "-F", "-p", str(port)]
    command += ["-s", str(size), "-n", str(count)]
    with running(*ON_SECOND, *command):
        await_listener(port)
        output = subprocess.check_output([*ON_FIRST, *command, "127.0.0.1"], text=True)
    return next(line.split() for line in output.splitlines() if line.split()[:1] == [str(size)])


def nic() -> None:
    def one_way(*flags: str) -> float:
        return float(perftest(list(flags), "ib_write_lat", 64, 500 if flags else 100_000)[5])

    def speed(*flags: str) -> float:
        return float(perftest(list(flags), "ib_write_bw", MIB, 500 if flags else 3000)[3]) * MIB

    trip, floor, *ours = in_turns(
        partial(pingpong_round_trip_us, "shm", 64),
        partial(pingpong_bytes_per_s, "shm", MIB),
        one_way,
        speed,
        partial(one_way, "--no-ptrace"),
        partial(speed, "--no-ptrace"),
    )
    heading("", "`ib_write_lat`, 64 B", "Ratio", "`ib_write_bw`, 1 MiB", "Ratio")
    for name, (time_us, rate) in {
        "`fi_pingpong` on shm": (trip / 2, floor),
        "With ptrace": (ours[0], ours[1]),
        "Without": (ours[2], ours[3]),
    }.items():
        ratios = f"{2 * time_us / trip:.2f}", f"{rate / floor:.2f}"
        row(name, f"{time_us:.2f} µs", ratios[0], f"{rate / 1e9:.2f} GB/s", ratios[1])
    port = free_port()
    with running(FENCELINE, "exec", "--", "ibv_rc_pingpong", "-g", "1", "-p", str(port)) as waiting:
        await_listener(port)
        before = processor_seconds(waiting.pid)
        time.sleep(5)
        print(
            f"\nIdle, it takes {(processor_seconds(waiting.pid) - before) / 5:.2%} of a processor."
        )
