import queue
import threading

from support import PATIENCE, Case

from fenceline import errors, rpc, sim, transfer


class Notifications(Case):
    def start(self, on_notification, far=None, near=None):
        self.far, self.near = far or self.engine(), near or self.engine()
        self.target = transfer.Agent(self.far, on_notification=on_notification)
        self.pool = self.far.register(bytearray(8))
        self.exposure = self.target.expose("pool", self.pool)
        self.segment = transfer.Agent(self.near).open(self.far.listen(), "pool")
        self.memory = self.near.register(bytes(8))

    def write(self, note=b""):
        return self.segment.write(self.memory, [(0, 0, 8)], notify=note, timeout=PATIENCE)

    def start_blocked(self):
        """The first notification is running, and stays so until `free` is set."""
        self.entered, self.free = queue.Queue(), threading.Event()
        self.start(lambda _, note: self.entered.put(note) or self.free.wait(PATIENCE))
        self.addCleanup(self.free.set)
        first = self.write()
        self.entered.get(timeout=PATIENCE)
        return first

    def test_a_batch_is_done_when_the_callback_has_returned(self):
        first = self.start_blocked()
        self.assertFalse(first.wait(0.3))
        self.free.set()
        self.assertEqual(first.result().notification, transfer.Fate.DONE)

    def test_a_callback_that_fails_fails_the_batch(self):
        async def later():
            pass

        self.start(lambda _, note: later() if note else 1 / 0)
        for note, logged in ((b"", "ZeroDivisionError"), (b"async", "is async")):
            with self.assertLogs("fenceline") as logs:
                with self.assertRaises(errors.HandlerFailed) as caught:
                    self.write(note).result()
            self.assertIn(logged, logs.output[0])
            self.assertNotEqual(caught.exception.report.notification, transfer.Fate.DONE)

    def test_unfit_callbacks_are_refused(self):
        async def later(*_):
            pass

        engine = self.engine()
        for callback in (later, "text"):
            with self.assertRaisesRegex(errors.InvalidArgument, "on_notification"):
                transfer.Agent(engine, on_notification=callback)
        self.assertRaises(errors.InvalidArgument, rpc.Server, engine, None)

    def test_pages_are_not_safe_while_a_notification_runs(self):
        self.start_blocked()
        taking = self.exposure.take_back()
        self.assertFalse(taking.wait(0.5))
        self.free.set()
        taking.result()

    def test_a_callback_may_take_its_own_pages_back(self):
        safe = queue.Queue()
        self.start(lambda *_: safe.put(self.exposure.take_back().wait(PATIENCE)))
        self.write()
        self.assertTrue(safe.get(timeout=2 * PATIENCE))

    def test_none_begins_once_its_pages_are_safe(self):
        for end in (
            lambda: self.exposure.take_back().result(),
            lambda: self.exposure.close(),
            lambda: self.pool.close(),
            lambda: self.target.close(),
            lambda: self.far.close(),
        ):
            with sim.Cluster() as cluster:
                notes = []

                def on_notification(_, note, cluster=cluster, notes=notes, end=end):
                    notes.append(note)
                    cluster.run_for(0.01)  # The second arrives, and waits its turn.
                    end()

                self.start(on_notification, cluster.start("far"), cluster.start("near"))
                self.write(b"first")
                self.assertRaises(errors.Error, self.write(b"second").result)
                cluster.run_for(1)
                self.assertEqual(notes, [b"first"])
