"""Offline datasets: other tools' files streamed into a buffer, and a buffer's rows into a file."""

from raybuffer.integrations.offline._export import export_dataset
from raybuffer.integrations.offline._load import import_dataset, load_dataset

__all__ = ["export_dataset", "import_dataset", "load_dataset"]
