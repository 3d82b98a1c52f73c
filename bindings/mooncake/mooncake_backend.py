"""The PEP 517 backend of the package `fenceline-mooncake`."""

import sys
from pathlib import Path

# A backend-path may not lead out of its project.
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "packaging"))

from wheel_builder import Package  # noqa: E402

_PACKAGE = Package(
    distribution="fenceline-mooncake",
    summary="The Python interface of Mooncake's Transfer Engine, on Fenceline",
    readme="bindings/mooncake/README.md",
    backend="bindings/mooncake/mooncake_backend.py",
    folder="bindings/mooncake",
    extension="mooncake.engine",
)
build_wheel = _PACKAGE.build_wheel
build_sdist = _PACKAGE.build_sdist
