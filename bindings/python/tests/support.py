import os
import subprocess
import sys
import textwrap
import unittest

import fenceline

PATIENCE = 60


class Case(unittest.IsolatedAsyncioTestCase):
    def keep(self, thing):
        self.addCleanup(getattr(thing, "abort", thing.close))
        return thing

    def engine(self, **options):
        return self.keep(fenceline.Engine(**options))

    def python(self, program):
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", textwrap.dedent(program)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONFAULTHANDLER": "1"},
        )
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def assert_prints(self, program, expected):
        process = self.python(program)
        self.assertEqual(process.communicate(timeout=PATIENCE), (expected, ""))
        self.assertEqual(process.returncode, 0)
