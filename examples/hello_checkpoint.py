import io
import pickle

import fenceline
from fenceline import checkpoint

# The receiver is usually `fenceline receive`.
with fenceline.Engine() as store, fenceline.Engine() as engine:
    receiver = checkpoint.Receiver(store, "saved", keep_listening=True, keep=3)
    address = store.listen()

    sender = checkpoint.Sender(engine, address, name="step-200", rank=0)
    with sender.open("rank-0/state") as file:
        pickle.dump("hello, world", file)  # Or torch.save(state, file), or numpy.save(file, array).
    sender.commit()
    # Training goes on here.
    sender.result()  # The whole checkpoint, of all ranks, is in place and synced.

    # After a restart: this rank's files of the newest checkpoint.
    files = checkpoint.load(engine, address, rank=0)
    print(pickle.load(io.BytesIO(files["rank-0/state"])))
