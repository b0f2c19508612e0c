"""Files that resemble another layout's, and folders that hold more than their episodes."""

import numpy as np
import pytest

import raybuffer as rb
from raybuffer.integrations.offline import _flat, export_dataset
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
    episodes,
    field,
    load,
    save,
    steps,
)

FLAT = STEPS | {"next_obs": NEXT_OBS, "terminals": TERMINATED, "timeouts": TRUNCATED}
FRAMES = OBS % 10


@pytest.fixture(autouse=True, params=[1, 2**20], ids=["by the step", "at once"])
def pieces(request, monkeypatch):
    monkeypatch.setattr(_flat, "PIECE_BYTES", request.param)


def dreamer(folder, flag="is_terminal"):
    for n, (seen, actions, rewards, terminated) in enumerate(episodes()):
        arrays = {"obs": seen, "action": np.r_[0, actions], "reward": np.r_[0, rewards]}
        save(folder / f"ep{n}.npz", arrays | {flag: (seen == seen[-1]) & terminated})
    return folder


@pytest.mark.parametrize("first_reward", [0, 1])
def test_a_first_action_of_zero_does_not_make_a_file_dreamers(tmp_path, first_reward):
    arrays = {"obs": OBS, "action": OBS, "reward": OBS + first_reward, "is_terminal": ENDED}
    path = save(tmp_path / "d.npz", arrays)
    with pytest.raises(rb.SchemaError, match='"reward" is not' if first_reward else "end flag"):
        load(path)
    buffer = load(path, layout="episodes")
    assert field(buffer, "action") == field(buffer, "obs") == OBS.tolist()


def test_a_file_with_next_observations_is_not_dreamers(tmp_path):
    arrays = {"obs": OBS, "next_obs": NEXT_OBS, "action": OBS, "reward": OBS, "is_terminal": ENDED}
    assert field(load(save(tmp_path / "d.npz", arrays)), "action") == OBS.tolist()


def test_moving_actions_on_a_guess_is_logged(tmp_path, caplog):
    assert steps(load(dreamer(tmp_path), layout="dreamer")) == WHOLE
    assert not caplog.text
    assert steps(load(tmp_path)) == WHOLE
    assert "read as Dreamer's" in caplog.text


def test_dreamers_steps_under_other_flags_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="--layout dreamer"):
        load(dreamer(tmp_path, "done"))
    assert steps(load(tmp_path, layout="dreamer")) == WHOLE
    load(tmp_path, layout="episodes")


@pytest.mark.parametrize("name", ["0stats.npz", "stats.npz"])
def test_a_file_without_steps_is_skipped(tmp_path, caplog, name):
    save(dreamer(tmp_path) / name, {"mean": np.zeros(2)})
    assert steps(load(tmp_path)) == WHOLE
    assert f"others' arrays: {name}." in caplog.text


def test_a_first_file_that_lacks_an_array_is_named(tmp_path):
    save(dreamer(tmp_path) / "a.npz", {"obs": np.zeros(2)})
    with pytest.raises(rb.SchemaError, match=r'in a\.npz, "reward" is missing'):
        load(tmp_path)


def test_a_metadata_file_does_not_make_a_folder_minaris(tmp_path):
    (dreamer(tmp_path) / "metadata.json").write_text('{"env": "walker"}')
    assert steps(load(tmp_path)) == WHOLE


def test_links_give_no_episode_twice(tmp_path):
    folder = tmp_path / "data"
    dreamer(folder / "run")
    (folder / "latest").symlink_to("run")
    (folder / "up").symlink_to("..")
    (folder / "best.npz").symlink_to("run/ep0.npz")
    for name, store in (("ep1.npz", tmp_path), ("ep2.npz", folder / ".objects")):
        store.mkdir(exist_ok=True)
        (folder / "run" / name).symlink_to((folder / "run" / name).rename(store / name))
    assert steps(load(folder)) == WHOLE


def test_an_export_among_the_episodes_is_refused(tmp_path):
    export_dataset(load(dreamer(tmp_path)), tmp_path / "out.npz", progress=False)
    with pytest.raises(rb.SchemaError, match=r"out\.npz was exported"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "more"),
    [
        (".npz", {"episode_index": NUMBERS, "frame_index": FRAMES}),
        (".parquet", {"episode_index": NUMBERS, "frame_index": FRAMES}),
        (".parquet", {"type": ["expert"] * len(OBS)}),
        (".parquet", {"item": OBS}),
        (".npz", {"acts": -OBS, "rews": -OBS, "new_obs": -OBS}),
        (".npz", {"timeout": 1000}),
    ],
)
def test_further_arrays_leave_a_flat_file_flat(tmp_path, suffix, more):
    assert steps(load(save(tmp_path / f"d{suffix}", FLAT | more))) == WHOLE


def test_lerobot_needs_no_frame_index_but_refuses_one_out_of_order(tmp_path):
    arrays = {"observation.state": OBS, "action": OBS + 100, "next.reward": OBS + 0.5}
    arrays |= {"next.done": TERMINATED, "episode_index": NUMBERS}
    assert steps(load(save(tmp_path / "a.parquet", arrays)), "/state") == WITHOUT_FINAL_OBS
    path = save(tmp_path / "b.parquet", arrays | {"frame_index": FRAMES[[0, 1, 2, 4, 3, 5, 6]]})
    with pytest.raises(rb.SchemaError, match=r"does not rise.*--skip frame_index"):
        load(path)
    assert steps(load(path, skip=["frame_index"]), "/state") == WITHOUT_FINAL_OBS


def test_flags_under_next_are_warned_of_beside_the_previous_steps(tmp_path):
    flags = {"terminated": TERMINATED, "truncated": TRUNCATED}
    arrays = {f"next/{name}": flag for name, flag in flags.items()}
    path = save(tmp_path / "d.h5", STEPS | arrays | dict.fromkeys(flags, ENDED & False))
    with pytest.warns(UserWarning, match=r"--map (\w+)=next/\1"):
        load(path)
    assert steps(load(path, names={name: f"next/{name}" for name in flags})) == WITHOUT_FINAL_OBS


@pytest.mark.parametrize("name", ["episode", "traj_id"])
def test_unused_episode_numbers_are_warned_of(tmp_path, name):
    path = save(tmp_path / "d.npz", STEPS | {"done": TERMINATED, name: NUMBERS})
    with pytest.warns(UserWarning, match=f"--map episode={name}"):
        load(path)
    assert field(load(path, names={"episode": name}), "obs") == [0, 1, 10, 11, 20, 21]


def test_offsets_are_not_offered_as_a_flag(tmp_path):
    with pytest.raises(rb.SchemaError, match="save it as one flag a step") as error:
        load(save(tmp_path / "d.npz", STEPS | {"episode_starts": [0, 2, 5]}))
    assert "=episode_starts" not in str(error.value)


def test_a_lone_flag_points_to_the_layout_that_reads_it(tmp_path):
    seen, actions, rewards, _ = next(episodes())
    arrays = {"obs": seen, "acts": actions, "rews": rewards, "terminal": True}
    path = save(tmp_path / "d.npz", arrays)
    with pytest.raises(rb.SchemaError, match="--layout episodes"):
        load(path)
    assert steps(load(path, layout="episodes")) == WHOLE[:2]
