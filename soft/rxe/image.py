"""The guest's kernel and initramfs, made from Debian's packages without installing a kernel."""

import fcntl
import hashlib
import lzma
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

INIT = Path(__file__).with_name("init.sh")
BUSYBOX = Path("/bin/busybox")
KERNEL_PACKAGES = ["linux-image-6.12-amd64", "linux-image-amd64"]
# Those that are built in are passed over. Their dependencies follow from the modules themselves.
MODULES = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "crc32_generic",
    "rdma_rxe",
    "rdma_ucm",
    "dummy",
    "veth",
    "sch_netem",
]


class SetUpError(Exception):
    pass


@dataclass(frozen=True)
class Image:
    kernel: Path
    initramfs: Path


def _download(folder: Path) -> Path:
    for package in KERNEL_PACKAGES:
        listing = subprocess.run(
            ["apt-cache", "depends", package], capture_output=True, text=True, check=False
        )
        if real := re.search(r"Depends: (linux-image-\S+)", listing.stdout):
            command = ["apt-get", "download", real[1]]
            done = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False
            )
            if done.returncode == 0:
                return next(folder.glob("*.deb"))
    raise SetUpError(
        f"cannot download the kernel of {' or '.join(KERNEL_PACKAGES)}; run `apt-get update`, or "
        "give the path of a Debian kernel package in FENCELINE_RXE_KERNEL"
    )


def _unpack_kernel(package: Path | None, into: Path) -> None:
    """Keeps the kernel, and the modules under names that sort in the order of loading."""
    with tempfile.TemporaryDirectory(dir=into.parent) as scratch:
        tree, kept = Path(scratch, "tree"), Path(scratch, "kept")
        package = package or _download(Path(scratch))
        if subprocess.run(["dpkg-deb", "-x", package, tree], check=False).returncode != 0:
            raise SetUpError(f"{package} is not a Debian package; check FENCELINE_RXE_KERNEL")
        files = {p.name.split(".")[0].replace("-", "_"): p for p in tree.rglob("*.ko*")}
        if "rdma_rxe" not in files:
            raise SetUpError(f"{package.name} has no rdma_rxe; name one in FENCELINE_RXE_KERNEL")
        kept.mkdir()
        shutil.copy(next(tree.glob("boot/vmlinuz-*")), kept / "vmlinuz")

        def keep(name: str) -> None:
            if (path := files.pop(name.replace("-", "_"), None)) is None:
                return
            code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            needs = re.search(rb"depends=([\w,-]*)\0", code)
            for needed in needs[1].decode().split(",") if needs else []:
                keep(needed)
            (kept / f"{len(list(kept.iterdir())):02}-{name}.ko").write_bytes(code)

        for module in MODULES:
            keep(module)
        kept.rename(into)


def cpio(files: dict[str, bytes]) -> bytes:
    """An archive of executable files. The kernel unpacks several that follow each other."""
    archive = bytearray()
    for number, (name, contents) in enumerate([*files.items(), ("TRAILER!!!", b"")]):
        fields = [number + 1, 0o100755, 0, 0, 1, 0, len(contents), 0, 0, 0, 0, len(name) + 1, 0]
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode(), contents):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)


def prepare(cache: Path, package: Path | None) -> Image:
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder = cache / hashlib.sha256(repr([package, MODULES]).encode()).hexdigest()[:16]
        if not folder.exists():
            _unpack_kernel(package, folder)
        files = {"init": INIT.read_bytes(), "busybox": BUSYBOX.read_bytes()}
        initramfs = folder / f"{hashlib.sha256(b''.join(files.values())).hexdigest()[:16]}.cpio"
        if not initramfs.exists():
            files |= {path.name: path.read_bytes() for path in sorted(folder.glob("*.ko"))}
            partial = initramfs.with_suffix(".partial")
            partial.write_bytes(cpio(files))
            partial.rename(initramfs)
    return Image(folder / "vmlinuz", initramfs)
