"""Builds the Python package for pip (PEP 517).

Bazel makes the library, and one more compile the extension. It needs nothing from an index, so it
works on a cluster that has none, and in an environment that holds only pip. It installs
nothing: it names what the system lacks.
"""

import base64
import hashlib
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "bindings/python"
VERSION = re.findall(r'"(.+)"', (ROOT / "include/fenceline/version.h").read_text())[0]
NAME = f"fenceline-{VERSION}"
METADATA = f"""\
Metadata-Version: 2.1
Name: fenceline
Version: {VERSION}
Summary: RDMA transports that keep their promises when things break
License: Apache-2.0
Requires-Python: >=3.10
Description-Content-Type: text/markdown

{(ROOT / "README.md").read_text(encoding="utf-8")}""".encode()


def run(*command: str | Path) -> None:
    """The command has said what is wrong, and a traceback would bury that."""
    if subprocess.run(command, cwd=ROOT, check=False).returncode != 0:
        sys.exit(1)


def include_flags() -> list[str]:
    """A pybind11 in the environment comes first, as the system's may not know this Python."""
    own = list(Path(sysconfig.get_path("purelib")).glob("pybind11/include"))
    run(ROOT / "ci/setup", "--check", "build" if own else "python")
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        sys.exit(
            f"error: there is no Python.h in {headers}. "
            f"As root, run: apt-get install python{sysconfig.get_python_version()}-dev"
        )
    return [f"-isystem{folder}" for folder in [*own, headers]]


def build_extension(folder: Path) -> bytes:
    flags = [
        "-std=c++20",
        "-O1",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        *include_flags(),
    ]
    run(ROOT / "packaging/install", "--libraries", folder)
    joined = folder / "joined.cc"
    sources = sorted(path.relative_to(ROOT) for path in PACKAGE.glob("native/*.cc"))
    joined.write_text("".join(f'#include "{source}"\n' for source in sources))
    command = [*shlex.split(os.environ.get("CXX", "c++")), *flags, "-I.", "-Iinclude"]
    command += ["-shared", "-s", "-fPIC", "-fvisibility=hidden", "-Wl,--exclude-libs,ALL"]
    command += [
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        str(joined),
        "-o",
        str(folder / "module"),
    ]
    command += [
        str(folder / "lib/libfenceline.a"),
        "-lfmt",
        "-lsodium",
        "-lxxhash",
        "-ldl",
        "-pthread",
    ]
    run(*command)
    return (folder / "module").read_bytes()


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    python = "cp{}{}".format(*sys.version_info)
    tag = f"{python}-{python}{sys.abiflags}-{re.sub('[-.]', '_', sysconfig.get_platform())}"
    sources = (path for path in sorted(PACKAGE.glob("fenceline/*")) if path.is_file())
    files = {f"fenceline/{path.name}": path.read_bytes() for path in sources}
    with tempfile.TemporaryDirectory() as folder:
        module = "fenceline/_native" + sysconfig.get_config_var("EXT_SUFFIX")
        files[module] = build_extension(Path(folder))
    info = f"{NAME}.dist-info"
    files[f"{info}/METADATA"] = METADATA
    files[f"{info}/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files[f"{info}/WHEEL"] = (
        f"Wheel-Version: 1.0\nGenerator: fenceline\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    )
    record = "".join(record_line(*file) for file in files.items()) + f"{info}/RECORD,,\n"
    files[f"{info}/RECORD"] = record.encode()
    wheel = Path(wheel_directory, f"{NAME}-{tag}.whl")
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    sdist = Path(sdist_directory, f"{NAME}.tar.gz")
    with tarfile.open(sdist, "w:gz") as archive, tempfile.NamedTemporaryFile() as metadata:
        for name in filter(None, listed.split("\0")):
            archive.add(ROOT / name, f"{NAME}/{name}")
        Path(metadata.name).write_bytes(METADATA)
        archive.add(metadata.name, f"{NAME}/PKG-INFO")
    return sdist.name
