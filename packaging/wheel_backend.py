"""The PEP 517 backend of the package `fenceline`."""

from wheel_builder import Package

_PACKAGE = Package(
    distribution="fenceline",
    summary="RDMA transports that keep their promises when things break",
    readme="README.md",
    backend="packaging/wheel_backend.py",
    folder="bindings/python",
    extension="fenceline._native",
    with_command=True,
)
build_wheel = _PACKAGE.build_wheel
build_sdist = _PACKAGE.build_sdist
