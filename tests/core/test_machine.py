"""A local buffer on other machines: limited, read-only, on Windows, or with an old driver."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import raybuffer as rb
from raybuffer.core.memory import machine
from raybuffer.core.memory import regions as memory

GIB = 1 << 30
NO_LIMIT = "9223372036854771712"


@pytest.mark.parametrize(
    ("listing", "files", "least"),
    [
        ("0::/", {"memory.max": "8000"}, 8000),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/job/step", {"job/memory.max": "5", "job/step/memory.max": "max"}, 5),
        ("0::/job/step", {"job/memory.max": "5", "other/memory.max": "1"}, 5),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "7"}, 7),
        (
            "5:cpu:/a\n4:hugetlb,memory:/slurm/job:1",
            {
                "memory/memory.limit_in_bytes": NO_LIMIT,
                "memory/slurm/job:1/memory.limit_in_bytes": "6",
                "memory/a/memory.limit_in_bytes": "1",
            },
            6,
        ),
        (None, {}, None),
    ],
    ids=[
        "pod",
        "unlimited pod",
        "job",
        "job beside another",
        "old docker",
        "old job",
        "no cgroups",
    ],
)
def test_a_limit_is_found_wherever_cgroups_keep_it(tmp_path, listing, files, least):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": listing} if listing else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(machine.control_group_limits(tmp_path), default=None) == least


@pytest.mark.parametrize(("limit", "room"), [(3 * GIB, 1.85 * GIB), (GIB // 2, GIB // 4)])
def test_a_buffer_must_fit_in_its_container_beside_the_processes(monkeypatch, limit, room):
    monkeypatch.setattr(machine, "control_group_limits", lambda: [int(NO_LIMIT), limit])
    monkeypatch.setattr(memory, "room_for_rows", machine.room_for_rows.__wrapped__)
    schema, rows = {"x": rb.Field((1 << 20,), "uint8")}, int(room) >> 20

    assert len(rb.Buffer(rb.Spec(rows - 2, schema))) == 0
    with pytest.raises(rb.PlacementError, match=f"limit of {machine.size_text(limit)} leaves"):
        rb.Buffer(rb.Spec(rows + 2, schema))


@pytest.mark.parametrize(
    "schema", [None, {"x": rb.Field((), "int8")}], ids=["inferred", "declared"]
)
def test_a_driver_that_is_too_old_is_named_and_not_taken_for_a_lack_of_memory(monkeypatch, schema):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(rb.ConfigError, match=r"driver .* too old .*12020.* built for CUDA 13\.0"):
        rb.Buffer(rb.Spec(8, schema, storage="cuda"))


def run(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def test_a_buffer_works_with_no_directory_to_cache_in_and_says_so_once(tmp_path):
    """Files stand where the directories would go, since permissions do not stop root."""
    package = shutil.copytree(
        Path(rb.__file__).parent, tmp_path / "raybuffer", ignore=lambda *_: ["__pycache__"]
    )
    for module in package.rglob("__init__.py"):
        (module.parent / "__pycache__").touch()
    settings = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull)
    code = """
        import raybuffer as rb
        buffer = rb.Buffer(rb.Spec(4))
        buffer.store({"x": [7]})
        print(rb.__file__, buffer.sample(2)["x"].tolist())
    """
    result = run(code, cwd=tmp_path, env=settings)
    assert result.stdout == f"{package / '__init__.py'} [7, 7]\n"
    assert result.stderr.count("Set NUMBA_CACHE_DIR") == 1


def test_a_buffer_uses_nothing_that_windows_lacks(tmp_path):
    """A stand-in: this Python, less the calls that Python's manual marks as Unix only."""
    code = """
        import ctypes, mmap, os, pickle, sys
        import lz4.block, numba, numpy as np, psutil, pydantic, safetensors.numpy, tensordict
        numba.njit(lambda: 0)()  # the libraries have seen the true system

        unix_map, unix_open, unix_library, lengthen = mmap.mmap, os.open, ctypes.CDLL, os.ftruncate

        def windows_map(descriptor, length, tagname=None, access=mmap.ACCESS_DEFAULT):
            assert tagname is None
            if descriptor >= 0:
                lengthen(descriptor, length)
            return unix_map(descriptor, length, access=access)

        def windows_open(path, flags, *more, **named):
            is_ours = sys._getframe(1).f_globals["__name__"].startswith("raybuffer")
            assert not (is_ours and (os.path.isdir(path) or flags == os.O_RDONLY)), path
            return unix_open(path, flags, *more, **named)

        sys.platform, mmap.mmap, os.open = "win32", windows_map, windows_open
        ctypes.CDLL = lambda name, **named: unix_library(os.fspath(name), **named)
        for name in [name for name in dir(mmap) if name.startswith(("MAP_", "PROT_", "MADV_"))]:
            delattr(mmap, name)
        for name in "fstatvfs statvfs posix_fallocate pread pwrite register_at_fork getuid".split():
            delattr(os, name)

        import raybuffer as rb, raybuffer.kinds

        schema = {"x": rb.Field((), "int64"), "words": rb.Field((None,), "uint8")}
        for storage in ("cpu", rb.Disk("rows")):
            buffer = rb.Buffer(rb.Spec(4, schema, storage=storage))
            for x in range(3):  # enough for the arena to be mapped again
                buffer.store({"x": [x], "words": [np.full(10 << 20, x, np.uint8)]})
            copy = pickle.loads(pickle.dumps(buffer))
            rows = copy.get(copy.ids())
            print(rows["x"].tolist(), [words.unique().item() for words in rows["words"]])
    """
    settings = os.environ | {"PYTHONPATH": str(Path(rb.__file__).parents[1])}
    assert run(code, cwd=tmp_path, env=settings).stdout == "[0, 1, 2] [0, 1, 2]\n" * 2
