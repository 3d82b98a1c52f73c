from pathlib import Path

import fenceline
from fenceline import stream

# The receiver and the source are usually two processes.
with fenceline.Engine() as receiver_engine, fenceline.Engine() as engine:
    receiver = stream.Receiver(receiver_engine)
    source = stream.Source(engine, receiver_engine.listen())
    # The end of `with` waits until the file is whole and synced.
    with source.open("greeting") as writer:
        writer.write(b"hello, world\n")
        receiver.accept(timeout=10).save_to("hello.txt")
    print(Path("hello.txt").read_text(), end="")
