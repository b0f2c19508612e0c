"""Names, end flags and text in any container, and the remedies that messages give."""

import ast
import re
import warnings

import h5py
import numpy as np
import pytest

import raybuffer as rb
from raybuffer.integrations.offline import _flat
from tests.integrations.datasets import (
    ENDED,
    NEXT_OBS,
    NUMBERS,
    OBS,
    STEPS,
    TERMINATED,
    TRUNCATED,
    WHOLE,
    WITHOUT_FINAL_OBS,
    field,
    load,
    pairs,
    save,
    steps,
)

FLAGS = {"terminals": TERMINATED, "timeouts": TRUNCATED}


@pytest.fixture(params=["npz", "h5", "parquet"])
def file(request, tmp_path, monkeypatch):
    monkeypatch.setattr(_flat, "PIECE_BYTES", 100)
    return lambda arrays: save(tmp_path / f"data.{request.param}", arrays)


def remedy(message):
    """The first option that a message spells out, as keywords."""
    name, value = re.search(r"\b(names|skip)=(\{.*?\}|\[.*?\])", str(message)).groups()
    return {name: ast.literal_eval(value)}


@pytest.mark.parametrize(
    "flags",
    [
        {"Terminated": TERMINATED, "TimeLimit.truncated": TRUNCATED},
        {"is_terminal": TERMINATED, "is_last": ENDED},
        {"not_done": 1.0 - TERMINATED, "episode_ends": ENDED},
        {"dones": TERMINATED, "is_first": np.r_[True, ENDED[:-1]]},
        {"terminals": TERMINATED, "episode_id": NUMBERS},
        FLAGS | {"terminateds": TERMINATED, "step_type": NUMBERS, "masks": OBS},
    ],
    ids=lambda flags: "+".join(flags),
)
def test_any_spelling_of_the_flags_ends_episodes(file, flags):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert steps(load(file(STEPS | flags))) == WITHOUT_FINAL_OBS


@pytest.mark.parametrize("name", ["reset", "infos/TimeLimit.truncated", "agent_0_done"])
def test_what_only_looks_like_a_flag_is_warned_of(file, name):
    path = file(STEPS | {"next_obs": NEXT_OBS, "terminals": TERMINATED, name: TRUNCATED})
    with pytest.warns(UserWarning, match=f'"{name}" is named like an end flag') as caught:
        load(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert steps(load(path, **remedy(caught[0].message))) == WHOLE
        assert len(load(path, skip=[name])) == 7


def test_arrays_with_a_value_an_episode_do_not_stop_an_import(tmp_path):
    path = save(
        tmp_path / "d.npz", STEPS | FLAGS | {"episode_ends": [2, 5, 7], "episode_id": [0, 1, 2]}
    )
    assert steps(load(path)) == WITHOUT_FINAL_OBS


@pytest.mark.parametrize(
    "arrays",
    [
        FLAGS | {"states": -OBS, "obs": None, "observations": OBS},
        FLAGS | {"terminated": ENDED, "terminals": None, "terminations": TERMINATED},
        FLAGS | {"dones": OBS},
        {"masks": ~TERMINATED},
    ],
    ids=["two names", "flags that differ", "no flag", "a loose name"],
)
@pytest.mark.filterwarnings("ignore:The dataset has neither")
def test_following_a_refusal_s_remedy_imports_the_file(file, arrays):
    path = file({name: array for name, array in (STEPS | arrays).items() if array is not None})
    with pytest.raises(rb.SchemaError) as caught:
        load(path)
    assert steps(load(path, **remedy(caught.value)))[:2] == WITHOUT_FINAL_OBS[:2]


def test_names_maps_arrays_to_fields_and_the_rest_is_reported(file, caplog):
    arrays = {"pixels": OBS, "next_pixels": NEXT_OBS, "u": STEPS["actions"], "r": STEPS["rewards"]}
    arrays |= {"fell": TERMINATED, "over": ENDED, "obs": -OBS, "next_obs": -OBS, "c": OBS}
    names = {"obs/image": "pixels", "action": "u", "reward": "r", "cost": "c"}
    buffer = load(file(arrays), names=names | {"terminated": "fell", "done": "over"})
    assert steps(buffer, "/image") == WHOLE
    assert field(buffer, "cost") == OBS.tolist()
    assert re.search(r"Skipped: (obs, next_obs|next_obs, obs)\.", caplog.text)


def test_skip_leaves_out_a_part_with_its_successor(file, caplog):
    parts = {"obs/a": OBS, "obs/b": OBS, "next_obs/a": NEXT_OBS, "next_obs/b": NEXT_OBS}
    path = file(parts | FLAGS | {"rewards": OBS, "note": OBS})
    schema = load(path, skip=["obs/b", "action", "reward", "note"]).spec.schema
    assert set(schema) == {"obs", "next_obs", "terminated", "truncated"}
    assert list(schema["obs"]) == list(schema["next_obs"]) == ["a"]
    assert not caplog.text


@pytest.mark.parametrize("options", [{"skip": ["typo"]}, {"names": {"obs": "typo"}}])
def test_an_option_that_names_nothing_is_refused(file, options):
    with pytest.raises(rb.SchemaError, match=r'"typo".*which it lacks. It holds: .*actions'):
        load(file(STEPS | FLAGS), **options)


def test_episodes_may_be_numbered_in_place_of_flags(file):
    path = file(STEPS | {"next_obs": OBS + 1, "run": NUMBERS})
    options = {"names": {"episode": "run"}}
    assert field(load(path, **options), "truncated") == ENDED.tolist()
    assert pairs(path, **options) == [[0, 1], [10, 11], [11, 12], [20, 21]]


def test_text_and_bytes_stay_what_they_are(file, request):
    texts, blobs = [f"{n} é" for n in OBS], [b"\xff%d" % n for n in OBS]
    is_hdf5 = "h5" in request.node.name
    obs = np.array(texts, h5py.string_dtype() if is_hdf5 else str)
    buffer = load(file(STEPS | FLAGS | {"obs": obs, "blob": np.array(blobs)}), extras="blob")
    assert field(buffer, "next_obs") == [f"{row[3]} é" for row in WITHOUT_FINAL_OBS]
    assert field(buffer, "blob") == blobs[:4] + blobs[5:]


@pytest.mark.parametrize(
    ("last", "cause"), [([None], "missing"), (None, "missing"), ([1, 2], "action")]
)
def test_a_bad_value_in_the_last_row_stores_nothing(tmp_path, monkeypatch, last, cause):
    monkeypatch.setattr(_flat, "PIECE_BYTES", 1)
    path = save(tmp_path / "d.parquet", STEPS | FLAGS | {"actions": [[1]] * 6 + [last]})
    buffer = rb.Buffer(rb.Spec(9))
    with pytest.raises(rb.SchemaError, match=f"{cause}.*Nothing was stored"):
        load(path, buffer)
    assert len(buffer) == 0 and buffer.spec.schema is None


def test_an_hdf5_file_cannot_name_another_to_be_read(tmp_path):
    other = save(tmp_path / "private.h5", {"actions": np.zeros(2)})
    demo = {"obs": np.zeros(3), "actions": np.zeros(2)}
    arrays = {f"data/demo_{n}/{name}": values for n in (0, 1) for name, values in demo.items()}
    arrays["data/demo_1/actions"] = h5py.ExternalLink(str(other), "actions")
    with pytest.raises(rb.SchemaError, match='episode 1, "actions" is missing'):
        load(save(tmp_path / "d.h5", arrays))
