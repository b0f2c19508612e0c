"""One module for each library that is timed.

Each has a generator, `operations(workload, wanted)`, that builds and fills a buffer, yields an
`Operation` for each of its contestants, and then frees the buffer.
"""

from typing import NamedTuple


class Contestant(NamedTuple):
    title: str
    module: str
    environment: str | None = None  # None: the project's own. "oldest": its floors
    shared: bool = False  # whether other processes can use the buffer
    variables: tuple = ()
    # A server that cannot be told to listen on loopback alone gets a network with nothing else.
    private_network: bool = False


_ZERO_COPY = (("RAY_ENABLE_ZERO_COPY_TORCH_TENSORS", "1"),)
UNSHARED = (("RAYBUFFER_SHARED_MEMORY", "0"),)

CONTESTANTS = {
    "raybuffer": Contestant("raybuffer, batches() / writer()", "served", shared=True),
    "raybuffer-oldest": Contestant("raybuffer on the oldest stack", "served", "oldest", True),
    "raybuffer-calls": Contestant("raybuffer, no shared memory", "served", None, True, UNSHARED),
    "raybuffer-awaited": Contestant("raybuffer, awaited", "served", shared=True),
    "raybuffer-awaited-call": Contestant(
        "raybuffer, awaited, no shared memory", "served", None, True, UNSHARED
    ),
    "raybuffer-local": Contestant("raybuffer, in process", "local"),
    "torchrl-ray": Contestant("TorchRL on Ray, zero-copy", "torchrl", "torchrl", True, _ZERO_COPY),
    "torchrl-ray-default": Contestant("TorchRL on Ray, defaults", "torchrl", "torchrl", True),
    "reverb": Contestant("Reverb", "reverb", "reverb", shared=True, private_network=True),
    "rllib": Contestant("RLlib in an actor", "rllib", "peers", shared=True),
    "torchrl-local": Contestant("TorchRL, in process", "torchrl", "torchrl"),
    "cpprb": Contestant("cpprb, in process", "cpprb", "peers"),
    "numpy": Contestant("bare NumPy", "bare"),
    "ray-call": Contestant("an empty Ray call", "served"),
}

# TransferQueue takes part in the pipeline round alone.
_ONE_THREAD = (("TQ_NUM_THREADS", "1"), ("TQ_CLIENT_ZMQ_IO_THREADS", "1"))
RIVALS = CONTESTANTS | {
    "transferqueue": Contestant(
        "TransferQueue", "transferqueue", "transferqueue", True, _ONE_THREAD
    ),
}
