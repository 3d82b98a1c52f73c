import fenceline
from fenceline import transfer

PAGE_BYTES = 3

# Decode and prefill are usually two processes, and each layer a tensor on a GPU.
with fenceline.Engine() as decode, fenceline.Engine() as prefill:
    layers = [bytearray(4 * PAGE_BYTES) for _ in range(2)]
    agent = transfer.Agent(decode)

    cache = decode.register(layers)  # Once.
    loan = agent.lend(cache, PAGE_BYTES, [3, 1])  # For each request. Send loan.name to prefill.

    source = prefill.register([b"hello,", b" world"])
    segment = transfer.Agent(prefill).open(decode.listen(), loan.name)
    blocks = transfer.pages(PAGE_BYTES, [0, 1])
    segment.write(source, blocks, regions=[0], more=True)  # As soon as that layer is computed.
    segment.write(source, blocks, regions=[1], notify=b"done").result()

    loan.take_back().result()  # When it is done or aborted. Only then use or free the pages.
    print(b"".join(layer[9:12] + layer[3:6] for layer in layers).decode())
