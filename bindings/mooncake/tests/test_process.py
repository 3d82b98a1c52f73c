"""Forks, and the interpreter's exit."""

from support import MIB, Case


class Process(Case):
    def test_a_child_is_refused_the_engine_and_may_make_its_own(self):
        self.assert_prints(
            """
            import os, sys, threading, warnings
            from support import Host
            warnings.simplefilter("ignore")  # Of forking with threads.
            host = Host()
            buffer = host.region(4096)
            busy = lambda: [host.transfer_sync_write(host.session, buffer, buffer + 99, 9)
                            for _ in range(2000)]
            thread = threading.Thread(target=busy)
            thread.start()
            for turn in range(1, 6):
                if os.fork() == 0:
                    os.dup2(os.memfd_create("log"), 2)
                    assert host.send_probe(host.session) == -1
                    assert host.unregister_memory(buffer) == -1
                    assert b"belongs to the parent" in os.pread(2, 999, 0)
                    own = Host()
                    source = own.region(1)
                    own.put(source, bytes([turn]))
                    assert own.transfer_sync_write(host.session, source, buffer + 50, 1) == 0
                    if turn % 2:
                        host.close()
                    sys.exit(0)
                print(os.wait()[1], host.get(buffer + 50, 1)[0])
            thread.join()
            print(host.send_probe(host.session))
            """,
            "0 1\n0 2\n0 3\n0 4\n0 5\n0\n",
        )

    def test_it_exits_with_daemon_threads_inside_calls(self):
        peer = self.remote()
        theirs = peer.regions(2, MIB)
        self.assert_prints(
            f"""
            import atexit, ctypes, threading, time
            atexit.register(lambda: print(host.unregister_memory(ours)))  # After the module's own.
            from support import MIB, Host
            host = Host(); session, theirs = {peer.session!r}, {theirs}
            memory = ctypes.create_string_buffer(MIB)  # The interpreter frees this as it ends.
            ours = ctypes.addressof(memory)
            assert host.register_memory(ours, MIB) == 0
            def read(count):
                while True:
                    blocks = [ours] * count, (theirs * count)[:count], [MIB] * count
                    assert host.batch_transfer_sync_read(session, *blocks) == 0
            def probe():
                while True:
                    assert host.send_probe(session) == 0
            for count in 1, 1, 2, 9, 100_000:
                threading.Thread(target=read, args=[count], daemon=True).start()
            threading.Thread(target=probe, daemon=True).start()
            blocks = [ours] * 9999, theirs[:1] * 9999, [MIB] * 9999
            assert host.batch_transfer_async_read(session, *blocks)
            time.sleep(0.2)
            """,
            "0\n",
        )

    def test_an_engine_that_is_collected_lets_go_of_its_memory(self):
        host, peer = self.host(), self.remote()
        ours, theirs = host.region(MIB), peer.region(MIB)
        peer.put(theirs, b"\1" * MIB)
        lists = [ours] * 100_000, [theirs] * 100_000, [MIB] * 100_000
        self.assertGreater(host.batch_transfer_async_read(peer.session, *lists), 0)
        host.await_write(ours)
        host.close()
        host.put(ours, bytes(MIB))
        self.assertEqual(peer.send_probe(peer.session), 0)
        self.assertTrue(host.get(ours, MIB) == bytes(MIB))
