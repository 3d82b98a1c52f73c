import gc
import importlib.util
import queue
import unittest
import weakref

import numpy
from support import PATIENCE, Case

from fenceline import errors, transfer


class Transfer(Case):
    def setUp(self):
        self.notifications = queue.Queue()
        self.far, self.near = self.engine(), self.engine()
        self.target = transfer.Agent(
            self.far, on_notification=lambda *news: self.notifications.put(news)
        )
        self.agent = transfer.Agent(self.near)
        self.address = self.far.listen()

    def expose(self, buffer):
        self.exposure = self.target.expose("pool", self.far.register(buffer))
        return self.agent.open(self.address, "pool")

    def test_arrays_are_written_and_read_in_place(self):
        pool, source = numpy.zeros(1 << 18), numpy.arange(1 << 18, dtype=float)
        segment = self.expose(pool)
        whole = [(0, 0, source.nbytes)]
        report = segment.write(self.near.register(source), whole, notify=b"\xff").result()
        self.assertEqual(list(report.blocks), [transfer.Fate.DONE])
        self.assertEqual(self.notifications.get(timeout=PATIENCE), ("pool", b"\xff"))
        self.assertTrue(numpy.array_equal(pool, source))
        copy = bytearray(source.nbytes)
        segment.read(self.near.register(copy), whole).result()
        self.assertTrue(copy == source.tobytes())

    @unittest.skipUnless(importlib.util.find_spec("torch"), "PyTorch is not installed")
    def test_tensors_are_written_in_place(self):
        import torch

        pool, source = torch.zeros(4096, dtype=torch.bfloat16), torch.randn(4096).bfloat16()
        self.expose(pool).write(self.near.register(source), [(0, 0, 8192)]).result()
        self.assertTrue(torch.equal(pool, source))
        self.assertRaises(errors.InvalidArgument, self.near.register, source[::2])
        self.assertRaises(RuntimeError, pool.resize_, 1 << 20)

    def test_a_buffer_lives_until_its_batch_is_done_and_no_longer(self):
        source = numpy.ones(4096, numpy.uint8)
        alive = weakref.ref(source)
        nobody = self.engine()
        segment = self.agent.open(nobody.listen(), "pool")
        nobody.close()
        pending = segment.write(self.near.register(source), [(0, 0, 4096)], timeout=PATIENCE)
        del source
        gc.collect()
        self.assertIsNotNone(alive())
        self.assertTrue(pending.cancel())
        with self.assertRaises(errors.Cancelled) as caught:
            pending.result()
        self.assertEqual(list(caught.exception.report.blocks), [transfer.Fate.NOT_STARTED])
        self.assertIsNone(alive())

    def test_registered_bytes_cannot_move(self):
        buffer = bytearray(100)
        with self.near.register(buffer):
            self.assertRaises(BufferError, buffer.extend, b"more")
        buffer.extend(b"more")

    def test_unfit_buffers_are_refused(self):
        self.assertRaisesRegex(ValueError, "contiguous", self.near.register, numpy.zeros(8)[::2])
        segment, constant = self.expose(bytearray(8)), self.near.register(b"constant")
        self.assertRaises(errors.InvalidArgument, segment.read, constant, [(0, 0, 8)])
        self.assertRaises(errors.InvalidArgument, segment.write, constant, [(1, 0, 8)])

    async def test_pages_that_were_taken_back_stay_untouched(self):
        pool = numpy.zeros((4, 4096), numpy.uint8)
        source = numpy.ones((2, 4096), numpy.uint8)
        memory = self.near.register(source)
        loan = self.target.lend(self.far.register(pool), 4096, [3, 1])
        segment = self.agent.open(self.address, loan.name)
        await segment.write(memory, transfer.pages(4096, [0, 1]))
        await loan.take_back()
        source[:] = 2
        with self.assertRaises(errors.Stale):
            await segment.write(memory, transfer.pages(4096, [0, 1]))
        self.assertEqual([set(page) for page in pool], [{0}, {1}, {0}, {1}])
