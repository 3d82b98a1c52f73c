"""Checks that no module of the Python package imports itself through others.

Every import counts, also one for type checking, one inside a function, and one by the extension.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Collection, Iterator

from sources import ROOT

PACKAGE = ROOT / "bindings/python"


def imported_names(source: str) -> Iterator[str]:
    """In full, as "fenceline.rpc.Client"."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = filter(None, ["fenceline" if node.level else None, node.module])
            prefix = ".".join(origin)
            yield from (f"{prefix}.{alias.name}" for alias in node.names)


def module_of(name: str, modules: Collection[str]) -> str:
    """A name of the package that is no module comes from its __init__."""
    first = name.partition(".")[2].partition(".")[0]
    return first if first in modules else "__init__"


def main() -> int:
    files = [*PACKAGE.glob("fenceline/*.py"), *PACKAGE.glob("fenceline/*.pyi")]
    names = {path.stem: list(imported_names(path.read_text())) for path in files}
    for path in PACKAGE.glob("native/*"):
        names["_native"] += re.findall(r'import\("([\w.]+)"\)', path.read_text())
    graph = {
        module: {module_of(name, names) for name in used if name.split(".")[0] == "fenceline"}
        for module, used in names.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        print("the Python package imports in a circle:", " -> ".join(reversed(error.args[1])))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
