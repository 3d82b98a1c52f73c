"""Engines in this process and in others, with memory, all on loopback."""

import contextlib
import ctypes
import functools
import mmap
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from mooncake.engine import TransferEngine

PATIENCE = 60
KIB = 1 << 10
MIB = 1 << 20
PAGE = mmap.PAGESIZE
# Far from what the kernel hands out, so that two processes can both have it.
FIXED = 0x20_0000_0000
MAP_FIXED_NOREPLACE = 0x100000

if __name__ != "__main__":
    for name in [name for name in os.environ if name.startswith(("MC_", "FENCELINE_"))]:
        if name != "FENCELINE_LIBCUDA":
            del os.environ[name]
    os.environ["FENCELINE_LOG"] = "error"  # Each test ends by killing its peers.

LIBCUDA = os.environ.get("FENCELINE_LIBCUDA", "libcuda.so.1")
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_size_t] * 2


class Host:
    """An engine, and the memory of its process. What it lacks is the engine's."""

    def __init__(self, hostname="127.0.0.1", protocol="tcp", device_name=""):
        self.engine = TransferEngine()
        assert self.engine.initialize(hostname, "P2PHANDSHAKE", protocol, device_name) == 0
        self.session = f"127.0.0.1:{self.engine.get_rpc_port()}"

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def close(self):
        self.engine = None

    def map(self, size, at=0):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (MAP_FIXED_NOREPLACE if at else 0)
        address = libc.mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        assert address > 0
        return address

    def unmap(self, address, size):
        assert libc.munmap(address, size) == 0

    def regions(self, count, size, at=0, gap=PAGE):
        start = self.map(count * (size + gap), at)
        addresses = [start + i * (size + gap) for i in range(count)]
        assert self.engine.batch_register_memory(addresses, [size] * count) == 0
        return addresses

    def region(self, size, at=0):
        return self.regions(1, size, at)[0]

    def put(self, address, data):
        ctypes.memmove(address, data, len(data))

    def get(self, address, size):
        return ctypes.string_at(address, size)

    @functools.cached_property
    def cuda(self):
        cuda, context = ctypes.CDLL(LIBCUDA), ctypes.c_void_p()
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert cuda.cuCtxPushCurrent_v2(context) == 0
        return cuda

    def on_gpu(self, data):
        address, size = ctypes.c_void_p(), ctypes.c_size_t(len(data))
        assert self.cuda.cuMemAlloc_v2(ctypes.byref(address), size) == 0
        assert self.cuda.cuMemcpyHtoD_v2(address, data, size) == self.cuda.cuCtxSynchronize() == 0
        return address.value

    def from_gpu(self, address, size):
        data = ctypes.create_string_buffer(size)
        assert self.cuda.cuMemcpyDtoH_v2(data, ctypes.c_void_p(address), ctypes.c_size_t(size)) == 0
        return data.raw

    def await_write(self, address):
        eventually(lambda: self.get(address, 1) != b"\0")


class Remote:
    """A Host in a process of its own, with the same methods."""

    def __init__(self, *arguments, wrapper=(), **environment):
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, __file__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **environment},
        )
        try:
            self.session = pickle.load(self.process.stdout)
        except EOFError:
            self.kill()
            raise

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            pickle.dump((name, arguments, keywords), self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)

        return call

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        with self.process:
            self.process.kill()


def serve():
    host = Host(*sys.argv[1:])
    answer = host.session
    while True:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
        try:
            name, arguments, keywords = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer = getattr(host, name)(*arguments, **keywords)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def environment(**variables):
    return mock.patch.dict(os.environ, variables)


class Case(unittest.TestCase):
    def host(self, *arguments, **variables):
        with environment(**variables):
            host = Host(*arguments)
        self.addCleanup(host.close)
        return host

    def remote(self, *arguments, **variables):
        remote = Remote(*arguments, **variables)
        self.addCleanup(remote.kill)
        return remote

    def threads(self, count):
        pool = ThreadPoolExecutor(count)
        self.addCleanup(pool.shutdown)
        return pool

    def held_port(self, listens=False):
        """Ours, so that no stranger is dialled there."""
        held = socket.socket()
        self.addCleanup(held.close)
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        return held.getsockname()[1]

    @contextlib.contextmanager
    def assert_logs(self, *phrases):
        """Texts or patterns, on standard error's descriptor, to which the extension writes."""
        with tempfile.TemporaryFile() as log:
            saved = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                yield
            finally:
                os.dup2(saved, 2)
                os.close(saved)
            log.seek(0)
            text = log.read().decode(errors="replace")
        for phrase in phrases:
            self.assertRegex(text, re.escape(phrase) if isinstance(phrase, str) else phrase)

    def assert_prints(self, program, expected):
        path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        ended = subprocess.run(
            [sys.executable, "-u", "-X", "faulthandler", "-c", textwrap.dedent(program)],
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            env={**os.environ, "PYTHONPATH": path},
            check=False,
        )
        self.assertEqual((ended.stdout, ended.stderr, ended.returncode), (expected, "", 0))


if __name__ == "__main__":
    serve()
