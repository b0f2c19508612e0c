"""Minari datasets, in any of its storage formats. Nothing is downloaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from raybuffer.core.field import Name, label, under
from raybuffer.integrations._common import needs_extra
from raybuffer.integrations._steps import Arrays, leaves
from raybuffer.integrations.offline._source import (
    BadDataset,
    Source,
    as_flags,
    as_rewards,
    renamed,
)


def minari_directory(path: Path) -> Path | None:
    """The `data` directory of the Minari dataset that a path means, if it means one."""
    places = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    return next((place for place in places if (place / "metadata.json").is_file()), None)


def installed_directory(dataset_id: str) -> Path | None:
    with needs_extra("offline"):
        from minari.storage import get_dataset_path
    return minari_directory(get_dataset_path(dataset_id))


def minari_source(dataset: Any, extras: tuple[Name, ...]) -> Source:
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
    return Source(dataset.total_steps, _episodes(dataset, extras))


def _episodes(dataset: Any, extras: tuple[Name, ...]) -> Iterator[tuple[Arrays, int]]:
    for number, episode in enumerate(dataset.iterate_episodes()):
        steps = len(episode.rewards)
        rows: Arrays = {}
        for key, values in leaves(episode.observations, ("obs",)).items():
            seen = np.asarray(values)
            rows |= {key: seen[:-1], renamed(key, "next_obs"): seen[1:]}
        rows |= {key: np.asarray(a) for key, a in leaves(episode.actions, ("action",)).items()}
        rows[("reward",)] = as_rewards("rewards", episode.rewards)
        rows[("terminated",)] = as_flags("terminations", episode.terminations)
        rows[("truncated",)] = as_flags("truncations", episode.truncations)
        infos = leaves(episode.infos or {}, ("infos",))
        for name in extras:
            if not (keys := under(name, infos)):
                raise BadDataset(f'extras names "{label(name)}", which episode {episode.id} lacks')
            rows |= {key: np.asarray(infos[key])[:steps] for key in keys}
        for key, array in rows.items():
            if len(array) != steps:
                raise BadDataset(
                    f'episode {episode.id} has {steps:,} rewards, but gives "{label(key)}" for '
                    f"{len(array):,} steps"
                )
        if steps:
            yield rows, number
