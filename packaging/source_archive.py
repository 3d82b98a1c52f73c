"""Packs the project's sources, from a checkout or from a copy that has no .git."""

import gzip
import io
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# One for all files, so that the same sources give the same archive.
TIME = 1_600_000_000


def tracked_files() -> list[str]:
    command = ["git", "ls-files", "-z"]
    try:
        listed = subprocess.check_output(command, cwd=ROOT)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: git cannot list the files of {ROOT}: {error}. Use a copy with no .git")
    names = map(os.fsdecode, filter(None, listed.split(b"\0")))
    return [name for name in names if os.path.lexists(ROOT / name)]


def files_under(folder: Path, ignored: list[str]) -> Iterator[str]:
    """Of .gitignore's patterns, it knows those that match a name or a path from the root."""
    for path in folder.iterdir():
        name = str(path.relative_to(ROOT))
        if any(fnmatchcase(f"/{name}", each) or fnmatchcase(path.name, each) for each in ignored):
            continue
        if path.is_symlink() or path.is_file():
            yield name
        elif path.is_dir() and not (path / "pyvenv.cfg").exists():
            yield from files_under(path, ignored)


def source_files() -> list[str]:
    # Not by asking git, which would answer for any repository that a copy lies in.
    if (ROOT / ".git").exists():
        return tracked_files()
    lines = (ROOT / ".gitignore").read_text().splitlines()
    return list(files_under(ROOT, [line.rstrip("/") for line in lines]))


def write_sources(archive: Path, top: str, made: dict[str, bytes]) -> None:
    """Everything goes under the folder `top`. The files in `made` are added, or replace ours."""
    names = {name for name in source_files() if ROOT / name != archive.resolve()} | made.keys()
    with (
        gzip.GzipFile(archive, "wb", mtime=TIME) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for name in sorted(names):
            path, entry, content = ROOT / name, tarfile.TarInfo(f"{top}/{name}"), b""
            if name in made:
                content = made[name]
            elif path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
            else:
                content = path.read_bytes()
                entry.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
            entry.mtime, entry.size = TIME, len(content)
            tar.addfile(entry, io.BytesIO(content))
