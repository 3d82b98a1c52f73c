"""The interpreter's exit, with threads inside the native layer."""

from support import PATIENCE, Case

from fenceline import messaging

BUSY = """
    import sys, threading, time, fenceline
    from fenceline import messaging, rpc, sim, transfer
    engine = fenceline.Engine()
    address = engine.listen()
    server = rpc.Server(engine, lambda call: b"")
    client, listener = rpc.Client(engine, address), messaging.Listener(engine)
    agent = transfer.Agent(engine)

    def simulate():
        cluster = sim.Cluster()
        rpc.Client(cluster.start("node"), "nobody:1").submit(timeout=0.01).wait()

    started = threading.Semaphore(0)

    def repeat(step):
        started.release()
        while True:
            try:
                step()
            except CAUGHT:
                pass

    steps = [
        lambda: client.call(timeout=60),
        listener.accept,
        engine.metrics,
        lambda: agent.lend(engine.register(bytearray(8)), 8, [0]),
        lambda: fenceline.Engine("sim"),
        simulate,
    ]
    for step in steps:
        threading.Thread(target=repeat, args=(step,), daemon=True).start()
        started.acquire()
    time.sleep(0.1)

    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep(0.1)  # The threads wake while the interpreter is finalizing.

    slow = sys.modules["slow"] = type(sys)("slow")
    slow.slow = Slow()
    del slow
"""


class Exit(Case):
    def test_what_was_sent_arrives_however_the_engine_ends(self):
        engine = self.engine()
        listener, address = messaging.Listener(engine), engine.listen()
        for end in ("", "del engine, connection; os._exit(0)", "with engine: pass"):
            process = self.python(f"""
                import os, fenceline
                engine = fenceline.Engine(linger={PATIENCE})
                connection = fenceline.messaging.connect(engine, "{address}")
                for tag in range(4):
                    connection.send(bytes(200_000), tag=tag)
                {end}
            """)
            accepted = self.keep(listener.accept(PATIENCE))
            self.assertEqual([accepted.receive(PATIENCE).tag for _ in range(4)], [0, 1, 2, 3])
            self.assertEqual(process.communicate(timeout=PATIENCE), ("", ""))

    def test_daemon_threads_end_in_silence(self):
        self.assert_prints(BUSY.replace("CAUGHT", "()"), "")

    def test_daemon_threads_that_keep_calling_do_not_abort(self):
        self.assert_prints(BUSY.replace("CAUGHT", "BaseException"), "")
