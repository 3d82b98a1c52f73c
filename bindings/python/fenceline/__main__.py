"""`python -m fenceline` becomes the command that was installed with this package."""

import os
import signal
import sys
from importlib import metadata
from pathlib import Path


def main() -> None:
    try:
        installed = metadata.files("fenceline") or []
    except metadata.PackageNotFoundError:
        installed = []
    commands = [Path(file.locate()) for file in installed if file.name == "fenceline"]
    if not commands or not commands[0].is_file():
        sys.exit("error: the command is not where pip recorded it; install again, without --target")
    # Python ignores these, and the command and its children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(commands[0], ["fenceline", *sys.argv[1:]])


if __name__ == "__main__":
    main()
