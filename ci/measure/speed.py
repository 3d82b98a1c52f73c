"""Checkpoints and the virtual NIC, in turns with the peers on the same work."""

import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from .programs import (
    FENCELINE,
    MIB,
    ON_FIRST,
    ON_SECOND,
    await_listener,
    free_port,
    heading,
    in_turns,
    pingpong_bytes_per_s,
    pingpong_round_trip_us,
    processor_seconds,
    row,
    running,
)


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
        return float(perftest(list(flags), "ib_write_lat", 64, 100_000)[5])

    def speed(*flags: str) -> float:
        return float(perftest(list(flags), "ib_write_bw", MIB, 3000)[3]) * MIB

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
