"""What initialize makes of its arguments and of the environment."""

import shutil
import socket
import tempfile
import unittest
from pathlib import Path

from mooncake.engine import TransferEngine
from support import PAGE, Case, environment

SECRET = "correct horse\nbattery staple"
COMMAND = shutil.which("fenceline")


class Settings(Case):
    def assert_refused(
        self, *phrases, host="127.0.0.1", server="P2PHANDSHAKE", protocol="tcp", **variables
    ):
        with environment(**variables), self.assert_logs("initialize: ", *phrases):
            self.assertEqual(TransferEngine().initialize(host, server, protocol, ""), -1)

    def file(self, content):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        path = Path(folder.name, "secret")
        path.write_bytes(content)
        return str(path)

    def test_beyond_loopback_it_needs_a_secret_or_the_waiver(self):
        # The port is taken, so what passes the guard still does not listen.
        host = f"0.0.0.0:{self.held_port(listens=True)}"
        remedy = "FENCELINE_SECRET,", "FENCELINE_SECRET_FILE", "FENCELINE_ALLOW_UNAUTHENTICATED=1"
        self.assert_refused(*remedy, host=host)
        self.assert_refused(*remedy, host=host, FENCELINE_ALLOW_UNAUTHENTICATED="0")
        self.assert_refused(*remedy, host=host, FENCELINE_SECRET="")
        self.assert_refused("in use", host=host, FENCELINE_ALLOW_UNAUTHENTICATED="1")
        self.assert_refused("in use", host=host, FENCELINE_SECRET=SECRET)

    def test_peers_need_the_same_secret_however_its_file_was_saved(self):
        target = self.host(FENCELINE_SECRET=SECRET)
        windows = SECRET.replace("\n", "\r\n") + "\r\n"
        for content in [
            (SECRET + "\n").encode(),
            *(windows.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
            ("\ufeff" + windows).encode("utf-16-be"),
        ]:
            with self.subTest(content):
                host = self.host(FENCELINE_SECRET_FILE=self.file(content))
                self.assertEqual(host.send_probe(target.session), 0)
        for variables in {}, {"FENCELINE_SECRET": SECRET + "!"}:
            with self.assert_logs("send_probe: ", "secret"):
                self.assertEqual(self.host(**variables).send_probe(target.session), -1)

    def test_bad_secrets(self):
        self.assert_refused("FENCELINE_SECRET: ", "at least 16", FENCELINE_SECRET="short")
        self.assert_refused("has 0 bytes", FENCELINE_SECRET_FILE=self.file(b"\n"))
        self.assert_refused("larger", FENCELINE_SECRET_FILE=self.file(bytes(65537)))
        self.assert_refused("cannot read", FENCELINE_SECRET_FILE=self.file(b"") + ".missing")
        self.assert_refused("cannot read", FENCELINE_SECRET_FILE=tempfile.gettempdir())
        self.assert_refused("unset one", FENCELINE_SECRET=SECRET, FENCELINE_SECRET_FILE="x")

    def test_an_invalid_value_names_its_variable(self):
        for name, value in {
            "MC_TRANSFER_TIMEOUT": "30s",
            "MC_MIN_RPC_PORT": "17001",
            "MC_MAX_RPC_PORT": "65536",
            "MC_GID_INDEX": "-1",
            "MC_IB_PORT": "0",
            "MC_IB_TC": "256",
            "MC_IB_SL": "16",
            "MC_MTU": "1500",
            "MC_PKEY_INDEX": "x",
            "FENCELINE_ALLOW_UNAUTHENTICATED": "yes",
            "FENCELINE_RESTART_QUARANTINE": "0",
            "FENCELINE_DEVICE": "tpc",
        }.items():
            self.assert_refused(name, value, **{name: value})

    def test_bad_arguments(self):
        self.assert_refused("give 'P2PHANDSHAKE'", server="a server")
        self.assert_refused("no protocol 'nvlink'", protocol="nvlink")
        self.assert_refused("local_hostname is empty", host="")

    def test_it_is_initialized_once_and_may_try_again(self):
        engine = TransferEngine()
        with self.assert_logs("no protocol", "initialized already"):
            self.assertEqual(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "", ""), -1)
            self.assertEqual(engine.initialize_ext("127.0.0.1", "P2PHANDSHAKE", "tcp", "", ""), 0)
            self.assertEqual(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), -1)

    def test_ports(self):
        ports = {self.host().get_rpc_port() for _ in range(8)}
        self.assertLessEqual(ports, set(range(15000, 17001)))
        self.assertGreater(max(ports) - min(ports), 16, "they are taken in order")
        first = self.host()
        port = str(first.get_rpc_port())
        one = {"MC_MIN_RPC_PORT": port, "MC_MAX_RPC_PORT": port}
        self.assert_refused("every port", "MC_MIN_RPC_PORT", **one)
        first.close()
        self.assertEqual(self.host(**one).get_rpc_port(), int(port))

    def test_ipv6_with_and_without_brackets(self):
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            self.skipTest("this machine has no IPv6 loopback")
        for name in "::1", "[::1]":
            port = self.host(name).get_rpc_port()
            self.assertEqual(self.host().send_probe(f"{name}:{port}"), 0)

    def test_the_environment_overrides_the_protocol(self):
        arguments = "127.0.0.1", "efa", "rdmap0"
        self.assertEqual(self.host(*arguments, MC_FORCE_TCP="").fenceline_device(), "tcp")
        host = self.host(*arguments, MC_FORCE_TCP="1", FENCELINE_DEVICE="shm", MC_MTU="1024")
        self.assertEqual(host.fenceline_device(), "shm")

    def test_rdma_without_a_nic_is_tcp(self):
        missing = {"FENCELINE_LIBIBVERBS": "/nonexistent", "FENCELINE_LIBFABRIC": "/nonexistent"}
        for names in "", "mlx5_0":
            with self.assert_logs("no RDMA NIC"):
                remote = self.remote("127.0.0.1", "rdma", names, **missing)
            self.assertEqual(remote.fenceline_device(), "tcp")


@unittest.skipUnless(COMMAND, "the virtual NIC needs the command fenceline on PATH")
class Nics(Case):
    def with_nics(self, names, **variables):
        wrapper = [COMMAND, "exec", "--nics", "2", "--fabric", f"test{id(self)}", "--"]
        return self.remote(
            "127.0.0.1", "rdma", names, wrapper=wrapper, FENCELINE_LOG="", **variables
        )

    def test_no_name_means_every_nic_and_bytes_move_over_them(self):
        here, there = self.with_nics(""), self.with_nics("vroce0, vroce1")
        self.assertEqual(
            {here.fenceline_device(), there.fenceline_device()}, {"verbs:vroce0,verbs:vroce1"}
        )
        ours, theirs = here.regions(2, PAGE), there.regions(2, PAGE)
        for turn in b"1", b"2":
            here.put(ours[1], turn * PAGE)
            self.assertEqual(
                here.batch_transfer_sync_write(there.session, ours, theirs, [PAGE] * 2), 0
            )
            self.assertEqual(there.batch_unregister_memory(theirs), 0)
            self.assertEqual(there.get(theirs[1], PAGE), turn * PAGE)
            self.assertEqual(there.batch_register_memory(theirs, [PAGE] * 2), 0)

    def test_variables_become_settings(self):
        host = self.with_nics(
            "vroce1", MC_GID_INDEX="1", MC_IB_PORT="1", MC_IB_TC="96", MC_IB_SL="2", MC_MTU="512"
        )
        self.assertEqual(host.fenceline_device(), "verbs:vroce1:port=1:gid=1:tc=96:sl=2:mtu=512")

    def test_a_wrong_name_is_an_error_where_there_are_nics(self):
        with self.assert_logs("initialize: ", "mlx5_9"), self.assertRaises(EOFError):
            self.with_nics("mlx5_9")
