"""The directory, on a real etcd."""

import asyncio
import contextlib
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from etcd import etcd_server, eventually
from support import PATIENCE, Case

from fenceline import errors, rpc, sim
from fenceline.directory import Directory


class OnEtcd(Case):
    @classmethod
    def setUpClass(cls):
        stack = contextlib.ExitStack()
        cls.addClassCleanup(stack.close)
        cls.url, cls.etcd = stack.enter_context(etcd_server())

    def setUp(self):
        self.prefix = f"/{self._testMethodName}/"

    def join(self, engine=None, **options):
        engine = engine or self.engine()
        return self.keep(
            Directory(engine, self.url, prefix=self.prefix, timeout=PATIENCE, **options)
        )

    def serve(self, name, answer, **options):
        engine = self.engine()
        self.keep(rpc.Server(engine, lambda call: answer))
        return engine, engine.listen(), self.join(engine, name=name, **options)

    def test_members_find_each_other_and_an_orderly_change_needs_no_epoch(self):
        changes, engine = queue.Queue(), self.engine()
        _, address, member = self.serve("café", b"first")
        watcher = self.join(engine, on_change=lambda *change: changes.put(change))
        self.assertEqual(changes.get(timeout=PATIENCE), ("café", address))
        self.assertEqual(watcher.members(), {"café": address})
        client = self.keep(rpc.Client(engine, watcher.resolve("café")))
        self.assertEqual(client.call(timeout=PATIENCE), b"first")

        member.close()
        self.assertEqual(changes.get(timeout=PATIENCE), ("café", None))
        successor = self.join(name="café", address="127.0.0.1:7")
        self.assertEqual(changes.get(timeout=PATIENCE), ("café", "127.0.0.1:7"))
        self.assertEqual((successor.epoch, watcher.epoch, watcher.failure), (1, 1, None))

    def test_a_name_that_is_taken_over_fences_its_old_holder(self):
        fenced = queue.Queue()
        ledger, address, at_ledger = self.serve("ledger", b"taken")
        old, _, at_old = self.serve("writer", b"old", on_fenced=fenced.put)
        stale = self.keep(rpc.Client(old, at_old.resolve("ledger", PATIENCE)))
        self.assertEqual(stale.call(timeout=PATIENCE), b"taken")

        with self.assertLogs("fenceline", "ERROR") as logs, ThreadPoolExecutor() as pool:
            waiting = pool.submit(at_old.resolve, "nobody", PATIENCE)
            new, new_address, at_new = self.serve("writer", b"new")
            why = fenced.get(timeout=PATIENCE)
            self.assertIsInstance(waiting.exception(), errors.Refused)
            eventually(lambda: at_ledger.epoch == 2)
            self.assertRaises(errors.Refused, stale.call, timeout=1)
        self.assertIn("fenced", "".join(logs.output))
        self.assertIsInstance(why, errors.Refused)
        self.assertIn("another process has taken the name 'writer'", str(why))
        self.assertEqual(str(at_old.failure), str(why))
        self.assertEqual((at_old.epoch, at_new.epoch), (1, 2))
        self.assertEqual(self.keep(rpc.Client(new, address)).call(timeout=PATIENCE), b"taken")

        at_old.close()  # The name is not its own to give up.
        self.assertEqual(self.join().members()["writer"], new_address)
        self.assertTrue(fenced.empty())

    async def test_resolve_waits_for_a_member_to_join_and_to_listen(self):
        watcher, engine = self.join(), self.engine()
        awaited = asyncio.create_task(watcher.resolve_async("late"))
        blocked = asyncio.create_task(asyncio.to_thread(watcher.resolve, "late", PATIENCE))
        with self.assertRaisesRegex(errors.Timeout, "'late' is not in the directory"):
            await asyncio.to_thread(watcher.resolve, "late", 0.1)
        async with self.join(engine, name="late"):
            eventually(lambda: watcher.members() == {"late": ""})
            self.assertRaisesRegex(errors.Timeout, "with no address", watcher.resolve, "late", 0)
            address = engine.listen()
            both = asyncio.gather(awaited, blocked)
            self.assertEqual(await asyncio.wait_for(both, PATIENCE), [address, address])

    def test_closing_it_or_its_engine_ends_a_wait(self):
        for closes_engine in (False, True):
            engine = self.engine()
            directory = self.join(engine)
            with ThreadPoolExecutor() as pool:
                waiting = pool.submit(directory.resolve, "nobody", PATIENCE)
                time.sleep(0.1)
                (engine if closes_engine else directory).close()
                self.assertIsInstance(waiting.exception(PATIENCE / 2), errors.Closed)

    def test_a_callback_may_close_it_and_none_follows(self):
        self.join(name="a"), self.join(name="b")
        told, joined, closed = [], queue.Queue(), threading.Event()

        def on_change(name, address):
            told.append(name)
            joined.get(timeout=PATIENCE).close()
            closed.set()

        engine = self.engine()
        joined.put(self.join(engine, on_change=on_change))
        self.assertTrue(closed.wait(PATIENCE))
        engine.close()
        self.assertEqual(told, ["a"])

    def test_an_outage_is_reported_and_stops_no_traffic(self):
        engine = self.engine()
        _, address, _ = self.serve("server", b"still here")
        directory = self.join(engine, lease=2)
        client = self.keep(rpc.Client(engine, directory.resolve("server")))
        with self.assertLogs("fenceline", "WARNING"):
            self.etcd.send_signal(signal.SIGSTOP)
            try:
                eventually(lambda: isinstance(directory.failure, errors.Unavailable))
                self.assertEqual(directory.resolve("server"), address)
                self.assertEqual(client.call(timeout=PATIENCE), b"still here")
            finally:
                self.etcd.send_signal(signal.SIGCONT)
            eventually(lambda: directory.failure is None)

    def test_the_name_is_given_up_however_the_program_ends(self):
        for end in (
            "",
            "del directory; os._exit(0)",
            "engine.close()",
            "threading.Thread(target=directory.resolve, args=['nobody'], daemon=True).start()",
        ):
            program = f"""
                import os, threading, fenceline
                engine = fenceline.Engine()
                directory = fenceline.directory.Directory(
                    engine, "{self.url}", prefix="{self.prefix}", name="one",
                    on_change=lambda *change: None)
                print(directory.epoch)
                {end}
            """
            self.assert_prints(program, "1\n")
            self.assertEqual(self.join().members(), {})

    def test_a_forked_child_leaves_its_parent_listed(self):
        program = f"""
            import os, sys, warnings, fenceline
            from fenceline.directory import Directory
            warnings.simplefilter("ignore")
            join = lambda **options: Directory(
                fenceline.Engine(), "{self.url}", prefix="{self.prefix}", **options)
            directory = join(name="parent")
            if os.fork() == 0:
                try:
                    directory.members()
                except fenceline.errors.Closed:
                    sys.exit(7)
            print(os.waitstatus_to_exitcode(os.wait()[1]), *join().members())
        """
        self.assert_prints(program, "7 parent\n")

    def test_ctrl_c_ends_resolve_and_the_directory_goes_on(self):
        process = self.python(f"""
            import signal, fenceline
            signal.signal(signal.SIGINT, signal.default_int_handler)
            directory = fenceline.directory.Directory(
                fenceline.Engine(), "{self.url}", prefix="{self.prefix}", name="waiter")
            try:
                print("waiting")
                directory.resolve("nobody")
            except KeyboardInterrupt:
                print(*directory.members())
        """)
        self.assertEqual(process.stdout.readline(), "waiting\n")
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.communicate(timeout=PATIENCE), ("waiter\n", ""))

    def test_the_example(self):
        example = Path(__file__).resolve().parents[3] / "examples/cluster.py"
        ran = subprocess.run(
            [sys.executable, example, self.url], capture_output=True, text=True, timeout=PATIENCE
        )
        self.assertEqual(ran.returncode, 0, ran.stderr)
        self.assertRegex(ran.stdout, "^hello, world in epoch 2\nanother process has taken the name")


class Joining(Case):
    def setUp(self):
        self.silent = self.keep(socket.create_server(("127.0.0.1", 0)))
        self.silent.settimeout(PATIENCE)
        self.url = f"http://127.0.0.1:{self.silent.getsockname()[1]}"

    def test_ctrl_c_ends_it(self):
        process = self.python(f"""
            import signal, fenceline
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                with fenceline.Engine() as engine:
                    fenceline.directory.Directory(engine, "{self.url}", timeout=3600)
            except KeyboardInterrupt:
                print("interrupted")
        """)
        self.keep(self.silent.accept()[0])
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.communicate(timeout=PATIENCE), ("interrupted\n", ""))

    def test_the_exit_of_the_interpreter_ends_it(self):
        program = """
            import socket, threading, fenceline
            silent = socket.create_server(("127.0.0.1", 0))
            threading.Thread(
                target=fenceline.directory.Directory,
                args=(fenceline.Engine(), f"http://127.0.0.1:{silent.getsockname()[1]}"),
                kwargs={"timeout": 3600},
                daemon=True,
            ).start()
            connection = silent.accept()
        """
        self.assert_prints(program, "")

    def test_closing_the_engine_ends_it(self):
        engine = self.engine()
        with ThreadPoolExecutor() as pool:
            joining = pool.submit(Directory, engine, self.url, timeout=PATIENCE)
            self.keep(self.silent.accept()[0])
            engine.close()
            self.assertIsInstance(joining.exception(), errors.Closed)

    def test_mistakes_are_named(self):
        async def coroutine(why):
            pass

        join = partial(Directory, self.engine(), endpoints=[self.url])
        for options, words in [
            ({"endpoints": []}, "no endpoint"),
            ({"endpoints": "127.0.0.1:1"}, "write http://HOST:PORT"),
            ({"name": "n" * 256}, "at most 255"),
            ({"lease": 1}, "from 2s to 1h"),
            ({"timeout": -1}, "give seconds"),
            ({"on_change": 3}, "give a function"),
            ({"on_fenced": coroutine}, "give a plain function"),
        ]:
            self.assertRaisesRegex(errors.InvalidArgument, words, join, **options)
        self.assertRaisesRegex(errors.Unavailable, "check that it runs there", join, timeout=0.3)
        with sim.Cluster() as cluster:
            node = cluster.start("node")
            self.assertRaisesRegex(errors.Unsupported, "simulated", Directory, node, self.url)

    def test_tls_and_credentials_are_used(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        certificate, key = Path(folder.name, "certificate"), Path(folder.name, "key")
        run = partial(subprocess.run, check=True, capture_output=True)
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=test"
        request += " -addext subjectAltName=IP:127.0.0.1"
        run(["/usr/bin/openssl", *request.split(), "-out", certificate, "-keyout", key])
        with etcd_server(certificate, key) as (url, _):
            control = ["/usr/bin/etcdctl", f"--command-timeout={PATIENCE}s", f"--endpoints={url}"]
            control += [f"--cacert={certificate}", f"--cert={certificate}", f"--key={key}"]
            run([*control, "user", "add", "root:word"])
            run([*control, "auth", "enable"])
            files = {"ca_file": certificate, "certificate_file": certificate, "key_file": key}
            join = partial(Directory, self.engine(), url, name="one", user="root", **files)
            self.assertRaisesRegex(errors.Error, "check the user", join, password="wrong")
            with join(password="word") as directory:
                self.assertEqual(directory.members(), {"one": ""})
