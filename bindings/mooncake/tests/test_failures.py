"""Peers that restart, stop, die or take their memory back, and links that break."""

import functools
import os
import random
import re
import socket
import time

from support import FIXED, MIB, Case, eventually

DATA = b"\1" + random.Random(0).randbytes(MIB - 1)
# Calls that move this many MiB are still under way when the test has reacted.
ENDLESS = 100_000
SLOW = "delay every=16 for=20ms"


class Pair(Case):
    def start(self, **variables):
        with self.assert_logs(*(["injecting faults"] if "FENCELINE_FAULTS" in variables else [])):
            self.here = self.host(**variables)
        self.there = self.remote()
        self.session = self.there.session
        self.ours, self.theirs = self.here.region(MIB), self.there.regions(2, MIB, FIXED)
        self.here.put(self.ours, DATA)

    def lists(self, regions=2, times=1):
        count = regions * times
        return self.session, [self.ours] * count, self.theirs[:regions] * times, [MIB] * count

    def write(self, regions=2, times=1):
        return self.here.batch_transfer_sync_write(*self.lists(regions, times))

    def write_meanwhile(self, regions, times):
        lists = self.lists(regions, times)
        # The call then trusts its list of regions, as most do.
        self.assertEqual(self.here.send_probe(self.session), 0)
        call = self.threads(1).submit(self.here.batch_transfer_sync_write, *lists)
        self.there.await_write(self.theirs[0])
        return call

    def assert_holds(self, data, regions=2):
        for address in self.theirs[:regions]:
            self.assertTrue(self.there.get(address, MIB) == data)


class Restarts(Pair):
    def restart(self):
        self.there.kill()
        self.there = self.remote(self.session)
        self.assertEqual(self.there.regions(2, MIB, FIXED), self.theirs)

    def test_every_call_is_refused_until_a_probe(self):
        self.start()
        for accept in self.here.send_probe, self.here.get_first_buffer_address:
            self.assertEqual(self.write(), 0)
            self.restart()
            with self.assert_logs(self.session + " has restarted", "send_probe"):
                self.assertEqual([self.write(1), self.write(2), self.write(1)], [-1] * 3)
                self.assertEqual(list(self.threads(10).map(self.write, [1, 2] * 10)), [-1] * 20)
                self.assertEqual(self.here.batch_transfer_async_write(*self.lists()), 0)
                self.assertEqual(self.here.batch_transfer_sync_read(*self.lists()), -1)
            self.assert_holds(bytes(MIB))
            self.assertIn(accept(self.session), (0, FIXED))
            self.assertEqual(self.write(), 0)
            self.assert_holds(DATA)

    def test_it_is_refused_after_the_old_one_was_found_dead(self):
        self.start()
        self.assertEqual(self.write(), 0)
        self.there.kill()
        with self.assert_logs("is down"):
            self.assertEqual(self.here.send_probe(self.session), -1)
        time.sleep(1.2)  # Peers that have gone are tidied each second.
        self.restart()
        with self.assert_logs("has restarted"):
            self.assertEqual(self.write(), -1)
        self.assert_holds(bytes(MIB))

    def test_a_call_under_way_does_not_reach_the_new_process(self):
        for regions in 1, 2:
            self.start()
            # If the new process is slow to start, the call finds nobody there.
            with self.assert_logs(re.compile("restarted|has ended during the call")):
                call = self.write_meanwhile(regions, ENDLESS)
                self.restart()
                self.assertEqual(self.here.send_probe(self.session), 0)
                self.assertEqual(call.result(), -1)
            self.assert_holds(bytes(MIB))

    def test_the_new_process_is_accepted_after_the_quarantine(self):
        self.start(FENCELINE_RESTART_QUARANTINE="1")
        self.assertEqual(self.write(), 0)
        died = time.monotonic()
        self.restart()
        with self.assert_logs("transfer_sync_write: "):
            self.assertEqual(self.here.transfer_sync_write(self.session, self.ours, 1, 1), -1)
            eventually(lambda: self.write() == 0)
        self.assertGreaterEqual(time.monotonic() - died, 1)
        self.assert_holds(DATA)

    def test_an_outage_of_the_old_process_does_not_start_the_quarantine(self):
        self.start(FENCELINE_RESTART_QUARANTINE="4")
        self.assertEqual(self.write(), 0)
        self.there.stop()
        with self.assert_logs("is down"):
            self.assertEqual(self.here.send_probe(self.session), -1)
        self.there.resume()
        time.sleep(4)
        self.restart()
        with self.assert_logs("has restarted"):
            self.assertEqual(self.write(), -1)
        self.assert_holds(bytes(MIB))


class TakingBack(Pair):
    def register_again(self):
        self.assertEqual(self.there.unregister_memory(self.theirs[0]), 0)
        self.there.put(self.theirs[0], bytes(MIB))
        self.assertEqual(self.there.register_memory(self.theirs[0], MIB), 0)

    def test_the_next_call_reaches_a_region_that_was_registered_again(self):
        self.start()
        for turn in range(60):
            self.register_again()
            if turn % 3 == 0:
                batch = self.here.batch_transfer_async_write(*self.lists(1))
                self.assertEqual(self.here.get_batch_transfer_status([batch]), 0)
            else:
                self.assertEqual(self.write(turn % 3), 0)
            self.assert_holds(DATA, 1)

    def test_a_call_under_way_does_not(self):
        for regions in 1, 2:
            self.start()
            with self.assert_logs("taken the memory back"):
                call = self.write_meanwhile(regions, ENDLESS)
                self.register_again()
                self.assertEqual(call.result(), -1)
            self.assert_holds(bytes(MIB), 1)

    def test_one_failure_ends_the_writes_to_the_other_regions(self):
        self.start()
        batch = self.here.batch_transfer_async_write(*self.lists(2, ENDLESS))
        self.there.await_write(self.theirs[1])
        self.assertEqual(self.there.unregister_memory(self.theirs[0]), 0)
        with self.assert_logs("taken the memory back"):
            self.assertEqual(self.here.get_batch_transfer_status([batch]), -1)
        self.there.put(self.theirs[1], bytes(MIB))
        time.sleep(0.1)
        self.assertTrue(self.there.get(self.theirs[1], MIB) == bytes(MIB))

    def test_other_regions_are_not_disturbed(self):
        self.start(FENCELINE_FAULTS=SLOW)
        call = self.write_meanwhile(1, 128)
        for _ in range(20):
            self.assertEqual(self.there.unregister_memory(self.theirs[1]), 0)
            self.assertEqual(self.there.register_memory(self.theirs[1], MIB), 0)
        self.assertEqual(call.result(), 0)

    def test_unregistering_our_own_side_ends_an_asynchronous_read(self):
        self.start()
        self.there.put(self.theirs[0], DATA)
        self.here.put(self.ours, bytes(MIB))
        batch = self.here.batch_transfer_async_read(*self.lists(1, ENDLESS))
        self.here.await_write(self.ours)
        self.assertEqual(self.here.unregister_memory(self.ours), 0)
        self.here.put(self.ours, bytes(MIB))
        with self.assert_logs("get_batch_transfer_status: "):
            self.assertEqual(self.here.get_batch_transfer_status([batch]), -1)
        self.assertTrue(self.here.get(self.ours, MIB) == bytes(MIB))

    def test_a_sender_that_was_stopped_meanwhile_reaches_the_new_registration(self):
        owner, sender = self.host(), self.remote()
        theirs, ours = sender.region(MIB), owner.region(MIB)
        sender.put(theirs, DATA)
        write = functools.partial(sender.transfer_sync_write, owner.session, theirs, ours, MIB)
        self.assertEqual(write(), 0)
        for _ in range(8):
            sender.stop()
            self.assertEqual(owner.unregister_memory(ours), 0)
            owner.put(ours, bytes(MIB))
            self.assertEqual(owner.register_memory(ours, MIB), 0)
            # It wakes to this call, before its engine has heard of the fence.
            call = self.threads(1).submit(write)
            time.sleep(0.01)
            sender.resume()
            self.assertEqual(call.result(), 0)
            self.assertTrue(owner.get(ours, MIB) == DATA)


class Outages(Pair):
    def test_link_failures_are_ridden_out(self):
        for plan in "link-down every=50", "completion-error every=50":
            self.start(FENCELINE_FAULTS=plan, FENCELINE_LOG="info")
            with self.assert_logs("lane broken", "lane rebuilt"):
                self.assertEqual([self.write(regions, 60) for regions in (1, 2)], [0, 0])
                self.here.close()
            self.assert_holds(DATA)

    def test_a_call_outlasts_a_peer_that_is_stopped_beyond_the_peer_timeout(self):
        self.start(FENCELINE_FAULTS=SLOW)
        with self.assert_logs("send_probe: " + self.session + " is down"):
            call = self.write_meanwhile(2, 128)
            self.there.stop()
            self.assertEqual(self.here.send_probe(self.session), -1)
            self.there.resume()
            self.assertEqual(call.result(), 0)
        self.assert_holds(DATA)
        self.assertEqual(self.write(), 0)

    def test_a_peer_that_stays_stopped_times_out_and_writes_no_more_here(self):
        self.start(FENCELINE_FAULTS=SLOW, MC_TRANSFER_TIMEOUT="1")
        with self.assert_logs("injecting faults"):
            reader = self.host(FENCELINE_FAULTS=SLOW, MC_TRANSFER_TIMEOUT="1")
        copy = reader.region(MIB)
        self.there.put(self.theirs[1], DATA)
        began = time.monotonic()
        lists = [copy] * 512, [self.theirs[1]] * 512, [MIB] * 512
        read = reader.batch_transfer_async_read(self.session, *lists)
        with self.assert_logs("not done within", "may still land"):
            call = self.write_meanwhile(1, 512)
            self.there.stop()
            self.assertEqual(call.result(), -1)
            answers = []
            eventually(lambda: answers.append(reader.transfer_check_status(read)) or answers[-1])
        self.assertEqual(answers[-1], -2)
        self.assertGreaterEqual(time.monotonic() - began, 5)
        reader.put(copy, bytes(MIB))
        self.there.resume()
        self.assertEqual(reader.send_probe(self.session), 0)
        self.assertTrue(reader.get(copy, MIB) == bytes(MIB))

    def test_a_dead_peer_does_not_take_the_timeout(self):
        self.start(MC_TRANSFER_TIMEOUT="100000")
        self.session = f"127.0.0.1:{self.held_port()}"
        with self.assert_logs(self.session + " is down", "nothing listens"):
            self.assertEqual(self.here.send_probe(self.session), -1)
            self.assertEqual(self.here.get_first_buffer_address(self.session), 0)
            self.assertEqual(self.here.batch_transfer_async_write(*self.lists()), 0)
            self.assertEqual(list(self.threads(10).map(self.write, [1] * 10)), [-1] * 10)

    def test_nor_does_one_that_dies_during_the_call(self):
        self.start(FENCELINE_FAULTS=SLOW, MC_TRANSFER_TIMEOUT="100000")
        with self.assert_logs("has ended during the call", "nothing listens"):
            call = self.write_meanwhile(1, 512)
            self.there.kill()
            self.assertEqual(call.result(), -1)

    def test_a_session_id_that_is_no_address(self):
        self.start()
        for session in "", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536":
            with self.assert_logs("send_probe: "):
                self.assertEqual(self.here.send_probe(session), -1)

    def test_a_peer_that_has_gone_is_dialled_no_more_after_the_quarantine(self):
        self.start(FENCELINE_RESTART_QUARANTINE="1")
        descriptors = len(os.listdir("/proc/self/fd"))
        self.assertEqual(self.write(), 0)
        self.there.kill()
        with socket.create_server(("127.0.0.1", int(self.session.split(":")[1]))) as listener:
            listener.settimeout(1)
            with self.assertRaises(TimeoutError):
                eventually(lambda: listener.accept()[0].close())
        self.assertLessEqual(len(os.listdir("/proc/self/fd")), descriptors)
