"""Runs a program in a VM that has a real soft-RoCE device. ci/with-rxe is the way in.

The guest sees the host's files with the caller's rights, and has no network card.
"""

import argparse
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from image import Image, SetUpError, cpio, prepare

# As timeout(1) and env(1) have them.
EXIT_TIME_LIMIT = 124
EXIT_NO_GUEST = 125
EXIT_NOT_FOUND = 127

BOOT_SECONDS = 180
KVM_BOOT_SECONDS = 8
# The kernel patches its own code while it boots, and an emulated processor that runs meanwhile can
# meet a stale breakpoint and crash. So init.sh starts the other processors afterwards.
KERNEL_FLAGS = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check maxcpus=1"
NOT_STARTED = "the guest did not start"
PORTS = ["in", "out", "err", "status"]


@dataclass(frozen=True)
class Ending:
    status: int
    problem: str = ""
    console: str = ""


def job_script(command: list[str]) -> bytes:
    environment = {**os.environ, "TMPDIR": "/dev/tmp", "FENCELINE_RXE_VM": "1"}
    environment["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"
    assignments = [f"{name}={value}" for name, value in environment.items()]
    start = ["/usr/bin/env", "-i", "-C", os.getcwd(), "--", *assignments]
    # Through a shell's exec, because env would take a program with "=" in its name for a variable.
    words = ["setsid", "chroot", "/host", *start, "/bin/sh", "-c", 'exec "$@"', "sh", *command]
    return os.fsencode(f"#!/busybox sh\necho $$ >/job.pid\nexec {shlex.join(words)}\n")


def qemu_command(
    image: Image, folder: Path, ports: dict[str, int], memory: int, kvm: bool
) -> list[str]:
    command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot"]
    command += ["-accel", "kvm" if kvm else "tcg,thread=multi", "-cpu", "max", "-nic", "none"]
    command += ["-smp", str(min(4, max(2, len(os.sched_getaffinity(0))))), "-m", str(memory)]
    command += ["-kernel", str(image.kernel), "-initrd", str(folder / "initramfs")]
    command += ["-append", KERNEL_FLAGS]
    command += ["-serial", f"file:{folder / 'console'}", "-device", "virtio-serial-pci"]
    command += ["-virtfs", "local,path=/,mount_tag=host,security_model=none,multidevs=remap"]
    for name, descriptor in ports.items():
        command += ["-chardev", f"socket,id={name},fd={descriptor}"]
        command += ["-device", f"virtserialport,chardev={name},name={name}"]
    return command


def pass_output(port: socket.socket, descriptor: int, guest: subprocess.Popen[bytes]) -> None:
    try:
        while data := port.recv(1 << 16):
            while data:
                data = data[os.write(descriptor, data) :]
    except BrokenPipeError:
        guest.kill()


def pass_input(port: socket.socket) -> None:
    with suppress(OSError):
        # Reading a terminal would stop us in the background, and take keys meant for the shell.
        while not os.isatty(0) and (data := os.read(0, 1 << 16)):
            port.sendall(data)
    with suppress(OSError):
        port.shutdown(socket.SHUT_WR)


def read_line(port: socket.socket, seconds: float) -> str | None:
    """None if the time ran out, and empty if the guest is gone."""
    port.settimeout(seconds or None)
    line = b""
    try:
        while (byte := port.recv(1)) not in (b"", b"\n"):
            line += byte
    except TimeoutError:
        return None
    return line.decode()


def run(image: Image, command: list[str], seconds: float, memory: int, kvm: bool) -> Ending:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fenceline-rxe-")))
        job = cpio({"job": job_script(command)})
        (folder / "initramfs").write_bytes(image.initramfs.read_bytes() + job)
        pairs = {name: socket.socketpair() for name in PORTS}
        ours = {name: stack.enter_context(pair[0]) for name, pair in pairs.items()}
        theirs = {name: pair[1].fileno() for name, pair in pairs.items()}
        log = stack.enter_context((folder / "qemu").open("w"))
        # setpriv makes the guest end with us, however we end.
        qemu = qemu_command(image, folder, theirs, memory, kvm)
        guest = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *qemu],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=list(theirs.values()),
            start_new_session=True,
        )
        stack.callback(guest.wait)
        stack.callback(guest.kill)
        for _, end in pairs.values():
            end.close()

        def failure(status: int, problem: str) -> Ending:
            logs = (path for path in (folder / "qemu", folder / "console") if path.exists())
            text = "".join(path.read_text(errors="replace") for path in logs)
            return Ending(status, problem, "\n".join(text.splitlines()[-60:]))

        if read_line(ours["status"], KVM_BOOT_SECONDS if kvm else BOOT_SECONDS) != "started":
            return failure(EXIT_NO_GUEST, NOT_STARTED)
        outputs = [
            threading.Thread(target=pass_output, args=(ours[name], descriptor, guest), daemon=True)
            for name, descriptor in (("out", 1), ("err", 2))
        ]
        for thread in [*outputs, threading.Thread(target=pass_input, args=(ours["in"],))]:
            thread.daemon = True
            thread.start()
        word = read_line(ours["status"], seconds)
        if word:
            with suppress(subprocess.TimeoutExpired):
                guest.wait(5)
        guest.kill()
        for thread in outputs:
            thread.join()
        if word is None:
            return failure(EXIT_TIME_LIMIT, f"no end after {seconds:g} s; see --time-limit")
        if not word.startswith("exit "):
            return failure(EXIT_NO_GUEST, "the guest ended before the program did")
        return Ending(int(word.removeprefix("exit ")))


def kvm_failed_note(cache: Path) -> Path:
    """Nested virtualisation may open and then hang. That is found out once for each boot."""
    return cache / f"no-kvm-{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/with-rxe", allow_abbrev=False)
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--vm", action="store_true", help="also where the host has an rxe0")
    parser.add_argument("--time-limit", type=float, default=1800, help="in seconds; 0 is none")
    parser.add_argument("--memory", type=int, default=3072, help="of the guest, in MiB")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not command or not 0 <= flags.time_limit < 1e9 or flags.memory < 256:
        parser.error("give a program, a time limit of 0 or more, and at least 256 MiB")
    if shutil.which(command[0]) is None:
        print(f"error: there is no program {command[0]!r}; check its path", file=sys.stderr)
        return EXIT_NOT_FOUND
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    package = os.environ.get("FENCELINE_RXE_KERNEL")
    try:
        image = prepare(flags.cache, Path(package).resolve() if package else None)
    except SetUpError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_NO_GUEST
    note = kvm_failed_note(flags.cache)
    kvm = os.access("/dev/kvm", os.R_OK | os.W_OK) and not note.exists()
    ending = run(image, command, flags.time_limit, flags.memory, kvm)
    # Neither the program nor its input has been touched, so a second boot is safe.
    if ending.problem == NOT_STARTED:
        if kvm:
            note.write_text(f"{time.ctime()}\n{ending.console}\n")
        ending = run(image, command, flags.time_limit, flags.memory, kvm=False)
    if ending.problem:
        print(f"error: {ending.problem}. Its console:\n{ending.console}", file=sys.stderr)
    return ending.status


if __name__ == "__main__":
    sys.exit(main())
