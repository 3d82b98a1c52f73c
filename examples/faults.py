"""A fault plan on the simulator. The same seed gives the same run."""

from fenceline import Error, rpc, sim

with sim.Cluster(seed=7, profile="srd") as cluster:
    node = cluster.start("server")
    server = rpc.Server(node, lambda call: call.data)
    client = rpc.Client(cluster.start("client", faults="completion-error every=5"), node.listen())
    for number in range(10):
        try:
            client.call(b"deposit")
        except Error as error:
            print(number, type(error).__name__, error.outcome)
    assert not cluster.violations
