"""Chaos-testing your own failover, with pytest. A primary commits an entry once its backup has it.
When the primary falls silent the backup takes over, and the search finds the split brain.
"""

from contextlib import suppress

import pytest

from fenceline import Error, rpc, sim


def next_entry(process: sim.Process) -> int:
    entry: int = process.storage.get("last", 0) + 1
    process.storage["last"] = entry
    return entry


def run_failover(cluster: sim.Cluster, is_fenced: bool) -> None:
    committed: list[int] = []  # What the test knows. No crash touches it.

    def commit(process: sim.Process, entry: int) -> None:
        process.note(f"commits entry {entry}")
        committed.append(entry)

    async def primary(process: sim.Process) -> None:
        client = rpc.Client(process.engine, "backup:1")
        while True:
            with suppress(Error):
                entry = next_entry(process)
                await client.submit(method=entry, timeout=0.005)
                commit(process, entry)
            await process.sleep(0.002)

    async def backup(process: sim.Process) -> None:
        storage, last_heard = process.storage, cluster.now

        def replicate(request: rpc.Request) -> bytes:
            nonlocal last_heard
            storage["last"], last_heard = max(storage.get("last", 0), request.method), cluster.now
            return b""

        process.engine.listen("backup:1")
        with rpc.Server(process.engine, replicate):
            while "leads" not in storage and cluster.now - last_heard <= 0.01:
                await process.sleep(0.002)
            process.note("takes over")
            storage["leads"] = True
            if is_fenced:
                process.engine.advance_epoch(cluster.new_epoch())  # The old primary is refused.
            while True:
                commit(process, next_entry(process))
                await process.sleep(0.002)

    node = cluster.spawn("backup", backup)
    cluster.spawn("primary", primary)

    cluster.always("no entry is committed twice", lambda: len(committed) == len(set(committed)))
    cluster.sometimes("the backup takes over", lambda: "leads" in node.storage)
    cluster.run_for(0.06)

    before = len(committed)
    cluster.eventually("commits go on", 1, lambda: len(committed) > before)


def test_it_has_a_split_brain() -> None:
    with pytest.raises(sim.Failure, match="no entry is committed twice") as caught:
        sim.search(lambda cluster: run_failover(cluster, is_fenced=False))
    print(caught.value)
    assert len(caught.value.faults.splitlines()) == 1
    assert "takes over" in caught.value.story


def test_it_is_safe_with_an_epoch() -> None:
    sim.search(lambda cluster: run_failover(cluster, is_fenced=True))
