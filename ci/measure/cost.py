"""What we cost above the device: instructions, their growth with scale, and memory."""

import re
import resource
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

from .programs import ROOT, free_port, heading, processor_seconds, row, running, serving

PROBE = str(ROOT / "bazel-bin/benchmarks/probe")


@cache
def counted(settings: str) -> tuple[float, int]:
    """Instructions for each operation, of both ends and without the device's; and allocations."""
    with tempfile.NamedTemporaryFile() as profile:
        command = ["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={profile.name}"]
        command += ["--toggle-collect=*Measured*", PROBE, *settings.split(), "count=20000"]
        operations, _, allocations, _ = subprocess.check_output(command, text=True).split()
        annotate = ["callgrind_annotate", "--inclusive=yes", "--threshold=100", profile.name]
        lines = subprocess.check_output(annotate, text=True).splitlines()

    def total(name: str) -> int:
        return next((int(line.split()[0].replace(",", "")) for line in lines if name in line), 0)

    own = total("PROGRAM TOTALS") - total("InstantDevice::Post")
    return own / int(operations), int(allocations)


def cost() -> None:
    heading("Work", "Instructions", "Allocations")
    for work, settings in {
        "a block, in batches of 64": "transfer batch=64",
        "a block, in batches of 640": "transfer batch=640",
        "a block, in batches of 16,384": "transfer batch=16384",
        "the same over 256 regions": "transfer batch=16384 layers=256",
        "a block, in batches of 256": "transfer batch=256",
        "the same, one in each of 256 regions": "transfer batch=256 layers=256",
        "a 64 B call, 64 in flight": "rpc depth=64",
        "a 64 B call, alone": "rpc depth=1",
    }.items():
        instructions, allocations = counted(settings)
        row(work, f"{instructions:,.0f}", allocations)


def growth() -> None:
    heading("Ten times the", "Work", "Before", "After", "Change")
    for what, work, settings, before in [
        ("peers, 4 to 40", "a call", "rpc depth=16 peers=", 4),
        ("peers, 4 to 40", "a block", "transfer peers=", 4),
        ("lanes, 2 to 20", "a call", "rpc depth=64 lanes=", 2),
        ("batch, 64 to 640", "a block", "transfer batch=", 64),
        ("regions, 10 to 100", "a block", "transfer regions=", 10),
        ("idle lanes, 20 to 200", "an empty poll", "idle lanes=", 20),
    ]:
        few, many = (counted(f"{settings}{count}")[0] for count in (before, 10 * before))
        row(what, work, f"{few:,.0f}", f"{many:,.0f}", f"{many / few - 1:+.0%}")


def probe(settings: str) -> tuple[float, int]:
    """Nanoseconds for each operation, and the bytes of heap that setting up took."""
    output = subprocess.check_output([PROBE, *settings.split()], text=True).split()
    return 1e9 * float(output[1]) / int(output[0]), int(output[3])


def footprint() -> None:
    heading("Device", "Empty poll, 20 lanes", "200 lanes", "Heap for a lane", "For a peer with one")
    for device in ("", "tcp", "shm", "fabric:tcp", "tcp-rdm", "fabric:shm"):
        count = 50_000 if device == "fabric:tcp" else 500_000
        idle = f"idle count={count} slots=8 {'device=' + device if device else ''}"
        (quick, small), (slow, large) = (probe(f"{idle} lanes={count}") for count in (20, 200))
        few, many = (probe(f"{idle} peers={count}")[1] for count in (1, 5))
        row(
            f"`{device}`" if device else "none",
            *(f"{each:,.0f} ns" for each in (quick, slow)),
            *(f"{each / 1024:,.1f} KiB" for each in ((large - small) / 180, (many - few) / 4)),
        )


def idle_server(device: str, clients: int) -> list[str]:
    address = f"127.0.0.1:{free_port()}"
    peer = str(ROOT / "bazel-bin/tests/peer")
    with (
        serving(device, address) as server,
        running(peer, "idle", device, address, str(clients)) as client,
    ):
        assert client.stdout is not None
        client.stdout.readline()
        before = processor_seconds(server.pid)
        time.sleep(10)
        share = (processor_seconds(server.pid) - before) / 10
        status = Path(f"/proc/{server.pid}/status").read_text()
    resident = int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024
    return [f"{share:.2%}", f"{resident:.0f} MiB"]


def idle() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    heading("Device", "Processor, one client", "Resident", "Processor, 200 clients", "Resident")
    for device in ("tcp", "shm", "fabric:tcp", "tcp-rdm", "fabric:shm"):
        row(f"`{device}`", *idle_server(device, 1), *idle_server(device, 200))
