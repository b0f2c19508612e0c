"""What the common libraries call the flags of an episode's end. Writes and importers share it."""

import re

# Each meaning's names, as `_stem` leaves them.
_NAMES = {
    "terminated": ("terminated", "terminal", "termination", "terminate", "term", "absorbing"),
    "truncated": ("truncated", "truncation", "trunc", "timeout", "timedout", "timelimittruncated"),
    # Either of those
    "done": (
        *("done", "last", "reset", "endofepisode", "d", "end", "ended", "finished", "gameover"),
        *("episodeterminal", "episodeend", "episodeended", "episodedone", "episodeover"),
    ),
    # True on an episode's first step
    "starts": ("episodestart", "first", "init", "steptype"),
    # Zero on a terminal step
    "continues": (
        *("notdone", "notterminal", "nonterminal"),
        *("cont", "continue", "discount", "mask", "badmask"),
    ),
}
_MEANINGS = {name: meaning for meaning, names in _NAMES.items() for name in names}
# These have other uses too, as in "last_action", "reset_pose" and "action_mask".
_LOOSE = {"term", "last", "reset", "first", "init", "cont", "continue", "discount", "mask"}
_LOOSE |= {"d", "end", "ended", "finished", "gameover", "badmask"}
_FILLERS = {"is", "was", "has", "next", "env", "buf", "flag", "flags"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


def meaning_of(name: str) -> str | None:
    """A role, "starts" or "continues", if the whole name is a flag's, in any case or number."""
    return _MEANINGS.get(_stem(_WORD.findall(name)))


def is_loose(name: str) -> bool:
    """Whether a flag's name is also given to values that are no flags."""
    return _stem(_WORD.findall(name)) in _LOOSE


def meaning_within(name: str) -> str | None:
    """The meaning of a flag's name that is part of this one, as in "agent_0_done"."""
    words = _WORD.findall(name)
    runs = (
        words[start : start + size] for size in (3, 2, 1) for start in range(len(words) - size + 1)
    )
    stems = (stem for stem in map(_stem, runs) if stem not in _LOOSE)
    return next((_MEANINGS[stem] for stem in stems if stem in _MEANINGS), None)


def _stem(words: list[str]) -> str:
    kept = (word for word in map(str.lower, words) if word not in _FILLERS)
    return "".join(kept).removesuffix("s")
