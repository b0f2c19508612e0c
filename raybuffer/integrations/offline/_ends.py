"""Where episodes end and why, and the observation that follows each step."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raybuffer.core.field import label
from raybuffer.core.rows.flag_names import meaning_of
from raybuffer.integrations._steps import Arrays
from raybuffer.integrations.offline._choosing import FLAGS
from raybuffer.integrations.offline._flat import WHICH, Piece, Steps
from raybuffer.integrations.offline._layouts import EPISODE_LIKE
from raybuffer.integrations.offline._source import BadDataset, joined, listed, to_map, to_skip

_LIMIT = "max_episode_steps (--max-episode-steps)"
_MISFIT = (
    '"{}" is named like an end flag, but does not have one value for each step. If it lists where '
    "episodes start or end, save it as one flag a step"
)


@dataclass
class _Counts:
    dropped: int = 0  # steps without a next observation
    early_flags: int = 0


class Rows:
    """A dataset as the rows of a buffer."""

    def __init__(self, steps: Steps, limit: int | None) -> None:
        self._steps, self._limit, self._counts = steps, limit, _Counts()
        self._marks, self._layout = steps.choice.marks, steps.layout
        self._has_flags = any(name in self._marks for name in FLAGS)
        self._has_episodes = self._layout.table_is_episode or "episode" in self._marks
        self._only_starts = "starts" in self._marks and not self._marks.keys() & {
            "terminated",
            "done",
            "continues",
        }
        self.derives_next_obs = steps.choice.wants_next_obs and not steps.knows_next_obs
        if not (self._has_flags or self._has_episodes or limit):
            if steps.choice.misfits:
                raise BadDataset(
                    f"{_MISFIT.format(label(steps.choice.misfits[0]))}. Or name another array "
                    f"with {to_map('terminated')} or {to_map('episode')}, or pass {_LIMIT}"
                )
            doubtful = [label(key) for key in steps.choice.doubtful]
            meaning = meaning_of(doubtful[0]) if doubtful else None
            raise BadDataset(
                f"it has no terminals, timeouts or dones to end its episodes. It also holds: "
                f"{listed(steps.choice.skipped)}. Name a flag with "
                f"{to_map(meaning or 'terminated', *doubtful[:1])}, or the array that numbers the "
                f"episodes with {to_map('episode')}, or pass {_LIMIT}"
            )

    def pieces(self, with_fields: bool = True) -> Iterator[tuple[Arrays, np.ndarray]]:
        """Consecutive rows, and the number of each one's trajectory."""
        self._counts, trajectory = _Counts(), 0
        for piece, after in _with_next(self._flagged(with_fields)):
            last, terminated = piece.pop("last"), piece[("terminated",)]
            numbers = trajectory + np.cumsum(last) - last
            trajectory += int(last.sum())
            if not self.derives_next_obs:
                yield piece, numbers
                continue
            # A learner needs the observation after a time limit, and the file lacks it. So that
            # step is left out, and its episode is truncated one step sooner.
            lost = (piece[("truncated",)] | last) & ~terminated
            is_next_lost = (
                after is not None
                and (after[("truncated",)] | after["last"]) & ~after[("terminated",)]
            )
            piece[("truncated",)] |= np.r_[lost[1:], is_next_lost] & ~terminated
            lost[-1] |= after is None and not terminated[-1]
            for key in [key for key in piece if key[0] == "obs"]:
                seen = joined([piece[key], piece[key][-1:] if after is None else after[key]])
                # What follows a terminal step is another episode's, so the step repeats its own.
                piece[("next_obs", *key[1:])] = seen[np.arange(len(lost)) + ~terminated]
            self._counts.dropped += int(lost.sum())
            if not lost.all():
                yield {key: array[~lost] for key, array in piece.items()}, numbers[~lost]

    def _flagged(self, with_fields: bool) -> Iterator[Piece]:
        """Pieces whose marks have become the two flags, and "last"."""
        length = 0  # of the episode so far
        is_finished = self._layout.finished or not self._has_flags
        for piece, after in _with_next(self._steps.pieces(with_fields)):
            last, never = piece["last"], np.zeros(len(piece["last"]), bool)
            is_end = after is None and is_finished
            if (numbers := piece.pop("episode", None)) is not None:
                changes = is_end if after is None else after["episode"] != numbers[-1:]
                last |= np.r_[numbers[1:] != numbers[:-1], changes]
            if (order := piece.pop("order", None)) is not None:
                self._check_order(order if after is None else np.r_[order, after["order"]], last)
            terminated, truncated, done, starts, stops = (piece.pop(n, never) for n in FLAGS)
            restarts = never
            if "starts" in self._marks:
                restarts = np.r_[starts[1:], is_end if after is None else after["starts"]]
            if self._layout.flags_at_end:
                self._counts.early_flags += int(((terminated | truncated | done) & ~last).sum())
                terminated, truncated, done = terminated & last, truncated & last, done & last
            ended = terminated | truncated | done | stops | restarts
            timed_out = never
            if self._limit is not None:
                timed_out, length = _time_limits(ended | last, self._limit, length)
            if self._only_starts:
                terminated = restarts & ~truncated & ~timed_out
            elif "terminated" not in self._marks:
                terminated = (stops if "continues" in self._marks else done) & ~truncated
            if is_finished:
                ended |= last
            piece[("terminated",)] = terminated
            piece[("truncated",)] = truncated | ((ended | timed_out) & ~terminated)
            yield piece

    def _check_order(self, order: np.ndarray, last: np.ndarray) -> None:
        if ((order[1:] <= order[:-1]) & ~last[: len(order) - 1]).any():
            name = label(self._marks["order"][0])
            raise BadDataset(
                f'"{name}" does not rise within an episode. Sort its rows by episode and "{name}", '
                f"or take them as they come with {to_skip(name)}"
            )

    def doubts(self) -> Iterator[str]:
        """What may make the rows wrong, each with its remedy."""
        marks, choice = self._marks, self._steps.choice
        has_both = {"terminated", "truncated"} <= marks.keys()
        # TorchRL keeps a step's flags under "next", and beside it has those of the step before.
        for key in [key for key in choice.doubtful if not has_both or key[0] == "next"][:5]:
            if key in choice.misfits:
                yield f"{_MISFIT.format(label(key))}; if not, pass {to_skip(label(key))}."
                continue
            yield (
                f'"{label(key)}" is named like an end flag, but was not used as one. If it is one, '
                f"pass {to_map(meaning_of(key[-1]) or 'done', label(key))}; if not, "
                f"{to_skip(label(key))}."
            )
        is_marked = has_both or self._has_episodes or self._steps.knows_next_obs
        for name in [] if is_marked else map(label, choice.skipped):
            if re.fullmatch(EPISODE_LIKE, name):
                yield (
                    f'"{name}" was not used. If it numbers each step\'s episode, pass '
                    f"{to_map('episode', name)}; if not, {to_skip(name)}."
                )
        if self._steps.may_be_arrivals():
            yield f"Its files begin with an action and a reward of zero, as Dreamer's do. {WHICH}."
        if self._limit is not None or "truncated" in marks:
            return
        if self._only_starts:
            yield (
                f"The dataset says only where episodes start, so each is taken to have terminated. "
                f"If its episodes had a time limit, pass {_LIMIT}."
            )
        elif not (
            marks.keys() & {"done", "starts"} or self._has_episodes or self._steps.knows_next_obs
        ):
            yield (
                f"The dataset has neither timeouts nor next_observations, so only its terminals "
                f"can end an episode. If its episodes had a time limit, pass {_LIMIT}."
            )

    def notes(self) -> Iterator[str]:
        """What the last reading left out."""
        if self._steps.is_shifted_by_guess:
            yield (
                "It was read as Dreamer's: each action and reward moved back a step. If they "
                'follow the observation beside them, pass layout="episodes" (--layout episodes).'
            )
        if skipped := self._steps.choice.skipped:
            yield (
                f"Skipped: {listed(skipped, 100)}. extras (--extra) keeps an array that has a "
                f"value for each step."
            )
        if self._steps.choice.lacks_rewards:
            yield f"Its rows have no reward. If an array holds it, pass {to_map('reward')}."
        if dropped := self._counts.dropped:
            yield (
                f"Steps left out because their next observation is not known: {dropped:,}. To keep "
                f"every step and have no next_obs, pass {to_skip('next_obs')}."
            )
        if early := self._counts.early_flags:
            yield f"End flags not used, because their episode goes on after them: {early:,}."


def _with_next(pieces: Iterator[Piece]) -> Iterator[tuple[Piece, Piece | None]]:
    """Each piece, and the step that comes after it."""
    held = next(pieces, None)
    while held is not None:
        after = next(pieces, None)
        yield held, None if after is None else {key: array[:1] for key, array in after.items()}
        held = after


def _time_limits(ended: np.ndarray, limit: int, before: int) -> tuple[np.ndarray, int]:
    """The steps that complete `limit` steps since the last end, or since the last such step.

    `before` is the length of the episode ahead of these steps. It is given anew for the next.
    """
    index = np.arange(len(ended))
    first = np.maximum.accumulate(np.where(np.r_[False, ended[:-1]], index, -before))
    lengths = index - first + 1
    return lengths % limit == 0, 0 if ended[-1] else int(lengths[-1])
