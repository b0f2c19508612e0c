import tracemalloc

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import raybuffer as rb
from raybuffer.core.verbs import resolve
from raybuffer.integrations.offline import _flat, import_dataset, load_dataset
from tests.integrations.envs import NUMBER, contents, transitions

# Three episodes: one terminates, one meets a limit of three steps, and one is unfinished.
ROWS = [
    (0, 0, 0.5, 1, False, False),
    (1, 1, 1.5, 2, True, False),
    (10, 2, 2.5, 11, False, False),
    (11, 3, 3.5, 12, False, False),
    (12, 4, 4.5, 13, False, True),
    (20, 5, 5.5, 21, False, False),
    (21, 6, 6.5, 22, False, False),
]
WITHOUT_NEXT = [
    (0, 0, 0.5, 1, False, False),
    (1, 1, 1.5, 1, True, False),
    (10, 2, 2.5, 11, False, False),
    (11, 3, 3.5, 12, False, True),
    (20, 5, 5.5, 21, False, False),
]
NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
D4RL = {name: np.array(column) for name, column in zip(NAMES, zip(*ROWS, strict=True), strict=True)}
D4RL |= {name: np.float32(D4RL[name])[:, None] for name in ("observations", "next_observations")}
PAIRS = [[0, 1], [10, 11], [11, 12], [20, 21]]


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.fixture(params=["hdf5", "npz"])
def file(request, tmp_path, monkeypatch):
    """Writes D4RL with some changes; None removes an array. It is read two rows at a time."""
    monkeypatch.setattr(_flat, "PIECE_BYTES", 60)

    def write(**changes):
        path = tmp_path / f"data.{request.param}"
        arrays = {name: array for name, array in (D4RL | changes).items() if array is not None}
        save_hdf5(path, arrays) if request.param == "hdf5" else np.savez_compressed(path, **arrays)
        return path

    return write


def load(source, buffer=None, **options):
    return load_dataset(source, buffer, progress=False, **options)


def pairs(buffer):
    (batch,) = map(resolve, buffer.epochs(100))
    return batch["obs"].squeeze(-1).tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {name: D4RL[name][:, None] for name in ("rewards", "terminals", "timeouts")},
        {name: np.float32(D4RL[name]) for name in ("terminals", "timeouts")},
        {"infos/qpos": np.zeros((3, 2)), "metadata/algorithm": b"SAC"},
        {"observations": D4RL["observations"].astype(">f4")},
        {"terminals": None, "dones": D4RL["terminals"] | D4RL["timeouts"]},
        {"timeouts": None, "dones": D4RL["terminals"] | D4RL["timeouts"]},
        {"observations": None, "obs": D4RL["observations"]},
    ],
    ids=["plain", "columns", "floats", "groups", "big-endian", "dones", "both", "obs"],
)
def test_ordinary_differences_give_the_same_rows(file, changes):
    buffer = load(file(**changes))
    assert transitions(buffer) == ROWS
    assert buffer.spec.capacity == 7
    assert [buffer.spec.schema[name].shape for name in ("obs", "reward")] == [(1,), ()]


def test_episode_ends_are_kept_in_a_given_buffer(file, make):
    buffer = make(rb.Spec(20, view=rb.Window(2)))
    assert load(file(), buffer) is buffer
    load(file(), buffer)
    assert pairs(buffer) == PAIRS * 2


@pytest.mark.parametrize("piece_bytes", [1, 2**20])
def test_without_timeouts_a_jump_in_the_observations_ends_a_trajectory(file, piece_bytes):
    _flat.PIECE_BYTES = piece_bytes
    buffer = load(file(timeouts=None), rb.Spec(7, view=rb.Window(2)))
    assert pairs(buffer) == PAIRS
    assert transitions(buffer) == [(*row[:5], False) for row in ROWS]


@pytest.mark.parametrize("piece_bytes", [1, 60, 2**20])
def test_without_next_observations_none_is_taken_from_another_episode(file, piece_bytes):
    _flat.PIECE_BYTES = piece_bytes
    assert transitions(load(file(next_observations=None))) == WITHOUT_NEXT


def test_without_either_it_warns_unless_given_the_time_limit(file):
    path = file(next_observations=None, timeouts=None)
    with pytest.warns(UserWarning, match="max_episode_steps"):
        load(path)
    assert transitions(load(path, max_episode_steps=3)) == WITHOUT_NEXT


def test_one_episode_may_carry_its_final_observation(file):
    changes = {name: array[:2] for name, array in D4RL.items()}
    changes |= {"observations": np.float32([[0], [1], [2]]), "next_observations": None}
    assert transitions(load(file(**changes))) == ROWS[:2]


def test_groups_of_observations_nest_and_extras_are_kept(file):
    images = np.asfortranarray(np.arange(28, dtype=np.uint8).reshape(7, 2, 2))
    groups = {"observations/image": images, "infos/goal": np.arange(7)}
    path = file(observations=None, next_observations=None, **groups)
    data = contents(load(path, extras=["infos"]))
    assert data["next_obs", "image"].tolist() == images[[1, 1, 3, 4, 6]].tolist()
    assert data["infos", "goal"].tolist() == [0, 1, 2, 3, 5]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"obs": D4RL["observations"]}, 'both "observations" and "obs"'),
        ({"actions": None}, "none of actions"),
        ({"terminals": None, "timeouts": None}, "no terminals, timeouts or dones"),
        ({"actions": np.zeros(6)}, '"actions" has 6 rows, but "rewards" has 7'),
        ({"terminals": np.r_[np.zeros(6), 0.5]}, "only 0 and 1, but holds 0.5"),
        ({"rewards": np.zeros((7, 2))}, '"rewards" must hold one value a row'),
        ({"rewards": np.float32(1)}, '"rewards" is one value'),
        ({"rewards": np.array([b"good"] * 7)}, '"rewards" holds .* not numbers'),
        ({"next_observations": np.zeros((7, 2))}, "differ in shape"),
        ({"observations": np.zeros((8, 1)), "next_observations": None}, "one more observation"),
        ({name: array[:0] for name, array in D4RL.items()}, "no steps"),
    ],
)
def test_an_ambiguous_file_is_refused_by_its_cause_and_stores_nothing(file, changes, cause):
    buffer = rb.Buffer(rb.Spec(10))
    with pytest.raises(rb.SchemaError, match=f"data.*{cause}.*Nothing was stored"):
        load(file(**changes), buffer)
    assert len(buffer) == 0


def test_a_file_cut_short_leaves_no_checkpoint(file, tmp_path):
    path = file()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(rb.SchemaError, match="cannot be read"):
        import_dataset(path, tmp_path / "out", progress=False)
    assert list(tmp_path.iterdir()) == [path]


def test_object_arrays_are_never_unpickled(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    objects = np.array([MakesAFile()] * 7)
    np.savez(tmp_path / "unused.npz", **D4RL, infos=objects)
    np.savez(tmp_path / "needed.npz", **D4RL | {"actions": objects})
    assert transitions(load(tmp_path / "unused.npz")) == ROWS
    with pytest.raises(rb.SchemaError, match="holds object values"):
        load(tmp_path / "needed.npz")
    assert not (tmp_path / "made").exists()


def test_a_buffer_too_small_is_refused_before_any_row_is_lost(file):
    with pytest.raises(rb.ConfigError, match="7 rows, but the buffer's capacity is 6"):
        load(file(), rb.Spec(6))


def test_what_is_no_dataset_is_refused(tmp_path, datasets):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(rb.SchemaError, match="neither an HDF5 nor"):
        load(tmp_path / "notes.txt")
    for source in (tmp_path, tmp_path / "absent.npz", "test/absent-v0"):
        with pytest.raises(rb.ConfigError, match="neither a file nor a Minari dataset"):
            load(source)


def test_an_import_writes_a_checkpoint_and_shows_its_progress(file, tmp_path, capsys):
    assert import_dataset(file(timeouts=None), tmp_path / "out") == 7
    assert "7/7" in capsys.readouterr().err
    assert pairs(rb.Buffer.load(tmp_path / "out", view=rb.Window(2))) == PAIRS


def test_a_large_file_is_never_held_whole(file):
    _flat.PIECE_BYTES = 2**18
    steps = 2000
    images = np.zeros((steps, 10_000), np.uint8)
    changes = {name: np.zeros(steps) for name in NAMES}
    path = file(**changes | {"observations": images, "next_observations": None})
    buffer = load(path, rb.Spec(2 * steps))  # so that the buffer's own memory is not counted
    tracemalloc.start()
    try:
        load(path, buffer)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(buffer) == 2 * (steps - 1)
    assert peak < images.nbytes / 4


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def minari_dataset(data_format="hdf5", space=NUMBER, observe=lambda seen: seen, inform=None):
    episodes = []
    for rows in ROWS[:2], ROWS[2:5], ROWS[5:]:
        obs, actions, rewards, next_obs, terminated, truncated = map(list, zip(*rows, strict=True))
        seen = np.float32([*obs, next_obs[-1]])[:, None]
        episodes.append(
            EpisodeBuffer(
                observations=observe(seen),
                actions=actions,
                rewards=rewards,
                terminations=terminated,
                truncations=truncated,
                infos=inform(obs) if inform else {"twice": 2 * seen},
            )
        )
    with pytest.warns(UserWarning):  # of each piece of metadata that is left out
        return minari.create_dataset_from_buffers(
            "test/counter-v0",
            episodes,
            observation_space=space,
            action_space=spaces.Discrete(7),
            data_format=data_format,
        )


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_a_minari_dataset_loads_by_object_id_or_directory(datasets, data_format):
    dataset = minari_dataset(data_format)
    directory = datasets / "test/counter-v0"
    for source in dataset, "test/counter-v0", directory, directory / "data":
        buffer = load(source, rb.Spec(7, view=rb.Window(2)))
        assert transitions(buffer) == ROWS
        assert pairs(buffer) == PAIRS
    twice = contents(load(dataset, extras="infos/twice"))["infos", "twice"]
    assert twice.flatten().tolist() == [2 * row[3] for row in ROWS]  # as each step returned it


def test_minari_s_nested_spaces_and_jpeg_images_are_decoded(datasets):
    image = spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def observe(seen):
        grey = np.broadcast_to(np.uint8(10 * seen)[..., None, None], (len(seen), *image.shape))
        return {"image": grey, "pair": (seen, 2 * seen)}

    space = spaces.Dict(image=image, pair=spaces.Tuple([NUMBER, NUMBER]))
    minari_dataset(space=space, observe=observe)
    after = contents(load(datasets / "test/counter-v0/data/main_data.hdf5"))["next_obs"]
    assert after["pair", "1"].flatten().tolist() == [2 * row[3] for row in ROWS]
    assert after["image"][:, 0, 0, 0].tolist() == pytest.approx([10 * r[3] for r in ROWS], abs=1)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_s_missions_and_infos_stay_text(datasets, data_format):
    minari_dataset(
        data_format,
        spaces.Dict(mission=spaces.Text(20)),
        lambda seen: {"mission": [f"go to {int(n)} é" for n in seen[:, 0]]},
        lambda obs: {"said": ["reset", *map(str, obs)]},
    )
    buffer = load("test/counter-v0", extras=["infos"])
    rows = buffer.get(buffer.ids())
    assert rows["obs/mission"] == [f"go to {row[0]} é" for row in ROWS]
    assert rows["next_obs/mission"] == [f"go to {row[3]} é" for row in ROWS]
    assert rows["infos/said"] == [str(row[0]) for row in ROWS]


def test_a_minari_file_cannot_have_its_environment_made(datasets):
    minari_dataset()
    metadata = datasets / "test/counter-v0/data/metadata.json"
    metadata.write_text(metadata.read_text().replace('"observation_space"', '"other"'))
    with pytest.raises(rb.SchemaError, match="no observation_space"):
        load("test/counter-v0")


def test_a_minari_dataset_with_fewer_steps_than_it_claims_is_reported(datasets):
    minari_dataset()
    metadata = datasets / "test/counter-v0/data/metadata.json"
    metadata.write_text(metadata.read_text().replace('"total_steps": 7', '"total_steps": 9'))
    with pytest.raises(rb.SchemaError, match=r"has 9 steps.*7 rows were read"):
        load("test/counter-v0")


def test_an_occupied_directory_is_refused_before_the_dataset_is_read(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(rb.CheckpointError, match="something other than a checkpoint"):
        import_dataset(tmp_path / "absent.npz", tmp_path)
