"""A log in kept memory. Appending an entry to it is the one step that commits a change."""

import marshal
from typing import Any

from raybuffer.service.shard.kept_files import write_at

_SIZE_BYTES = 8
_LEAST_BYTES = 1 << 20


class Journal:
    """Entries are plain values. One that a crash cut short is as if it was never written.

    The log begins with a summary. When it grows long, a new summary begins the other of its two
    files, and the old log counts until that summary is whole.
    """

    def __init__(self, files: tuple[Any, Any]) -> None:
        self._files = files
        self._turn = self._end = self._summary_bytes = 0

    @property
    def is_long(self) -> bool:
        return self._end > max(_LEAST_BYTES, 4 * self._summary_bytes)

    def read(self) -> list[Any]:
        """The summary and the entries after it, if any. Call `begin` before appending again."""
        logs = [entries for file in self._files if (entries := _entries(file))]
        if not logs:
            return []
        (self._turn, summary), *rest = max(logs, key=lambda entries: entries[0][0])
        return [summary, *rest]

    def since(self, turn: int, offset: int) -> tuple[int, int, bytes]:
        """What a copy that has come so far lacks: the log's turn, an offset in it, and the rest."""
        offset = offset if turn == self._turn else 0
        file = self._files[self._turn % 2]
        file.seek(offset)
        return self._turn, offset, file.read()

    def begin(self, summary: Any) -> None:
        self._turn, self._end = self._turn + 1, 0
        self._files[self._turn % 2].truncate(0)
        self.append((self._turn, summary))
        self._summary_bytes = self._end
        self._files[(self._turn + 1) % 2].truncate(0)

    def append(self, entry: Any) -> None:
        body = marshal.dumps(entry)
        data = len(body).to_bytes(_SIZE_BYTES, "little") + body
        self._end = write_at(self._files[self._turn % 2], self._end, data)


def _entries(file: Any) -> list[Any]:
    file.seek(0)
    data, entries = memoryview(file.read()), []
    while len(data) >= _SIZE_BYTES:
        end = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES], "little")
        if end > len(data):
            break
        entries.append(marshal.loads(data[_SIZE_BYTES:end]))
        data = data[end:]
    return entries
