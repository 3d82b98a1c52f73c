"""Every operation that fails says what became of it, in the same words."""

from support import Case

from fenceline import Outcome, errors, messaging, rpc, sim, stream, token, transfer


class Outcomes(Case):
    def setUp(self):
        self.cluster = self.keep(sim.Cluster())
        self.near, self.far = self.cluster.start("near"), self.cluster.start("far")
        self.address = self.far.listen()
        self.pool = memoryview(bytearray(1 << 16))
        self.memory = self.near.register(self.pool)

    def assert_fails(self, pending, outcome):
        with self.assertRaises(errors.Error) as caught:
            pending.result()
        self.assertIs(caught.exception.outcome, outcome)
        self.assertIs(pending.failure.outcome, outcome)

    def assert_refused(self, start):
        with self.assertRaises(errors.InvalidArgument) as caught:
            start()
        self.assertIs(caught.exception.outcome, Outcome.NOT_STARTED)

    def segment(self):
        agent = transfer.Agent(self.far)
        self.keep(agent.expose("pool", self.far.register(bytearray(64))))
        return transfer.Agent(self.near).open(self.address, "pool")

    def connection(self, address):
        options = messaging.Options(connect_timeout=1, send_timeout=1)
        return self.keep(messaging.connect(self.near, address, options=options))

    def test_the_names_of_rpc_are_the_same_outcomes(self):
        self.assertIs(rpc.Outcome.RAN, Outcome.DONE)
        self.assertIs(rpc.Outcome.NOT_RUN, Outcome.NOT_STARTED)
        self.assertEqual(str(Outcome.NOT_STARTED), "Outcome.NOT_RUN")

    def test_what_is_refused_is_not_started(self):
        client, segment = rpc.Client(self.near, self.address), self.segment()
        connection = self.connection(self.address)
        self.assert_refused(lambda: client.submit(shard=7))
        self.assert_refused(lambda: segment.write(self.memory, [(1 << 20, 0, 1)]))
        self.assert_refused(lambda: connection.send_zero_copy(self.memory, [b"elsewhere"]))

    def test_a_token_request_is_refused_or_unsent(self):
        issued = token.Agent(self.far).issue(self.far.register(bytearray(8)), token.Access.WRITE)
        server = token.Agent(self.near)
        self.assert_refused(lambda: server.write("nonsense", self.memory))
        self.assert_fails(
            server.write(issued.text, self.memory, size=8, timeout=0), Outcome.NOT_STARTED
        )

    def test_a_stream_that_reaches_nobody_is_not_started(self):
        writer = self.keep(stream.Source(self.near, "nobody:1", timeout=1)).open("unsent")
        writer.write(b"bytes")
        self.assert_fails(writer.finish(), Outcome.NOT_STARTED)

    def test_what_reaches_nobody_is_not_started(self):
        segment = transfer.Agent(self.near).open("nobody:1", "pool")
        for pending in (
            rpc.Client(self.near, "nobody:1").submit(timeout=1),
            segment.write(self.memory, [(0, 0, 64)], timeout=1),
            self.connection("nobody:1").send_zero_copy(self.memory, [self.pool]),
        ):
            self.assert_fails(pending, Outcome.NOT_STARTED)

    def test_a_call_whose_handler_fails_is_done(self):
        self.keep(rpc.Server(self.far, lambda call: 1 / 0))
        self.assert_fails(rpc.Client(self.near, self.address).submit(), Outcome.DONE)

    def test_a_batch_that_is_never_acknowledged_is_unknown(self):
        segment = self.segment()
        segment.write(self.memory, [(0, 0, 64)]).result()
        self.cluster.cut("far", "near")
        pending = segment.write(self.memory, [(0, 0, 64)], timeout=1)
        with self.assertRaises(errors.Error) as caught:
            pending.result()
        self.assertEqual(list(caught.exception.report.blocks), [transfer.Fate.UNKNOWN])
        self.assert_fails(pending, Outcome.UNKNOWN)

    def test_a_zero_copy_message_that_is_never_acknowledged_is_unknown(self):
        listener = messaging.Listener(self.far)
        connection = self.connection(self.address)
        self.keep(listener.accept())
        connection.send_zero_copy(self.memory, [self.pool]).result()
        self.cluster.cut("far", "near")
        self.assert_fails(connection.send_zero_copy(self.memory, [self.pool]), Outcome.UNKNOWN)

    def test_an_error_that_answers_no_operation_has_none(self):
        with self.assertRaises(errors.Error) as caught:
            self.connection("nobody:1").receive()
        self.assertIsNone(caught.exception.outcome)
