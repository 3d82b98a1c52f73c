#!/usr/bin/env python3
"""Writes compile_commands.json, for clangd and other editors' tools."""

import json

from sources import FLAGS, ROOT, with_suffix


def main() -> None:
    commands = [
        {"directory": str(ROOT), "file": source, "arguments": ["g++", *FLAGS, "-c", source]}
        for source in with_suffix(".cc")
    ]
    (ROOT / "compile_commands.json").write_text(json.dumps(commands, indent=1) + "\n")


if __name__ == "__main__":
    main()
