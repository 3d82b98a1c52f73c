"""Builds a Python package of this project, as a wheel or an sdist, for a PEP 517 backend.

Bazel makes the library, and one more compile the extension. It needs nothing from an index, so it
works on a cluster that has none, and in an environment that holds only pip. It installs
nothing: it names what the system lacks.
"""

import base64
import hashlib
import os
import re
import shlex
import stat
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from source_archive import ROOT, write_sources

VERSION = re.findall(r'"(.+)"', (ROOT / "include/fenceline/version.h").read_text())[0]

COMPILE_FLAGS = [
    "-std=c++20",
    "-O2",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-I.",
    "-Iinclude",
    "-fPIC",
    "-fvisibility=hidden",
]
LINK_FLAGS = [
    "-shared",
    "-s",
    "-pthread",
    "-ldl",
    # A Python from conda brings a C++ library of its own, which may be older than ours.
    "-static-libstdc++",
    "-Wl,--gc-sections",
]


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


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def write_wheel(path: Path, files: dict[str, bytes]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            mode = 0o755 if content.startswith(b"\x7fELF") else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


@dataclass(frozen=True)
class Package:
    """Its two public methods are the hooks of PEP 517. Paths are from the project's root."""

    distribution: str
    summary: str
    readme: str
    backend: str
    """The file that has those hooks."""
    folder: str
    """It has the Python files in a folder with the package's name, and the C++ in native/."""
    extension: str
    """As it is imported, such as "fenceline._native"."""
    with_command: bool = False

    def build_wheel(
        self,
        wheel_directory: str,
        config_settings: object = None,
        metadata_directory: str | None = None,
    ) -> str:
        python = "cp{}{}".format(*sys.version_info)
        tag = f"{python}-{python}{sys.abiflags}-{re.sub('[-.]', '_', sysconfig.get_platform())}"
        info = f"{self._stem}.dist-info"
        metadata = self._metadata()
        package = self.extension.partition(".")[0]
        sources = sorted(
            path for path in (ROOT / self.folder / package).iterdir() if path.is_file()
        )
        files = {f"{package}/{path.name}": path.read_bytes() for path in sources}
        with tempfile.TemporaryDirectory() as folder:
            files |= self._binaries(Path(folder))
        files[f"{info}/METADATA"] = metadata
        files[f"{info}/LICENSE"] = (ROOT / "LICENSE").read_bytes()
        files[f"{info}/NOTICES"] = (ROOT / "third_party/NOTICES").read_bytes()
        files[f"{info}/WHEEL"] = (
            f"Wheel-Version: 1.0\nGenerator: fenceline\nRoot-Is-Purelib: false\nTag: {tag}\n"
        ).encode()
        record = "".join(record_line(*file) for file in files.items()) + f"{info}/RECORD,,\n"
        files[f"{info}/RECORD"] = record.encode()
        wheel = Path(wheel_directory, f"{self._stem}-{tag}.whl")
        write_wheel(wheel, files)
        return wheel.name

    def build_sdist(self, sdist_directory: str, config_settings: object = None) -> str:
        """It has the whole project, with this package's backend named at the top."""
        backend = Path(self.backend)
        project = (
            f'[build-system]\nrequires = []\nbuild-backend = "{backend.stem}"\n'
            f'backend-path = ["{backend.parent}"]\n'
        )
        sdist = Path(sdist_directory, f"{self._stem}.tar.gz")
        made = {"PKG-INFO": self._metadata(), "pyproject.toml": project.encode()}
        write_sources(sdist, self._stem, made)
        return sdist.name

    @property
    def _stem(self) -> str:
        return f"{self.distribution.replace('-', '_')}-{VERSION}"

    def _metadata(self) -> bytes:
        return f"""\
Metadata-Version: 2.1
Name: {self.distribution}
Version: {VERSION}
Summary: {self.summary}
License: Apache-2.0
Requires-Python: >=3.10
Description-Content-Type: text/markdown

{(ROOT / self.readme).read_text(encoding="utf-8")}""".encode()

    def _binaries(self, tree: Path) -> dict[str, bytes]:
        includes = include_flags()
        run(ROOT / "packaging/install", "--no-setup" if self.with_command else "--libraries", tree)
        module = self.extension.replace(".", "/") + sysconfig.get_config_var("EXT_SUFFIX")
        paths = {module: self._compile(tree, includes)}
        if self.with_command:
            # pip lays them out as the installed tree has them, so the command finds its NIC. No
            # launcher stands between it and its signals.
            paths[f"{self._stem}.data/scripts/fenceline"] = tree / "bin/fenceline"
            for path in sorted(tree.glob("lib/fenceline/*")):
                paths[f"{self._stem}.data/data/{path.relative_to(tree)}"] = path
        return {name: path.read_bytes() for name, path in paths.items()}

    def _compile(self, tree: Path, includes: list[str]) -> Path:
        joined, exports, module = tree / "joined.cc", tree / "exports", tree / "module"
        sources = sorted(path.relative_to(ROOT) for path in ROOT.glob(f"{self.folder}/native/*.cc"))
        joined.write_text("".join(f'#include "{source}"\n' for source in sources))
        package, _, name = self.extension.partition(".")
        exports.write_text(f"{{ global: PyInit_{name}; local: *; }};\n")
        run(
            *shlex.split(os.environ.get("CXX", "c++")),
            *COMPILE_FLAGS,
            *includes,
            # Extensions with the same value share pybind11's state, and so one C++ library.
            f'-DPYBIND11_COMPILER_TYPE="_fenceline_{package}"',
            *shlex.split(os.environ.get("CXXFLAGS", "")),
            joined,
            tree / "lib/libfenceline.a",
            *LINK_FLAGS,
            f"-Wl,--version-script={exports}",
            "-o",
            module,
        )
        return module
