import fenceline
from fenceline import messaging

# The listener and the sender are usually two processes.
with fenceline.Engine() as listener_engine, fenceline.Engine() as engine:
    listener = messaging.Listener(listener_engine)
    # The end of `with` waits until the peer has every message.
    with messaging.connect(engine, listener_engine.listen()) as connection:
        connection.send(b"hello, ")
        connection.send(b"world\n")
        accepted = listener.accept(timeout=10)
    for item in accepted:
        if isinstance(item, messaging.Message):  # Or a Gap, where messages may be missing.
            print(item.data.decode(), end="")
