"""Checkpoints as files: damage is named, nothing in them is trusted, and saves are atomic."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import raybuffer as rb
from raybuffer.core.checkpoint.manifest import VERSION, manifest_bytes, read_manifest

SCHEMA = {
    "obs": rb.Field((2, 16), "uint8", frames=2, compress="lz4"),
    "text": rb.Field((None,), "int16", pad="zero"),
    "step": rb.Field((), "int64"),
}


def filled(steps=range(6)):
    buffer = rb.Buffer(rb.Spec(8, SCHEMA, rb.Window(2), rb.Prioritized(), seed=0))
    obs = [np.full((2, 16), step, np.uint8) for step in steps]
    buffer.store({"obs": obs, "text": [[7] * step for step in steps], "step": list(steps)})
    return buffer


def steps_in(path):
    buffer = rb.Buffer.load(path)
    return buffer.get(buffer.ids())["step"].tolist()


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class Saved:
    """A checkpoint, and ways to alter it that keep its checksums true."""

    def __init__(self, path, make=filled):
        make().save(path)
        self.path, self.manifest = path, path / "manifest.json"
        self._text = self.manifest.read_text()
        self.data = path / self.body()["data"]
        self.rows, self.index = next(self.data.glob("*rows*")), next(self.data.glob("*index*"))

    def body(self):
        entries = json.loads(self._text)
        return {k: v for k, v in entries.items() if k not in ("format", "version", "sha256")}

    def set(self, where, value):
        """Puts back the first manifest, with one entry changed."""
        level = body = self.body()
        for key in where[:-1]:
            level = level[key]
        level[where[-1]] = value
        self.manifest.write_bytes(manifest_bytes(body))

    def rewrite(self, file, arrays):
        content = arrays if isinstance(arrays, bytes) else safetensors.numpy.save(arrays)
        file.write_bytes(content)
        entry = {"name": file.name, "bytes": len(content), "rows": 6}
        where = SEGMENT if file == self.rows else ("shards", 0, "index")
        self.set(where, entry | {"sha256": hashlib.sha256(content).hexdigest()})

    def assert_refused(self, naming=None):
        with pytest.raises(rb.CheckpointError, match=re.escape(str(naming or self.path))):
            rb.Buffer.load(self.path)

    def assert_refused_or_usable(self):
        try:
            buffer = rb.Buffer.load(self.path)
            if buffer.spec.schema is not None:
                buffer.get(buffer.ids()).to("cpu")
                for batch in buffer.epochs(4):
                    assert 0 < len(batch) <= 4
                assert set(buffer.sample(4).ids.tolist()) <= set(buffer.ids().tolist())
        except rb.Error:
            pass


SEGMENT = ("shards", 0, "segments", 0)


@pytest.fixture
def saved(tmp_path):
    return Saved(tmp_path / "saved")


def flip_a_bit(path, fraction):
    content = bytearray(path.read_bytes())
    content[int((len(content) - 1) * fraction)] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "lengthened": lambda path: path.write_bytes(path.read_bytes() + b"0"),
    "first_byte": lambda path: flip_a_bit(path, 0),
    "middle_byte": lambda path: flip_a_bit(path, 0.5),
    "last_byte": lambda path: flip_a_bit(path, 1),
    "a_directory": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["manifest", "rows", "index"])
def test_a_damaged_file_is_named(saved, file, damage):
    DAMAGE[damage](getattr(saved, file))
    saved.assert_refused(getattr(saved, file).name)


def test_an_edit_that_leaves_valid_json_is_noticed(saved):
    entries = json.loads(saved.manifest.read_text())
    entries["spec"]["capacity"] = 4
    saved.manifest.write_text(json.dumps(entries))
    saved.assert_refused(saved.manifest)


@pytest.mark.parametrize("text", ["[]", "null", "{}", "[" * 100_000, "9" * 10_000], ids=len)
def test_other_json_is_no_manifest(saved, text):
    saved.manifest.write_text(text)
    saved.assert_refused(saved.manifest)


def test_a_newer_version_says_so(saved):
    saved.manifest.write_bytes(manifest_bytes({"version": VERSION + 1, "unheard of": True}))
    saved.assert_refused(saved.manifest)
    saved.assert_refused("newer")


def test_an_older_version_still_opens_and_is_reported(saved, monkeypatch):
    monkeypatch.setattr("raybuffer.core.checkpoint.manifest.VERSION", VERSION + 1)
    assert read_manifest(saved.manifest.parent).version == VERSION


@pytest.mark.parametrize("version", [0, True, 1.0, "1", None])
def test_a_version_that_never_was_is_damage(saved, version):
    saved.manifest.write_bytes(manifest_bytes({"version": version}))
    saved.assert_refused("no format version")


def test_a_path_that_holds_no_checkpoint_is_named(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "absent", tmp_path / "file", tmp_path / ("long" * 100)):
        with pytest.raises(rb.CheckpointError, match=re.escape(str(path))):
            rb.Buffer.load(path)


def test_a_checkpoint_is_json_and_safetensors_and_may_be_moved(saved, tmp_path):
    assert {path.suffix for path in contents(saved.path)} == {".json", ".safetensors"}
    assert str(tmp_path) not in saved.manifest.read_text()
    assert steps_in(saved.path.rename(tmp_path / "moved [*] ü")) == list(range(6))


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
@pytest.mark.parametrize("target", ["data", "rows"])
def test_a_manifest_cannot_point_outside_its_directory(saved, tmp_path, target, way):
    inside = getattr(saved, target)
    outside = inside.rename(tmp_path / inside.name)
    if way == "link":
        inside.symlink_to(outside)
    else:
        up = "../" if target == "data" else "../../"
        name = str(outside) if way == "absolute" else up + outside.name
        saved.set(("data",) if target == "data" else (*SEGMENT, "name"), name)
    saved.assert_refused()


def test_a_manifest_cannot_choose_where_rows_are_kept(saved, tmp_path):
    for storage in ("torch:cpu", {"kind": "Disk", "directory": str(tmp_path / "made")}):
        saved.set(("spec", "storage"), storage)
        try:
            assert rb.Buffer.load(saved.path).spec.storage == "cpu"
        except rb.CheckpointError as error:
            assert "storage" in str(error)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("where", "value"),
    [
        (("spec", "capacity"), 2**40),
        (("spec", "capacity"), 2**31 - 1),
        (("spec", "fields", 2, "shape"), [2**27]),
        (("shards", 0, "index", "rows"), 2**50),
        ((*SEGMENT, "rows"), 2**50),
        ((*SEGMENT, "bytes"), 2**50),
    ],
    ids=str,
)
def test_a_size_that_the_files_do_not_bear_out_is_refused(saved, where, value):
    saved.set(where, value)
    if value == 2**31 - 1 and psutil.virtual_memory().total > 200 * 2**30:
        pytest.skip("this machine has room for that capacity")
    saved.assert_refused()


LOAD_INTO_A_USED_HEAP = """
import sys
import numpy as np, psutil, raybuffer as rb

len(rb.Buffer.load(sys.argv[1]))  # which compiles all that the measured load needs
# As in a learner that has run for a while, the heap has a large hole that was never touched.
np.empty(30 << 20, np.uint8)  # once this is freed, glibc takes smaller blocks from its heap
blocks = [np.empty(16 << 20, np.uint8) for _ in range(24)]
del blocks[:-1]
before = psutil.Process().memory_info().rss
buffer = rb.Buffer.load(sys.argv[2])
print(len(buffer), psutil.Process().memory_info().rss - before)
"""


def test_a_large_capacity_takes_no_memory_until_it_is_filled(saved, tmp_path):
    small = shutil.copytree(saved.path, tmp_path / "small")
    saved.set(("spec", "capacity"), 10_000_000)
    command = [sys.executable, "-c", LOAD_INTO_A_USED_HEAP, small, saved.path]
    rows, taken = map(int, subprocess.check_output(command).split())
    assert rows == 6
    assert taken < 64 * 2**20


@pytest.mark.parametrize("file", ["manifest", "rows"])
def test_a_huge_file_is_refused_unread(saved, file):
    with getattr(saved, file).open("r+b") as opened:
        opened.truncate(2**36)  # sparse, so it takes no space
    saved.assert_refused(getattr(saved, file))


def test_a_segment_cannot_be_listed_twice(saved):
    saved.set(SEGMENT[:-1], saved.body()["shards"][0]["segments"] * 1000)
    try:
        assert steps_in(saved.path) == list(range(6))
    except rb.CheckpointError as error:
        assert str(saved.path) in str(error)


@pytest.mark.parametrize(
    ("file", "name", "change"),
    [
        ("rows", "records", lambda x: x[:-1]),
        ("rows", "records", lambda x: x.astype(np.float32)),
        ("rows", "ids", lambda x: x * 0),
        ("rows", "ids", lambda x: x + 2**60),
        ("rows", "refs", lambda x: x + 2**40),
        ("rows", "refs", lambda x: -x),
        ("rows", "refs", lambda x: x * 0),
        ("rows", "blobs", lambda x: x[:8]),
        ("index", "flags", lambda x: x[:0]),
        ("index", "priorities", lambda x: x * np.nan),
        ("index", "priorities", lambda x: -x),
    ],
)
def test_arrays_that_contradict_the_manifest_are_refused(saved, file, name, change):
    arrays = safetensors.numpy.load_file(getattr(saved, file))
    saved.rewrite(getattr(saved, file), arrays | {name: change(arrays[name])})
    saved.assert_refused(getattr(saved, file))


def places(value, prefix=()):
    """The path to every entry of a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*prefix, key)
            yield from places(value[key], (*prefix, key))


NUMBERS = st.sampled_from([-1, 0, 1, 2, 5, 7, 2**16, 2**31, 2**53, 2**62 - 1, 2**63 - 1, 2**64])
WORDS = st.sampled_from(["", "..", "Queue", "Uniform", "NStep", "Rows", "bool", "float64", "edge"])
JSON = st.recursive(
    NUMBERS | WORDS | st.none() | st.booleans() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
quickly = settings(max_examples=300, derandomize=True, deadline=None)


def test_any_entry_of_a_manifest_may_hold_anything(saved):
    @quickly
    @given(where=st.sampled_from(list(places(saved.body()))), value=NUMBERS | JSON)
    def check(where, value):
        saved.set(where, value)
        saved.assert_refused_or_usable()

    check()


def test_any_edit_of_a_manifests_bytes_is_refused_or_changes_nothing(saved):
    text, original = saved.manifest.read_bytes(), read_manifest(saved.path)

    @quickly
    @given(at=st.integers(0, len(text)), removed=st.integers(0, 9), added=st.binary(max_size=3))
    def check(at, removed, added):
        saved.manifest.write_bytes(text[:at] + added + text[at + removed :])
        try:
            assert read_manifest(saved.path) == original
        except rb.CheckpointError as error:
            assert str(saved.manifest) in str(error)

    check()


@pytest.mark.parametrize("file", ["rows", "index"])
def test_any_byte_of_an_array_file_may_hold_anything(saved, file):
    path = getattr(saved, file)
    content = path.read_bytes()

    @settings(quickly, max_examples=150)
    @given(at=st.sampled_from(range(len(content))), byte=st.binary(min_size=1, max_size=1))
    def check(at, byte):
        saved.rewrite(path, content[:at] + byte + content[at + 1 :])
        saved.assert_refused_or_usable()

    check()


def consumed():
    buffer = rb.Buffer(rb.Spec(8, view=rb.Group(2, "key"), sampler=rb.Queue(dict.fromkeys("ab"))))
    buffer.store({"key": [1, 2, 1, 2, 1, 3]})
    return buffer


@pytest.mark.parametrize(
    "change", [lambda x: x[:-1], lambda x: x[:, :1], lambda x: x.astype(np.int64), None]
)
def test_places_that_do_not_fit_the_consumers_are_refused(tmp_path, change):
    saved = Saved(tmp_path, consumed)
    arrays = safetensors.numpy.load_file(saved.index)
    given = arrays.pop("places")
    saved.rewrite(saved.index, arrays | ({"places": change(given).copy()} if change else {}))
    saved.assert_refused(saved.index)


def test_whatever_its_flags_and_places_a_queue_gives_groups_of_one_value(tmp_path):
    saved = Saved(tmp_path, consumed)
    place = st.sampled_from([0, -1, 1, 3, -(2**31), 2**31 - 1])

    @settings(quickly, max_examples=60)
    @given(flags=st.binary(min_size=6, max_size=6), places=st.tuples(*[place] * 12))
    def check(flags, places):
        arrays = {"flags": np.frombuffer(flags, np.uint8), "places": np.int32(places).reshape(6, 2)}
        saved.rewrite(saved.index, arrays)
        buffer = rb.Buffer.load(saved.path)
        for name, consumer in buffer.stats().consumers.items():
            for _ in range(consumer.ready):
                batch = buffer.sample(1, consumer=name)
                assert len(batch["key"][batch.row_ids >= 0].unique()) == 1 == buffer.ack(batch)
        assert buffer.stats().drawable == 0

    check()


def test_save_replaces_an_older_checkpoint_whole(saved):
    count = len(contents(saved.path))
    filled([3, 4]).save(saved.path)
    assert (steps_in(saved.path), len(contents(saved.path))) == ([3, 4], count)


def test_save_replaces_a_damaged_checkpoint(saved):
    DAMAGE["truncated"](saved.manifest)
    filled([3, 4]).save(saved.path)
    assert steps_in(saved.path) == [3, 4]


@pytest.mark.parametrize(
    "name", ["notes.txt", "manifest.json", "data/x", "data-0123456789abcdef/x"]
)
def test_save_replaces_nothing_but_a_checkpoint(tmp_path, name):
    mine = tmp_path / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text('{"format": "mine"}')
    for path in (tmp_path, mine, mine / "below"):
        with pytest.raises(rb.CheckpointError, match=re.escape(str(path))):
            filled().save(path)
    assert contents(tmp_path) == {mine: b'{"format": "mine"}'}


def test_save_keeps_what_else_lies_beside_a_checkpoint(saved):
    (saved.path / "model.pt").write_text("weights")
    filled([3, 4]).save(saved.path)
    assert (saved.path / "model.pt").read_text() == "weights"


def test_save_makes_its_directories_and_takes_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    filled().save("runs/one/saved")
    assert steps_in(tmp_path / "runs/one/saved") == list(range(6))


def test_what_an_interrupted_save_left_is_ignored_and_then_removed(saved):
    leftover = shutil.copytree(saved.data, saved.path / "data-0123456789abcdef")
    DAMAGE["truncated"](leftover / saved.rows.name)
    assert steps_in(saved.path) == list(range(6))
    filled().save(saved.path)
    assert not leftover.exists()
