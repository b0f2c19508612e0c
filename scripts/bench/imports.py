"""Times imports and exports at two sizes, and weighs what they need beyond the buffer's own memory.

Each runs in a fresh process, after a small one that loads the libraries and compiles the kernels.
The time is the least of three runs, and the memory the most.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import raybuffer as rb
from raybuffer.integrations.offline import export_dataset, load_dataset

RUNS = 3
EPISODE_STEPS = 5
SHORT_SHARE = 100  # files with an array or a file for each episode get this many times fewer rows


def steps(rows):
    random = np.random.default_rng(0)
    seen = random.random((rows + 1, 17), np.float32)
    return {
        "obs": seen[:-1],
        "next_obs": seen[1:],
        "action": random.random((rows, 6), np.float32),
        "reward": random.random(rows, np.float32),
        "terminated": np.arange(rows) % EPISODE_STEPS == EPISODE_STEPS - 1,
    }


def episodes(rows):
    arrays = steps(rows)
    for start in range(0, rows, EPISODE_STEPS):
        yield {name: array[start : start + EPISODE_STEPS] for name, array in arrays.items()}


def write_npz(path, rows):
    with path.open("wb") as file:
        np.savez(file, **steps(rows))


def write_hdf5(path, rows):
    with h5py.File(path, "w") as file:
        file.update(steps(rows))


def write_parquet(path, rows):
    def column(array):
        flat = pa.array(array.reshape(-1))
        return flat if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, array.shape[1])

    pq.write_table(pa.table({name: column(array) for name, array in steps(rows).items()}), path)


def write_groups(path, rows):
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes(rows)):
            file.create_group(f"data/demo_{number}").update(episode)


def write_folder(path, rows):
    path.mkdir()
    for number, episode in enumerate(episodes(rows)):
        np.savez(path / f"{number}.npz", **episode)


def write_checkpoint(path, rows):
    buffer = rb.Buffer(rb.Spec(rows))
    buffer.store(steps(rows))
    buffer.save(path)


# Each case's writer, the divisor of its rows, and the suffix that it is exported to.
CASES = {
    "Import .npz": (write_npz, 1, None),
    "Import HDF5": (write_hdf5, 1, None),
    "Import Parquet": (write_parquet, 1, None),
    "Import an HDF5 group an episode": (write_groups, SHORT_SHARE, None),
    "Import an .npz an episode": (write_folder, SHORT_SHARE, None),
    "Export .npz": (write_checkpoint, 1, ".npz"),
    "Export HDF5": (write_checkpoint, 1, ".h5"),
    "Export Parquet": (write_checkpoint, 1, ".parquet"),
}


def convert(source, suffix):
    """Gives the bytes that the buffer holds, if there is one."""
    if suffix is None:
        return load_dataset(source, progress=False).stats().bytes
    export_dataset(source, source.with_suffix(suffix), progress=False)
    return 0


def measure(small, source, suffix):
    """Seconds, and the most resident bytes beyond the buffer's."""
    convert(small, suffix)
    process, is_over = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not is_over.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        held = convert(source, suffix)
    finally:
        is_over.set()
    seconds = time.perf_counter() - start
    watcher.join()
    return seconds, max(max(sizes) - sizes[0] - held, 0)


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="and then ten times as many")
    parser.add_argument("--only", default="", help="the cases whose names have this in them")
    arguments = parser.parse_args()
    print("| Case | Rows | Seconds | MiB beyond the buffer |\n|---|---|---|---|")
    for name, (write, share, suffix) in CASES.items():
        least = max(arguments.rows // share // EPISODE_STEPS, 1) * EPISODE_STEPS
        for rows in (least, 10 * least) if arguments.only in name else ():
            with tempfile.TemporaryDirectory() as folder:
                small, source = Path(folder, "small"), Path(folder, "source")
                write(small, 10 * EPISODE_STEPS)
                write(source, rows)
                runs = [in_a_fresh_process(measure, small, source, suffix) for _ in range(RUNS)]
            seconds, extra = min(run[0] for run in runs), max(run[1] for run in runs)
            print(f"| {name} | {rows:,} | {seconds:.2f} | {extra / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main()
