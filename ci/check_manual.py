"""Checks that the manual's links lead somewhere, and that its code is from files that tests run."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from sources import ROOT, project_files

FENCED = re.compile(r"^```([\w-]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# tests/documents_test.cc has all but the last two.
NOT_EXCERPTS = {"sh", "plan", "cluster-plan", "run", "scenario", "output", "diagram"}
# Each of these pages opens with the whole of that example, in C++ and in Python.
OPENING_PROGRAMS = {
    "docs/rpc.md": "examples/hello",
    "docs/transfer.md": "examples/hello_transfer",
    "docs/messaging.md": "examples/hello_messaging",
    "docs/stream.md": "examples/hello_stream",
    "docs/checkpoints.md": "examples/hello_checkpoint",
    "docs/token.md": "examples/hello_token",
}


def unindented(text: str) -> str:
    return re.sub(r"^ +", "", text, flags=re.MULTILINE)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def problems(page: Path, examples: list[str]) -> Iterator[str]:
    text = page.read_text()
    for language, code in FENCED.findall(text):
        if language not in NOT_EXCERPTS and not any(unindented(code) in each for each in examples):
            yield f"no example has the code that starts with {code.splitlines()[0]!r}"
    for name, anchor in re.findall(r"\]\(([^#):]*)#?([^):]*)\)", FENCED.sub("", text)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"the link to {name}#{anchor} leads nowhere"


def drifted_openings() -> Iterator[str]:
    for page, program in OPENING_PROGRAMS.items():
        blocks = [each for each in FENCED.findall((ROOT / page).read_text()) if each[0] != "sh"]
        for at, (language, suffix) in enumerate([("cpp", ".cc"), ("python", ".py")]):
            if blocks[at : at + 1] != [(language, (ROOT / (program + suffix)).read_text())]:
                yield f"{page}: code block {at + 1} must be all of {program}{suffix}"


def main() -> int:
    files = project_files()
    examples = [
        unindented((ROOT / path).read_text())
        for path in files
        if str(path).startswith(("examples/", "packaging/outside/"))
    ]
    pages = (path for path in files if path.suffix == ".md")
    found = [f"{page}: {problem}" for page in pages for problem in problems(ROOT / page, examples)]
    found += drifted_openings()
    print(*found, sep="\n", end="\n" if found else "")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
