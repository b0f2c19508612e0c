import dataclasses
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import raybuffer as rb
from raybuffer.config import loading
from raybuffer.core.field import ROLES, Name
from raybuffer.core.views import VIEWS, View

CONFIGS = Path(__file__).parents[2] / "configs"
FULL = """\
name: replay
capacity: 1_000_000
seed: 7
max_bytes: 4GiB
schema:
  obs: &obs
    pixels: {shape: [4, 8, 8], dtype: uint8, frames: 4}
    arm: {shape: [17], dtype: float32}
  next_obs: *obs
  reward: {shape: [], dtype: float32}
  over: {shape: [], dtype: bool, role: terminated}
  notes: {shape: [null, 2], dtype: int16, pad: zero, compress: lz4}
view: {kind: nstep, n: 3, gamma: 0.99}
sampler: {kind: prioritized, alpha: 0.7, eps: 1e-3}
limit: {min_size: 10_000, samples_per_insert: 8, slack: 500}
storage: {kind: disk, directory: /scratch/rows}
placement: {shards: 2, gpus: 0.5, strategy: STRICT_SPREAD, resources: {ssd: 1}}
checkpoints: {directory: /data/saves, every_seconds: 60, keep: 3}
restore: /data/saves
"""
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        file = tmp_path / "replay.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return rb.load_config(file)

    return load


def test_every_key_reaches_its_argument(load):
    obs = {"pixels": rb.Field((4, 8, 8), "uint8", frames=4), "arm": rb.Field((17,), "float32")}
    schema = {
        "obs": obs,
        "next_obs": obs,
        "reward": rb.Field((), "float32"),
        "over": rb.Field((), "bool", role="terminated"),
        "notes": rb.Field((None, 2), "int16", pad="zero", compress="lz4"),
    }
    assert load(FULL) == rb.Config(
        rb.Spec(
            1_000_000,
            schema,
            rb.NStep(3, 0.99),
            rb.Prioritized(alpha=0.7, eps=1e-3),
            rb.Limit(10_000, 8, 500),
            rb.Disk("/scratch/rows"),
            seed=7,
            max_bytes=4 * 2**30,
        ),
        rb.Placement(shards=2, gpus=0.5, strategy="STRICT_SPREAD", resources={"ssd": 1}),
        "replay",
        rb.Checkpoints("/data/saves", 60, 3),
        "/data/saves",
    )


LATER = """\
capacity: 100
schema:
  at: {shape: [2], dtype: float32}
  goal: {shape: [2], dtype: float32}
  done: {shape: [], dtype: bool}
  latent: {shape: [8], dtype: float16, mutable: true}
  policy: {shape: [], dtype: int64, role: version}
limit: {max_lag: 0}
"""


@pytest.mark.parametrize(
    ("text", "view"),
    [
        ("episodes", rb.Episodes()),
        ("{kind: episodes, max_length: 1e3}", rb.Episodes(1000)),
        ("{kind: hindsight, achieved: at, goals: goal}", rb.Hindsight("at", ("goal",))),
        (
            "{kind: hindsight, achieved: [at], goals: [goal], share: 0.5, strategy: Final}",
            rb.Hindsight(("at",), ("goal",), 0.5, "final"),
        ),
    ],
)
def test_mutable_fields_versions_and_views_of_episodes_have_keys_too(load, text, view):
    schema = dict.fromkeys(["at", "goal"], rb.Field(2, "float32")) | {
        "done": rb.Field((), "bool"),
        "latent": rb.Field(8, "float16", mutable=True),
        "policy": rb.Field((), "int64", role="version"),
    }
    assert load(f"{LATER}view: {text}").spec == rb.Spec(
        100, schema, view, limit=rb.Limit(max_lag=0)
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("achieved: at, ", "", "line 9: view.achieved: is required."),
        ("goals: goal", "goals: gaol", 'line 9: view: Hindsight goals names "gaol"'),
        ("goals: goal", "goals: latent", 'line 9: view: goal "latent" is float16[8]'),
        ("goal}", "goal, share: 4}", "line 9: view.share: share must be"),
        (", role: version", "", "line 8: limit: max_lag needs each row's version"),
        ("int64", "float32", "line 7: schema.policy"),
        ("mutable: true", "mutable: maybe", "line 6: schema.latent.mutable: must be true or false"),
    ],
)
def test_a_mistake_in_those_is_named_with_its_line(load, old, new, message):
    text = LATER + "view: {kind: hindsight, achieved: at, goals: goal}"
    with pytest.raises(rb.ConfigError, match=re.escape(message)):
        load(text.replace(old, new, 1))


@dataclasses.dataclass(frozen=True)
class Wishes(View):
    goals: tuple[Name, ...]
    strategy: Literal["future", "final"] = "future"
    shares: tuple[float, float] = (0.5, 0.5)
    consumers: Mapping[str, Sequence[str] | None] | None = None


@dataclasses.dataclass(frozen=True)
class NewSpec(rb.Spec):
    max_lag: int | None = None
    spare_bytes: int = 0

    def __post_init__(self):
        super().__post_init__()
        if self.max_lag == 0:
            raise rb.ConfigError("max_lag must be at least 1.")


def test_a_new_argument_or_view_needs_only_its_annotation(load, monkeypatch, request):
    VIEWS.append(Wishes)
    request.addfinalizer(VIEWS.pop)
    monkeypatch.setattr(loading, "Spec", NewSpec)
    text = (
        "capacity: 5\nmax_lag: 1e3\nspare_bytes: 2KiB\nview:\n  kind: wishes\n  goals: goal\n"
        "  strategy: Final\n  shares: [0.2, 8e-1]\n  consumers: {score: tokens, train: ~}\n"
    )
    view = Wishes(("goal",), "final", (0.2, 0.8), {"score": ["tokens"], "train": None})
    assert load(text).spec == NewSpec(5, view=view, max_lag=1000, spare_bytes=2048)
    for old, new, message in [
        ("1e3", "0", "line 2: max_lag: max_lag must be at least 1."),
        ("max_lag", "goals", 'line 2: goals: is not a key here. It belongs under "view".'),
        ("goals: goal", "", "line 4: view.goals: is required."),
        ("Final", "finl", "line 7: view.strategy: 'finl' is not known. Did you mean \"final\"?"),
        ("tokens", "[[a]]", "line 9: view.consumers.score: must be text, not ['a']."),
    ]:
        with pytest.raises(rb.ConfigError, match=re.escape(message)):
            load(text.replace(old, new))


def test_a_capacity_is_enough_and_empty_keys_keep_their_defaults(load):
    assert load("capacity: 5\nview:\nseed: None\nlimit: {min_size: ~}") == rb.Config(rb.Spec(5))


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_a_shipped_config_loads_under_its_own_name(file):
    assert rb.load_config(file).name == file.stem


@pytest.mark.parametrize(
    "content",
    [
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n"),
        f"---\n{FULL}---\n",
        FULL.replace("kind: prioritized", "kind: Prioritized").replace("nstep", "N-Step"),
        FULL.replace("STRICT_SPREAD", "strict-spread"),
        *(
            FULL.replace("1_000_000", spelling)
            for spelling in ("1e6", "1.0E+6", "1000000.0", "'1000000'", "!!float 1e6", "01000000")
        ),
        *(
            FULL.replace("4GiB", size)
            for size in ("4 gib", "4096Mi", "4294967296", "4.294967296GB")
        ),
        FULL.replace("[17]", "17"),
        FULL.replace("[4, 8, 8]", '"(4, 8, 8)"').replace("null", "None"),
        FULL.replace("*obs", "{<<: *obs}"),
    ],
    ids=lambda _: "spelling",
)
def test_other_spellings_mean_the_same(load, content):
    assert load(content) == load(FULL)


def test_names_that_yaml_would_take_for_something_else_stay_text(load):
    config = load(
        "name: 007\ncapacity: 5\nschema:\n"
        "  on: &one {shape: [], dtype: int8}\n"
        "  1: {shape: *one, dtype: {dtype: bool, <<: *one}}\n"
    )
    assert config.name == "007"
    assert config.spec.schema == {
        "on": rb.Field((), "int8"),
        "1": {"shape": rb.Field((), "int8"), "dtype": rb.Field((), "bool")},
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("capacity", "capcity", 'line 2: capcity: is not a key here. Did you mean "capacity"?'),
        ("capacity: 1_000_000\n", "", "replay.yaml: capacity: is required."),
        ("seed: 7", "name: other", "line 3: name: repeats the key on line 1."),
        ("n: 3", "n: 3, n: 4", "line 13: view.n: repeats the key"),
        ("seed: 7", "min_size: 7", 'min_size: is not a key here. It belongs under "limit".'),
        ("keep: 3", "seed: 3", "checkpoints.seed: is not a key here. It belongs at the top"),
        (
            "prioritized",
            "prioritised",
            "sampler.kind: 'prioritised' is not known. Did you mean \"p",
        ),
        ("kind: nstep, ", "", "view.kind: is required. Use one of: rows, nstep, window, "),
        ("alpha", "alfa", 'line 14: sampler.alfa: is not a key here. Did you mean "alpha"?'),
        ("uint8", "unit8", "line 7: schema.obs.pixels.dtype: 'unit8' is not known. Did you mean"),
        ("0.99", "1.5", "line 13: view.gamma: gamma must be a finite number from 0 to 1"),
        ("0.99", ".nan", "view.gamma: must be a number"),
        ("0.99", "0,99", "view.99: is not a key here. Inside { }, a comma ends a value"),
        ("n: 3", "n:3", "view.n:3: is not a key here. YAML needs a space after the colon."),
        ("n: 3", "n: 2.5", "view.n: must be a whole number, not 2.5."),
        ("1_000_000", "1,000,000", "capacity: must be a number such as 0.5, 1_000_000 or 1e6"),
        ("1_000_000", "100.000", "capacity: 100.000 is ambiguous. Write 100_000 or 100."),
        ("1_000_000", "1e999", "capacity: 1e999 is too large."),
        ("1_000_000", "true", "capacity: must be a number"),
        ("1_000_000", "500", "line 15: limit: min_size is 10,000, but capacity 500"),
        ("4GiB", "4GiBs", "max_bytes: 'GiBs' is not known. Did you mean \"GiB\"?"),
        ("[17]", "[17, x]", "line 8: schema.obs.arm.shape: must be a number"),
        (
            "reward: {shape: [], dtype: float32}",
            "reward: float32",
            "schema.reward: must be a field",
        ),
        ("reward:", "rew:", 'line 13: view: NStep sums names "reward"'),
        ("shards: 2", "group: mine", "line 17: placement.group: is not a key here."),
        ("shards: 2", "replicas: 3", "line 17: placement.replicas: replicas is 3, but at most 2"),
        ("shards: 2", "replicas: true", "placement.replicas: must be a number"),
        ("STRICT_SPREAD", "strict-pack, replicas: 2", "placement.replicas: replicas=2 needs two"),
        ("seed: 7", "replicas: 2", 'replicas: is not a key here. It belongs under "placement".'),
        ("ssd: 1", "ssd: many", "placement.resources.ssd: must be a number"),
        ("{kind: disk, directory: /scratch/rows}", "disk", "storage.directory: is required."),
        ("kind: disk", "kind: cpu", "storage.directory: is not a key here. cpu takes no options."),
        ("name: replay", "name: [a]", "line 1: name: must be text, not ['a']."),
        ("  reward", "\treward", "line 10: cannot be read as YAML: found a tab"),
        ("seed: 7", "seed:\N{NO-BREAK SPACE}7", "line 3 has a no-break space"),
        ("seed: 7", "---", "line 4: a second document starts here"),
        ("7", "!!python/object/apply:os.getpid []", "line 3: seed: the tag"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_key(load, old, new, message):
    with pytest.raises(rb.ConfigError, match=r"replay\.yaml") as raised:
        load(FULL.replace(old, new, 1))
    assert message in str(raised.value)


def test_replicas_are_part_of_the_placement(load):
    assert load("capacity: 5\nplacement: {replicas: 2}").placement == rb.Placement(replicas=2)


def alias_bomb(level):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n}: &a{n} {level.format(', '.join([f'*a{n - 1}'] * 9))}\n" for n in range(1, 12)
    )


UNREADABLE = {
    "is empty": "# nothing\n",
    "must be a mapping": "- capacity\n",
    "not UTF-8": "name: café\n".encode("latin-1"),
    "out of range": 'name: "\\UFFFFFFFF"\n',
    "over 4 shards": "capacity: 3\nplacement: {shards: 4}",
    "limit of 256 KiB": "capacity: 5\n" + "#" * 300_000,
    "it nests deeper": "schema: " + "[" * 100_000,
    "aliases nest deeper": "schema: &loop {a: *loop}",
    "it holds more than": "schema: [" + "1," * 60_000 + "]",
    "aliases expand": alias_bomb("[{}]"),
    "limit of 50,000 values": alias_bomb("{{<<: [{}]}}"),
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_a_file_that_is_no_config_or_is_past_a_limit_is_refused(load, message):
    with pytest.raises(rb.ConfigError, match=message):
        load(UNREADABLE[message])


def test_a_path_that_is_no_file_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent.yaml"):
        with pytest.raises(rb.ConfigError, match="cannot be read"):
            rb.load_config(path)


def test_reading_a_config_loads_neither_ray_nor_torch():
    program = "import sys, raybuffer; raybuffer.load_config(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", program, CONFIGS / "dqn.yaml"]
    assert not {"ray", "torch"} & set(subprocess.check_output(command, text=True).split())


def test_importing_raybuffer_loads_no_pydantic():
    program = "import sys, raybuffer; print(*sys.modules)"
    assert "pydantic" not in subprocess.check_output([sys.executable, "-c", program], text=True)


fractions = st.floats(0, 1)
fields = st.builds(
    rb.Field,
    st.lists(st.none() | st.integers(0, 9), max_size=3),
    st.sampled_from(["bool", "uint8", "bfloat16", "float64"]),
    compress=st.sampled_from([None, "lz4"]),
)
# PyYAML leaves "<<" and "None" unquoted, which here mean a merge and nothing.
names = st.text(min_size=1, max_size=8).filter(lambda name: name not in ("<<", "None"))
schemas = st.dictionaries(
    names.filter(lambda name: name not in ROLES),  # not every field can be an end flag
    fields | st.dictionaries(names, fields, min_size=1, max_size=2),
    min_size=1,
    max_size=3,
)
specs = st.builds(
    rb.Spec,
    capacity=st.integers(100, 2**40),
    schema=st.none() | schemas,
    view=st.just(rb.Rows()) | st.builds(rb.Window, st.integers(1, 9), st.booleans(), st.booleans()),
    sampler=st.builds(rb.Prioritized, fractions, fractions, fractions)
    | st.builds(rb.Uniform, st.booleans()),
    limit=st.builds(rb.Limit, st.integers(0, 50), st.none() | st.floats(1e-9, 1e9)),
    storage=st.just("cpu") | st.builds(rb.Disk, names.filter(str.isprintable)),
    seed=st.none() | st.integers(0, 2**64 - 1),
)


def as_data(value):
    if isinstance(value, dict):
        return {key: as_data(each) for key, each in value.items()}
    if isinstance(value, rb.Field):
        return vars(value) | {"shape": list(value.shape), "dtype": value.dtype.name}
    if isinstance(value, rb.Spec | rb.Limit):
        return as_data(vars(value))
    if dataclasses.is_dataclass(value):
        return {"kind": type(value).__name__} | vars(value)
    return value


@seeded
@given(specs, names, st.sampled_from([True, False, None]), st.sampled_from(["utf-8", "utf-16"]))
def test_any_spec_that_is_written_as_yaml_is_read_back(load, spec, name, flow, encoding):
    text = yaml.safe_dump(as_data(spec) | {"name": name}, default_flow_style=flow)
    assert load(text.encode(encoding)) == rb.Config(spec, name=name)


splinters = st.sampled_from([*"{}[]:,&*!|>'\"#%-\n\t .e_0", "<<", "null", "*obs", "1e400", "\\U"])
edits = st.tuples(st.integers(0, len(FULL)), st.integers(0, 12), splinters | st.text(max_size=3))


@settings(seeded, max_examples=400)
@given(st.lists(edits, min_size=1, max_size=3))
def test_a_damaged_file_loads_or_is_refused_briefly_by_name(load, edits):
    text = FULL
    for start, length, inserted in edits:
        text = text[:start] + inserted + text[start + length :]
    try:
        assert isinstance(load(text).spec, rb.Spec)
    except rb.ConfigError as error:
        assert "replay.yaml" in str(error)
        assert len(str(error)) < 800
