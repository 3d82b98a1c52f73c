"""Runs clang-tidy on every C++ file whose content, or whose headers' content, has changed.

The files of one folder are joined and checked together, as text. That parses the headers once, and
keeps each the main file for the checks that look only there. Names in unnamed namespaces must
therefore differ within a folder. Usage: tidy.py CLANG_TIDY CACHE_FOLDER [FLAG...]
"""

import bisect
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from sources import FLAGS, ROOT, with_suffix

INCLUDE = re.compile(r'^#include (?:"([^"]+)"|<(fenceline/[^>]+)>)', re.MULTILINE)


@cache
def text_of(path: str) -> str:
    return (ROOT / path).read_text()


def with_headers(paths: list[str]) -> list[str]:
    seen = set(paths)
    unread = list(paths)
    while unread:
        for own, public in INCLUDE.findall(text_of(unread.pop())):
            header = own or f"include/{public}"
            if header not in seen:
                seen.add(header)
                unread.append(header)
    return sorted(seen)


def groups() -> list[list[str]]:
    """The files to check together, largest first. Each with a main() stands alone."""
    by_key: dict[str, list[str]] = defaultdict(list)
    for source in with_suffix(".cc"):
        alone = re.search(r"\b(main|LLVMFuzzerTestOneInput)\(", text_of(source))
        by_key[source if alone else os.path.dirname(source)].append(source)
    return sorted(by_key.values(), key=lambda group: -sum(len(text_of(s)) for s in group))


def configuration_of(source: str) -> str:
    return "ci/tidy-tests.yaml" if source.partition("/")[0].endswith("tests") else ".clang-tidy"


def check(tidy: list[str], cache_dir: Path, version: str, group: list[str]) -> bool:
    configuration = configuration_of(group[0])
    inputs = [".clang-tidy", configuration, *with_headers(group)]
    key = repr([tidy, version, FLAGS, [(path, text_of(path)) for path in inputs]])
    stamp = cache_dir / hashlib.sha256(key.encode()).hexdigest()
    if stamp.exists():
        return True

    first_lines = [1]
    for source in group:
        first_lines.append(first_lines[-1] + text_of(source).count("\n"))

    def locate(match: re.Match[str]) -> str:
        index = min(bisect.bisect(first_lines, int(match[1])), len(group)) - 1
        return f"{group[index]}:{int(match[1]) - first_lines[index] + 1}"

    # Inside the checkout, where a configuration that inherits finds its parent.
    with tempfile.NamedTemporaryFile("w", dir=ROOT, prefix=".tidy-", suffix=".cpp") as joined:
        joined.write("".join(map(text_of, group)))
        joined.flush()
        command = [*tidy, "--quiet", f"--config-file={configuration}", joined.name, "--", *FLAGS]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(re.sub(re.escape(joined.name) + r":(\d+)", locate, result.stdout or result.stderr))
    return result.returncode == 0


def main() -> int:
    tidy, cache_dir = [sys.argv[1], *sys.argv[3:]], Path(sys.argv[2])
    cache_dir.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([tidy[0], "--version"], text=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(partial(check, tidy, cache_dir, version), groups()))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
