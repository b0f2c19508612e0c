"""Offline datasets: Minari, D4RL-style HDF5 and .npz, streamed into a buffer or a checkpoint."""

from raybuffer.integrations.offline._load import import_dataset, load_dataset

__all__ = ["import_dataset", "load_dataset"]
