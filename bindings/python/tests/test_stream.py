import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import PATIENCE, Case

from fenceline import errors, sim, stream

POOL = {"chunks": 4, "chunk_bytes": 4096}
DATA = os.urandom(200_000)  # Much more than the pool.


class Streams(Case):
    def setUp(self):
        self.far, self.near = self.engine(), self.engine()
        self.address = self.far.listen()
        self.receiver = stream.Receiver(self.far)
        self.source = stream.Source(self.near, self.address, **POOL)
        self.threads = ThreadPoolExecutor()
        self.addCleanup(self.threads.shutdown, wait=False)
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.file = Path(folder.name, "file")

    def begin(self):
        writer = self.source.open("name")
        writer.write(b"start")
        return writer, self.receiver.accept(PATIENCE)

    async def test_a_file_appears_only_when_it_is_whole(self):
        writer = self.source.open("weights")
        writer.write_at(10, DATA[10:20])
        incoming = await self.receiver.accept_async()
        self.assertEqual(incoming.name, "weights")
        saving = incoming.save_to(self.file)
        writer.write(DATA[20:])
        self.assertRaisesRegex(errors.InvalidArgument, "overlap", writer.write_at, 15, DATA * 2)
        writer.write_at(0, DATA[:10])
        writer.write(b"end")
        self.assertRaises(errors.Timeout, saving.result, 0)
        self.assertFalse(self.file.exists())
        await writer.finish()
        await saving
        self.assertEqual(self.file.read_bytes(), DATA + b"end")
        self.assertRaises(errors.Closed, writer.write, b"more")

    def test_a_reader_gets_the_bytes_in_order_while_they_are_written(self):
        writer, incoming = self.begin()
        reader = incoming.reader()
        self.assertRaises(errors.Closed, incoming.reader)
        self.assertEqual(reader.read(5), b"start")
        self.assertRaises(errors.Timeout, reader.readinto, bytearray(1), 0.01)
        self.assertRaises(BufferError, reader.readinto, b"constant")
        rest = self.threads.submit(reader.read)
        with writer:
            writer.write(DATA)
        self.assertEqual(rest.result(PATIENCE), DATA)

    def test_appends_of_several_threads_do_not_mix(self):
        writer, incoming = self.begin()
        incoming.save_to(self.file)
        parts = [bytes([number]) * 50_000 for number in range(4)]
        with writer:
            list(self.threads.map(writer.write, parts))
        saved = self.file.read_bytes()[5:]
        self.assertCountEqual([saved[at : at + 50_000] for at in range(0, 200_000, 50_000)], parts)

    def test_each_side_learns_why_the_other_gave_up(self):
        writer, incoming = self.begin()
        incoming.refuse("no room")
        self.assertRaisesRegex(errors.HandlerFailed, "no room", writer.close)

        writer, incoming = self.begin()
        saving = incoming.save_to(self.file)
        with self.assertRaises(ZeroDivisionError), writer:
            raise ZeroDivisionError
        self.assertRaisesRegex(errors.Cancelled, "aborted", saving.result, PATIENCE)
        self.assertFalse(self.file.exists())

    def test_finishing_can_be_cancelled(self):
        writer, _unanswered = self.begin()
        pending = writer.finish()
        self.assertTrue(pending.cancel())
        self.assertRaises(errors.Cancelled, pending.result)

    def test_a_stream_that_has_timed_out_ends_a_read_with_no_timeout(self):
        receiver = stream.Receiver(self.far, service="other")
        source = stream.Source(self.near, self.address, service="other", timeout=0.5, **POOL)
        writer = source.open("name")
        writer.write(b"start")
        incoming = receiver.accept(PATIENCE)
        reader = incoming.reader()
        self.assertRaises(errors.Timeout, writer.write, DATA * 100)
        self.assertRaises(errors.Timeout, self.threads.submit(reader.read).result)

    def test_closing_ends_the_waits_of_other_threads(self):
        _writer, incoming = self.begin()
        waits = [
            self.threads.submit(wait) for wait in (incoming.reader().read, self.receiver.accept)
        ]
        self.receiver.close()
        for wait in waits:
            self.assertIsInstance(wait.exception(PATIENCE), errors.Error)

    def test_a_stream_survives_faults_in_the_simulator(self):
        with sim.Cluster(seed=3) as cluster:
            node = cluster.start("receiver")
            receiver = stream.Receiver(node, chunks=64)
            sender = cluster.start("source", faults="completion-error after=10")
            writer = stream.Source(sender, node.listen(), **POOL).open("name")
            writer.write(DATA[:1])
            reader = receiver.accept().reader()
            writer.write(DATA[1:])
            finished = writer.finish()
            self.assertEqual(reader.read(), DATA)
            finished.result()
            self.assertEqual(cluster.violations, [])

    def test_a_read_on_a_paused_engine_does_not_wait_for_ever(self):
        with sim.Cluster() as cluster:
            node = cluster.start("receiver")
            receiver = stream.Receiver(node)
            writer = stream.Source(cluster.start("source"), node.listen()).open("name")
            writer.write(b"start")
            reader = receiver.accept().reader()
            self.assertEqual(reader.read(5), b"start")
            cluster.pause(node)
            self.assertRaises(errors.Timeout, reader.readinto, bytearray(1), 0.2)
            self.assertRaises(errors.Unavailable, reader.readinto, bytearray(1))
            cluster.resume(node)

    def test_ctrl_c_ends_a_blocked_write_or_read_and_fails_the_stream(self):
        for blocked in ("writer.write(bytes(64 << 20))", "reader.read()"):
            process = self.python(f"""
                import fenceline
                from fenceline import stream

                engine = fenceline.Engine()
                receiver = stream.Receiver(engine)
                writer = stream.Source(engine, engine.listen()).open("name")
                writer.write(b"start")
                reader = receiver.accept().reader()
                try:
                    print("blocking")
                    {blocked}
                except KeyboardInterrupt:
                    try:
                        writer.close()
                    except fenceline.Error:
                        print("failed")
            """)
            self.assertEqual(process.stdout.readline(), "blocking\n")
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            self.assertEqual(process.communicate(timeout=PATIENCE), ("failed\n", ""))
