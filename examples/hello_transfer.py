import fenceline
from fenceline import transfer

# The target and the initiator are usually two processes.
with fenceline.Engine() as target_engine, fenceline.Engine() as engine:
    pool = bytearray(12)
    with transfer.Agent(target_engine).expose("pool", target_engine.register(pool)):
        segment = transfer.Agent(engine).open(target_engine.listen(), "pool")
        blocks = [(0, 7, 5), (5, 0, 7)]  # Each is a local offset, a remote offset and a size.
        segment.write(engine.register(b"worldhello, "), blocks, notify=b"done").result()
    print(pool.decode())  # The target has taken its memory back.
