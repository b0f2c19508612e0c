"""What a LeRobot folder has beside its tables: the text of its tasks, and a list of its videos."""

import json
from collections.abc import Generator
from functools import partial
from pathlib import Path

import numpy as np

from raybuffer.core.field import Key
from raybuffer.integrations.offline._files import files_in, reading
from raybuffer.integrations.offline._source import BadDataset, Column, objects, unreadable
from raybuffer.integrations.offline._tables import Dataset, Table, file_dataset

_TASK, _INDEX = ("task",), ("task_index",)


def is_lerobot(folder: Path) -> bool:
    return (folder / "meta/info.json").is_file() and (folder / "data").is_dir()


def lerobot_dataset(folder: Path) -> Dataset:
    if not (names := files_in(folder / "data")):
        raise BadDataset("its data folder has no Parquet files")
    dataset = file_dataset(folder / "data", names, "lerobot", is_folder=True)
    features = json.loads((folder / "meta/info.json").read_bytes()).get("features", {})
    if videos := [name for name, feature in features.items() if feature["dtype"] == "video"]:
        dataset.notes.append(f"Video is left out: {', '.join(videos)}.")
    if _INDEX not in dataset.keys or _TASK in dataset.keys:
        return dataset
    tables, tasks = dataset.tables, _tasks(folder / "meta")

    def column(table: Table, key: Key) -> Column | None:
        found = table.column(_INDEX if key == _TASK else key)
        return _Texts(found, tasks) if key == _TASK and found is not None else found

    def with_tasks() -> Generator[Table, None, None]:
        for table in tables():
            yield Table(table.name, partial(column, table))

    dataset.keys.append(_TASK)
    dataset.tables = with_tasks
    return dataset


def _tasks(meta: Path) -> dict[int, str]:
    if (meta / "tasks.jsonl").is_file():  # version 2
        lines = filter(bytes.strip, (meta / "tasks.jsonl").read_bytes().splitlines())
        return {entry["task_index"]: entry["task"] for entry in map(json.loads, lines)}
    if not (meta / "tasks.parquet").is_file():
        return {}
    with reading(meta / "tasks.parquet") as file:
        # The text is pandas' index, which at first had no name.
        numbers, texts = (
            file.column(_INDEX),
            file.column(_TASK) or file.column(("__index_level_0__",)),
        )
        if numbers is None or texts is None:
            return {}
        return dict(zip(numbers[:].tolist(), texts[:], strict=True))


class _Texts:
    def __init__(self, numbers: Column, tasks: dict[int, str]) -> None:
        self._numbers, self._tasks, self.shape = numbers, tasks, numbers.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        numbers = self._numbers[rows].reshape(-1).tolist()
        if unknown := set(numbers) - self._tasks.keys():
            raise unreadable(_TASK, f"has no text in the meta folder for task {min(unknown)}")
        return objects(map(self._tasks.get, numbers))
