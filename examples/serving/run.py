"""Decodes here and prefills in two other processes, while requests are aborted and prefill is
stopped, killed and restarted. Every request must get the tokens that a single process gives it.
"""

import argparse
import asyncio
import random
import signal
import sys
from collections import Counter
from contextlib import ExitStack, aclosing

import torch  # type: ignore[import-not-found]
from decode import Decoder, Request
from model import LAYERS, PAGE_TOKENS, VOCABULARY, Cache, Model
from worker import PATIENCE, Settings, Worker, until

import fenceline
from fenceline import rpc, transfer

NEW_TOKENS = 48  # A wrong page usually shows within a few.


class Failed(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def alone(model: Model, prompt: list[int], spoil: int | None = None) -> list[int]:
    """The tokens of a single process. `spoil` is a tensor whose first page is lost in between."""
    cache = Cache(model.place)
    with cache.allocate(len(prompt) + NEW_TOKENS) as pages:
        tokens = [model.next_token(prompt, 0, cache, pages)]
        if spoil is not None:
            cache.tensors[spoil][pages[0]] = 0
        for position in range(len(prompt), len(prompt) + NEW_TOKENS - 1):
            tokens.append(model.next_token(tokens[-1:], position, cache, pages))
    return tokens


class CarelessDecoder(Decoder):
    """It frees pages that prefill can still write to."""

    loans: list[transfer.Exposure] = []  # A loan that is dropped takes itself back.

    async def take_back(self, loan: transfer.Exposure) -> None:
        self.loans.append(loan)


class Reader:
    """A request's user, who reads `eager` tokens, and the rest only in finish()."""

    def __init__(self, decoder: Decoder, prefill: rpc.Client, prompt: list[int], eager: int):
        self.request = Request(prompt, NEW_TOKENS)
        self.tokens: list[int] = []
        self._go_on = asyncio.Event()
        self.task = asyncio.create_task(self._read(decoder, prefill, eager))

    async def _read(self, decoder: Decoder, prefill: rpc.Client, eager: int) -> None:
        async with aclosing(decoder.generate(self.request, prefill)) as tokens:
            async for token in tokens:
                self.tokens.append(token)
                if len(self.tokens) == eager:
                    await self._go_on.wait()

    async def finish(self) -> None:
        self._go_on.set()
        await self.task


class Driver:
    def __init__(
        self, engine: fenceline.Engine, decoder: Decoder, workers: list[Worker], seed: int
    ):
        self.engine, self.decoder, self.model = engine, decoder, decoder.model
        self.clients = {worker: rpc.Client(engine, worker.address) for worker in workers}
        self.random = random.Random(seed)
        self.seen: Counter[str] = Counter()

    def prompt(self, length: int = 0) -> list[int]:
        length = length or self.random.randint(PAGE_TOKENS + 1, 5 * PAGE_TOKENS)
        return self.random.choices(range(VOCABULARY), k=length)

    def start(self, worker: Worker, prompt: list[int], eager: int) -> Reader:
        return Reader(self.decoder, self.clients[worker], prompt, eager)

    def has_landed(self, request: Request, layer: int) -> bool:
        """Whether decode has the first page of that layer's values."""
        cache = Cache(self.model.place)
        with cache.allocate(len(request.prompt)) as pages:
            self.model.next_token(request.prompt, 0, cache, pages)
            ours, theirs = cache.tensors[2 * layer + 1], self.decoder.cache.tensors[2 * layer + 1]
            return bool(torch.equal(ours[pages[0]], theirs[request.pages[0]]))

    def fences(self) -> int:
        return self.engine.metrics().counters["transfer_take_backs_fenced"]

    def check_that_tokens_need_the_cache(self) -> None:
        prompt = self.prompt(2 * PAGE_TOKENS)
        right = alone(self.model, prompt)
        for tensor in range(2 * LAYERS):
            require(alone(self.model, prompt, tensor) != right, f"tokens ignore tensor {tensor}")
            self.seen["spoiled pages that changed the tokens"] += 1

    async def compare(self, reader: Reader) -> None:
        await reader.finish()
        right = alone(self.model, reader.request.prompt)
        require(reader.tokens == right, f"wrong tokens: {reader.tokens}, and not {right}")
        self.seen["requests with the tokens of a single process"] += 1

    async def round(self, strike: str) -> None:
        """Strikes one request in mid-transfer, while four others are in flight."""
        struck, spare = self.random.sample(list(self.clients), 2)
        prompt = self.prompt()
        struck.hold(prompt, self.random.randrange(1, LAYERS))
        # They keep their pages until the round ends, so the next request can only get the victim's.
        others = [self.start(each, self.prompt(), NEW_TOKENS - 1) for each in [struck, spare] * 2]
        victim = self.start(struck, prompt, NEW_TOKENS)
        await struck.hear("that it is held")
        await until("the first layer", lambda: self.has_landed(victim.request, 0))
        require(not self.has_landed(victim.request, LAYERS - 1), "the transfer was over already")
        if strike == "kill":
            await self.kill(struck, victim)
        else:
            await self.abort(struck, spare, victim, stop=strike == "stop")
        for reader in others:
            await self.compare(reader)

    async def abort(self, struck: Worker, spare: Worker, victim: Reader, stop: bool) -> None:
        if stop:
            struck.stop()
        fences = self.fences()
        victim.task.cancel()
        await asyncio.wait([victim.task])
        fenced = self.fences() > fences
        require(victim.task.cancelled() and not victim.tokens, "the request was not aborted")
        self.seen["aborts in mid-transfer"] += 1

        # The heir has its whole cache before the late writes start, and decodes after their end.
        heir = self.start(spare, self.prompt(len(victim.request.prompt)), eager=1)
        await until("the next request's first token", lambda: heir.tokens or heir.task.done())
        # In the same order, or late writes could hit only pages that the heir has yet to fill.
        require(heir.request.pages == victim.request.pages, "the pages were not reused")
        struck.release()
        if stop:
            struck.resume()
        end = await struck.hear("how the aborted request ended")
        await self.compare(heir)
        require(end == "Stale", f"the late writes ended as {end}, and not as Stale")
        self.seen["late writes refused after their pages were reused"] += 1
        if stop:
            require(fenced, "the take-back from a stopped prefill needed no fence")
            self.seen["take-backs that fenced a stopped prefill"] += 1

    async def kill(self, struck: Worker, victim: Reader) -> None:
        before = self.engine.peer(struck.address).incarnation
        struck.kill()
        require(struck.process.exitcode == -signal.SIGKILL, "prefill had ended by itself")
        await struck.start()
        await self.compare(victim)
        require(victim.request.retries, "the request was not retried")
        require(self.engine.peer(struck.address).incarnation != before, "prefill did not restart")
        self.seen["kills and restarts, with a retry"] += 1


async def drive(settings: Settings, take_back: bool) -> Counter[str]:
    with ExitStack() as stack, fenceline.Engine(settings.device, peer_timeout=PATIENCE) as engine:
        workers = [Worker(settings), Worker(settings)]
        for worker in workers:
            stack.callback(worker.kill)
        await asyncio.gather(*(worker.start() for worker in workers))
        address, model = engine.listen("127.0.0.1:0"), Model(settings.seed, settings.place)
        decoder = (Decoder if take_back else CarelessDecoder)(engine, address, model, PATIENCE)
        driver = Driver(engine, decoder, workers, settings.seed)
        driver.check_that_tokens_need_the_cache()
        # Only one kill, as a restart spends seconds on importing PyTorch.
        strikes = ["stop", "abort"] * 2
        for strike in [*strikes, "kill", *strikes]:
            await driver.round(strike)
        return driver.seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="", help="Fenceline's device, such as tcp or shm")
    parser.add_argument("--seed", type=int, default=1, help="for weights, prompts and strikes")
    parser.add_argument("--gpu", action="store_true", help="put the model and its cache on CUDA")
    parser.add_argument("--no-take-back", action="store_true", help="show what goes wrong without")
    options = parser.parse_args()
    if options.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a GPU, and a PyTorch that was built for CUDA")
    torch.set_num_threads(1)
    settings = Settings(options.device, options.seed, "cuda" if options.gpu else "cpu")
    try:
        seen = asyncio.run(drive(settings, take_back=not options.no_take_back))
    except (Failed, fenceline.Error) as error:
        sys.exit(f"seed {options.seed}: {error}")
    for event, count in seen.items():
        print(f"{count:3} {event}")


if __name__ == "__main__":
    main()
