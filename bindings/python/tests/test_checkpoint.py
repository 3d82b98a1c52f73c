import gc
import importlib.util
import io
import os
import signal
import tempfile
import threading
import time
import unittest
from pathlib import Path

import numpy
from support import PATIENCE, Case

from fenceline import Outcome, checkpoint, errors, stream

HAS_TORCH = importlib.util.find_spec("torch") is not None


def eventually(done):
    end = time.monotonic() + PATIENCE
    while not done():
        assert time.monotonic() < end
        time.sleep(0.005)


class Checkpoints(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.top, self.to = Path(folder.name), Path(folder.name, "to")
        self.far, self.near = self.engine(), self.engine()
        self.address = self.far.listen()

    def serve(self, **options):
        return self.keep(checkpoint.Receiver(self.far, self.to, keep_listening=True, **options))

    def sender(self, name="step", **options):
        return checkpoint.Sender(self.near, self.address, name=name, **options)

    def load(self, **options):
        files = checkpoint.load(self.near, self.address, **options)
        return {path: io.BytesIO(data) for path, data in files.items()}

    async def test_ranks_send_from_files_and_memory_and_fetch_back(self):
        news = []
        self.serve(senders=2, keep=1, on_checkpoint=lambda *each: news.append(each))
        array = numpy.arange(1 << 20).reshape(1024, -1)
        odd = os.fsdecode(b"\xff")
        (self.top / "disk").mkdir()
        for name in (odd, "skip.tmp"):
            (self.top / "disk" / name).write_text("text")
        for name in ("old", "new"):
            zero = self.sender(name, rank=0, exclude="*.tmp")
            zero.add_path(self.top / "disk")
            zero.add_buffer("0/raw", array)
            self.assertRaises(errors.Timeout, zero.commit().result, 0.01)
            with self.sender(name, rank=1, buffer_bytes=1) as one:
                with one.open("1/a.npy") as file:
                    numpy.save(file, array)
                with one.open("1/b.npz") as file:
                    numpy.savez(file, strided=array.T[::2])
            self.assertEqual((await zero).files, 2)
        self.assertEqual(zero.progress.bytes_sent, 0)

        files = self.load(rank=1)
        self.assertTrue((numpy.load(files["1/a.npy"]) == array).all())
        self.assertTrue((numpy.load(files["1/b.npz"])["strided"] == array.T[::2]).all())
        self.assertEqual(list(self.load(paths="disk")), [f"disk/{odd}"])
        await checkpoint.Fetcher(self.near, self.address, self.top / "back", rank=0)
        self.assertEqual((self.top / "back/new/0/raw").read_bytes(), array.tobytes())
        (stored,) = checkpoint.stored(self.near, self.address)
        self.assertEqual((stored.name, stored.senders, stored.files), ("new", 2, 4))
        eventually(lambda: len(news) == 2)
        self.assertEqual(
            [(each.name, error) for each, error in news], [("old", None), ("new", None)]
        )

    @unittest.skipUnless(HAS_TORCH, "PyTorch is not installed")
    def test_torch_saves_into_both_kinds_of_writer(self):
        import torch

        self.serve()
        state = {"weights": torch.randn(700, 1000, dtype=torch.bfloat16), "step": 7}
        with self.sender() as sender:
            with sender.open("zip.pt") as file:
                torch.save(state, file)
            with sender.open("legacy.pt") as file:
                torch.save(state, file, _use_new_zipfile_serialization=False)
        receiver = stream.Receiver(self.far)
        with stream.Source(self.near, self.address).open("state") as writer:
            receiver.accept(PATIENCE).save_to(self.top / "streamed")
            torch.save(state, writer)
        for file in (*self.load().values(), self.top / "streamed"):
            self.assertTrue(torch.equal(torch.load(file)["weights"], state["weights"]))
        sender = checkpoint.Sender(self.near, "127.0.0.1:1", timeout=0.2, buffer_bytes=1)
        with self.assertRaises(errors.Timeout), sender.open("file") as file:
            torch.save(torch.zeros(4 << 20), file)

    def test_numpy_saves_into_a_stream(self):
        receiver = stream.Receiver(self.far)
        with stream.Source(self.near, self.address).open("array") as writer:
            receiver.accept(PATIENCE).save_to(self.top / "array")
            numpy.save(writer, numpy.arange(5))
        self.assertEqual(list(numpy.load(self.top / "array")), list(range(5)))

    def test_a_file_that_may_be_cut_short_never_arrives(self):
        self.serve()
        with self.assertRaisesRegex(errors.Cancelled, "in the middle"), self.sender() as sender:
            with self.assertRaises(ZeroDivisionError), sender.open("file") as file:
                file.write(b"half")
                raise ZeroDivisionError("in the middle")

        with self.assertRaisesRegex(errors.Cancelled, "dropped"), self.sender() as sender:
            sender.open("file").write(b"half")
        with self.assertRaisesRegex(errors.InvalidArgument, "open"), self.sender() as sender:
            file = sender.open("file")

        lent = bytearray(b"weights")
        sender = self.sender()
        sender.add_buffer("lent", lent)
        self.assertRaises(BufferError, lent.clear)
        eventually(lambda: sender.progress.files == 1)
        lent[0] = 0
        with self.assertRaisesRegex(errors.Unavailable, "changed") as raised:
            sender.commit().result()
        self.assertIs(raised.exception.outcome, Outcome.NOT_STARTED)
        lent.clear()
        self.assertFalse((self.to / "step").exists())

    def test_a_committed_sender_needs_no_reference_and_its_failure_is_logged(self):
        sender = self.sender()
        sender.add_buffer("file", b"text")
        sender.commit()
        del sender
        gc.collect()
        self.serve()
        eventually((self.to / "step/file").exists)
        with self.assertLogs("fenceline", "ERROR") as logs:
            self.sender(rank=5).commit()
            eventually(lambda: logs.output)
        self.assertIn("no rank 5", logs.output[0])

    def test_the_interpreter_waits_for_one_at_exit_and_its_forked_child_does_not(self):
        self.serve(senders=2)
        process = self.python(f"""
            import os, sys, warnings, fenceline
            warnings.filterwarnings("ignore", ".*multi-threaded")
            sender = fenceline.checkpoint.Sender(fenceline.Engine(), {self.address!r}, name="step")
            sender.add_buffer("file", b"text")
            sender.commit()
            if os.fork() == 0:
                sys.exit()
            print(os.wait()[1])
        """)
        self.assertEqual(process.stdout.readline(), "0\n")
        self.sender().commit().result(PATIENCE)
        self.assertEqual(process.communicate(timeout=PATIENCE), ("", ""))
        self.assertEqual((self.to / "step/file").read_text(), "text")

    def test_so_does_a_process_of_multiprocessing(self):
        process = self.python(f"""
            import multiprocessing, fenceline
            def save():
                sender = fenceline.checkpoint.Sender(fenceline.Engine(), {self.address!r}, name="x")
                sender.add_buffer("file", b"text")
                sender.commit()
                print("committed")
            multiprocessing.get_context("fork").Process(target=save).start()
        """)
        self.assertEqual(process.stdout.readline(), "committed\n")
        self.serve()
        self.assertEqual(process.communicate(timeout=PATIENCE), ("", ""))
        self.assertEqual((self.to / "x/file").read_text(), "text")

    def test_ctrl_c_ends_each_wait(self):
        def write():
            self.sender(buffer_bytes=1).open("file").write(bytes(8 << 20))

        for wait in (
            write,
            lambda: self.sender().commit().result(),
            self.load,
            lambda: checkpoint.stored(self.near, self.address),
        ):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            self.assertRaises(KeyboardInterrupt, wait)

    def test_a_dry_run_and_bad_arguments(self):
        self.serve()
        with self.sender(dry_run=True) as sender:
            sender.add_buffer("file", b"text")
        self.assertEqual(sender.changes, [checkpoint.Change("step/file", False, 4)])
        self.assertRaisesRegex(errors.Unavailable, "no checkpoint yet", self.load)
        self.assertRaisesRegex(errors.InvalidArgument, "commit", self.sender().result)
        for options in ({"rank": -1}, {"links": "yes"}, {"name": "../up"}, {"timeout": 0}):
            self.assertRaises(errors.InvalidArgument, self.sender, **options)
        self.assertRaisesRegex(errors.InvalidArgument, "keep is 0", self.serve, keep=0)
