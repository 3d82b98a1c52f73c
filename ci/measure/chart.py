"""Draws docs/performance.svg: round trip and bandwidth against size, beside the peers."""

import subprocess

from .programs import (
    MIB,
    ROOT,
    figure,
    iperf3_bytes_per_s,
    memcpy_bytes_per_s,
    pingpong_round_trip_us,
    ucx_bytes_per_s,
    ucx_rate,
)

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
    trip = pingpong_round_trip_us(device, size)
    work = ["--device", device, "--size", size, "--seconds", 0.5]
    batch = max(1, min(64, MIB // 2 // size))
    pool = ["--pool", size] if batch == 1 else []
    return [
        size,
        1e6 / figure("ops_per_s", "rpc", *work),
        trip,
        2e6 / ucx_rate(device, "ucp_am_lat", size),
        figure("bytes_per_s", "transfer", *work, "--depth", 4, "--batch", batch, *pool) / 1e9,
        2e-3 * size / trip,
        ucx_bytes_per_s(device, "ucp_put_bw", size) / 1e9,
    ]


def lines(device: str, first_column: int, names: list[str]) -> str:
    return ", ".join(
        f"${device} using 1:{first_column + i} title '{name}' linewidth 2"
        for i, name in enumerate(names)
    )


def chart() -> None:
    ticks = ", ".join(f"'{label}' {size}" for label, size in SIZES.items())
    script = [SETUP, f"set xtics ({ticks})"]
    for device, ceiling, speed in [
        ("tcp", "iperf3", iperf3_bytes_per_s),
        ("shm", "memcpy", memcpy_bytes_per_s),
    ]:
        table = (" ".join(map(str, measure(device, size))) for size in SIZES.values())
        script += [f"${device} << END", *table, "END"]
        script += [
            f"set title '{device}: round trip, µs'; set key top left",
            "plot " + lines(device, 2, ["Fenceline call", "fi_pingpong", "ucp_am_lat"]),
            f"set title '{device}: bandwidth, GB/s'; set key bottom right",
            "plot "
            + lines(device, 5, ["Fenceline writes", "fi_pingpong", "ucp_put_bw"])
            + f", {speed() / 1e9} title '{ceiling}, 1 MiB' dashtype 2",
        ]
    drawing = subprocess.check_output(
        ["gnuplot"], input="\n".join([*script, "unset multiplot\n"]), text=True
    )
    (ROOT / "docs/performance.svg").write_text(drawing)
    print("wrote docs/performance.svg")
