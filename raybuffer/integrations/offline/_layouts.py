"""How each tool lays out its files. Names of end flags are in `core/rows/flag_names.py`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from raybuffer.core.field import Key, label
from raybuffer.core.rows.flag_names import is_loose, meaning_of
from raybuffer.integrations.offline._source import Container

# The arrays that may fill each field. "episode" numbers each step's episode, and is not stored.
NAMES = {
    "obs": ("observations", "observation", "obs", "states"),
    "action": ("actions", "action", "acts"),
    "reward": ("rewards", "reward", "rews"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "next_states", "new_obs"),
    "episode": ("eps_id", "episode_index", "episode_id"),
}
# Beside an array with another of its field's names, these are skipped.
YIELDING = ("acts", "rews", "new_obs")
# These often number episodes, but may mean something else.
EPISODE_LIKE = r"(?i)(ep|eps|episode|traj|trajectory)(s|_?(ids?|idx|index|num|number))?"


@dataclass(frozen=True)
class FileLayout:
    """A dataset is a run of tables, each with the same arrays and one entry a step in each."""

    # Patterns that must each match an array's name. None is never recognised by its names.
    marks: tuple[str, ...] | None = None
    unless: str | None = None  # a pattern that no array's name may match
    first_value: tuple[str, str] | None = None  # an array, and a pattern of its first value
    is_parquet: bool = False  # it is recognised in no other container
    # What a table is: a file; the arrays named as in `pattern`; the steps between the offsets in
    # the array `pattern`; a cell of each Parquet column; or a cell of the column `pattern`.
    table: Literal["file", "names", "offsets", "cells", "msgpack"] = "file"
    pattern: str = ""
    table_is_episode: bool = False
    # An episode that ends without a flag was truncated, rather than left unfinished.
    finished: bool = False
    # Flags count only on an episode's last step.
    flags_at_end: bool = False
    # An entry has the action and reward that led to its observation, so the first has none.
    arrivals: bool = False
    # If no array has a name of `obs`, all arrays that do not match this pattern are its parts.
    obs_except: str | None = None
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # in place of `NAMES`
    kept: tuple[str, ...] = ()  # further fields, if it has them
    unkept: str | None = None  # a pattern of the parts of fields that are left out
    nests_at_dots: bool = False
    order: str | None = None  # an array that must rise within each episode


# The first whose marks match is used.
LAYOUTS = {
    "d3rlpy": FileLayout(
        marks=(r"observations_0(_0)?", "actions_0"),
        table="names",
        pattern=r"(?P<name>[^/]+?)_(?P<episode>0|[1-9]\d*)(?:_(?P<part>\d+))?",
        table_is_episode=True,
        finished=True,
    ),
    "robomimic": FileLayout(
        marks=(r"data/demo_\d+/.+",),
        table="names",
        pattern=r"data/demo_(?P<episode>\d+)/(?P<name>.+)",
        table_is_episode=True,
        finished=True,
        flags_at_end=True,  # `dones` is true for as long as the task is solved
        names={"obs": ("obs",)},  # `states` is the simulator's
    ),
    "imitation": FileLayout(
        marks=("obs", "acts", "indices", "terminal"),
        table="offsets",
        pattern="indices",
        table_is_episode=True,
        finished=True,
    ),
    "dreamer": FileLayout(
        marks=("action", "reward", "is_first|is_last|is_terminal|discount"),
        unless=f"({'|'.join(NAMES['next_obs'])})(/.+)?",
        table_is_episode=True,
        finished=True,
        arrivals=True,
        obs_except=r"log_.*|log/.*|logprob",
        names={"continues": ("discount",)},
    ),
    "stable-baselines": FileLayout(marks=("episode_starts", "episode_returns"), finished=True),
    "lerobot": FileLayout(
        marks=("episode_index", r"frame_index|observation\..+"),
        is_parquet=True,
        finished=True,
        flags_at_end=True,
        names={"reward": ("next.reward", *NAMES["reward"])},
        kept=("task",),
        unkept=r".*/path",  # of an image, whose bytes are in the table
        nests_at_dots=True,
        order="frame_index",
    ),
    "rllib-batches": FileLayout(
        marks=("type", "(policy_batches/.+/)?obs"),
        first_value=("type", "SampleBatch|MultiAgentBatch"),
        is_parquet=True,
        table="cells",
    ),
    "rllib-episodes": FileLayout(
        marks=("item",),
        unless="|".join(NAMES["action"]),
        is_parquet=True,
        table="msgpack",
        pattern="item",
        table_is_episode=True,
    ),
    "minari": FileLayout(table_is_episode=True),
    "episodes": FileLayout(table_is_episode=True, finished=True),  # any other folder of files
    "flat": FileLayout(),  # D4RL, d3rlpy 1, RLlib's columns and the like
}


def is_surely_flag(name: str) -> bool:
    """Not "mask" or "last", which have other uses, nor a step type, which has three values."""
    is_plain = not is_loose(name) or name.lower().startswith("is")
    return meaning_of(name) is not None and is_plain and "type" not in name.lower()


def recognise(container: Container, is_parquet: bool, is_folder: bool) -> str:
    """The name of a file's layout."""
    unmatched = {mark for layout in LAYOUTS.values() for mark in layout.marks or ()}
    unmatched |= {layout.unless for layout in LAYOUTS.values() if layout.unless}
    any_mark = re.compile("|".join(unmatched))
    other_flags: list[str] = []

    def visit(key: Key) -> None:
        name = label(key)
        if any_mark.fullmatch(name):
            unmatched.difference_update([m for m in unmatched if re.fullmatch(m, name)])
        elif len(key) == 1 and not other_flags and is_surely_flag(name):
            other_flags.append(name)

    container.scan(visit)
    for name, layout in LAYOUTS.items():
        if layout.marks is None or unmatched.intersection(layout.marks):
            continue
        if (layout.unless and layout.unless not in unmatched) or layout.is_parquet > is_parquet:
            continue
        if layout.first_value and not _starts_with(container, *layout.first_value):
            continue
        # A `discount` beside `dones` is no sign that actions are shifted.
        if not (layout.arrivals and other_flags):
            return name
    return "episodes" if is_folder and not is_parquet else "flat"


def _starts_with(container: Container, name: str, pattern: str) -> bool:
    column = container.column((name,))
    return column is not None and all(re.fullmatch(pattern, str(value)) for value in column[:1])
