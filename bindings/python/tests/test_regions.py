import ctypes
import gc
import importlib.util
import mmap
import os
import queue
import unittest
import weakref

import numpy
from support import PATIENCE, Case

from fenceline import errors, transfer

needs_torch = unittest.skipUnless(importlib.util.find_spec("torch"), "PyTorch is not installed")


class Pair(Case):
    def setUp(self):
        self.notifications = queue.Queue()
        self.look = lambda: None
        self.far, self.near = self.engine(), self.engine()
        self.target = transfer.Agent(
            self.far, on_notification=lambda *news: self.notifications.put(self.look())
        )
        self.agent = transfer.Agent(self.near)
        self.address = self.far.listen()

    def open(self, exposure):
        return self.agent.open(self.address, self.keep(exposure).name)

    def expose(self, regions):
        return self.open(self.target.expose("pool", self.far.register(regions)))

    def refuses(self, words, call, *arguments, **options):
        self.assertRaisesRegex(errors.InvalidArgument, words, call, *arguments, **options)


class Layers(Pair):
    def setUp(self):
        super().setUp()
        random = numpy.random.default_rng(1)
        self.ours = [random.integers(1, 255, (8, 100), numpy.uint8) for _ in range(16)]
        self.theirs = [numpy.zeros((8, 100), numpy.uint8) for _ in range(16)]
        self.memory, self.cache = self.near.register(self.ours), self.far.register(self.theirs)
        self.look = lambda: numpy.stack(self.theirs)
        self.expected = numpy.zeros((16, 8, 100), numpy.uint8)
        self.expected[:, [5, 2]] = numpy.stack(self.ours)[:, [7, 0]]

    def assert_notified_after_all_bytes(self):
        self.assertTrue(numpy.array_equal(self.notifications.get(timeout=PATIENCE), self.expected))

    def test_one_loan_and_one_batch_cover_them_all(self):
        segment = self.open(self.target.lend(self.cache, 100, numpy.array([5, 2])))
        self.assertEqual((segment.regions, segment.size), (16, 200))
        self.assertEqual((self.cache.sizes, self.cache.gpus), ([800] * 16, [None] * 16))
        report = segment.write(self.memory, transfer.pages(100, [7, 0]), notify=b"").result()
        self.assertEqual(len(report.blocks), 32)
        self.assert_notified_after_all_bytes()

    def test_they_are_sent_one_by_one_and_notified_once(self):
        segment = self.open(self.target.lend(self.cache, 100, [5, 2]))
        for layer in numpy.arange(16).reshape(8, 2):
            segment.write(self.memory, transfer.pages(100, [7, 0]), regions=layer, more=True)
        segment.write(self.memory, notify=b"").result()
        self.assert_notified_after_all_bytes()

    def test_no_notification_follows_a_layer_that_was_refused(self):
        loan = self.keep(self.target.lend(self.cache, 100, [5, 2]))
        for blocks in (transfer.pages(100, [99]), [(0, -1, 100)]):
            segment = self.agent.open(self.address, loan.name)
            self.refuses("give|correct", segment.write, self.memory, blocks, more=True)
            self.refuses("an earlier batch", segment.write, self.memory, notify=b"")

    def test_nor_one_that_never_reached_the_engine(self):
        loan = self.keep(self.target.lend(self.cache, 100, [5, 2]))
        closed, blocks = self.near.register(bytearray(100)), transfer.pages(100, [0])
        closed.close()
        for raised, memory, timeout in [
            (errors.InvalidArgument, self.memory, -1),
            (TypeError, self.memory, "soon"),
            (errors.Closed, closed, 1),
        ]:
            with self.subTest(raised):
                write = self.agent.open(self.address, loan.name).write
                self.assertRaises(raised, write, memory, blocks, timeout=timeout, more=True)
                self.refuses("an earlier batch", write, self.memory, notify=b"")

    def test_pairs_have_blocks_of_their_own(self):
        segment = self.open(self.target.expose("cache", self.cache))
        pairs = [(3, 4), (5, 6, [(0, 100, 100)]), (7, 8, [])]
        segment.write(self.memory, [(100, 0, 100)], regions=pairs).result()
        self.expected[:] = 0
        self.expected[4, 0], self.expected[6, 1] = self.ours[3][1], self.ours[5][0]
        self.assertTrue(numpy.array_equal(self.look(), self.expected))

    def test_index_arrays_of_any_integers_and_strides(self):
        segment = self.open(self.target.expose("cache", self.cache))
        table = numpy.array([[7, 5], [0, 2]])
        lists = [transfer.pages(100, *table.astype(kind).T) for kind in "bhilBHIL"]
        lists += [transfer.pages(100, table[::-1, 0], list(table[::-1, 1]))]
        lists += [numpy.array([[700, 0], [500, 200], [100, 100]]).T]
        for blocks in lists:
            for layer in self.theirs:
                layer[:] = 0
            segment.write(self.memory, blocks, notify=b"").result()
            self.assert_notified_after_all_bytes()
        self.assertEqual(len(transfer.pages(100, numpy.array([]))), 0)

    def test_mistakes_are_named_before_any_byte_moves(self):
        segment = self.open(self.target.lend(self.cache, 100, [5, 2]))
        one = transfer.pages(100, [0])
        self.refuses("has -1; give 0 to", transfer.pages, 100, numpy.array([3, -1]))
        self.refuses("has 4294967296", transfer.pages, 100, [1 << 32])
        self.refuses("int64", transfer.pages, 100, numpy.array([1.0]))
        self.refuses("a mask", transfer.pages, 100, numpy.array([True]))
        self.refuses("a mask", transfer.pages, 100, [True, False])
        self.refuses("`page_bytes` is -1", self.target.lend, self.cache, -1, [1])
        self.assertRaisesRegex(TypeError, "'float' object", transfer.pages, 100.0, [1])
        self.refuses("listed twice", self.target.lend, self.cache, 100, [1, 1])
        self.refuses("no blocks are given", segment.write, self.memory, regions=[0])
        self.refuses("flat list", self.near.register, [tuple(self.ours[:2])])
        self.refuses("flat list", self.near.register, {"keys": self.ours[0]})
        self.refuses("Python objects", self.near.register, numpy.array([None]))
        self.assertRaisesRegex(TypeError, "register", segment.write, self.ours[0], one)
        self.refuses("int64", transfer.pages, 100, numpy.array([1], ">i4"))
        self.refuses("one dimension", self.target.lend, self.cache, 100, numpy.ones((2, 2), int))
        self.refuses(r"shape \(N, 3\)", segment.write, self.memory, numpy.ones((3, 2), int))
        self.refuses("`regions` has -1", segment.write, self.memory, one, regions=[-1])
        self.refuses("no region 16", segment.write, self.memory, one, regions=[16])
        self.refuses("has 2 regions", segment.write, self.near.register(self.ours[:2]), one)
        self.refuses("regions 0 and 1 overlap", self.near.register, [self.ours[0]] * 2)
        self.assertEqual(self.near.register({"keys": b"ab", "values": b"c"}.values()).sizes, [2, 1])
        self.refuses("0 regions", self.near.register, [])
        unequal = self.far.register([bytearray(200), bytearray(300)])
        self.refuses("region 1 has 300 bytes", self.target.lend, unequal, 100, [0])
        self.assertRaises(TypeError, transfer.pages, 100, [1.5])
        self.assertFalse(self.look().any())


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Kinds(Pair):
    def test_an_address_with_a_length(self):
        pool, source = numpy.zeros(10), numpy.arange(10.0)
        segment = self.expose([(pool.ctypes.data, 40), (numpy.uint64(pool.ctypes.data + 40), 40)])
        memory = self.near.register(source.ctypes.data, source.nbytes)
        segment.write(memory, regions=[(0, 0, [(0, 0, 40)]), (0, 1, [(40, 0, 40)])]).result()
        self.assertTrue(numpy.array_equal(pool, source))
        self.refuses("needs its length", self.near.register, source.ctypes.data)
        self.refuses("region 1: .* not an address", self.near.register, [source, (-1, 8)])
        with mmap.mmap(-1, 4096, prot=0) as unreadable:
            address = numpy.frombuffer(unreadable, numpy.uint8).ctypes.data
            self.refuses("were not freed", self.near.register, address, 4096)

    def test_a_dlpack_tensor_is_held_until_the_memory_closes(self):
        pool, source = numpy.zeros((2, 1, 5)), numpy.arange(11.0)
        alive = weakref.ref(source)
        memory = self.near.register(OnlyDlpack(source[1:]))
        del source
        gc.collect()
        self.expose(OnlyDlpack(pool)).write(memory, [(0, 0, 80)]).result()
        self.assertEqual(list(pool.flat), list(range(1, 11)))
        self.assertIsNotNone(alive())
        memory.close()
        self.assertIsNone(alive())
        self.refuses("not contiguous", self.near.register, OnlyDlpack(pool[:, :, ::2]))

    @needs_torch
    def test_pytorch(self):
        import torch

        pool, source = torch.zeros(3, 4, 8), torch.randn(3, 4, 8)
        loan = self.target.lend(self.far.register(list(pool)), 32, torch.tensor([3, 1]))
        memory = self.near.register([OnlyDlpack(layer) for layer in source])
        self.open(loan).write(memory, transfer.pages(32, torch.tensor([0, 2]))).result()
        self.assertTrue(torch.equal(pool[:, [3, 1]], source[:, [0, 2]]))
        freed = torch.ones(100)
        freed.untyped_storage().resize_(0)
        self.refuses("region 1: .* was freed", self.near.register, [source, freed])
        self.assertRaises(errors.Unsupported, self.near.register, torch.ones(1, device="meta"))


class CudaArray:
    """From the driver itself: the stand-in that FENCELINE_LIBCUDA names, or a real one."""

    def __init__(self, cuda, data):
        self.cuda, self.address, self.size = cuda, ctypes.c_void_p(), ctypes.c_size_t(len(data))
        assert cuda.cuMemAlloc_v2(ctypes.byref(self.address), self.size) == 0
        assert cuda.cuMemcpyHtoD_v2(self.address, data, self.size) == 0
        assert cuda.cuCtxSynchronize() == 0
        self.__cuda_array_interface__ = {
            "shape": (2, len(data) // 4),
            "typestr": "<f2",
            "data": (self.address.value, False),
            "version": 3,
        }

    def read(self):
        data = ctypes.create_string_buffer(self.size.value)
        assert self.cuda.cuMemcpyDtoH_v2(data, self.address, self.size) == 0
        return data.raw


class OnGpu(Pair):
    def setUp(self):
        try:
            self.cuda = ctypes.CDLL(os.environ.get("FENCELINE_LIBCUDA", "libcuda.so.1"))
        except OSError as error:
            self.skipTest(f"there is no CUDA driver, nor a stand-in: {error}")
        context = ctypes.c_void_p()
        self.assertEqual(self.cuda.cuInit(0), 0)
        self.assertEqual(self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), 0)
        self.assertEqual(self.cuda.cuCtxPushCurrent_v2(context), 0)
        self.addCleanup(self.cuda.cuCtxPopCurrent_v2, ctypes.byref(context))
        super().setUp()

    def test_arrays_and_addresses(self):
        data = os.urandom(4000)
        source = CudaArray(self.cuda, data)
        pools = [CudaArray(self.cuda, bytes(4000)), bytearray(4000)]
        memory = self.near.register(source.address.value, 4000)
        self.assertEqual(memory.gpus, [0])
        self.expose(pools).write(memory, [(0, 0, 4000)], regions=[0, (0, 1)]).result()
        self.assertEqual([pools[0].read(), pools[1]], [data, data])

    def test_what_is_unfit_is_refused(self):
        array = CudaArray(self.cuda, bytes(4 << 20))
        segment, memory = self.expose(bytearray(8)), self.near.register(array)
        array.__cuda_array_interface__["data"] = (array.address.value, True)
        self.refuses("read_only", segment.read, self.near.register(array), [(0, 0, 8)])
        array.__cuda_array_interface__["strides"] = (2, 4)
        self.refuses("not contiguous", self.near.register, array)
        self.assertEqual(self.cuda.cuMemFree_v2(array.address), 0)
        self.refuses("was freed", segment.write, memory, [(0, 0, 8)])
        self.refuses("were not freed", self.near.register, array.address.value, 8)

    def torch(self):
        import torch

        if not torch.cuda.is_available():
            self.skipTest("PyTorch has no GPU")
        return torch

    @needs_torch
    def test_pytorch(self):
        torch = self.torch()
        source = [torch.randn(64, 8192, device="cuda").bfloat16() for _ in range(4)]
        pool = [torch.zeros_like(layer) for layer in source]
        pages = torch.randperm(64, device="cuda")
        memory = self.near.register([OnlyDlpack(source[0]), *source[1:]])
        segment = self.open(self.target.lend(self.far.register(pool), 16384, pages))
        torch.cuda.synchronize()
        segment.write(memory, transfer.pages(16384, range(64))).result()
        self.assertTrue(torch.equal(torch.stack(pool)[:, pages], torch.stack(source)))
        source[2].untyped_storage().resize_(0)
        self.refuses("region 2 was freed", segment.write, memory, [(0, 0, 8)])

    @needs_torch
    def test_pinned_memory_is_the_hosts(self):
        torch = self.torch()
        source, pool = torch.randn(1000, device="cuda"), torch.zeros(1000).pin_memory()
        self.assertEqual(self.near.register(pool.data_ptr(), pool.nbytes).gpus, [None])
        torch.cuda.synchronize()
        self.expose(pool).write(self.near.register(source), [(0, 0, pool.nbytes)]).result()
        self.assertTrue(torch.equal(pool, source.cpu()))

    @needs_torch
    def test_a_graph_that_is_being_captured_is_not_spoiled(self):
        torch = self.torch()
        source = torch.randn(2 << 20, device="cuda")
        pool, count = torch.zeros_like(source), torch.zeros(1, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            count += 1
            memory = self.near.register(source)
            self.expose(pool).write(memory, transfer.pages(32768, range(255, -1, -1))).result()
            self.near.close()
            count += 1
        graph.replay()
        self.assertEqual(count.item(), 2)
        self.assertTrue(torch.equal(pool.view(256, -1), source.view(256, -1).flip(0)))

    @needs_torch
    def test_a_tensor_freed_between_two_others_of_an_expandable_segment(self):
        self.torch()
        program = """
            import os
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
            import torch, fenceline
            from fenceline import errors, transfer

            size = 100 << 20
            before = torch.zeros(1 << 20, device="cuda")
            source, pool = (torch.randn(size // 4, device="cuda") for _ in range(2))
            torch.cuda.synchronize()
            with fenceline.Engine() as far, fenceline.Engine() as near:
                target, agent = transfer.Agent(far), transfer.Agent(near)
                exposure = target.expose("pool", far.register(pool))
                segment = agent.open(far.listen(), "pool")
                memory = near.register(source.data_ptr(), size)
                segment.write(memory, [(0, 0, size)]).result()
                print(torch.equal(pool, source))
                del source
                torch.cuda.empty_cache()
                try:
                    segment.write(memory, transfer.pages(4096, [10000, 12000])).result()
                except errors.InvalidArgument as error:
                    print("was freed" in str(error))
            torch.cuda.synchronize()
        """
        process = self.python(program)
        output, log = process.communicate(timeout=PATIENCE)
        self.assertEqual((output, process.returncode), ("True\nTrue\n", 0), log)
