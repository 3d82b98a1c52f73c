"""Counts the test cases of one Bazel run, and lists each skip with its reason.

Bazel itself counts whole binaries, and so shows a skipped case as a pass.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def reports(events: Path) -> Iterator[tuple[bool, Path]]:
    """Yields, for each test binary, whether it passed and where its XML report is."""
    for line in events.read_text().splitlines() if events.exists() else []:
        result = json.loads(line).get("testResult", {})
        for output in result.get("testActionOutput", []):
            if output["name"] == "test.xml":
                path = Path(unquote(urlparse(output["uri"]).path))
                yield result.get("status") == "PASSED", path


def main() -> None:
    passed = failed = 0
    skips: dict[str, list[str]] = defaultdict(list)
    for binary_passed, report in reports(Path(sys.argv[1])):
        failed_before = failed
        for case in ElementTree.parse(report).iter("testcase"):
            skip = case.find("skipped")
            if case.find("failure") is not None or case.find("error") is not None:
                failed += 1
            elif skip is not None:
                reason = skip.get("message", "").strip().rpartition("\n")[2]
                skips[reason].append(f"{case.get('classname')}.{case.get('name')}")
            else:
                passed += 1
        # A sanitizer may fail a binary after its last case.
        if not binary_passed and failed == failed_before:
            failed += 1
    for reason, names in sorted(skips.items()):
        print(f"skipped ({len(names)}, such as {names[0]}): {reason}")
    print(f"{passed} passed, {failed} failed, {sum(map(len, skips.values()))} skipped")


if __name__ == "__main__":
    main()
