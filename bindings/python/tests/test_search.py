import asyncio
import gc
import json
import os
import random
import signal
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from unittest import mock

from support import Case

from fenceline import errors, messaging, rpc, sim


class Counter:
    """It counts its starts in its storage, and its ticks in memory."""

    def __init__(self, process):
        self.process, self.ticks = process, 0
        process.storage["starts"] = process.storage.get("starts", 0) + 1
        process.engine.listen(f"{process.name}:1")
        self.server = rpc.Server(process.engine, lambda call: call.data)
        self.tick()

    def tick(self):
        self.ticks += 1
        self.process.after(0.001, self.tick)


def three_lives(cluster):
    node = cluster.spawn("a", Counter)
    cluster.note("a note of the user's")
    cluster.run_for(0.01)
    assert node.storage["starts"] < 3, "too many lives"


class Processes(Case):
    def test_a_crash_loses_memory_and_keeps_storage(self):
        with sim.Cluster(faults="crash node=a at=5500us for=3ms") as cluster:
            node = cluster.spawn("a", Counter)
            first = node.app
            cluster.run_for(0.006)
            self.assertFalse(node.up)
            self.assertRaisesRegex(errors.Unavailable, "a is down", lambda: node.app)
            first.process.storage["starts"] = 100
            cluster.run_for(0.004)
            self.assertEqual((first.ticks, node.app.ticks), (6, 2))
            self.assertEqual(dict(node.storage), {"starts": 2})
            node.stop()
            cluster.heal()
            self.assertFalse(cluster.run_until(lambda: node.up, 1))
            node.restart()
            client = rpc.Client(cluster.start("client"), "a:1")
            self.assertEqual((client.call(b"hi"), node.storage["starts"]), (b"hi", 3))
            self.assertEqual(cluster.violations, [])

    def test_nothing_of_a_crashed_process_runs_but_its_finally(self):
        log = []

        async def start(process):
            pending = rpc.Client(process.engine, "nobody:1").submit(timeout=60)
            pending.add_done_callback(lambda _: log.append("callback"))
            try:
                await pending
            except errors.Error:
                log.append("except")
            finally:
                process.storage["late"] = True
                log.append("finally")

        with sim.Cluster(faults="crash node=a at=1ms for=1h") as cluster:
            node = cluster.spawn("a", start)
            cluster.run_for(1)
            self.assertEqual((log, dict(node.storage), cluster.violations), (["finally"], {}, []))

    def test_tasks_await_messages_and_a_pause_holds_them(self):
        heard = []

        async def listen(process):
            process.engine.listen("a:1")
            connection = await messaging.Listener(process.engine).accept_async()
            async for message in connection:
                heard.append((bytes(message.data), round(cluster.now, 2)))

        async def speak(process):
            connection = messaging.connect(process.engine, "a:1")
            for word in b"one", b"two", b"three":
                await process.sleep(0.1)
                connection.send(word)
            await process.sleep(1)

        with sim.Cluster(faults="pause node=a at=150ms for=100ms") as cluster:
            cluster.spawn("a", listen)
            cluster.spawn("b", speak)
            cluster.run_for(0.5)
            self.assertEqual(heard, [(b"one", 0.1), (b"two", 0.25), (b"three", 0.3)])
            self.assertEqual(cluster.violations, [])

    def test_a_start_that_a_fault_has_failed_is_tried_again(self):
        def start(process):
            return process.engine.register(bytearray(64))

        with sim.Cluster(faults="registration-error node=a after=0") as cluster:
            node = cluster.spawn("a", start)
            self.assertFalse(node.up)
            self.assertTrue(cluster.eventually("it starts", 1, lambda: node.up))

    def test_what_goes_wrong_in_a_process_fails_the_run(self):
        def check(_):
            raise AssertionError("in a handler")

        def serve(process):
            server = rpc.Server(process.engine, check)
            client = rpc.Client(process.engine, process.engine.listen("a:1"))
            return server, client, client.submit()

        async def use_asyncio(_):
            await asyncio.sleep(1)

        for start, words in [
            (lambda process: process.after(0.001, lambda: 1 / 0), "a raised ZeroDivisionError at"),
            (lambda process: process.engine.listen("no port"), "no fault explains it"),
            (serve, "in a handler"),
            (use_asyncio, "await process.sleep()"),
        ]:
            with self.subTest(words), sim.Cluster() as cluster:
                cluster.spawn("a", start)
                cluster.run_for(0.01)
                self.assertIn(words, cluster.violations[0])

    def test_a_crash_ends_a_loop_that_retries_and_all_its_effects(self):
        def start(process):
            client = rpc.Client(process.engine, "nobody:1")
            try:
                while True:
                    with suppress(errors.Error):
                        client.call(timeout=0.005)
            finally:
                cluster.fail("nobody hears this")

        with sim.Cluster(faults="crash node=a at=12ms for=1h") as cluster:
            self.assertFalse(cluster.spawn("a", start).up)
            self.assertEqual((cluster.now, cluster.violations), (0.012, []))

    def test_waits_end_although_something_keeps_blocking(self):
        def start(process):
            client = rpc.Client(process.engine, "nobody:1")

            def tick():
                process.after(0.001, tick)
                client.submit(timeout=0.005).wait()

            process.after(0, tick)

        with sim.Cluster() as cluster:
            cluster.spawn("a", Counter)
            client = rpc.Client(cluster.start("client"), "a:1")
            self.assertFalse(cluster.run_until(lambda: client.call(b"no") == b"yes", 0.001))
            cluster.spawn("b", start)
            cluster.run_for(0.02)
            self.assertLess(cluster.now, 0.05)

    def test_tasks_take_turns_only_where_they_await(self):
        log = []

        async def handler(request):
            await node.process.sleep(0.002)
            return request.data

        def serve(process):
            process.engine.listen("a:1")
            return rpc.Server(process.engine, handler)

        async def note():
            await caller.process.sleep(0.001)
            log.append("other")

        async def call(process):
            await process.sleep(0)
            process.create_task(note())
            log.append(rpc.Client(process.engine, "a:1").call(b"answered"))

        with sim.Cluster() as cluster:
            node, caller = cluster.spawn("a", serve), cluster.spawn("b", call)
            cluster.run_for(0.01)
            self.assertEqual((log, cluster.violations), ([b"answered", "other"], []))

    def test_an_invariant_sees_a_state_that_passes(self):
        with sim.Cluster() as cluster:
            node = cluster.spawn("a", Counter)
            cluster.always("never five", lambda: node.app.ticks != 5)
            cluster.run_for(0.01)
            self.assertEqual(cluster.violations, ["the invariant 'never five' is broken"])


class Search(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        environment = mock.patch.dict(os.environ, FENCELINE_FAILURES=folder.name)
        environment.start()
        self.addCleanup(environment.stop)
        self.folder = Path(folder.name)

    def failure(self, test, **options):
        with self.assertRaises(sim.Failure) as caught:
            sim.search(test, **options)
        return caught.exception

    def test_a_failure_is_shrunk_told_traced_and_replayed(self):
        failure = self.failure(three_lives)
        self.assertRegex(failure.problem, "AssertionError at test_search.py:.*: too many lives")
        self.assertIsInstance(failure.__cause__, AssertionError)
        self.assertRegex(failure.faults, r"\A(crash node=a.*\n){2}\Z")
        self.assertIn("a note of the user's", failure.story)
        self.assertIn("traceEvents", json.loads(Path(failure.trace_path).read_text()))
        with sim.Cluster(failure.seed, failure.profile, failure.faults) as cluster:
            self.assertRaisesRegex(AssertionError, "too many lives", three_lives, cluster)

        os.environ["FENCELINE_REPLAY"] = failure.saved_path
        test = mock.Mock(wraps=three_lives)
        self.assertEqual(self.failure(test, name="three_lives").story, failure.story)
        test.assert_called_once()

    def test_kinds_and_spared_nodes_are_obeyed(self):
        def test(cluster):
            cluster.spawn("b", Counter)
            three_lives(cluster)

        sim.search(test, seeds=100, kinds="pause, partition")
        sim.search(test, seeds=100, spare="a")
        self.assertRaisesRegex(
            errors.InvalidArgument, "mean 'crash'", sim.search, test, kinds="cash"
        )
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_liveness_and_marked_states_are_demanded(self):
        def test(cluster):
            node = cluster.spawn("a", Counter)
            cluster.sometimes("it is down", lambda: not node.up)
            cluster.run_for(0.005)
            cluster.eventually("it has ticked", 0.002, lambda: node.app.ticks > 1)

        sim.search(test, seeds=50)
        self.assertIn("reached 'it is down'", self.failure(test, seeds=20, kinds="busy").problem)
        stuck = self.failure(lambda cluster: cluster.eventually("never", 1, lambda: False))
        self.assertEqual(stuck.problem, "'never' did not come about within 1s of healing")

    def test_a_test_that_could_show_nothing_does_not_pass(self):
        self.assertEqual(self.failure(lambda cluster: "broken").problem, "broken")
        self.assertIn("False", self.failure(lambda cluster: False).problem)
        self.assertRaisesRegex(errors.InvalidArgument, "nothing", sim.search, lambda cluster: None)
        idle = self.failure(lambda cluster: cluster.spawn("a", Counter))
        self.assertIn("no fault struck", idle.problem)
        self.assertIn("None", self.failure(lambda c: c.always("it", lambda: None)).problem)

    def test_only_the_clusters_randomness_is_deterministic(self):
        def test(cluster, source):
            cluster.start("a")
            cluster.run_for(source.random())

        sim.search(lambda cluster: test(cluster, cluster.random), seeds=10)
        failure = self.failure(lambda cluster: test(cluster, random))
        self.assertIn("not deterministic", failure.problem)

    def test_ctrl_c_ends_a_search_and_is_no_finding(self):
        runs = []

        def test(cluster):
            runs.append(weakref.ref(cluster))
            node = cluster.spawn("a", Counter)
            if len(runs) == 9:
                node.process.after(0, lambda: signal.raise_signal(signal.SIGINT))
                cluster.heal()
            cluster.run_for(0.01)

        self.assertRaises(KeyboardInterrupt, sim.search, test, seeds=10**12)
        self.assertEqual((len(runs), list(self.folder.iterdir())), (9, []))

    def test_no_run_outlives_the_search(self):
        apps = []

        def test(cluster):
            apps.append(weakref.ref(cluster.spawn("a", Counter).app))
            cluster.start("b")
            cluster.run_for(0.005)

        sim.search(test, seeds=20)
        gc.collect()
        self.assertEqual([app for app in apps if app() is not None], [])
