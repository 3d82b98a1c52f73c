import importlib.metadata
import queue
import threading
import time

from support import PATIENCE, Case

import fenceline
from fenceline import errors, rpc


class Engine(Case):
    def test_there_is_one_version(self):
        self.assertEqual(fenceline.__version__, importlib.metadata.version("fenceline"))

    def test_an_unknown_device_is_named(self):
        self.assertRaisesRegex(errors.InvalidArgument, "tpc", fenceline.Engine, "tpc")

    def test_events_and_metrics(self):
        events = queue.Queue()
        far, near = self.engine(), self.engine(on_event=events.put)
        with rpc.Server(far, lambda call: b"four"):
            rpc.Client(near, far.listen()).call(b"12345", timeout=PATIENCE)
        self.assertEqual(events.get(timeout=PATIENCE).kind, "peer connected")
        metrics = near.metrics()
        self.assertEqual(metrics.counters["rpc_sent_bytes"], 5)
        self.assertEqual(metrics.latencies["rpc_call"].buckets[-1], (float("inf"), 1))
        self.assertIn(
            'fenceline_rpc_received_bytes_total{job="a"} 4', near.prometheus({"job": "a"})
        )

    def test_work_for_a_peer_that_is_down_fails_fast(self):
        far, near = self.engine(), self.engine(fail_fast=True)
        address = far.listen()
        self.assertEqual(near.peer(address).state, "unknown")
        self.keep(rpc.Server(far, lambda call: b""))
        client = rpc.Client(near, address)
        client.call(timeout=PATIENCE)
        self.assertEqual(near.peer(address).state, "up")
        far.close()
        while near.peer(address).state != "down":
            time.sleep(0.01)
        self.assertRaises(errors.Unavailable, client.call, timeout=PATIENCE)
        self.assertIn("nothing listens there", near.peer(address).detail)

    def test_the_interpreter_exits_with_work_in_flight(self):
        program = """
            import fenceline
            engine, held = fenceline.Engine(), []
            server = fenceline.rpc.Server(engine, held.append)
            data = bytearray(100_000)
            client = fenceline.rpc.Client(engine, engine.listen())
            pending = client.submit(data, memory=engine.register(data), timeout=600)
            print(pending.wait(0.2))
        """
        self.assert_prints(program, "False\n")

    def test_a_forked_child_leaves_its_parent_alone(self):
        program = """
            import os, sys, warnings, fenceline
            warnings.simplefilter("ignore")
            engine = fenceline.Engine()
            server = fenceline.rpc.Server(engine, lambda call: b"fine")
            client = fenceline.rpc.Client(engine, engine.listen())
            client.call(timeout=60)
            if os.fork() == 0:
                try:
                    client.call()
                except fenceline.errors.Closed:
                    print("closed")
                sys.exit()
            print(os.wait()[1], client.call(timeout=60).decode())
        """
        self.assert_prints(program, "closed\n0 fine\n")

    def test_an_engine_that_is_dropped_ends_its_threads(self):
        program = """
            import threading, fenceline
            engine = fenceline.Engine()
            client = fenceline.rpc.Client(engine, engine.listen())
            threads = set(threading.enumerate()) - {threading.current_thread()}
            del engine, client
            for thread in threads:
                thread.join()
            print(len(threads))
        """
        self.assert_prints(program, "1\n")


class SeeingInside(Case):
    def test_state_and_the_metrics_of_a_peer(self):
        far, near = self.engine(), self.engine(max_peer_metrics=1)
        address, entered, release = far.listen(), threading.Event(), threading.Event()

        def handler(call):
            entered.set()
            release.wait(PATIENCE)
            return b"answer"

        with rpc.Server(far, handler), rpc.Client(near, address) as client:
            pending = client.submit(b"four", timeout=PATIENCE)
            entered.wait(PATIENCE)
            state = near.state()
            release.set()
            pending.result()
        self.assertEqual((state.oldest.kind, state.oldest.peer), ("call", address))
        self.assertEqual(state.oldest.waiting_for, "the server's answer")
        self.assertEqual(state.peers[0].incarnation, far.state().incarnation)
        self.assertIn("ready", [lane.state for lane in state.lanes])
        metrics = near.metrics()
        for traffic in (metrics.peers[address], metrics.rails[0]):
            self.assertEqual((traffic.sent_bytes, traffic.received_bytes), (4, 6))
