"""Three episodes, and files of them in each container."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raybuffer as rb
from raybuffer.integrations.offline import load_dataset

# Each episode's observations, the final one included, and whether it terminated.
EPISODES = [([0, 1, 2], True), ([10, 11, 12, 13], False), ([20, 21, 22], True)]
# A step's action is 100 more than its observation, and its reward is 0.5 more.
WHOLE = [
    (0, 100, 0.5, 1, False, False),
    (1, 101, 1.5, 2, True, False),
    (10, 110, 10.5, 11, False, False),
    (11, 111, 11.5, 12, False, False),
    (12, 112, 12.5, 13, False, True),
    (20, 120, 20.5, 21, False, False),
    (21, 121, 21.5, 22, True, False),
]
WITHOUT_FINAL_OBS = [
    (0, 100, 0.5, 1, False, False),
    (1, 101, 1.5, 1, True, False),
    (10, 110, 10.5, 11, False, False),
    (11, 111, 11.5, 12, False, True),
    (20, 120, 20.5, 21, False, False),
    (21, 121, 21.5, 21, True, False),
]
OBS, ACTIONS, REWARDS, NEXT_OBS, TERMINATED, TRUNCATED = map(np.array, zip(*WHOLE, strict=True))
ENDED = TERMINATED | TRUNCATED
NUMBERS = OBS // 10  # of each step's episode
STEPS = {"obs": OBS, "actions": ACTIONS, "rewards": REWARDS}


def episodes():
    """Each one's observations, actions and rewards, and whether it terminated."""
    for seen, terminated in EPISODES:
        seen = np.array(seen)
        yield seen, seen[:-1] + 100, seen[:-1] + 0.5, terminated


def save(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    elif path.suffix == ".parquet":
        lists = {k: v.tolist() if getattr(v, "ndim", 0) > 1 else v for k, v in arrays.items()}
        pq.write_table(pa.table(lists), path, row_group_size=3)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def load(source, buffer=None, **options):
    return load_dataset(source, buffer, progress=False, **options)


def field(buffer, name):
    values = buffer.get(buffer.ids())[name]
    return values if isinstance(values, list) else values.tolist()


def steps(buffer, part=""):
    """The rows as in `WHOLE`, with one part of the observations."""
    names = (f"obs{part}", "action", "reward", f"next_obs{part}", "terminated", "truncated")
    return list(zip(*(np.ravel(field(buffer, name)).tolist() for name in names), strict=True))


def pairs(source, part="", **options):
    """The observations of every window of two steps."""
    (batch,) = load(source, rb.Spec(50, view=rb.Window(2)), **options).epochs(50)
    return batch[f"obs{part}"].reshape(-1, 2).tolist()
