"""What is written through the TorchRL adapter comes back as it does from TorchRL's own buffer."""

import multiprocessing
import pickle
import random
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

import raybuffer as rb
from raybuffer.core.field import ROLES, flatten, label
from raybuffer.core.verbs import resolve
from tests.tensordicts import Group, Tensor, described, entries, examples, made, tensors

pytest.importorskip("torchrl")

from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from raybuffer.integrations.torchrl import ReplayBuffer, schema_for

multiprocessing.set_start_method(None, force=True)  # TorchRL's import set it for every test

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")

flags = st.builds(Tensor, st.sampled_from([(1,), (1,), (), (2, 1)]), st.just("bool")) | tensors
outcomes = st.fixed_dictionaries({}, optional=dict.fromkeys(ROLES, flags) | {"reward": tensors})
bookkeeping = st.fixed_dictionaries(
    {},
    optional={
        "index": st.just(Tensor((), "int64")),
        "td_error": st.just(Tensor((1,), "float32")),
        "steps_to_next_obs": st.just(Tensor((), "int64")),
        "collector": st.just(Group((), {"traj_ids": Tensor((), "int64")})),
    },
)


@st.composite
def forms(draw):
    """An observation, which also comes under "next", and other entries on either side."""
    observation = draw(st.just({"observation": Tensor((2,), "float32")}) | entries())
    after = draw(st.none() | entries(1))
    root = observation | draw(entries(1)) | draw(outcomes) | draw(bookkeeping)
    root["action"] = draw(tensors)
    if after is not None:
        root["next"] = Group((), observation | after | draw(outcomes))
    return Group((), root)


def steps(count, **more):
    """Steps of one episode, as an environment of TorchRL's gives them."""
    seen, never = torch.arange(count + 1.0)[:, None], torch.zeros(count, 1, dtype=torch.bool)
    ends = {role: never.clone() for role in ROLES}
    after = {"observation": seen[1:], "reward": torch.ones(count, 1), **ends}
    data = {"observation": seen[:-1], "action": torch.arange(count), "next": after, **ends}
    return TensorDict(data, [count]).clone().update(more)


def rows_of(sample, ids):
    """Which of the written rows each sample is."""
    return torch.tensor([ids.tolist().index(i) for i in sample.pop("index").tolist()])


def assert_gives_back(replay, written):
    ids = replay.extend(written)
    sample = replay.sample(12)
    rows = rows_of(sample, ids)
    assert described(sample) == described(written[rows])


def field_names(replay):
    return [label(key) for key in flatten(replay.buffer.spec.schema)]


@pytest.mark.parametrize(("holder", "count"), [("buffer", 60), ("handle", 8)])
def test_random_steps_come_back_as_from_the_library_s_own_buffer(request, holder, count):
    pooled = request.getfixturevalue("pooled") if holder == "handle" else None

    @examples(count)
    @given(forms(), st.integers(0, 2**32), st.booleans())
    def compare(form, seed, is_declared):
        rng = random.Random(seed)
        first, second = made(form, (3,), rng), made(form, (2,), rng)
        # So that the flags of the first write show that they need fields of their own.
        for key in [*ROLES, *(("next", role) for role in ROLES)]:
            if torch.is_tensor(flag := first.get(key, None)) and flag.dtype == torch.bool:
                flag[0] = key in ROLES or key == ("next", "terminated")
                flag[1] = key == ("next", "truncated")
                flag[2] = key == ("next", "done")
        spec = rb.Spec(8, schema_for(first) if is_declared else None, seed=0)
        ours = ReplayBuffer(pooled(spec, reuse=True) if pooled else spec)
        theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
        ids = torch.cat([ours.extend(first), ours.add(second[0]), ours.extend(second[1:])])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a priority that its sampler has no use for
            theirs.extend(first.clone())
            theirs.extend(second.clone())

        sample = pickle.loads(pickle.dumps(ours)).sample(6)
        assert (sample["index"].dtype, sample["index"].shape) == (torch.int64, (6,))
        expected = theirs[rows_of(sample, ids)].exclude("index")
        assert described(sample) == described(expected)

    compare()


def test_an_instruction_is_a_text_field_beside_the_usual_ones(make):
    replay, written = ReplayBuffer(make(rb.Spec(8))), steps(2, task="lift the cup")
    written["next"].set("task", NonTensorStack(NonTensorData("lift"), NonTensorData("drop")))
    assert_gives_back(replay, written)
    rows = resolve(replay.buffer.get(resolve(replay.buffer.ids())))
    assert (rows["task"], rows["next/task"]) == (["lift the cup"] * 2, ["lift", "drop"])
    assert (rows["obs"].tolist(), rows["reward"].tolist()) == ([[0], [1]], [1, 1])


def test_the_usual_entries_need_only_the_fields_that_other_writers_give():
    replay = ReplayBuffer()
    assert_gives_back(replay, steps(3))
    assert field_names(replay) == ["obs", "action", "next_obs", "reward", "terminated", "truncated"]


def test_text_follows_n_steps_and_fills_windows():
    said = NonTensorStack(*map(NonTensorData, "abcd"))
    written = steps(3, said=said[:-1], next={"said": said[1:]}, info=NonTensorData({"n": 1}, [3]))
    jumps = ReplayBuffer(rb.Spec(8, view=rb.NStep(3, 1.0)))
    jumps.extend(written)
    sample = jumps.sample(1)
    assert (list(sample["said"]), list(sample["next", "said"])) == (["a"], ["d"])

    written["next", "done"][-1] = written["next", "terminated"][-1] = True
    windows = ReplayBuffer(rb.Spec(8, view=rb.Window(2, pad=True), seed=0))
    windows.extend(written)
    sample = windows.sample(50)
    found = dict(zip(map(tuple, sample["said"]), map(list, sample["info"]), strict=True))
    whole = [{"n": 1}] * 2
    assert found == {("a", "b"): whole, ("b", "c"): whole, ("c", ""): [{"n": 1}, None]}


@pytest.mark.parametrize(
    "value",
    [object(), (1, 2), {1: 2}, [b"x"], torch.float32],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_not_come_back_the_same_is_refused_with_a_remedy(value):
    replay, written = ReplayBuffer(), steps(2, next={"odd": NonTensorData(value, [2])})
    with pytest.raises(rb.SchemaError, match=r'"next/odd".*exclude'):
        replay.extend(written)
    assert replay.buffer.spec.schema is None
    assert_gives_back(replay, written.exclude(("next", "odd")))


def test_a_later_value_of_another_type_is_refused():
    replay = ReplayBuffer()
    replay.extend(steps(2, task="lift"))
    with pytest.raises(rb.SchemaError, match=r'"task".*NoneType'):
        replay.extend(steps(2, task=NonTensorData(None, [2])))
    assert len(replay) == 2


@pytest.mark.parametrize("other", [{"arm": torch.ones(2, 3)}, {}], ids=["shape", "absent"])
def test_agents_that_differ_are_refused_rather_than_cut_to_what_they_share(other):
    members = TensorDict({"arm": torch.ones(2, 1)}, [2]), TensorDict(other, [2])
    written = steps(2).set("agents", LazyStackedTensorDict(*members, stack_dim=1))
    with pytest.raises(rb.SchemaError, match=r'"agents/arm".*Pad it'):
        ReplayBuffer().extend(written)


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"task": "lift"}, "task"),
        ({"done": torch.ones(2, 1, dtype=torch.bool)}, "done"),
        ({"next": {"done": torch.ones(2, 1, dtype=torch.bool)}}, "next/truncated"),
        ({"next": {"reward": torch.ones(2)}}, "next/reward"),
        ({"agents": TensorDict({}, [2, 3])}, "agents"),
    ],
)
def test_what_a_schema_has_no_place_for_is_warned_of_with_a_remedy(more, name):
    replay, written = ReplayBuffer(), steps(2, **more)
    replay.extend(steps(2))
    with pytest.warns(UserWarning, match=f'"{name}".*schema_for'):
        replay.extend(written)
    assert len(replay) == 4
    assert_gives_back(ReplayBuffer(rb.Spec(8, schema_for(written))), written)


def test_a_write_of_no_steps_decides_nothing():
    replay = ReplayBuffer()
    assert replay.extend(steps(0)).tolist() == []
    assert_gives_back(replay, steps(2, task="lift"))


def test_a_priority_may_come_with_only_some_writes():
    replay = ReplayBuffer(rb.Spec(8, sampler=rb.Prioritized(), seed=0))
    replay.extend(steps(1, td_error=torch.tensor([2.0])))
    replay.extend(steps(1))
    assert set(replay.sample(50)["td_error"].tolist()) == {2, 0}


def test_steps_that_already_cover_several_are_warned_of_under_n_step():
    replay = ReplayBuffer(rb.Spec(8, view=rb.NStep(2, 0.5)))
    with pytest.warns(UserWarning, match="MultiStep"):
        replay.extend(steps(3, steps_to_next_obs=torch.full((3,), 2)))


def test_every_field_of_another_writer_is_in_a_sample():
    schema = {
        "obs": {"action": rb.Field((), "int64"), "words": rb.Field((None,), "int64")},
        "action": rb.Field((), "int64"),
        "mission": rb.Field((), "str"),
        "done": rb.Field((), "bool"),
    }
    buffer = rb.Buffer(rb.Spec(8, schema))
    row = {"obs": {"action": [1], "words": [[5, 6]]}, "action": [2], "mission": ["go"]}
    buffer.store(row | {"done": [True]})
    sample = ReplayBuffer(buffer).sample(1)[0]
    assert (sample["obs", "action"], sample["action"], sample["mission"]) == (1, 2, "go")
    assert (sample["words"].tolist(), sample["next", "done"].tolist()) == ([5, 6], [True])


def test_a_buffer_with_the_released_fields_is_read_and_written_as_before():
    """The release kept no text, and no group's batch size."""
    pair, flag = {"agents": {"observation": torch.ones(1, 2, 3)}}, torch.tensor([False])
    after = {"agents": pair["agents"] | {"reward": torch.ones(1, 2, 1)}}
    replay = ReplayBuffer(rb.Spec(8, seed=0))
    replay.buffer.store({"obs": pair, "next_obs": after, "terminated": flag, "truncated": flag})
    written = replay.sample(1).exclude("index")
    assert written["next", "agents", "reward"].shape == (1, 2, 1)
    assert_gives_back(ReplayBuffer(rb.Spec(8, replay.buffer.spec.schema)), written)

    written["agents"].batch_size, written["task"] = (1, 2), "lift"
    with pytest.warns(UserWarning, match='"task"'), pytest.warns(UserWarning, match='"agents"'):
        replay.extend(written)
    assert len(replay) == 2


def test_other_writers_may_share_a_buffer_whose_steps_lacked_flags():
    observation = torch.zeros(2, 3)
    after = {"observation": observation + 1, "reward": torch.ones(2, 1)}
    after["done"] = after["terminated"] = torch.zeros(2, 1, dtype=torch.bool)
    replay = ReplayBuffer()
    replay.extend(TensorDict({"observation": observation, "next": after}, [2]))
    assert "_tensordict" in replay.buffer.spec.schema
    flags = {"terminated": [False], "truncated": [False]}
    replay.buffer.store({"obs": [[5.0] * 3], "next_obs": [[6.0] * 3], "reward": [1.0], **flags})
    assert set(replay.sample(64)["observation"][:, 0].tolist()) == {0, 5}
