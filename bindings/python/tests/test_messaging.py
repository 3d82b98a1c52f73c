import asyncio
from concurrent.futures import ThreadPoolExecutor

from support import PATIENCE, Case

from fenceline import errors, messaging, pubsub, sim
from fenceline.messaging import Message


class Messaging(Case):
    def pair(self, **options):
        engine = self.engine()
        listener = self.keep(messaging.Listener(engine))
        self.dialler = self.engine(**options)
        near = self.keep(messaging.connect(self.dialler, engine.listen(), b"hi"))
        return near, self.keep(listener.accept(PATIENCE))

    def test_messages_keep_their_order_under_faults_and_end_with_the_close(self):
        near, far = self.pair(faults="completion-error every=40")
        self.assertEqual(far.greeting, b"hi")
        sent = [Message(bytes([n % 251]) * (n * 97), n) for n in range(500)]

        def send():
            with near:
                for message in sent:
                    near.send(message.data, tag=message.tag, coalesce=message.tag % 3 == 0)

        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(send)
            self.assertTrue(list(far) == sent)
            sending.result()
        self.assertGreater(self.dialler.metrics().counters["lanes_rebuilt"], 0)
        self.assertRaises(errors.Closed, far.receive)

    def test_a_receiver_that_takes_nothing_stops_the_sender(self):
        near, far = self.pair()
        sent = 0
        with self.assertRaises(errors.Timeout):
            while sent < 1000:
                near.send(bytes(200_000), tag=sent, timeout=1)
                sent += 1
        self.assertEqual([far.receive(PATIENCE).tag for _ in range(sent)], list(range(sent)))

    async def test_asyncio_and_zero_copy(self):
        near, far = self.pair()
        pool = memoryview(bytearray(b"a" * 5000 + b"b" * 5000))
        await near.send_async(b"first")
        await near.send_zero_copy(self.dialler.register(pool), [pool[5000:], pool[:5000]], tag=2)
        await asyncio.to_thread(near.close)
        expected = [Message(b"first"), Message(b"b" * 5000 + b"a" * 5000, 2)]
        self.assertTrue([message async for message in far] == expected)

    def test_a_refusal_has_its_reason(self):
        engine = self.engine()
        self.keep(messaging.Listener(engine, screen=lambda peer, greeting: "not today"))
        connection = messaging.connect(self.engine(), engine.listen())
        self.assertRaisesRegex(errors.Refused, "not today", connection.receive, PATIENCE)

    def test_a_screen_that_raises_refuses(self):
        engine = self.engine()
        self.keep(messaging.Listener(engine, screen=lambda peer, greeting: 1 / 0))
        with self.assertLogs("fenceline"):
            connection = messaging.connect(self.engine(), engine.listen())
            self.assertRaisesRegex(errors.Refused, "screen failed", connection.receive, PATIENCE)

    def test_closing_the_engine_ends_a_wait(self):
        near, far = self.pair()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(list, near)
            self.dialler.close()
            self.assertIsInstance(waiting.exception(PATIENCE), errors.Error)

    def test_what_was_delivered_outlives_the_close(self):
        near, far = self.pair()
        far.send(b"last words")
        far.close()
        near.close()
        self.dialler.close()
        self.assertEqual(list(near), [Message(b"last words")])

    def test_close_raises_if_a_message_may_not_have_arrived(self):
        with sim.Cluster() as cluster:
            node = cluster.start("far")
            listener = messaging.Listener(node)
            address = node.listen("far:7000")
            near = messaging.connect(cluster.start("near"), address)
            far = listener.accept()
            cluster.run_for(0.1)
            cluster.pause(node)
            near.send(b"unheard")
            cluster.run_for(0.1)
            cluster.crash(node)
            successor = cluster.start("far")
            successor.listen(address)
            listener = messaging.Listener(successor)
            far = listener.accept()
            self.assertRaisesRegex(errors.Interrupted, "may not have arrived", near.close)
            self.assertEqual(near.receive(), messaging.Gap(0, 1))
            far.abort()

    def test_a_refused_subscriber_is_told(self):
        with sim.Cluster() as cluster:
            node = cluster.start("publisher", deployment="other")
            self.keep(pubsub.Publisher(node))
            subscriber = pubsub.Subscriber(cluster.start("subscriber"), node.listen())
            self.assertRaisesRegex(errors.Refused, "deployment", subscriber.receive, PATIENCE)

    def test_a_subscriber_gets_its_tags(self):
        engine = self.engine()
        publisher = self.keep(pubsub.Publisher(engine))
        subscriber = self.keep(pubsub.Subscriber(self.engine(), engine.listen()))
        subscriber.subscribe(7)
        self.assertEqual(subscriber.receive(PATIENCE), pubsub.Subscription(7, True))
        self.assertEqual([publisher.publish(b"event", tag=tag) for tag in (6, 7)], [0, 1])
        self.assertEqual(subscriber.receive(PATIENCE), Message(b"event", 7))
        self.assertEqual([publisher.subscribers(tag) for tag in (6, 7)], [0, 1])
