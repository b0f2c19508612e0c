"""Finding room for the parts of rows. Parts never move, so a reader can follow a reference."""

import numpy as np

from raybuffer.core.native import kernel
from raybuffer.core.rows.chunk import end_to_end

BLOCK = 1 << 15
_MOST_RUNS = 4  # that one write is cut into
_FOR_EVER = np.iinfo(np.int64).max


class Arena:
    """Remembers, for each block of bytes, the position of the newest row that refers into it.

    A block is free once that row is evicted. So a shared frame outlives the row that brought it,
    and nothing is counted or freed by hand.
    """

    def __init__(self, wall: int) -> None:
        """The block before `wall` is never free, so that nothing lies across it."""
        self._last_user = np.empty(wall // BLOCK, np.int64)
        self._wall = wall
        self._free_all()

    @property
    def nbytes(self) -> int:
        return len(self._last_user) * BLOCK

    def place(self, sizes: np.ndarray, head: int, tail: int) -> tuple[np.ndarray, int]:
        """Where blobs fit once the rows before `tail` are gone, and where the last ends.

        That may be past the end. But memory before a wall is paid for, so its gaps are used first.
        """
        starts, total = end_to_end(sizes)
        start, done, placed = self._find(total, tail), 0, 0
        for _ in range(_MOST_RUNS - 1 if self._wall else 0):
            if start + total - placed <= self.nbytes:
                break
            first, blocks = _longest_gap(self._last_user, tail)
            fitting = done + int(starts[done + 1 :].searchsorted(placed + blocks * BLOCK, "right"))
            if fitting == done:
                break
            starts[done:fitting] += first * BLOCK - placed
            done, placed = fitting, int(starts[fitting])
            self._last_user[first : first + blocks], self._cursor = head, 0
            start = self._find(total - placed, tail)
        starts[done:] += start - placed
        return starts, start + total - placed

    def _find(self, nbytes: int, tail: int) -> int:
        return _find(self._last_user, self._cursor, nbytes, tail)

    def size_for(self, end: int) -> int:
        """The size to grow to. Steps are small, since memory that is taken stays taken."""
        if end <= self.nbytes:
            return self.nbytes
        return -(-(end + end // 256) // BLOCK) * BLOCK

    def claim(self, end: int) -> None:
        self._cover(self.size_for(end))
        self._cursor = end

    def pin(self, refs: np.ndarray, positions: np.ndarray) -> None:
        _pin(self._last_user, refs, positions)

    def gaps_for(self, count: int, size: int, tail: int) -> np.ndarray:
        """Offsets and sizes of free blocks that hold so many values. The last may pass the end."""
        return _gaps_for(self._last_user, count, size, tail) * BLOCK

    def keep_for_ever(self, spans: np.ndarray) -> None:
        """Takes the blocks under these offsets and sizes out of use, until `free_kept`."""
        self._cover(self.size_for(int(spans.sum(axis=1).max(initial=0))))
        self.pin(spans[None], np.array([_FOR_EVER]))
        if (self._last_user[self._cursor // BLOCK :][:1] == _FOR_EVER).any():
            self._cursor = 0

    def free_kept(self) -> None:
        self._last_user[self._last_user == _FOR_EVER] = -1
        self._keep_wall()

    def rebuild(self, refs: np.ndarray, positions: np.ndarray) -> None:
        self._free_all()
        self._cover(int(refs.sum(axis=2, where=refs[..., 1:] > 0).max(initial=0)))
        self.pin(refs, positions)

    def _free_all(self) -> None:
        self._last_user[:], self._cursor = -1, 0
        self._keep_wall()

    def _keep_wall(self) -> None:
        if self._wall:
            self._last_user[self._wall // BLOCK - 1] = _FOR_EVER

    def _cover(self, nbytes: int) -> None:
        if nbytes > self.nbytes:
            added = np.full(-(-nbytes // BLOCK) - len(self._last_user), -1)
            self._last_user = np.concatenate([self._last_user, added])


@kernel
def _find(last_user: np.ndarray, cursor: int, nbytes: int, tail: int) -> int:
    first, last = -(-cursor // BLOCK), -(-(cursor + nbytes) // BLOCK)
    if last <= len(last_user) and not _first_fit(last_user[first:last], last - first, tail):
        return cursor
    start = _first_fit(last_user, -(-nbytes // BLOCK), tail)
    return cursor if start == first else start * BLOCK


@kernel
def _first_fit(last_user: np.ndarray, blocks: int, tail: int) -> int:
    start = 0
    for block in range(len(last_user)):
        if last_user[block] >= tail:
            start = block + 1
        elif block + 1 - start >= blocks:
            break
    return start


@kernel
def _gaps_for(last_user: np.ndarray, count: int, size: int, tail: int) -> np.ndarray:
    start, lacking = 0, count
    gaps = []
    for block in range(len(last_user)):
        if last_user[block] >= tail:
            fitting = (block - start) * BLOCK // size
            if fitting:
                gaps.append((start, -(-fitting * size // BLOCK)))
            start, lacking = block + 1, lacking - fitting
        elif (block + 1 - start) * BLOCK >= lacking * size:
            break
    gaps.append((start, -(-lacking * size // BLOCK)))
    return np.array(gaps)


@kernel
def _longest_gap(last_user: np.ndarray, tail: int) -> tuple[int, int]:
    """Its first block, and how many it has."""
    start = first = blocks = 0
    for block in range(len(last_user)):
        if last_user[block] >= tail:
            start = block + 1
        elif block + 1 - start > blocks:
            first, blocks = start, block + 1 - start
    return first, blocks


@kernel
def _pin(last_user: np.ndarray, refs: np.ndarray, positions: np.ndarray) -> None:
    for row in range(len(refs)):
        for offset, size in refs[row]:
            if size > 0:
                for block in range(offset // BLOCK, (offset + size - 1) // BLOCK + 1):
                    last_user[block] = max(last_user[block], positions[row])
