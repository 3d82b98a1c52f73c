"""What a program gets with no tuning: unpinned, with a Runner, short of processors, from Python."""

import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .programs import FIRST_CPU, ROOT, RUNS, SECOND_CPU, free_port, heading, row, running, serving

DEVICES = ("shm", "tcp")
BLOCKING = [str(ROOT / "bazel-bin/benchmarks/blocking")]
Figures = tuple[float, ...]


def calls(device: str, program: list[str], *words: str, clients: int = 1, cpus: str) -> Figures:
    """The milliseconds of opening, and the mean and the p99 of a call in microseconds."""
    address = f"127.0.0.1:{free_port()}"
    confined = ["taskset", "-c", cpus]
    with serving(device, address, prefix=confined), ExitStack() as stack:
        command = [*confined, *program, device, address, *words]
        callers = [stack.enter_context(running(*command)) for _ in range(clients)]
        outputs = [caller.communicate() for caller in callers]
    if any(errors for _, errors in outputs):
        sys.exit("".join(errors for _, errors in outputs))
    opening, mean, p99 = zip(*(map(float, output.split()) for output, _ in outputs), strict=True)
    return max(opening), statistics.harmonic_mean(mean), max(p99)


def python_with_package(folder: Path) -> str:
    subprocess.run(["/usr/bin/python3", "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-index", ROOT], check=True)
    return str(folder / "bin/python")


def defaults() -> None:
    one, two = str(FIRST_CPU), f"{FIRST_CPU},{SECOND_CPU}"
    openings: dict[str, list[float]] = {device: [] for device in DEVICES}
    with tempfile.TemporaryDirectory() as folder:
        python = [python_with_package(Path(folder)), str(ROOT / "benchmarks/blocking.py")]
        heading("Caller", *(f"`{each}`, {what}" for each in DEVICES for what in ("mean", "p99")))
        for name, program, words, clients, cpus in [
            ("`Invoke`", BLOCKING, [], 1, two),
            ("`Invoke`, with a `Runner`", BLOCKING, ["runner"], 1, two),
            ("`Invoke`, on the server's one processor", BLOCKING, [], 1, one),
            ("`Invoke`, in each of 8 processes", BLOCKING, [], 8, two),
            ("Python's `call`", python, [], 1, two),
        ]:
            cells = []
            for device in DEVICES:
                runs = [
                    calls(device, program, *words, clients=clients, cpus=cpus) for _ in range(RUNS)
                ]
                opening, mean, p99 = map(statistics.median, zip(*runs, strict=True))
                openings[device].append(opening)
                cells += [f"{mean:.1f} µs", f"{p99:.1f} µs"]
            row(name, *cells)
    for device, times in openings.items():
        print(f"\nOpening `{device}` takes {times[0]:.2f} ms, and {times[-1]:.2f} ms in Python.")
