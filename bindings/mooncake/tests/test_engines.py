"""The calls that vLLM, SGLang and checkpoint-engine make, in their order."""

import random

from support import KIB, MIB, Case

PAGE_BYTES = 8 * KIB


def page_of(*identity):
    return random.Random(repr(identity)).randbytes(PAGE_BYTES)


def runs(sources, targets):
    """Pages that are adjacent on both sides go as one block."""
    merged = []
    for source, target in zip(sources, targets, strict=True):
        if merged and (source, target) == tuple(first + merged[-1][2] for first in merged[-1][:2]):
            merged[-1][2] += 1
        else:
            merged.append([source, target, 1])
    return merged


def blocks(our_layers, their_layers, sources, targets):
    rows = [
        (ours + source * PAGE_BYTES, theirs + target * PAGE_BYTES, count * PAGE_BYTES)
        for ours, theirs in zip(our_layers, their_layers, strict=True)
        for source, target, count in runs(sources, targets)
    ]
    return [list(column) for column in zip(*rows, strict=True)]


class Engines(Case):
    def fill(self, host, layers, pages):
        for number, layer in enumerate(layers):
            host.put(layer, b"".join(page_of(number, page) for page in range(pages)))

    def assert_cache(self, host, layers, pages, source_of):
        for number, layer in enumerate(layers):
            expected = b"".join(
                page_of(number, source_of[page]) if page in source_of else bytes(PAGE_BYTES)
                for page in range(pages)
            )
            self.assertTrue(host.get(layer, pages * PAGE_BYTES) == expected, f"layer {number}")

    def test_vllm_sends_requests_from_ten_threads(self):
        for device in ("tcp", "shm"):
            with self.subTest(device):
                self.vllm(FENCELINE_DEVICE=device)

    def vllm(self, **variables):
        pages = 128
        prefill = self.host("127.0.0.1", "rdma", "", **variables)
        decode = self.remote("127.0.0.1", "rdma", "", **variables)
        ours, theirs = (side.regions(16, pages * PAGE_BYTES) for side in (prefill, decode))
        self.fill(prefill, ours, pages)
        # Half of the requests get scattered pages, and half adjacent ones.
        targets = random.Random(1).sample(range(64), 60) + list(range(64, 124))

        def send(first):
            sources = range(first, first + 3)
            lists = blocks(ours, theirs, sources, [targets[page] for page in sources])
            return prefill.batch_transfer_sync_write(decode.session, *lists)

        self.assertEqual(list(self.threads(10).map(send, range(0, 120, 3))), [0] * 40)
        self.assert_cache(decode, theirs, pages, {to: page for page, to in enumerate(targets)})
        self.assertEqual(decode.batch_unregister_memory(theirs), 0)
        self.assertEqual(prefill.batch_unregister_memory(ours), 0)

    def test_sglang_sends_a_cache_and_its_metadata_and_recovers_a_session(self):
        prefill, decode = self.host(), self.remote()
        ours, theirs = (side.regions(8, 16 * PAGE_BYTES) for side in (prefill, decode))
        our_token, their_token = prefill.map(256), decode.map(256)
        self.assertEqual(prefill.register_memory(our_token, 256), 0)
        self.assertEqual(decode.register_memory(their_token, 256), 0)
        self.fill(prefill, ours, 16)
        prefill.put(our_token, b"first token")
        with self.assert_logs("overlap"):  # It resumes, and tolerates this.
            self.assertEqual(prefill.batch_register_memory(ours, [16 * PAGE_BYTES] * 8), -7)

        lists = blocks(ours, theirs, [0, 1, 2, 9], [4, 5, 6, 0])
        self.assertEqual(prefill.batch_transfer_sync_write(decode.session, *lists), 0)
        self.assertEqual(
            prefill.transfer_sync_write(decode.session, our_token, their_token + 64, 11), 0
        )
        self.assert_cache(decode, theirs, 16, {4: 0, 5: 1, 6: 2, 0: 9})
        self.assertEqual(decode.get(their_token + 64, 11), b"first token")

        # Decode releases its memory, a call fails, and the probe brings the session back.
        self.assertEqual(decode.batch_unregister_memory(theirs), 0)
        with self.assert_logs("not all registered at " + decode.session):
            self.assertEqual(prefill.batch_transfer_sync_write(decode.session, *lists), -1)
        self.assertEqual(decode.batch_register_memory(theirs, [16 * PAGE_BYTES] * 8), 0)
        self.assertEqual(prefill.send_probe(decode.session), 0)
        self.assertEqual(prefill.batch_transfer_sync_write(decode.session, *lists), 0)

    def test_sglang_sends_half_of_each_token_to_a_smaller_rank(self):
        prefill, decode = self.host(), self.remote()
        tokens, half = 1024, 256
        ours, theirs = prefill.regions(12, tokens * 2 * half), decode.regions(12, tokens * half)
        data = [random.Random(layer).randbytes(tokens * 2 * half) for layer in range(12)]

        def send(layer):
            prefill.put(ours[layer], data[layer])
            return prefill.batch_transfer_sync_write(
                decode.session,
                [ours[layer] + (2 * token + 1) * half for token in range(tokens)],
                [theirs[layer] + token * half for token in range(tokens)],
                [half] * tokens,
            )

        self.assertEqual(list(self.threads(12).map(send, range(12))), [0] * 12)
        for layer, whole in zip(theirs, data, strict=True):
            halves = (whole[at : at + half] for at in range(half, len(whole), 2 * half))
            self.assertTrue(decode.get(layer, tokens * half) == b"".join(halves))

    def test_checkpoint_engine_reads_each_version_from_the_same_addresses(self):
        # It names a NIC even where there is none.
        reader = self.host("127.0.0.1", "rdma", "mlx5_0", MC_FORCE_TCP="1")
        owner = self.remote()
        buckets = [owner.map(MIB) for _ in range(3)]
        buffer = reader.map(3 * MIB)
        for version in range(20):
            count = 1 + version % 3
            weights = [random.Random(version + i).randbytes(MIB) for i in range(count)]
            for bucket, data in zip(buckets, weights, strict=False):
                owner.put(bucket, data)
            self.assertEqual(owner.batch_register_memory(buckets, [MIB] * 3), 0)
            self.assertEqual(reader.batch_register_memory([buffer], [3 * MIB]), 0)
            places = [buffer + i * MIB for i in range(count)]
            result = reader.batch_transfer_sync_read(
                owner.session, places, buckets[:count], [MIB] * count
            )
            self.assertEqual(result, 0)
            self.assertTrue(reader.get(buffer, count * MIB) == b"".join(weights))
            self.assertEqual(reader.batch_unregister_memory([buffer]), 0)
            self.assertEqual(owner.batch_unregister_memory(buckets), 0)
