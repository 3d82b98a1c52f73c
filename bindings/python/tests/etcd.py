"""A real etcd on loopback."""

import contextlib
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from support import PATIENCE


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise AssertionError(f"it did not come true within {PATIENCE} s")
        time.sleep(0.01)


@contextlib.contextmanager
def etcd_server(certificate=None, key=None):
    """Yields its URL and its process. The certificate is the authority's and the client's too."""
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        url = f"{'https' if certificate else 'http'}://127.0.0.1:{one.getsockname()[1]}"
        peers = f"http://127.0.0.1:{two.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        command = ["/usr/bin/etcd", f"--data-dir={folder}/data", "--bcrypt-cost=4"]
        command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        command += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
        command += [f"--initial-cluster=default={peers}"]
        command += ["--heartbeat-interval=20", "--election-timeout=200"]
        if certificate:
            command += [f"--cert-file={certificate}", f"--key-file={key}"]
            command += [f"--trusted-ca-file={certificate}", "--client-cert-auth"]
        log = Path(folder, "log")
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
            try:
                eventually(lambda: "ready to serve" in log.read_text() or process.poll())
                assert process.poll() is None, log.read_text()
                yield url, process
            finally:
                process.kill()
