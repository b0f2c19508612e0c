"""Which files a path means, and which container each is."""

import importlib
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from raybuffer.integrations._common import needs_extra
from raybuffer.integrations.offline._npz import read_npz, write_npz
from raybuffer.integrations.offline._source import BadDataset, Container

SUFFIXES = {".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5", ".parquet": "parquet"}
_LIBRARIES = {"hdf5": "h5py", "parquet": "pyarrow.parquet"}
_SIGNATURES = {b"PK": "npz", b"\x89HDF": "hdf5", b"PAR1": "parquet"}


def format_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    for signature, name in _SIGNATURES.items():
        if start.startswith(signature):
            return name
    if SUFFIXES.get(path.suffix.lower()) == "hdf5":  # its signature may come later
        return "hdf5"
    raise BadDataset(f"{path.name} is neither an HDF5 nor an .npz nor a Parquet file")


def reading(path: Path) -> AbstractContextManager[Container]:
    return _functions(format_of(path))[0](path)


def writing(path: Path, kind: str, notes: dict[str, str]) -> AbstractContextManager[Any]:
    return _functions(kind)[1](path, notes)


def files_in(folder: Path) -> list[str]:
    """The data files below a folder, relative to it, with "ep2" before "ep10"."""
    names = sorted(
        _walk(folder, "", folder.resolve()), key=lambda name: re.sub(r"\d+", _padded, name)
    )
    kinds = {SUFFIXES[Path(name).suffix.lower()] for name in names}
    if len(kinds) > 1:
        raise BadDataset(
            f"it mixes {' and '.join(sorted(kinds))} files. Name one file, or a folder of one kind"
        )
    return names


def _walk(folder: Path, prefix: str, root: Path) -> Iterator[str]:
    for path in folder.iterdir():
        if path.name.startswith(".") or (path.is_symlink() and _is_found_anyway(path, root)):
            continue
        if path.is_dir():
            yield from _walk(path, f"{prefix}{path.name}/", root)
        elif path.suffix.lower() in SUFFIXES:
            yield prefix + path.name


def _is_found_anyway(link: Path, root: Path) -> bool:
    """Whether a link, such as "latest", leads to what the folder also has under its own name."""
    target = link.resolve()
    if not target.is_relative_to(root):
        return link.parent.resolve().is_relative_to(target) or root.is_relative_to(target)
    is_hidden = any(part.startswith(".") for part in target.relative_to(root).parts)
    is_data = target.is_file() and target.suffix.lower() in SUFFIXES
    return not is_hidden and (is_data or target.is_dir())


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)


def _functions(kind: str) -> tuple[Any, Any]:
    """Each library is loaded only for a file of its own kind."""
    if kind in _LIBRARIES:
        with needs_extra("offline"):
            importlib.import_module(_LIBRARIES[kind])
    if kind == "hdf5":
        from raybuffer.integrations.offline._hdf5 import read_hdf5, write_hdf5

        return read_hdf5, write_hdf5
    if kind == "parquet":
        from raybuffer.integrations.offline._parquet import read_parquet, write_parquet

        return read_parquet, write_parquet
    return read_npz, write_npz
