import gc
import weakref

import numpy
from support import Case

from fenceline import errors, token


class Tokens(Case):
    def setUp(self):
        self.near, self.far = self.engine(), self.engine()
        self.client, self.server = token.Agent(self.near), token.Agent(self.far)

    def test_a_server_reads_and_writes_the_part_that_was_issued(self):
        buffer, copy = bytearray(b"0123456789"), bytearray(4)
        address = self.near.listen()
        with self.client.issue(self.near.register(buffer), token.Access.READ_WRITE, 2, 4) as issued:
            self.assertEqual(token.parse(issued.text), token.Fields(4, address))
            self.server.read(issued.text, self.far.register(copy)).result()
            self.server.write(issued.text, self.far.register(b"xab"), local=1, remote=2).result()
        self.assertEqual((copy, buffer), (b"2345", b"0123ab6789"))

    async def test_a_revoked_token_reaches_nothing(self):
        buffer = bytearray(4)
        issued = self.client.issue(self.near.register(buffer), token.Access.WRITE)
        await self.server.write(issued.text, self.far.register(b"good"))
        await issued.revoke()
        with self.assertRaises(errors.Stale):
            await self.server.write(issued.text, self.far.register(b"late"))
        self.assertEqual(buffer, b"good")

    def test_bad_requests_are_refused(self):
        memory = self.far.register(bytearray(8))
        issued = self.client.issue(self.near.register(b"four"), token.Access.READ)
        self.assertRaises(errors.InvalidArgument, token.parse, "nonsense")
        self.assertRaises(errors.InvalidArgument, self.server.read, "nonsense", memory)
        self.assertRaises(errors.InvalidArgument, self.server.read, issued.text, memory, size=5)
        self.assertRaises(errors.InvalidArgument, self.server.read, issued.text, memory, remote=5)
        with self.assertRaises(errors.Error):
            self.server.write(issued.text, memory).result()

    def test_buffers_live_while_they_are_lent_and_no_longer(self):
        target, source = numpy.zeros(64, numpy.uint8), numpy.ones(64, numpy.uint8)
        target_alive, source_alive = weakref.ref(target), weakref.ref(source)
        issued = self.client.issue(self.near.register(target), token.Access.WRITE)
        text = issued.text
        self.near.close()
        pending = self.server.write(text, self.far.register(source), timeout=2)
        del target, source
        gc.collect()
        self.assertIsNotNone(target_alive())
        self.assertTrue(source_alive() is not None or pending.done())
        self.assertRaises(errors.Error, pending.result)
        del issued
        self.assertEqual((target_alive(), source_alive()), (None, None))
