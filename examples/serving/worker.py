"""A prefill process that the driver can hold between two layers, so that no strike needs luck."""

import asyncio
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch  # type: ignore[import-not-found]
from model import Cache, Model
from prefill import Prefiller

import fenceline

# Every timeout. Only a run that has hung reaches it, so a slow machine does the same as a fast one.
PATIENCE = 120.0


@dataclass(frozen=True)
class Settings:
    device: str
    seed: int
    place: str


async def until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        await asyncio.sleep(0.002)


async def serve(settings: Settings, address: str, driver: Connection) -> None:
    holds: dict[tuple[int, ...], int] = {}

    class HeldModel(Model):
        def forward(
            self, tokens: list[int], start: int, cache: Cache, pages: list[int]
        ) -> Iterator[torch.Tensor]:
            hold_at = holds.pop(tuple(tokens), None)
            for layer, output in enumerate(super().forward(tokens, start, cache, pages)):
                if layer == hold_at:
                    driver.send("held")
                    driver.recv()
                yield output

    class WatchedPrefiller(Prefiller):
        async def prefill(self, prompt: list[int], address: str, ticket: str) -> None:
            while driver.poll():
                holds.update(driver.recv())
            is_held, end = tuple(prompt) in holds, "written"
            try:
                await super().prefill(prompt, address, ticket)
            except Exception as error:
                end = type(error).__name__
                raise
            finally:
                if is_held:
                    driver.send(end)

    with fenceline.Engine(settings.device, peer_timeout=PATIENCE) as engine:
        with WatchedPrefiller(engine, HeldModel(settings.seed, settings.place), PATIENCE).server:
            driver.send(engine.listen(address))
            parent = multiprocessing.parent_process()
            assert parent is not None
            await asyncio.to_thread(parent.join)


def main(settings: Settings, address: str, driver: Connection) -> None:
    torch.set_num_threads(1)
    asyncio.run(serve(settings, address, driver))


class Worker:
    """The driver's end."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.address = settings, "127.0.0.1:0"

    async def start(self) -> None:
        """A restart keeps the address."""
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=main, args=(self.settings, self.address, theirs), daemon=True
        )
        self.process.start()
        theirs.close()
        self.address = await self.hear("its address")

    async def hear(self, what: str) -> Any:
        await until(f"prefill to tell {what}", self.pipe.poll)
        return self.pipe.recv()

    def hold(self, prompt: list[int], layers_sent: int) -> None:
        """It tells when it has got that far with this prompt, and after release() how it ended."""
        self.pipe.send({tuple(prompt): layers_sent})

    def release(self) -> None:
        self.pipe.send(None)

    def stop(self) -> None:
        assert self.process.pid is not None
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)  # Until its last thread has stopped.

    def resume(self) -> None:
        assert self.process.pid is not None
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
