"""Each method's arguments and answers, and bad input."""

import array
import random
import unittest

from mooncake.engine import TransferEngine, TransferOpcode
from support import FIXED, KIB, PAGE, Case, eventually

try:
    import numpy
except ImportError:
    numpy = None

SIZE = 64 * KIB
DATA = random.Random(0).randbytes(SIZE)


class Pair(Case):
    def setUp(self):
        self.here, self.there = self.host(), self.remote()
        self.ours, self.theirs = self.here.region(SIZE), self.there.region(SIZE)
        self.here.put(self.ours, DATA)

    def write(self, *lists):
        return self.here.batch_transfer_sync_write(self.there.session, *lists)


class Calls(Pair):
    def test_every_way_to_write_and_read(self):
        here, write, read = self.here, TransferOpcode.Write, TransferEngine.TransferOpcode.Read
        ways = [
            ("transfer_sync_write", "transfer_sync_read"),
            ("transfer_sync", "transfer_sync"),
            ("batch_transfer_sync_write", "batch_transfer_sync_read"),
            ("batch_transfer_sync", "batch_transfer_sync"),
            ("batch_transfer_async_write", "batch_transfer_async_read"),
            ("batch_transfer_async", "batch_transfer_async"),
            ("transfer_submit_write", "transfer_sync_read"),
        ]

        def call(name, ours, theirs, **more):
            where = {"buffer": ours, "peer_buffer_address": theirs, "length": 9}
            if name.startswith("batch"):
                where = {"buffers": [ours], "peer_buffer_addresses": [theirs], "lengths": [9]}
            method = getattr(here, name)
            answer = method(target_hostname=self.there.session, transport_hint="", **where, **more)
            if "_sync" not in name:
                self.assertGreater(answer, 0)
                answer = here.get_batch_transfer_status([answer])
            self.assertEqual(answer, 0)

        for i, (writes, reads) in enumerate(ways):
            with self.subTest(writes):
                opcodes = [{"opcode": op} if writes == reads else {} for op in (write, read)]
                call(writes, self.ours + i, self.theirs + 16 * i, **opcodes[0])
                self.assertEqual(self.there.get(self.theirs + 16 * i, 10), DATA[i : i + 9] + b"\0")
                call(reads, self.ours + KIB, self.theirs + 16 * i, **opcodes[1])
                self.assertEqual(here.get(self.ours + KIB, 9), DATA[i : i + 9])

    def test_an_id_gives_its_verdict_once(self):
        batch = self.here.transfer_submit_write(self.there.session, self.ours, self.theirs, SIZE)
        answers = []
        eventually(lambda: answers.append(self.here.transfer_check_status(batch)) or answers[-1])
        self.assertEqual(answers[-1], 1)
        self.assertEqual(self.there.get(self.theirs, SIZE), DATA)
        with self.assert_logs(f"there is no batch {batch}"):
            self.assertEqual(self.here.transfer_check_status(batch), -1)
            self.assertEqual(self.here.get_batch_transfer_status([batch]), -1)

    def test_ids_that_nobody_collects_do_not_pile_up(self):
        submit = self.here.batch_transfer_async_write
        ids = [submit(self.there.session, [], [], []) for _ in range(65536 + 1)]
        with self.assert_logs("pile up"):
            self.assertEqual(self.here.get_batch_transfer_status(ids[:1]), -1)
        self.assertEqual(self.here.get_batch_transfer_status(ids[1:]), 0)

    def test_empty_calls_and_blocks(self):
        self.assertEqual(self.write([], [], []), 0)
        self.assertEqual(self.write([0, self.ours], [0, self.theirs], [0, 4]), 0)
        self.assertEqual(self.there.get(self.theirs, 5), DATA[:4] + b"\0")
        self.assertEqual(self.here.batch_register_memory([], []), 0)
        self.assertEqual(self.here.batch_unregister_memory([]), 0)
        self.assertEqual(self.here.get_batch_transfer_status([]), 0)

    def test_any_iterable_of_integers(self):
        lists = array.array("Q", [self.ours]), range(self.theirs, self.theirs + 1), iter([SIZE])
        self.assertEqual(self.write(*lists), 0)
        self.assertEqual(self.there.get(self.theirs, SIZE), DATA)

    @unittest.skipUnless(numpy, "NumPy is not installed")
    def test_numpy_arrays_and_integers(self):
        offsets = numpy.arange(0, SIZE, KIB)
        ours = (self.ours + offsets).astype(numpy.uint64)[::-1]
        lengths = numpy.full(len(offsets), KIB, numpy.int32)
        self.assertEqual(self.write(ours, list(self.theirs + offsets[::-1]), lengths), 0)
        self.assertEqual(self.there.get(self.theirs, SIZE), DATA)
        scalars = numpy.uint64(self.ours + 1), numpy.int64(self.theirs), numpy.int8(3)
        self.assertEqual(self.here.transfer_sync_write(self.there.session, *scalars), 0)
        self.assertEqual(self.there.get(self.theirs, 3), DATA[1:4])
        for bad in numpy.array([-1]), numpy.array([1.0]), numpy.array([[1]]):
            with self.assertRaisesRegex(TypeError, r"lengths\[0\] must be an integer"):
                self.write([self.ours], [self.theirs], bad)

    def test_a_block_runs_across_adjacent_regions_on_both_sides(self):
        ours, theirs = self.here.regions(2, SIZE // 2, gap=0), self.there.regions(70, 1000, gap=0)
        self.assertEqual(self.here.write_bytes_to_buffer(ours[0], DATA, SIZE), 0)
        self.assertEqual(self.write([ours[0]], [theirs[0] + 7], [SIZE]), 0)
        self.assertEqual(self.there.get(theirs[0], SIZE + 8), bytes(7) + DATA + b"\0")

    def test_random_blocks_over_adjacent_regions(self):
        ours, theirs = self.here.regions(16, 4 * KIB, gap=0), self.there.regions(22, 3000, gap=0)
        self.here.put(ours[0], DATA)
        expected, choose = bytearray(66000), random.Random(1)
        for _ in range(50):
            cuts = sorted(choose.choices(range(66000), k=200))
            rows = []
            for start, end in zip(cuts[::2], cuts[1::2], strict=True):
                size = choose.choice([0, 1, end - start, end - start]) if end > start else 0
                source = start % (SIZE - size) if choose.random() < 0.8 else SIZE - size
                expected[start : start + size] = DATA[source : source + size]
                rows.append((ours[0] + source, theirs[0] + start, size))
            self.assertEqual(self.write(*zip(*rows, strict=True)), 0)
            self.assertTrue(self.there.get(theirs[0], 66000) == expected)

    def test_thousands_of_regions(self):
        theirs = self.there.regions(2000, 8, gap=8)
        self.assertEqual(
            self.write([self.ours + 8 * i for i in range(2000)], theirs, [8] * 2000), 0
        )
        expected = b"".join(DATA[8 * i : 8 * i + 8] + bytes(8) for i in range(2000))
        self.assertEqual(self.there.get(theirs[0], 16 * 2000), expected)
        self.assertEqual(self.there.batch_unregister_memory(theirs), 0)

    def test_two_engines_serve_each_other_during_and_between_their_calls(self):
        other = self.host()
        theirs = other.region(SIZE)

        def send(turn):
            if turn % 2:
                return other.transfer_sync_read(self.here.session, theirs, self.ours, KIB)
            return self.here.transfer_sync_write(other.session, self.ours + KIB, theirs + KIB, KIB)

        for threads in 1, 2, 10:
            other.put(theirs, bytes(2 * KIB))
            self.assertEqual(list(self.threads(threads).map(send, range(200))), [0] * 200)
            self.assertEqual(other.get(theirs, 2 * KIB), DATA[: 2 * KIB])

    def test_transfers_to_oneself(self):
        here, copies = self.here, self.here.regions(2, SIZE)
        lists = [self.ours] * 2, copies, [SIZE] * 2
        self.assertEqual(here.batch_transfer_sync_write(here.session, *lists), 0)
        self.assertEqual([here.get(copy, SIZE) for copy in copies], [DATA] * 2)
        self.assertEqual(here.transfer_sync_read(here.session, copies[0], copies[0] + 9, 9), 0)
        self.assertEqual(here.get(copies[0], 9), DATA[9:18])
        self.assertEqual(here.batch_unregister_memory(copies), 0)

    def test_managed_buffers_and_the_first_address(self):
        other = self.host()
        self.assertEqual(self.here.get_first_buffer_address(other.session), 0)
        first, second = other.allocate_managed_buffer(100), other.allocate_managed_buffer(SIZE)
        for asker in self.here, other:
            self.assertEqual(asker.get_first_buffer_address(other.session), first)
        self.assertEqual(other.write_bytes_to_buffer(first + 1, b"a\0bc", 3), 0)
        self.assertEqual(other.write_bytes_to_buffer(first + 5, "text", 4), 0)
        self.assertEqual(other.read_bytes_from_buffer(first, 10), b"\0a\0b\0text\0")
        self.assertEqual(other.free_managed_buffer(first, 100), 0)
        self.assertEqual(self.here.get_first_buffer_address(other.session), second)

    def test_what_cannot_be_offered_says_so(self):
        for method in self.here.get_engine, self.here.get_engine_ptr:
            with self.assertRaisesRegex(NotImplementedError, "runs on Fenceline"):
                method()
        with self.assertRaisesRegex(NotImplementedError, "no notifications"):
            self.here.transfer_sync(self.there.session, 0, 0, 0, TransferOpcode.Write, object())


class BadInput(Pair):
    def assert_refused(self, ours, theirs, length, *phrases):
        """After a good block, which must not move either."""
        lists = [self.ours, ours], [self.theirs, theirs], [SIZE, length]
        with self.assert_logs("batch_transfer_sync_write: ", *phrases):
            self.assertEqual(self.write(*lists), -1)
        with self.assert_logs("batch_transfer_async_write: ", *phrases):
            self.assertEqual(self.here.batch_transfer_async_write(self.there.session, *lists), 0)
        self.assertEqual(self.there.get(self.theirs, SIZE), bytes(SIZE))

    def test_unregistered_addresses(self):
        here, there = "registered in this process", "registered at " + self.there.session
        self.assert_refused(self.ours - 1, self.theirs, 2, "block 1 ", hex(self.ours - 1), here)
        self.assert_refused(self.ours + 1, self.theirs, SIZE, here)
        self.assert_refused(self.ours, self.theirs + 1, SIZE, "block 1 ", there)
        self.assert_refused(self.ours, 0, 1, there)
        self.assert_refused(self.ours, 2**64 - 1, 2, there)
        self.assert_refused(self.ours, self.theirs, 2**64 - 1, here)

    def test_a_region_that_the_peer_has_just_unregistered(self):
        for was_used in False, True:
            gone = self.there.region(SIZE)
            self.assertEqual(self.here.send_probe(self.there.session), 0)
            self.assertEqual(
                self.here.transfer_sync_read(self.there.session, self.ours, self.theirs, 1), 0
            )
            if was_used:
                self.assertEqual(self.write([self.ours], [gone], [1]), 0)
            self.assertEqual(self.there.unregister_memory(gone), 0)
            self.assert_refused(self.ours, gone, 1, "not all registered at")

    def test_unequal_lists(self):
        with self.assert_logs("2 buffers, 1 peer addresses and 1 lengths"):
            self.assertEqual(self.write([self.ours] * 2, [self.theirs], [1]), -1)
        with self.assert_logs("1 addresses and 0 capacities"):
            self.assertEqual(self.here.batch_register_memory([self.here.map(PAGE)], []), -1)

    def test_wrong_types(self):
        for bad in [-1], [2**64], [1.0], ["1"], [None], None, 1, b"1":
            with self.subTest(bad), self.assertRaisesRegex(TypeError, "lengths.* must be"):
                self.write([self.ours], [self.theirs], bad)

    def test_registering_is_all_or_nothing(self):
        here, spare = self.here, self.here.map(SIZE)
        for address, size, number, phrase in [
            (self.ours, SIZE, -7, "which are registered"),
            (self.ours + SIZE - 1, 2, -7, "which are registered"),
            (spare + 5, 1, -7, "of the same call"),
            (spare + PAGE, 0, -1, "not empty"),
            (0, 1, -1, "cannot register"),
            (2**64 - 1, 2, -1, "cannot register"),
        ]:
            with self.assert_logs(phrase):
                self.assertEqual(here.batch_register_memory([spare, address], [6, size]), number)
        self.assertEqual(here.register_memory(buffer_addr=spare, capacity=6, location="cpu:0"), 0)

    def test_unregistering_is_all_or_nothing(self):
        with self.assert_logs("no region starts at " + hex(self.ours + 1)):
            self.assertEqual(self.here.batch_unregister_memory([self.ours, self.ours + 1]), -3)
        self.assertEqual(self.write([self.ours], [self.theirs], [1]), 0)

    def test_a_managed_buffer_that_was_freed(self):
        here, buffer = self.here, self.here.allocate_managed_buffer(SIZE)
        with self.assert_logs("free_managed_buffer", "length that was allocated", "not a managed"):
            self.assertEqual(here.unregister_memory(buffer), -1)
            self.assertEqual(here.free_managed_buffer(buffer, 1), -1)
            self.assertEqual(here.free_managed_buffer(self.ours, SIZE), -1)
        self.assertEqual(here.free_managed_buffer(buffer, SIZE), 0)
        self.assert_refused(buffer, self.theirs, 1, "not all registered in this process")
        with self.assert_logs("only once", "not all registered", "length is 0", "cannot allocate"):
            self.assertEqual(here.free_managed_buffer(buffer, SIZE), -3)
            self.assertEqual(here.write_bytes_to_buffer(buffer, b"x", 1), -1)
            self.assertEqual(here.allocate_managed_buffer(0), 0)
            self.assertEqual(here.allocate_managed_buffer(2**62), 0)
        with self.assertRaisesRegex(ValueError, "not all registered"):
            here.read_bytes_from_buffer(buffer, 1)

    def test_more_bytes_than_the_data_has(self):
        with self.assert_logs("the data has 1 bytes"):
            self.assertEqual(self.here.write_bytes_to_buffer(self.ours, b"x", 2), -1)

    def test_memory_that_was_unmapped_while_it_was_registered(self):
        ours, theirs = self.here.region(SIZE, FIXED), self.there.region(SIZE, FIXED)
        self.here.unmap(ours, SIZE + PAGE)
        self.there.unmap(theirs, SIZE + PAGE)
        self.assert_refused(ours, self.theirs, 1, "was freed while it was registered")
        self.assert_refused(self.ours, theirs, 1, self.there.session + " has freed")
        self.assertEqual(self.there.unregister_memory(theirs), 0)
        self.there.region(SIZE, FIXED)
        self.assertEqual(self.write([self.ours], [theirs], [SIZE]), 0)

    def test_one_unmapped_layer_among_many_with_holes_between_them(self):
        layers = self.here.regions(7, PAGE, 2 * FIXED)
        for layer in layers[1], layers[4]:
            self.here.unmap(layer + PAGE, PAGE)
        self.assertEqual(self.write(layers, [self.theirs] * 7, [1] * 7), 0)
        while layers:
            freed = layers.pop(len(layers) // 2)
            self.here.unmap(freed, PAGE)
            count = len(layers)
            with self.assert_logs(hex(freed), "was freed"):
                lists = [*layers, freed], [self.theirs] * (count + 1), [1] * (count + 1)
                self.assertEqual(self.write(*lists), -1)
            self.assertEqual(self.write(layers, [self.theirs] * count, [1] * count), 0)

    def test_an_engine_that_is_not_initialized(self):
        engine = TransferEngine()
        with self.assert_logs("call initialize"):
            self.assertEqual(engine.get_rpc_port(), -1)
            self.assertEqual(engine.register_memory(self.ours, 1), -1)
            self.assertEqual(engine.send_probe(self.there.session), -1)
            self.assertEqual(engine.allocate_managed_buffer(1), 0)
