"""Checkpoints and the virtual NIC, in turns with the peers on the same work."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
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


def timed(*command: str | Path) -> float:
    start = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


@contextmanager
def receiving(folder: Path, *flags: str) -> Iterator[str]:
    address = f"127.0.0.1:{free_port()}"
    with running(FENCELINE, "receive", str(folder), "--listen", address, *flags) as receiver:
        assert receiver.stderr is not None
        receiver.stderr.readline()
        yield address


def checkpoint() -> None:
    heading("Device", "`send`", "Ratio", "`fetch`", "Ratio", "`cp`")
    size = 2 << 30
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        source, to = Path(folder, "from/file"), Path(folder, "to")
        source.parent.mkdir()
        with source.open("wb") as file:
            file.writelines([os.urandom(MIB)] * (size // MIB))

        def speed(*command: str | Path) -> float:
            # A hypervisor may take free memory back, and whoever touches it first pays for that.
            for _ in range(2):
                subprocess.run(["cp", source, Path(folder, "warm")], check=True)
                Path(folder, "warm").unlink()
            to.mkdir(exist_ok=True)
            seconds = timed(*command)
            (to / "file").unlink()
            return size / seconds / 1e9

        def sent(device: str) -> float:
            with receiving(to, "--device", device) as address:
                return speed(FENCELINE, "send", source, "--to", address, "--device", device)

        def fetched(device: str) -> float:
            with receiving(source.parent, "--device", device, "--keep-listening") as address:
                flags = ["--from", address, "--checkpoint", "file", "--device", device]
                return speed(FENCELINE, "fetch", to, *flags)

        devices = ("tcp", "shm")
        copied, *ours = in_turns(
            partial(speed, "cp", source, to),
            *(partial(move, device) for device in devices for move in (sent, fetched)),
        )
    for device, rates in zip(devices, (ours[:2], ours[2:]), strict=True):
        cells = (text for rate in rates for text in (f"{rate:.2f} GB/s", f"{rate / copied:.2f}"))
        row(f"`{device}`", *cells, f"{copied:.2f} GB/s")


def files() -> None:
    heading("On", "First", "Again", "Ratio")
    for name, parent in (("tmpfs", "/dev/shm"), ("a disk", "/var/tmp")):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            source, to = Path(folder, "from"), Path(folder, "to")
            for number in range(100_000):
                path = source / str(number // 1000) / str(number)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(os.urandom(1024))

            def sent(is_first: bool, source: Path = source, to: Path = to) -> float:
                if is_first:
                    shutil.rmtree(to, ignore_errors=True)
                os.sync()
                with receiving(to) as address:
                    return timed(FENCELINE, "send", source, "--to", address)

            first, again = in_turns(partial(sent, True), partial(sent, False))
        row(name, f"{first:.1f} s", f"{again:.1f} s", f"{first / again:.1f}")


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
