"""The prefill side: computes a prompt's cache, and writes it into the pages that decode lent."""

import asyncio
import json
from functools import partial

from model import LAYERS, Cache, Model

import fenceline
from fenceline import rpc, transfer


class Prefiller:
    """Make it inside an event loop, on which its requests then take turns."""

    def __init__(self, engine: fenceline.Engine, model: Model, timeout: float) -> None:
        self.model, self.timeout = model, timeout
        self.cache = Cache(model.place)
        self.memory = engine.register(self.cache.tensors)
        self.agent = transfer.Agent(engine)
        self.server = rpc.Server(engine, self.handle)

    async def handle(self, call: rpc.Request) -> bytes:
        await self.prefill(**json.loads(call.data))
        return b""

    async def prefill(self, prompt: list[int], address: str, ticket: str) -> None:
        """Raises Stale if decode has taken its pages back."""
        with self.cache.allocate(len(prompt)) as pages, self.agent.open(address, ticket) as segment:
            blocks = transfer.pages(self.cache.page_bytes, pages)
            write = partial(segment.write, self.memory, timeout=self.timeout)
            outputs, sent = self.model.forward(prompt, 0, self.cache, pages), []
            try:
                for layer in range(LAYERS):
                    output = next(outputs)
                    self.cache.synchronize()
                    sent.append(write(blocks, regions=[2 * layer, 2 * layer + 1], more=True))
                    await asyncio.sleep(0)  # Other requests get a turn.
                # Decode is notified once all layers have landed, and never if one has failed.
                await write(notify=b"%d" % self.model.pick(output))
            finally:
                # Our own pages are in use until every batch is done, also after a failure.
                await asyncio.gather(*sent, return_exceptions=True)
