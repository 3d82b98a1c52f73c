"""The project's files, and how its C++ is compiled, for tools that run outside Bazel."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Every target has these, as ci/common.bazelrc and ci/rules.bzl set them.
FLAGS = [
    "-std=c++20",
    "-I.",
    "-Iinclude",
    "-Wall",
    "-Wextra",
    "-Woverloaded-virtual",
    "-Wno-missing-field-initializers",
    # For the Python package.
    *(f"-isystem{header.parent}" for header in Path("/usr/include").glob("python3*/Python.h")),
]


def project_files() -> list[Path]:
    """Every file of the checkout, relative to it. It needs no git, so it works in a copy."""
    found: list[Path] = []
    for folder, folders, names in os.walk(ROOT):
        folders[:] = [n for n in folders if n == ".ci" or not n.startswith((".", "bazel-", "__"))]
        found += [Path(folder, name).relative_to(ROOT) for name in names]
    return sorted(path for path in found if (ROOT / path).is_file())


def with_suffix(*suffixes: str) -> list[str]:
    return [str(path) for path in project_files() if path.suffix in suffixes]
