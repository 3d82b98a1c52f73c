"""The decode side: lends pages to prefill, takes them back, and generates tokens from them."""

import asyncio
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from model import Cache, Model, pages_for

import fenceline
from fenceline import errors, rpc, transfer

ATTEMPTS = 3


@dataclass
class Request:
    prompt: list[int]
    new_tokens: int
    pages: list[int] = field(default_factory=list)
    retries: int = 0


class Decoder:
    """`address` is where prefill reaches this engine, which must listen."""

    def __init__(self, engine: fenceline.Engine, address: str, model: Model, timeout: float):
        self.address, self.model, self.timeout = address, model, timeout
        self.cache = Cache(model.place)
        self.first_tokens: dict[str, bytes] = {}  # By ticket.
        self.memory = engine.register(self.cache.tensors)
        self.agent = transfer.Agent(engine, on_notification=self.first_tokens.__setitem__)

    async def generate(self, request: Request, prefill: rpc.Client) -> AsyncGenerator[int, None]:
        """To abort the request, cancel the task that reads this, or close it."""
        length = len(request.prompt) + request.new_tokens - 1
        with self.cache.allocate(length) as request.pages:
            token = await self.fetch_with_retries(request, prefill)
            yield token
            for position in range(len(request.prompt), length):
                await asyncio.sleep(0)  # Other requests get a turn.
                token = self.model.next_token([token], position, self.cache, request.pages)
                yield token

    async def fetch_with_retries(self, request: Request, prefill: rpc.Client) -> int:
        while True:
            try:
                return await self.fetch(request, prefill)
            except (errors.Interrupted, errors.Timeout, errors.HandlerFailed):
                # The old ticket is void, so it does not matter how far that attempt has got.
                request.retries += 1
                if request.retries == ATTEMPTS:
                    raise

    async def fetch(self, request: Request, prefill: rpc.Client) -> int:
        """Returns the first token. However it ends, no peer touches the pages afterwards."""
        self.cache.synchronize()  # The kernels of the pages' last owner.
        pages = request.pages[: pages_for(len(request.prompt))]
        loan = self.agent.lend(self.memory, self.cache.page_bytes, pages)
        try:
            job = {"prompt": request.prompt, "address": self.address, "ticket": loan.name}
            await prefill.submit(json.dumps(job).encode(), timeout=self.timeout)
            return int(self.first_tokens[loan.name])  # Prefill answers after it has notified.
        finally:
            await self.take_back(loan)
            self.first_tokens.pop(loan.name, None)

    async def take_back(self, loan: transfer.Exposure) -> None:
        await loan.take_back()  # It waits to the end even if the task is cancelled meanwhile.
