from support import Case

from fenceline import errors, messaging, rpc, sim, transfer


class Simulator(Case):
    def story(self, seed):
        ran, told = [], []
        with sim.Cluster(seed, "srd", "completion-error rate=0.1") as cluster:
            node = cluster.start("server")
            server = rpc.Server(node, lambda call: ran.append(call.method) or b"")
            client = rpc.Client(cluster.start("client"), node.listen())
            for number in range(100):
                try:
                    client.call(method=number)
                    told.append(rpc.Outcome.RAN)
                except errors.Error as error:
                    told.append(error.outcome)
            cluster.run_for(1)
            server.close()
            self.assertEqual(cluster.violations, [])
            return ran, told, cluster.now

    def test_a_seed_gives_one_run_whose_outcomes_are_true(self):
        ran, told, _ = first = self.story(3)
        self.assertEqual(first, self.story(3))
        self.assertNotEqual(first, self.story(4))
        self.assertIn(rpc.Outcome.UNKNOWN, told)
        for number, outcome in enumerate(told):
            allowed = {rpc.Outcome.RAN: [1], rpc.Outcome.NOT_RUN: [0]}.get(outcome, [0, 1])
            self.assertIn(ran.count(number), allowed)

    async def test_a_partition_times_a_call_out_in_virtual_time(self):
        with sim.Cluster() as cluster:
            node = cluster.start("server")
            self.keep(rpc.Server(node, lambda call: b"here"))
            client = rpc.Client(cluster.start("client"), node.listen())
            cluster.cut("client", "server")
            self.assertRaises(errors.Timeout, client.call, timeout=600)
            self.assertAlmostEqual(cluster.now, 600, delta=1)
            cluster.heal()
            self.assertEqual(await client.submit(timeout=600), b"here")

    def test_the_oracle_sees_a_write_to_forbidden_memory(self):
        with sim.Cluster() as cluster:
            near, far, pool = cluster.start("near"), cluster.start("far"), bytearray(64)
            exposure = transfer.Agent(far).expose("pool", far.register(pool))
            cluster.forbid(pool)
            segment = transfer.Agent(near).open(far.listen(), exposure.name)
            segment.write(near.register(b"x" * 64), [(0, 0, 64)]).wait()
            self.assertEqual(len(cluster.violations), 1)
            self.assertEqual(pool, bytes(64))

    def test_closing_the_cluster_answers_its_calls(self):
        with sim.Cluster() as cluster:
            pending = rpc.Client(cluster.start("client"), "nobody:1").submit()
        self.assertRaises(errors.Cancelled, pending.result)

    def test_no_wait_is_endless_on_an_engine_that_cannot_move(self):
        with sim.Cluster() as cluster:
            node = cluster.start("node")
            listener = messaging.Listener(node)
            pending = rpc.Client(node, "nobody:1").submit()
            cluster.pause(node)
            self.assertRaisesRegex(errors.Unavailable, "paused", pending.result)
            cluster.crash(node)
            self.assertRaises(errors.Cancelled, pending.result)
            self.assertRaises(errors.Closed, listener.accept)
        self.assertRaises(errors.Closed, cluster.run_for, 1)

    def test_a_drain_answers_the_calls_that_were_sent(self):
        with sim.Cluster() as cluster:
            node, held = cluster.start("server"), []
            server = rpc.Server(node, lambda call: held.append(call) if call.method else b"now")
            client = rpc.Client(cluster.start("client"), node.listen())
            cluster.run_for(1)  # Every lane is up.
            calls = [client.submit(method=method) for method in (0, 1)]
            self.assertRaises(errors.Timeout, server.drain, 1)
            held.pop().reply(b"later")
            server.drain(1)
            cluster.crash(node)
            self.assertEqual([call.result() for call in calls], [b"now", b"later"])

    def test_a_bad_plan_is_named(self):
        self.assertRaisesRegex(errors.InvalidArgument, "dealy", sim.Cluster, faults="dealy every=2")
