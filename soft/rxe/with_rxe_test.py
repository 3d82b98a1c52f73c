"""ci/with-rxe as its users see it. Each case boots a guest."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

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

    def test_a_missing_program_is_named(self) -> None:
        run = with_rxe("no-such-program")
        self.assertEqual(run.returncode, 127)
        self.assertIn("no-such-program", run.stderr)


if __name__ == "__main__":
    unittest.main()
