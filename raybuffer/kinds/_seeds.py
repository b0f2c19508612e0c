"""Seeds from the global generators that the originals sample with.

Taking one advances the generator. If it did not, buffers made in a row would all draw alike.
"""

import numpy as np
import torch

_BOUND = 2**63 - 1


def from_torch() -> int:
    return int(torch.randint(_BOUND, (), device="cpu"))


def from_numpy() -> int:
    return int(np.random.randint(_BOUND, dtype=np.int64))
