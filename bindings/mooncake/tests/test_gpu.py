"""On the stand-in driver that FENCELINE_LIBCUDA names, or on a real one."""

import ctypes
import os
import shutil

from support import KIB, LIBCUDA, Case


class OnGpu(Case):
    def setUp(self):
        try:
            ctypes.CDLL(LIBCUDA)
        except OSError as error:
            self.skipTest(f"there is no CUDA driver, nor a stand-in: {error}")
        self.prefill, self.decode = self.host(), self.remote()

    def test_ten_threads_write_their_pages_of_every_layer_and_read_them_back(self):
        page, size = 32 * KIB, 320 * KIB
        layers = [os.urandom(size) for _ in range(8)]
        ours = [self.prefill.on_gpu(layer) for layer in layers]
        theirs = [self.decode.on_gpu(bytes(size)) for _ in layers]
        self.assertEqual(self.prefill.batch_register_memory(ours, [size] * 8), 0)
        self.assertEqual(self.decode.batch_register_memory(theirs, [size] * 8, "cuda:0"), 0)

        def write(number):
            sides = [[base + number * page for base in bases] for bases in (ours, theirs)]
            return self.prefill.batch_transfer_sync_write(self.decode.session, *sides, [page] * 8)

        self.assertEqual(list(self.threads(10).map(write, range(10))), [0] * 10)
        self.assertEqual([self.decode.from_gpu(base, size) for base in theirs], layers)
        bucket = self.prefill.region(size)
        self.assertEqual(
            self.prefill.transfer_sync_read(self.decode.session, bucket, theirs[3], size), 0
        )
        self.assertEqual(self.prefill.get(bucket, size), layers[3])
        self.assertEqual(self.decode.batch_unregister_memory(theirs), 0)

    def test_a_write_over_a_nic_is_visible_when_its_call_returns(self):
        if not shutil.which("fenceline") or "FENCELINE_LIBCUDA" not in os.environ:
            self.skipTest("it needs the fenceline command and the stand-in driver")
        nic = ["fenceline", "exec", "--fabric", f"gpu-{os.getpid()}", "--"]
        prefill, decode = (self.remote("127.0.0.1", "rdma", wrapper=nic) for _ in range(2))
        data = os.urandom(KIB)
        ours, theirs = prefill.on_gpu(data), decode.on_gpu(bytes(KIB))
        self.assertEqual(prefill.register_memory(ours, KIB), 0)
        self.assertEqual(decode.register_memory(theirs, KIB), 0)
        self.assertEqual(prefill.transfer_sync_write(decode.session, ours, theirs, KIB), 0)
        self.assertEqual(decode.from_gpu(theirs, KIB), data)
        self.assertIn("verbs", decode.fenceline_device())

    def test_what_the_processor_cannot_touch_is_refused(self):
        address = self.prefill.on_gpu(bytes(4096 * KIB))
        self.assertEqual(self.prefill.register_memory(address, KIB), 0)
        with self.assert_logs("are a GPU's"):
            self.assertLess(self.prefill.write_bytes_to_buffer(address, b"x", 1), 0)
        self.assertEqual(self.prefill.unregister_memory(address), 0)
        self.assertEqual(self.prefill.cuda.cuMemFree_v2(ctypes.c_void_p(address)), 0)
        with self.assert_logs("were not freed"):
            self.assertLess(self.prefill.register_memory(address, KIB), 0)
