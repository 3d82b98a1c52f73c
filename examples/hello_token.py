import fenceline
from fenceline import token

# The client and the server are usually two processes.
with fenceline.Engine() as client_engine, fenceline.Engine() as engine:
    client, server = token.Agent(client_engine), token.Agent(engine)
    buffer = bytearray(12)
    with client.issue(client_engine.register(buffer), token.Access.WRITE) as issued:
        # The server needs only the token's text.
        server.write(issued.text, engine.register(b"hello, world")).result()
    print(buffer.decode())  # The token is revoked, so no server touches the buffer now.
