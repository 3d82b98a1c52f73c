"""Draws docs/performance.svg: round trip and bandwidth against size, beside the peers."""

import statistics
import subprocess

from .programs import MIB, ROOT, RUNS, figure, iperf3_bytes_per_s, memcpy_bytes_per_s, ucx_rate

SIZES = {"64": 64, "512": 512, "4k": 4096, "32k": 32768, "256k": 262144, "1m": MIB}
SETUP = """
set terminal svg size 900,640 font 'sans,12' background 'white' noenhanced
set multiplot layout 2,2
set logscale xy
set grid
set xrange [48:1400000]
set xlabel 'bytes'
set style data linespoints
"""


def measure(device: str, size: int) -> list[float]:
    work = ["--size", size, "--seconds", 0.3]
    load = ["--depth", 4, "--batch", max(1, min(64, MIB // 2 // size)), "--pool", size]
    devices = device, f"fabric:{device}"
    transport, test = ("tcp", "ucp_put_bw") if device == "tcp" else ("sm", "tag_bw")
    return [
        size,
        *(1e6 / figure("ops_per_s", "rpc", "--device", each, *work) for each in devices),
        2e6 / ucx_rate(transport, "ucp_am_lat", size),
        *(
            figure("bytes_per_s", "transfer", "--device", each, *work, *load) / 1e9
            for each in devices
        ),
        size * ucx_rate(transport, test, size) / 1e9,
    ]


def median_of_runs(device: str, size: int) -> list[float]:
    runs = [measure(device, size) for _ in range(RUNS)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def lines(device: str, first_column: int, names: list[str]) -> str:
    return ", ".join(
        f"${device} using 1:{first_column + i} title '{name}' linewidth 2"
        for i, name in enumerate(names)
    )


def chart() -> None:
    ticks = ", ".join(f"'{label}' {size}" for label, size in SIZES.items())
    script = [SETUP, f"set xtics ({ticks})"]
    for device, test, ceiling, speed in [
        ("tcp", "ucp_put_bw", "iperf3", iperf3_bytes_per_s),
        ("shm", "tag_bw", "memcpy", memcpy_bytes_per_s),
    ]:
        ours = [f"Fenceline {device}", f"Fenceline fabric:{device}"]
        table = (" ".join(map(str, median_of_runs(device, size))) for size in SIZES.values())
        script += [f"${device} << END", *table, "END"]
        script += [
            f"set title '{device}: round trip, µs'; set key top left",
            "plot " + lines(device, 2, [*ours, "UCX ucp_am_lat"]),
            f"set title '{device}: writes, GB/s'; set key bottom right",
            "plot "
            + lines(device, 5, [*ours, f"UCX {test}"])
            + f", {speed() / 1e9} title '{ceiling}, 1 MiB' dashtype 2",
        ]
    drawing = subprocess.check_output(
        ["gnuplot"], input="\n".join([*script, "unset multiplot\n"]), text=True
    )
    (ROOT / "docs/performance.svg").write_text(drawing)
    print("wrote docs/performance.svg")
