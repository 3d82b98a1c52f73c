"""A client and a server, in Python."""

import asyncio

import fenceline
from fenceline import rpc


async def main() -> None:
    with fenceline.Engine() as engine, rpc.Server(engine, lambda call: b"hello, " + call.data):
        with rpc.Client(engine, engine.listen()) as client:
            print(client.call(b"world").decode())  # Blocks, without the GIL.
            print((await client.submit(b"asyncio")).decode())


asyncio.run(main())
