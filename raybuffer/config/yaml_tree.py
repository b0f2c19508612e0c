"""Reads a YAML file into dicts, lists and text, and remembers the line of each key.

Scalars stay text until it is known what they should be. So `1e6` can be a number and `no` a name,
where YAML's own guesses would make them a string and false.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from raybuffer.core.checks import shown
from raybuffer.core.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_NESTING = 32
MAX_VALUES = 50_000  # counted with aliases expanded, so a small file cannot stand for a huge one

Place = tuple[str, ...]

_NULLS = {"", "~", "null", "Null", "NULL", "None"}
_HARMLESS_TAGS = {
    f"tag:yaml.org,2002:{name}"
    for name in ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")
}


@dataclass
class Tree:
    """A file's content, which can say where in the file something is wrong."""

    file: str
    root: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    _values: int = 0

    def refuse(self, place: Place, problem: str, line: int | None = None) -> NoReturn:
        known = (self.lines.get(place[:end]) for end in range(len(place), 0, -1))
        line = line or next(filter(None, known), None)
        where = f"{self.file}, line {line}" if line else self.file
        key = ".".join(part if _is_plain(part) else shown(part) for part in place)
        raise ConfigError(f"{where}: {key}: {problem}" if key else f"{where}: {problem}") from None

    def convert(self, node: yaml.Node, place: Place = (), depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            self.refuse((), f"its aliases expand to more than the limit of {MAX_VALUES:,} values.")
        if depth > MAX_NESTING:
            self.refuse((), f"its aliases nest deeper than the limit of {MAX_NESTING}.")
        if node.tag not in _HARMLESS_TAGS:
            self.refuse(place, f"the tag {shown(node.tag)} is not allowed.", _line(node))
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, place, depth + 1) for item in node.value]
        return self._mapping(node, place, depth + 1)

    def _mapping(self, node: yaml.Node, place: Place, depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self.refuse(place, "a key must be plain text.", _line(key))
            here = (*place, key.value)
            if key.value in seen:
                self.refuse(here, f"repeats the key on line {seen[key.value]}.", _line(key))
            seen[key.value] = self.lines[here] = _line(key)
            if key.value != "<<" or key.style is not None:
                entries[key.value] = self.convert(value, here, depth)
                continue
            merged = self.convert(value, here, depth)
            for other in merged if isinstance(merged, list) else [merged]:
                if not isinstance(other, dict):
                    self.refuse(here, f"can merge only mappings, not {shown(other)}.")
                entries |= {name: each for name, each in other.items() if name not in entries}
        return entries


class _Composer(yaml.BaseLoader):
    """Stops at a limit as soon as it is passed, before the rest of the file is parsed."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.values += 1
        if self.depth > MAX_NESTING:
            self._stop(f"it nests deeper than the limit of {MAX_NESTING}")
        if self.values > MAX_VALUES:
            self._stop(f"it holds more than the limit of {MAX_VALUES:,} values")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def _stop(self, problem: str) -> NoReturn:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())


def read_tree(file: str) -> Tree:
    tree = Tree(file)
    try:
        with open(file, "rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except (OSError, UnicodeError) as error:
        tree.refuse((), f"cannot be read: {getattr(error, 'strerror', error)}.")
    if len(content) > MAX_BYTES:
        tree.refuse((), f"is larger than the limit of {MAX_BYTES // 1024} KiB for a config.")
    try:
        documents = [node for node in yaml.compose_all(content, _Composer) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        tree.refuse((), _explain(error, content), line)
    except yaml.reader.ReaderError as error:
        tree.refuse((), f"is not UTF-8 text ({error.reason}, at position {error.position}).")
    except (ValueError, OverflowError):  # PyYAML lets these out for "\UFFFFFFFF" and the like
        tree.refuse((), "cannot be read as YAML: an escape or a directive is out of range.")
    if len(documents) > 1:
        tree.refuse((), "a second document starts here; a config is one.", _line(documents[1]))
    if documents:
        tree.root = tree.convert(documents[0])
    return tree


def _explain(error: yaml.MarkedYAMLError, content: bytes) -> str:
    problem = str(error.problem)
    if "'\\t'" in problem:
        problem = "found a tab, where YAML allows only spaces"
    elif (found := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        line = content.count(b"\n", 0, found) + 1
        problem += f" (line {line} has a no-break space, which YAML does not take for a space)"
    elif error.context and error.context_mark:
        problem += f" ({error.context}, from line {error.context_mark.line + 1})"
    return f"cannot be read as YAML: {problem[:300]}."


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _is_plain(key: str) -> bool:
    return key.isprintable() and 0 < len(key) <= 60 and key == key.strip()
