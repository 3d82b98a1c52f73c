"""Ctrl-C, at every place where Python can raise it."""

import itertools
import queue
import sys
import threading

from support import PATIENCE, Case

from fenceline import errors, messaging, rpc, sim, transfer

PAGE = 4096


def interrupted(action, place):
    """Whether `action` got as far as that place. Python looks for signals when one of its own
    functions begins, and when one in C has returned.
    """
    places = itertools.count()

    def strike(frame, event, _):
        ours = frame.f_code.co_filename == __file__
        if event in ("call", "c_return") and not ours and next(places) == place:
            raise KeyboardInterrupt

    sys.setprofile(strike)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


class Interrupts(Case):
    def everywhere(self, action, after=lambda: None, before=lambda: None):
        for place in itertools.count():
            before()
            struck = interrupted(action, place)
            after()
            if not struck:
                self.assertGreater(place, 0)
                return

    def test_an_engine_goes_on_answering(self):
        far = self.engine()
        self.keep(rpc.Server(far, lambda call: call.data))
        client = rpc.Client(self.engine(), far.listen())

        def wait_in_each_way():
            client.call(timeout=PATIENCE)
            pending = client.submit(timeout=PATIENCE)
            pending.add_done_callback(lambda _: None)
            pending.wait()

        self.everywhere(
            wait_in_each_way, lambda: self.assertEqual(client.call(b"x", timeout=PATIENCE), b"x")
        )

    def test_lent_memory_is_safe_when_the_exception_comes(self):
        with sim.Cluster() as cluster:
            near, far = cluster.start("near"), cluster.start("far")
            address, source = far.listen(), bytearray(64 * PAGE)
            memory = near.register(source)
            self.keep(rpc.Server(far, lambda call: b""))
            self.keep(transfer.Agent(far).expose("pool", far.register(bytearray(source))))
            client, segment = rpc.Client(near, address), transfer.Agent(near).open(address, "pool")
            connection = self.keep(messaging.connect(near, address))
            listener = messaging.Listener(far)
            accepted = self.keep(listener.accept())

            def reuse():
                cluster.forbid(source)
                cluster.run_for(1)
                cluster.allow(source)
                self.assertEqual(cluster.violations, [])
                with self.assertRaises(errors.Timeout):
                    while True:
                        accepted.receive(0)

            for action in (
                lambda: client.call(source, memory=memory),
                lambda: segment.write(memory, [(0, 0, len(source))]).result(),
                lambda: connection.send_zero_copy(memory, [source]).result(),
            ):
                self.everywhere(action, reuse)

    def test_the_end_of_with_takes_pages_back(self):
        engine = self.engine()
        agent, memory = transfer.Agent(engine), engine.register(bytearray(PAGE))
        loans = []

        def lend():
            with agent.lend(memory, PAGE, [0]) as loan:
                loans.append(loan)

        def check():
            while loans:
                self.assertRaises(errors.Closed, loans.pop().take_back)

        self.everywhere(lend, check)

    def test_no_connection_or_message_is_lost_or_repeated(self):
        near, far = self.engine(), self.engine()
        listener, address = messaging.Listener(far), far.listen()
        dialled, accepted, sent, received = [], [], [], []
        self.everywhere(
            lambda: accepted.append(listener.accept(PATIENCE)),
            before=lambda: dialled or dialled.append(self.keep(messaging.connect(near, address))),
        )
        self.keep(accepted[0])

        def send():
            dialled[0].send(b"", tag=len(sent), timeout=PATIENCE)
            sent.append(len(sent))

        self.everywhere(send)
        send()
        self.everywhere(lambda: received.append(accepted[0].receive(PATIENCE).tag))
        dialled[0].close()
        self.assertEqual(received + [message.tag for message in accepted[0]], sent)

    def test_the_simulator_loses_no_event(self):
        with sim.Cluster() as cluster:
            near, far = cluster.start("near"), cluster.start("far")
            address, ran, notified, told = far.listen(), [], [], []
            self.keep(rpc.Server(far, lambda call: ran.append(call.data) or call.data))
            target = transfer.Agent(far, on_notification=lambda _, note: notified.append(note))
            self.keep(target.expose("pool", far.register(bytearray(1))))
            client, segment = rpc.Client(near, address), transfer.Agent(near).open(address, "pool")
            memory, started = near.register(b"x"), []

            def start():
                started[:] = client.submit(b"x"), segment.write(memory, [(0, 0, 1)], notify=b"y")
                started[0].add_done_callback(lambda _: told.append(True))

            def check():
                self.assertEqual(started[0].result(), b"x")
                self.assertEqual(started[1].result().notification, transfer.Fate.DONE)
                self.assertEqual((ran, notified, told), ([b"x"], [b"y"], [True]))
                for record in (ran, notified, told):
                    record.clear()

            self.everywhere(lambda: cluster.run_for(0.5), check, start)

    def test_real_signals_tear_no_wait(self):
        program = """
            import random, signal, fenceline
            engine = fenceline.Engine()
            server = fenceline.rpc.Server(engine, lambda call: b"")
            client = fenceline.rpc.Client(engine, engine.listen())
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            for _ in range(500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                    while True:
                        client.submit(timeout=60).wait()
                except KeyboardInterrupt:
                    client.call(timeout=60)
            print("alive")
        """
        self.assert_prints(program, "alive\n")

    async def test_a_blocked_callback_delays_no_answer(self):
        engine, far = self.engine(), self.engine()
        entered, free = queue.Queue(), threading.Event()
        self.keep(rpc.Server(engine, lambda call: entered.put(call) or free.wait(2 * PATIENCE)))
        self.addCleanup(free.set)
        self.keep(rpc.Server(far, lambda call: b"here"))
        self.keep(rpc.Client(far, engine.listen())).submit(timeout=PATIENCE)
        entered.get(timeout=PATIENCE)
        client = rpc.Client(engine, far.listen())
        self.assertTrue(client.submit(timeout=PATIENCE).wait(PATIENCE))
        self.assertEqual(await client.submit(timeout=PATIENCE), b"here")
