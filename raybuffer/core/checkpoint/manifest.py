"""The manifest: the one file whose replacement commits a checkpoint."""

import hashlib
import json
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from raybuffer.core import checks
from raybuffer.core.errors import CheckpointError, Error
from raybuffer.core.memory.table import NO_VERSION
from raybuffer.core.ring.ids import MAX_SHARDS
from raybuffer.core.spec import MAX_VERSION, Spec, spec_from_json

FORMAT = "raybuffer-checkpoint"
VERSION = 4
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 << 20
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
NUMBERED = re.compile(r"checkpoint-[0-9]{8}")  # one of a series, as `Checkpoints` writes them

Count = Annotated[int, pydantic.Field(ge=0, lt=2**62)]
Signed = Annotated[int, pydantic.Field(gt=-(2**62), lt=2**62)]  # one shard may hold a refund


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", frozen=True)


class File(_Strict):
    name: Annotated[str, pydantic.Field(pattern=r"^[0-9a-z][0-9a-z-]{0,63}\.safetensors$")]
    bytes: Count
    sha256: Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{64}$")]
    rows: Count


class Counters(_Strict):
    next_id: Annotated[int, pydantic.Field(ge=0, lt=2**63)]
    head: Count
    written: Count
    stored: Count
    sampled: Signed
    made: Count
    drawn: Signed
    stale_updates: Count
    rejected_writes: Count
    version: Annotated[int, pydantic.Field(ge=NO_VERSION, le=MAX_VERSION)] = NO_VERSION
    expired: Count = 0
    consumed: dict[
        str, dict[Literal["acknowledged", "redelivered", "filtered", "dropped"], Count]
    ] = {}


class Shard(_Strict):
    """`segments` hold the rows, of which the last `index.rows` are alive.

    If there are mutable fields, each segment has a file in `mutable` with its living rows' values.
    """

    index: File
    segments: list[File]
    mutable: list[File] = []
    midway: list[int] = []  # a Buffer's named streams that are in the middle of an episode
    counters: Counters
    generator: Annotated[int, pydantic.Field(ge=0, lt=2**64)]

    @property
    def rows(self) -> int:
        return self.index.rows


class _Body(_Strict):
    created: Annotated[float, pydantic.Field(ge=0, le=2**36)]
    service: str | None
    data: Annotated[str, pydantic.Field(pattern=f"^{DATA_FOLDER.pattern}$")]
    spec: dict[str, Any]
    shards: Annotated[list[Shard], pydantic.Field(min_length=1, max_length=MAX_SHARDS)]


@dataclass(frozen=True)
class Manifest:
    path: Path  # the checkpoint's directory
    data: Path  # the folder in it that holds the arrays
    version: int
    created: float  # seconds since 1970
    service: str | None  # the service that wrote it
    spec: Spec
    shards: list[Shard]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def bytes(self) -> int:
        files = ((each.index, *each.segments, *each.mutable) for each in self.shards)
        return sum(file.bytes for own in files for file in own)


def manifest_bytes(body: dict[str, Any]) -> bytes:
    """The text of a manifest, with a checksum of everything else in it."""
    entries = {"format": FORMAT, "version": VERSION, **body}
    return json.dumps(entries | {"sha256": _checksum(entries)}, indent=1).encode()


def series(directory: Path) -> list[Path]:
    """The finished checkpoints of a series, oldest first."""
    found = [path for path in directory.glob("checkpoint-*") if NUMBERED.fullmatch(path.name)]
    return sorted(path for path in found if (path / MANIFEST).exists())


def read_manifest(path: Any) -> Manifest:
    """The manifest of a checkpoint, or of the newest in a directory of them."""
    folder = Path(checks.path("path", path))
    try:
        if not os.path.lexists(folder / MANIFEST):
            if not (found := series(folder)):
                reason = "does not exist" if not folder.exists() else f"has no {MANIFEST}"
                raise CheckpointError(f"{folder} is no checkpoint: it {reason}.")
            folder = found[-1]
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}.") from None
    file = folder / MANIFEST
    try:
        entries = json.loads(read_file(file, MAX_MANIFEST_BYTES))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is damaged: {error}.") from None
    if not isinstance(entries, dict) or entries.get("format") != FORMAT:
        raise CheckpointError(f"{file} is not the manifest of a raybuffer checkpoint.")
    version = entries.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{file} has format version {version}, which is newer than this raybuffer's "
            f"{VERSION}. Upgrade raybuffer to open it."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"{checks.shown(version)} is no format version")
        if entries.pop("sha256", None) != _checksum(entries):
            raise ValueError("it does not match its checksum")
        del entries["format"], entries["version"]
        body = _Body.model_validate(entries)
        spec = spec_from_json(body.spec)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise CheckpointError(f"{file} is damaged at {where}: {first['msg']}.") from None
    except (Error, ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise CheckpointError(f"{file} is damaged: {str(error).rstrip('.')}.") from None
    return Manifest(
        folder, folder / body.data, version, body.created, body.service, spec, body.shards
    )


def read_file(path: Path, most: int) -> bytes:
    """Reads a regular file of bounded size. A link could lead out of the checkpoint."""
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file.")
        if status.st_size > most:
            raise CheckpointError(f"{path} has {status.st_size:,} bytes, but may have {most:,}.")
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None


def _checksum(entries: dict[str, Any]) -> str:
    text = json.dumps(entries, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
