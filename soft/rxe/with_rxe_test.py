"""ci/with-rxe as its users see it. Each case boots a guest."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest import mock

WITH_RXE = str(Path(__file__).resolve().parents[2] / "ci/with-rxe")


def with_rxe(*words: str, stdin: str = "", folder: str = ".") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [WITH_RXE, "--vm", *words],
        input=stdin,
        cwd=folder,
        env={**os.environ, "GREETING": "it's $HOME"},
        capture_output=True,
        text=True,
        check=False,
    )


class WithRxe(unittest.TestCase):
    def test_passes_on_input_output_files_and_status(self) -> None:
        script = (
            'ls /sys/class/infiniband; echo "$1" "$GREETING" >/dev/stderr; cat >made; '
            "sleep 1000 & exit 7"
        )
        lines = "a line\n" * 50_000
        with tempfile.TemporaryDirectory(prefix="a folder, ") as folder:
            run = with_rxe("sh", "-c", script, "sh", "a 'b' `c`\né", stdin=lines, folder=folder)
            self.assertEqual(run.returncode, 7, run.stderr)
            self.assertEqual(Path(folder, "made").read_text(), lines)
        self.assertEqual(run.stdout, "rxe0\n")
        self.assertEqual(run.stderr, "a 'b' `c`\né it's $HOME\n")

    def test_a_guest_that_hangs_ends_and_shows_its_console(self) -> None:
        run = with_rxe("--time-limit", "5", "sh", "-c", "echo last words >/dev/console; sleep 999")
        self.assertEqual(run.returncode, 124)
        self.assertIn("last words", run.stderr)

    def test_a_failed_boot_is_tried_again_and_the_guest_has_several_processors(self) -> None:
        real = shutil.which("qemu-system-x86_64")
        with tempfile.TemporaryDirectory() as folder:
            qemu = Path(folder, "qemu-system-x86_64")
            qemu.write_text(f'#!/bin/sh\nmkdir "$0.failed" && exit 1\nexec {real} "$@"\n')
            qemu.chmod(0o755)
            with mock.patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}"):
                run = with_rxe("nproc")
            self.assertTrue(qemu.with_suffix(".failed").exists())
        self.assertEqual(run.returncode, 0, run.stderr)
        self.assertGreater(int(run.stdout), 1)

    def test_a_missing_program_is_named(self) -> None:
        run = with_rxe("no-such-program")
        self.assertEqual(run.returncode, 127)
        self.assertIn("no-such-program", run.stderr)


if __name__ == "__main__":
    unittest.main()
