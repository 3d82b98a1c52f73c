"""Runs Fenceline and its peers, pinned, and reads their figures."""

import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FENCELINE = str(ROOT / "bazel-bin/tools/fenceline")
RUNS = int(os.environ.get("FENCELINE_BENCH_RUNS", "5"))
FIRST_CPU, SECOND_CPU = sorted(os.sched_getaffinity(0))[:2]
ON_FIRST = ["taskset", "-c", str(FIRST_CPU)]
ON_SECOND = ["taskset", "-c", str(SECOND_CPU)]
PINNED = ["--cpus", f"{FIRST_CPU},{SECOND_CPU}"]
KIB, MIB = 1 << 10, 1 << 20


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")


def in_turns(*measures: Callable[[], float]) -> list[float]:
    """The median of each. They alternate, so that a change in the machine's speed meets all."""
    runs = [[measure() for measure in measures] for _ in range(RUNS)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


@contextmanager
def running(*command: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()


@contextmanager
def serving(
    device: str, address: str, *flags: str, prefix: Sequence[str] = ()
) -> Iterator[subprocess.Popen[str]]:
    command = [FENCELINE, "bench", "rpc", "--device", device, "--listen", address, *flags]
    with running(*prefix, *command) as server:
        assert server.stderr is not None
        line = server.stderr.readline()
        if not line.startswith("listening"):
            sys.exit(line)
        yield server


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def await_listener(port: int) -> None:
    """Without connecting, which would use up a peer's one client."""
    for _ in range(1000):
        lines = (Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()).split("\n")
        if any(f":{port:04X} " in line and " 0A " in line for line in lines):
            return
        time.sleep(0.01)
    sys.exit(f"a peer did not listen on port {port}")


def processor_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def bench(*words: object) -> dict[str, float]:
    command = [FENCELINE, "bench", *map(str, words), *PINNED, "--json"]
    command += [] if "--seconds" in words else ["--seconds", "1"]
    # Under a plan it names its first failure, which would land in the middle of a table.
    errors = subprocess.DEVNULL if "--faults" in words else None
    result: dict[str, float] = json.loads(subprocess.check_output(command, stderr=errors))
    return result


def figure(key: str, *words: object) -> float:
    return bench(*words)[key]


def iterations_for(device: str, size: int) -> int:
    """About half a second's worth."""
    fixed, per_byte = (15e-6, 0.7e-9) if device == "tcp" else (1e-6, 0.25e-9)
    return int(0.5 / (fixed + size * per_byte))


def pingpong_round_trip_us(device: str, size: int) -> float:
    port = free_port()
    command = ["fi_pingpong", "-p", device, "-e", "msg" if device == "tcp" else "rdm"]
    command += ["-S", str(size), "-I", str(iterations_for(device, size))]
    with running(*ON_SECOND, *command, "-B", str(port)):
        await_listener(port)
        client = [*ON_FIRST, *command, "-P", str(port), "127.0.0.1"]
        return 2 * float(subprocess.check_output(client, text=True).split()[-2])


def pingpong_bytes_per_s(device: str, size: int) -> float:
    return 2e6 * size / pingpong_round_trip_us(device, size)


@cache
def ucx_perftest() -> str:
    script = 'source ci/lib.sh && need_conda_env ucx ucx=1.22 && echo "$cache_dir"'
    folder = subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True).strip()
    return f"{folder}/ucx/bin/ucx_perftest"


def ucx_rate(transport: str, test: str, size: int) -> float:
    """In operations a second, between buffers on the heap, and with the payload read.

    By default its buffers are shared memory, into which a put is one bare copy.
    """
    settings = [f"UCX_TLS={transport}", "UCX_NET_DEVICES=lo", "UCX_ALLOC_PRIO=heap"]
    port = free_port()
    command = ["env", *settings, ucx_perftest(), "-p", str(port)]
    fixed, per_byte = (4e-6, 0.25e-9) if transport == "tcp" else (0.1e-6, 0.04e-9)
    if transport == "sm" and test in ("ucp_put_bw", "ucp_get"):
        fixed = 1.5e-6
    count = int(0.3 / (fixed + size * per_byte))
    work = ["-t", test, "-s", str(size), "-n", str(count), "-w", str(count // 10), "-f"]
    work += ["-y"] if test.startswith("ucp_am") else []
    with running(*command, "-c", str(SECOND_CPU)):
        await_listener(port)
        client = [*command, "127.0.0.1", *work, "-c", str(FIRST_CPU)]
        return float(subprocess.check_output(client, text=True).split()[-1])


def iperf3_bytes_per_s() -> float:
    port = free_port()
    with running(*ON_SECOND, "iperf3", "-s", "-B", "127.0.0.1", "-p", str(port)):
        await_listener(port)
        client = ["iperf3", "-c", "127.0.0.1", "-p", str(port), "-l", "1M", "-t", "1", "--json"]
        report = json.loads(subprocess.check_output([*ON_FIRST, *client]))
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8


def memcpy_bytes_per_s() -> float:
    source, target = memoryview(os.urandom(MIB)), memoryview(bytearray(MIB))
    start = time.monotonic()
    for _ in range(4000):
        target[:] = source
    return 4000 * MIB / (time.monotonic() - start)
