"""A server is replaced, and its client follows it by name. Usage: cluster.py ETCD_URL"""

import queue
import sys

import fenceline
from fenceline import rpc
from fenceline.directory import Directory

etcd_url = sys.argv[1]
fenced: queue.Queue[fenceline.Error] = queue.Queue()

# These are usually three processes.
with fenceline.Engine() as old, fenceline.Engine() as new, fenceline.Engine() as engine:
    old.listen()
    new.listen()
    server = rpc.Server(new, lambda call: b"hello, " + call.data)
    replaced = Directory(old, etcd_url, name="greeter", on_fenced=fenced.put)
    with Directory(new, etcd_url, name="greeter"), Directory(engine, etcd_url) as directory:
        client = rpc.Client(engine, directory.resolve("greeter", timeout=10))
        print(client.call(b"world").decode(), "in epoch", directory.epoch)
        print(fenced.get(timeout=10))  # another process has taken the name 'greeter', ...
