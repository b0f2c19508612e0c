"""Each tool's files give the steps that were taken."""

import base64
import json
import pickle

import lz4.frame
import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import raybuffer as rb
from raybuffer.integrations.offline import _flat
from tests.integrations.datasets import (
    ACTIONS,
    ENDED,
    NEXT_OBS,
    NUMBERS,
    OBS,
    REWARDS,
    STEPS,
    TERMINATED,
    TRUNCATED,
    WHOLE,
    WITHOUT_FINAL_OBS,
    episodes,
    field,
    load,
    pairs,
    save,
    steps,
)

PAIRS = [[0, 1], [10, 11], [11, 12], [20, 21]]


@pytest.fixture(autouse=True, params=[1, 2**20], ids=["by the step", "at once"])
def pieces(request, monkeypatch):
    monkeypatch.setattr(_flat, "PIECE_BYTES", request.param)


def test_d3rlpy_1_ends_episodes_at_episode_terminals(tmp_path):
    flags = {"terminals": np.float32(TERMINATED), "episode_terminals": np.float32(ENDED)}
    path = save(tmp_path / "d.h5", STEPS | flags | {"discrete_action": True, "version": "1.0"})
    assert steps(load(path)) == WITHOUT_FINAL_OBS


def d3rlpy_2(path, is_tuple=False, times=1):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
    for n, (seen, actions, rewards, terminated) in enumerate([*episodes()] * times):
        parts = {"_0": seen[:-1], "_1": -seen[:-1]} if is_tuple else {"": seen[:-1]}
        arrays |= {f"observations_{n}{part}": values for part, values in parts.items()}
        arrays |= {f"actions_{n}": actions, f"rewards_{n}": rewards[:, None]}
        arrays |= {f"terminated_{n}": terminated, "num_episodes": n + 1}
    return arrays if path is None else save(path, arrays)


def test_d3rlpy_2_gives_its_episodes_in_order(tmp_path):
    assert steps(load(d3rlpy_2(tmp_path / "d.h5", times=4))) == WITHOUT_FINAL_OBS * 4


def test_d3rlpy_2_s_tuples_nest(tmp_path):
    buffer = load(d3rlpy_2(tmp_path / "d.h5", is_tuple=True))
    assert steps(buffer, "/0") == WITHOUT_FINAL_OBS
    assert field(buffer, "obs/1") == [-row[0] for row in WITHOUT_FINAL_OBS]


def test_a_damaged_last_episode_is_named_and_nothing_is_stored(tmp_path):
    arrays, buffer = d3rlpy_2(None), rb.Buffer(rb.Spec(9))
    del arrays["rewards_2"]
    with pytest.raises(rb.SchemaError, match=r'episode 2, "rewards" is missing.*--skip rewards'):
        load(save(tmp_path / "d.h5", arrays), buffer)
    assert len(buffer) == 0
    assert len(load(tmp_path / "d.h5", buffer, skip="rewards")) == 6


def test_stable_baselines_episodes_terminate_unless_they_meet_the_time_limit(tmp_path):
    starts = {"episode_starts": np.r_[True, ENDED[:-1]], "episode_returns": np.zeros(3)}
    path = save(tmp_path / "expert.npz", STEPS | starts)
    with pytest.warns(UserWarning, match="taken to have terminated.*max_episode_steps"):
        assert field(load(path), "terminated") == ENDED.tolist()
    assert steps(load(path, max_episode_steps=3)) == WITHOUT_FINAL_OBS


def test_imitation_s_transitions_need_no_rewards(tmp_path):
    arrays = {"obs": OBS, "acts": ACTIONS, "next_obs": NEXT_OBS, "dones": TERMINATED}
    assert "reward" not in load(save(tmp_path / "demos.npz", arrays)).spec.schema
    path = save(tmp_path / "rews.npz", arrays | {"rews": REWARDS})
    assert field(load(path), "reward") == REWARDS.tolist()
    assert pairs(path) == PAIRS


def test_imitation_s_trajectories_are_split_at_their_indices(tmp_path):
    seen, _, _, terminal = zip(*episodes(), strict=True)
    arrays = {"obs": np.concatenate(seen), "acts": ACTIONS, "rews": REWARDS}
    arrays |= {"infos": np.array([{}] * 7), "terminal": terminal}
    assert steps(load(save(tmp_path / "t.npz", arrays | {"indices": [2, 5]}))) == WHOLE
    with pytest.raises(rb.SchemaError, match='"indices" must rise'):
        load(save(tmp_path / "t.npz", arrays | {"indices": [5, 2]}))


def test_robomimic_s_demos_end_only_at_their_last_step(tmp_path, caplog):
    arrays = {"mask/train": [b"demo_1"]}
    for n, (seen, actions, rewards, solved) in zip((1, 2, 10), episodes(), strict=True):
        demo = {"obs/arm": seen[:-1], "next_obs/arm": seen[1:], "actions": actions}
        demo |= {"rewards": rewards, "dones": np.full(len(actions), int(solved))}
        demo |= {"states": np.zeros((len(actions), n))}
        arrays |= {f"data/demo_{n}/{name}": values for name, values in demo.items()}
    path = save(tmp_path / "low_dim.hdf5", arrays)
    assert steps(load(path), "/arm") == WHOLE
    assert "Skipped: states, mask/train" in caplog.text and "goes on after them: 2" in caplog.text
    assert field(load(path, extras="dones"), "dones") == [1, 1, 0, 0, 0, 1, 1]


def dreamer(folder, flags, first_action=0):
    for n, (seen, actions, rewards, terminated) in zip((8, 9, 10), episodes(), strict=True):
        last = seen == seen[-1]
        marks = {"is_first": seen == seen[0], "is_last": last, "is_terminal": last & terminated}
        marks["discount"] = 1.0 - marks["is_terminal"]
        arrays = {"image": seen, "action": np.r_[first_action, actions], "log_score": seen}
        arrays |= {"reward": np.r_[0, rewards]} | {name: marks[name] for name in flags}
        save(folder / f"episode-{n}.npz", arrays)
    return folder


@pytest.mark.parametrize("flags", [("is_first", "is_last", "is_terminal"), ("discount",)])
def test_dreamer_s_action_and_reward_belong_to_the_observation_before(tmp_path, flags):
    buffer = load(dreamer(tmp_path, flags))
    assert steps(buffer, "/image") == WHOLE
    assert list(buffer.spec.schema["obs"]) == ["image"]
    assert steps(load(tmp_path / "episode-9.npz", names={"obs": "image"})) == WHOLE[2:5]


def test_a_first_action_that_is_not_zero_leaves_the_shift_to_the_caller(tmp_path):
    dreamer(tmp_path, ["is_terminal"], first_action=7)
    with pytest.raises(rb.SchemaError, match=r'layout="episodes".*layout="dreamer"'):
        load(tmp_path)
    assert steps(load(tmp_path, layout="dreamer"), "/image") == WHOLE
    unshifted = load(tmp_path, layout="episodes", names={"obs": "image"})
    assert field(unshifted, "action")[:3] == [7, 100, 101]


def test_any_other_folder_of_episodes_is_not_shifted(tmp_path):
    for n, (seen, action, reward, terminated) in enumerate(episodes()):
        arrays = {"obs": seen, "action": action, "reward": reward, "terminated": terminated}
        save(tmp_path / f"{n}.npz", arrays | {"discount": np.ones(len(action))} | {"truncated": 0})
    assert steps(load(tmp_path)) == WHOLE


@pytest.mark.parametrize("version", [2, 3])
def test_lerobot_s_tables_come_with_their_task_and_without_video(tmp_path, version, caplog):
    arrays = {"observation.state": OBS[:, None], "action": ACTIONS, "next.reward": REWARDS}
    arrays |= {"next.done": NUMBERS != 1, "episode_index": NUMBERS, "task_index": NUMBERS % 2}
    arrays["observation.images.top"] = np.array([{"bytes": b"PNG\0", "path": None}] * 7)
    (tmp_path / "meta").mkdir()
    features = {"observation.images.wrist": {"dtype": "video"}, "action": {"dtype": "int64"}}
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": features}))
    tasks = ["lift", "push é"]
    if version == 2:
        for n in range(3):
            episode = {name: values[n == NUMBERS] for name, values in arrays.items()}
            save(tmp_path / f"data/chunk-000/episode_{n:06}.parquet", episode)
        lines = (json.dumps({"task_index": n, "task": task}) for n, task in enumerate(tasks))
        (tmp_path / "meta/tasks.jsonl").write_text("\n".join(lines) + "\n")
    else:
        save(tmp_path / "data/chunk-000/file-000.parquet", arrays)
        pd.DataFrame({"task_index": [0, 1]}, index=tasks).to_parquet(
            tmp_path / "meta/tasks.parquet"
        )
    buffer = load(tmp_path)
    assert steps(buffer, "/state") == WITHOUT_FINAL_OBS
    assert field(buffer, "task") == ["lift", "lift", "push é", "push é", "lift", "lift"]
    assert field(buffer, "obs/images/top/bytes") == [b"PNG\0"] * 6
    assert "Video is left out: observation.images.wrist" in caplog.text
    every_step = load(tmp_path, skip=["next_obs", "observation.images.top"])
    assert np.ravel(field(every_step, "obs/state")).tolist() == OBS.tolist()


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


RLLIB = STEPS | {"new_obs": NEXT_OBS, "terminateds": TERMINATED, "truncateds": TRUNCATED}
RLLIB |= {"eps_id": np.array([f"id{n}" for n in NUMBERS])}


@pytest.mark.parametrize("protocol", [None, 3, 4, 5])
def test_rllib_s_columns_run_on_from_file_to_file(tmp_path, protocol):
    arrays = RLLIB | {"agent_id": np.array([None] * 7)}
    for name in ("obs", "new_obs") if protocol else ():
        arrays[name] = np.array([packed(np.float32([v]), protocol) for v in arrays[name]])
    for name, span in ("run-1/a_0", slice(3)), ("run-1/a_1", slice(3, 7)):
        save(tmp_path / f"{name}.parquet", {key: values[span] for key, values in arrays.items()})
    assert steps(load(tmp_path)) == WHOLE
    assert pairs(tmp_path) == PAIRS


@pytest.mark.parametrize("policy", [None, "default_policy"])
def test_rllib_s_sample_batches_are_laid_end_to_end(tmp_path, policy):
    batches = [{k: v[span].tolist() for k, v in RLLIB.items()} for span in (slice(3), slice(3, 7))]
    batches = [batch | {"obs": packed(np.array(batch["obs"]))} for batch in batches]
    if policy:
        batches = [{"count": 1, "policy_batches": {policy: batch}} for batch in batches]
    table = pa.Table.from_pylist([{"type": "SampleBatch"} | batch for batch in batches])
    path = save(tmp_path / "batches.parquet", table.to_pydict())
    assert steps(load(path)) == WHOLE
    assert pairs(path) == PAIRS


def test_rllib_s_episodes_are_read_without_their_lookback(tmp_path):
    def buffer(values):
        arrays = [np.array([value]) for value in (-1, *values)]
        data = [
            {b"nd": True, b"type": a.dtype.str, b"shape": (1,), b"data": a.tobytes()}
            for a in arrays
        ]
        return {"data": data, "lookback": 1}

    items = []
    for *arrays, terminated in episodes():
        state = dict(zip(("observations", "actions", "rewards"), map(buffer, arrays), strict=True))
        state |= {"is_terminated": terminated, "is_truncated": not terminated}
        items.append(msgspec.msgpack.encode(state))
    assert steps(load(save(tmp_path / "episodes.parquet", {"item": items}))) == WHOLE


def test_a_packed_column_is_never_unpickled(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    path = save(tmp_path / "d.parquet", RLLIB | {"actions": [packed(MakesAFile())] * 7})
    with pytest.raises(rb.SchemaError, match=r"output_compress_columns=\[\].*--skip actions"):
        load(path)
    assert len(load(path, skip=["actions"])) == 7
    assert not (tmp_path / "made").exists()
