"""How fast we recover, and what a peer's trouble costs the others."""

import json
import signal
import subprocess
import sys
import threading
import time
from functools import partial

from .programs import FENCELINE, PINNED, figure, free_port, heading, in_turns, row, running, serving

DEVICES = ["tcp", "shm", "tcp-rdm"]


def recovery_ms(device: str, away: float, kill: bool) -> float:
    """From the server's return, which for a restart is its exec, to the next success."""
    address = f"127.0.0.1:{free_port()}"
    load = ["--device", device, "--connect", address, "--depth", "8", "--size", "64k", "--verify"]
    timing = ["--deadline", "200ms", "--seconds", str(away + 2.5), "--json"]
    with (
        serving(device, address) as server,
        running(FENCELINE, "bench", "rpc", *load, *timing) as client,
    ):
        time.sleep(1)
        server.send_signal(signal.SIGKILL if kill else signal.SIGSTOP)
        time.sleep(away)
        if kill:
            with serving(device, address):
                output = client.communicate()[0]
        else:
            server.send_signal(signal.SIGCONT)
            output = client.communicate()[0]
    result = json.loads(output)
    if result["wrong"] > 0 or result["started"] != result["succeeded"] + result["failed"]:
        sys.exit(f"{device} broke a promise: {output}")
    return float(result["longest_gap_ms"]) - away * 1000


def recovery() -> None:
    heading(
        "Device", "An error, one lane", "Two lanes", "Killed and restarted", "Stopped and continued"
    )
    for device in DEVICES:
        # So few that none waits for the limit on rebuilds.
        every = 100_000 if device == "shm" else 3000
        plan = ["--device", device, "--faults", f"completion-error every={every}", "--lanes"]
        faulty = partial(figure, "recovery_p50_us", "rpc", *plan)
        medians = in_turns(partial(faulty, 1), partial(faulty, 2))
        worst = [max(recovery_ms(device, s, kill) for s in (0.5, 2)) for kill in (True, False)]
        row(
            f"`{device}`",
            *(f"{us / 1000:.2f} ms" for us in medians),
            *(f"{ms:.0f} ms" for ms in worst),
        )


def neighbour_p99(device: str, plan: str | None, lifetime: float) -> float:
    """Of a client, while the server's other one runs under the plan and is killed that often."""
    address = f"127.0.0.1:{free_port()}"
    client = ["rpc", "--device", device, "--connect", address]
    done = threading.Event()

    def disturb() -> None:
        command = [FENCELINE, "bench", *client, "--seconds", "60", "--faults"]
        while plan is not None and not done.is_set():
            with running(*command, plan) as other:
                done.wait(lifetime)
                other.kill()

    with serving(device, address, *PINNED):
        thread = threading.Thread(target=disturb)
        thread.start()
        try:
            time.sleep(0.5)
            return figure("p99_us", *client, "--seconds", 2)
        finally:
            done.set()
            thread.join()


def neighbours() -> None:
    heading("The other client", *(f"`{device}`" for device in DEVICES))
    paced = "delay every=1 for=2ms"
    cases = {
        "is not there": (None, 60.0),
        "calls every 2 ms": (paced, 60.0),
        "calls every 2 ms, and is killed every 0.6 s": (paced, 0.6),
        "rebuilds after every fourth such call": (f"{paced}; link-down every=5", 60.0),
        "calls as fast as it can": ("", 60.0),
        "rebuilds after every fourth call, as fast as it can": ("link-down every=5", 60.0),
    }
    columns = [
        in_turns(*(partial(neighbour_p99, device, *case) for case in cases.values()))
        for device in DEVICES
    ]
    for index, name in enumerate(cases):
        row(name, *(f"{times[index]:.1f} µs ({times[index] / times[0]:.2f})" for times in columns))


def scenarios() -> None:
    def rate(transport: str) -> float:
        command = [FENCELINE, "chaos", "--transport", transport, "--seconds", "1", "--json"]
        return float(json.loads(subprocess.check_output(command))["scenarios_per_s"])

    transports = ["rpc", "transfer", "messaging", "pubsub", "stream", "token"]
    heading(*(f"`{name}`" for name in transports))
    row(*(f"{each:,.0f}" for each in in_turns(*(partial(rate, name) for name in transports))))
