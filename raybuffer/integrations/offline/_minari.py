"""Minari datasets, in any of its storage formats. Nothing is downloaded."""

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raybuffer.core.field import Key
from raybuffer.integrations._common import needs_extra
from raybuffer.integrations._steps import leaves
from raybuffer.integrations.offline._files import files_in
from raybuffer.integrations.offline._layouts import LAYOUTS
from raybuffer.integrations.offline._source import BadDataset, Column, objects
from raybuffer.integrations.offline._tables import Dataset, Table

_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")


def minari_directory(path: Path) -> Path | None:
    """The `data` directory of the Minari dataset that a path means, if it means one."""
    places = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    return next(filter(_is_minari, places), None)


def _is_minari(folder: Path) -> bool:
    """Folders of other tools' files may have a `metadata.json` too."""
    if not (folder / "metadata.json").is_file():
        return False
    has_episodes = (folder / "main_data.hdf5").exists() or (folder / "0/metadata.json").exists()
    return has_episodes or not files_in(folder)


def installed_directory(dataset_id: str) -> Path | None:
    with needs_extra("offline"):
        from minari.storage import get_dataset_path
    return minari_directory(get_dataset_path(dataset_id))


def minari_dataset(dataset: Any) -> Dataset:
    """`dataset` is a `MinariDataset`, or its `data` directory."""
    with needs_extra("offline"):
        import minari
        from minari.dataset.minari_storage import MinariStorage

        if isinstance(dataset, Path):
            # Without them, Minari would import and call whatever the file's env_spec names.
            missing = {"observation_space", "action_space"}
            if missing := missing - MinariStorage.read_raw_metadata(dataset).keys():
                raise BadDataset(
                    f"its metadata has no {min(missing)}. If you trust it to make its "
                    f"environment, pass what minari.load_dataset returns"
                )
            dataset = minari.MinariDataset(dataset)

    def tables() -> Generator[Table, None, None]:
        for episode in dataset.iterate_episodes():
            yield Table(f"episode {episode.id}", partial(_column, _arrays(episode)))

    keys = next((list(_arrays(episode)) for episode in dataset.iterate_episodes()), [])
    return Dataset(LAYOUTS["minari"], keys, tables, rows=dataset.total_steps)


def _arrays(episode: Any) -> dict[Key, Any]:
    groups = {name: getattr(episode, name) for name in _ARRAYS}
    return leaves({name: group for name, group in groups.items() if group is not None})


def _column(arrays: dict[Key, Any], key: Key) -> Column | None:
    if (values := arrays.get(key)) is None:
        return None
    is_text = isinstance(values, list) and values and isinstance(values[0], str | bytes)
    array = objects(values) if is_text else np.asarray(values)
    if array.dtype.metadata:  # as h5py read it
        from raybuffer.integrations.offline._hdf5 import decoded

        array = decoded(array)
    if key[0] == "infos" and array.shape[:1] == (len(arrays[("rewards",)]) + 1,):
        array = array[1:]  # the first is the reset's
    return array.astype(object) if array.dtype.kind in "US" else array
