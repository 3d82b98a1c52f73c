"""A copy of the checkout to change and build, for the tools that test the tests."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sources import ROOT, project_files

CACHE = Path(os.environ.get("FENCELINE_CACHE", Path.home() / ".cache/fenceline"), "mutants")


@contextmanager
def scratch_copy() -> Iterator[Path]:
    subprocess.run([ROOT / "ci/setup"], check=True)
    with tempfile.TemporaryDirectory(prefix="fenceline-scratch-") as folder:
        copy = Path(folder)
        for path in project_files():
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / path, copy / path)
        try:
            yield copy
        finally:
            clean = [str(copy / "ci/bazel"), "clean", "--expunge"]
            subprocess.run(clean, capture_output=True, check=False)


def bazel_build(copy: Path, *arguments: str) -> None:
    with (copy / "build.log").open("w+") as log:
        command = [str(copy / "ci/bazel"), "build", f"--disk_cache={CACHE}", *arguments]
        if subprocess.run(command, stdout=log, stderr=log, check=False).returncode != 0:
            log.seek(0)
            sys.exit(log.read())
