"""Our tcp and shm over UCX, on the same work."""

import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .programs import FIRST_CPU, KIB, MIB, ROOT, RUNS, SECOND_CPU, figure, heading, row, ucx_rate


@dataclass(frozen=True)
class Match:
    device: str
    work: str
    against: str
    aim: float | None
    # Both in operations or in bytes a second.
    ours: Callable[[], float]
    theirs: Callable[[], float]
    unit: str = "GB/s"

    def spelt(self, rate: float) -> str:
        if self.unit == "µs":
            return f"{1e6 / rate:.2f}"
        return f"{rate / 1e6:.2f}" if self.unit == "M/s" else f"{rate / 1e9:.1f}"


def matches(device: str) -> list[Match]:
    def ours(key: str, *words: object) -> Callable[[], float]:
        return partial(figure, key, *words, "--device", device, "--seconds", 0.4)

    def moved(size: int, batch: int, *words: object) -> Callable[[], float]:
        """UCX uses one buffer over and over, and so do we, unless `words` give another pool."""
        depth = 4 if batch > 1 or size >= MIB else 256
        load = ["--size", size, "--batch", batch, "--depth", depth, "--pool", size]
        return ours("bytes_per_s", "transfer", *load, *words)

    def ucx(test: str, size: int, transport: str) -> Callable[[], float]:
        return lambda: size * ucx_rate(transport, test, size)

    is_shm = device == "shm"
    default = "sm" if is_shm else "tcp"
    # Its `posix` copies twice, as we do. `sm` has the kernel copy once, with no fence.
    test, transport = ("tag_bw", "posix") if is_shm else ("ucp_put_bw", "tcp")
    bulk = f"`{test}`, `posix`" if is_shm else f"`{test}`"
    suffix = ", `sm`" if is_shm else ""
    calls = ours("ops_per_s", "rpc", "--depth", 64)
    unanswered = partial(ucx_rate, default, "ucp_am_bw", 64)
    large = moved(MIB, 1)
    rows = ours("bytes_per_s", "rpc", "--size", 512, "--rows", 500, "--depth", 4)

    def trips() -> float:
        return ucx_rate(default, "ucp_am_lat", 64) / 2

    def match(work: str, against: str, shm: float | None, tcp: float | None) -> "partial[Match]":
        return partial(Match, device, work, against, shm if is_shm else tcp)

    found = [
        match("64 B round trips", "`ucp_am_lat`", 0.5, 1)(ours("ops_per_s", "rpc"), trips, "µs"),
        match("64 B calls, 64 in flight", "`ucp_am_bw`", 0.8, 10)(calls, unanswered, "M/s"),
        match("64 B messages", "`ucp_am_bw`", 5, None)(
            ours("ops_per_s", "messages"), unanswered, "M/s"
        ),
        match("scattered 4 KiB writes", f"`ucp_put_bw`{suffix}", 1.2, None)(
            moved(4 * KIB, 64, "--pool", 2 * MIB), ucx("ucp_put_bw", 4 * KIB, default)
        ),
        match("4 KiB writes", bulk, 1, 5)(moved(4 * KIB, 64), ucx(test, 4 * KIB, transport)),
        match("4 KiB writes, one in a batch", bulk, None, None)(
            moved(4 * KIB, 1), ucx(test, 4 * KIB, transport)
        ),
        match("64 KiB writes", bulk, 1, 1.5)(moved(64 * KIB, 8), ucx(test, 64 * KIB, transport)),
        match("1 MiB writes", bulk, 1, 1)(large, ucx(test, MIB, transport)),
        match("1 MiB writes", "`tag_bw`, `sm`", 0.9, None)(large, ucx("tag_bw", MIB, default)),
        match("1 MiB reads", f"`ucp_get`{suffix}", 0.9, 3)(
            moved(MIB, 1, "--op", "read"), ucx("ucp_get", MIB, default)
        ),
        match("embedding gets", "our 1 MiB writes", 0.7, 0.7)(rows, large),
    ]
    return [each for each in found if is_shm or "`sm`" not in each.against]


def crossing_ns() -> int:
    command = [str(ROOT / "bazel-bin/benchmarks/crossing"), str(FIRST_CPU), str(SECOND_CPU)]
    return int(subprocess.check_output(command))


def versus() -> None:
    """A hypervisor may move the processors to and from a shared cache, which changes shm's speed
    threefold. So a pair of runs counts only if they were alike before, between and after.
    """
    table = matches("shm") + matches("tcp")
    pairs = []
    for _ in range(3 * RUNS):
        for match in table:
            before, ours, between = crossing_ns(), match.ours(), crossing_ns()
            theirs, after = match.theirs(), crossing_ns()
            if max(before, between, after) < 2 * min(before, between, after):
                pairs.append((match, between, ours, theirs))
    border = 2 * statistics.quantiles((pair[1] for pair in pairs), n=20)[0]
    for is_far in (False, True):
        chosen = [pair for pair in pairs if (pair[1] > border) == is_far]
        if not chosen:
            continue
        crossing = statistics.median(pair[1] for pair in chosen)
        print(f"\nA cache line goes there and back in {crossing:.0f} ns:\n")
        heading("Device", "Work", "Against", "Ours", "Theirs", "Unit", "Ratio", "Aim", "Pairs")
        rates = defaultdict(list)
        for match, _, ours, theirs in chosen:
            rates[match].append((ours, theirs, ours / theirs))
        for match in filter(rates.__contains__, table):
            ours, theirs, ratio = map(statistics.median, zip(*rates[match], strict=True))
            figures = match.spelt(ours), match.spelt(theirs), match.unit, f"{ratio:.2f}"
            names = f"`{match.device}`", match.work, match.against
            row(*names, *figures, match.aim or "", len(rates[match]))
