import asyncio
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from support import PATIENCE, Case

from fenceline import errors, rpc


class Rpc(Case):
    def client(self, handler, **options):
        engine = self.engine()
        self.keep(rpc.Server(engine, handler))
        return self.keep(rpc.Client(self.engine(**options), engine.listen()))

    def test_threads_share_a_client(self):
        client = self.client(lambda call: call.data[::-1])
        requests = [bytes([n]) * (n * 1500) + b"end" for n in range(100)]
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda request: client.call(request, timeout=PATIENCE), requests)
            self.assertTrue(list(answers) == [request[::-1] for request in requests])

    def test_failures_have_a_type_and_an_outcome(self):
        held = []
        client = self.client(lambda call: held.append(call) if call.method else 1 / 0)
        with self.assertRaisesRegex(errors.HandlerFailed, "ZeroDivisionError") as caught:
            client.call(timeout=PATIENCE)
        self.assertEqual(caught.exception.outcome, rpc.Outcome.RAN)
        with self.assertRaises(TimeoutError) as caught:
            client.call(method=1, timeout=0.3)
        self.assertIsInstance(caught.exception, errors.Timeout)
        with self.assertRaises(errors.InvalidArgument) as caught:
            client.call(bytes(2 << 20))
        self.assertEqual(caught.exception.outcome, rpc.Outcome.NOT_RUN)
        with self.assertRaises(errors.InvalidArgument):
            client.call(timeout=float("nan"))
        with self.assertRaises(TypeError):
            client.call("text")
        client.close()
        with self.assertRaises(errors.Closed):
            client.call()

    def test_another_deployment_is_refused(self):
        with (
            self.assertLogs("fenceline"),
            self.assertRaisesRegex(errors.Refused, "deployment"),
            self.engine() as server,
            self.engine(deployment="other") as engine,
            rpc.Server(server, lambda call: b""),
        ):
            rpc.Client(engine, server.listen()).call(timeout=PATIENCE)

    def test_handlers_that_block_run_one_at_a_time(self):
        back, middle, lock = self.engine(), self.engine(), threading.Lock()
        self.keep(rpc.Server(back, lambda call: call.data))
        onward = rpc.Client(middle, back.listen())

        def relay(call):
            self.assertTrue(lock.acquire(blocking=False))
            answer = onward.call(call.data, timeout=PATIENCE)
            lock.release()
            return answer

        self.keep(rpc.Server(middle, relay))
        client = rpc.Client(self.engine(), middle.listen())
        calls = [client.submit(bytes([n]), timeout=PATIENCE) for n in range(200)]
        self.assertEqual(b"".join(call.result() for call in calls), bytes(range(200)))

    def test_closing_the_engine_answers_its_calls(self):
        held = queue.Queue()
        engine, server_engine = self.engine(), self.engine()
        self.keep(rpc.Server(server_engine, held.put))
        pending = rpc.Client(engine, server_engine.listen()).submit(timeout=PATIENCE)
        request = held.get(timeout=PATIENCE)
        engine.close()
        self.assertTrue(pending.done())
        self.assertIsInstance(pending.failure, errors.Cancelled)
        self.assertRaises(errors.Cancelled, pending.result)
        del request

    async def test_asyncio_calls_overlap_and_can_be_cancelled(self):
        gate = asyncio.Barrier(8) if hasattr(asyncio, "Barrier") else self.skipTest("Python 3.10")

        async def handler(call):
            await gate.wait()
            return call.data

        client = self.client(handler)
        requests = [b"%d" % n for n in range(8)]
        calls = [client.submit(request, timeout=PATIENCE) for request in requests]
        self.assertEqual(await asyncio.gather(*calls), requests)
        alone = client.submit(timeout=PATIENCE)
        with self.assertRaises(asyncio.TimeoutError):
            await asyncio.wait_for(alone, 0.2)
        self.assertRaises(errors.Cancelled, alone.result)

    def test_ctrl_c_cancels_a_call(self):
        held = queue.Queue()
        engine = self.engine()
        self.keep(rpc.Server(engine, held.put))
        process = self.python(f"""
            import fenceline, signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            client = fenceline.rpc.Client(fenceline.Engine(), "{engine.listen()}")
            pending = client.submit(timeout=600)
            try:
                pending.result()
            except KeyboardInterrupt:
                print("interrupted", pending.done())
        """)
        request = held.get(timeout=PATIENCE)
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.communicate(timeout=PATIENCE), ("interrupted True\n", ""))
        del request
