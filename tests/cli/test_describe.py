import json
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
from matplotlib.figure import Figure

import raybuffer as rb

MANIFESTS = sorted((Path(__file__).parents[1] / "fixtures").rglob("manifest.json"))
ODD = "[bold]$\\frac{$ 奖\x1b"  # which is neither markup nor mathtext
GREY = np.arange(14 * 16, dtype=np.uint8).reshape(14, 16)
COLOUR = np.stack([GREY, GREY[::-1], GREY[:, ::-1]], axis=-1)
EXTREMES = np.array([[np.nan, 1e308], [np.inf, -1e308]])


def two_episodes():
    return {
        "obs": {ODD: np.array([[0, np.inf], [1, 2], [np.nan, 2], [2, 2], [5, 2]], np.float32)},
        "pixels": np.stack([GREY * 0 + row for row in range(5)]),
        "wave": np.full(5, 1 + 2j),
        "note": ["a"] * 5,
        "reward": np.arange(5.0),
        "done": [False, True, False, False, True],
    }


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


@pytest.fixture
def saved(tmp_path):
    def saved(rows, schema=None, **arguments):
        buffer = rb.Buffer(rb.Spec(50, schema, **arguments))
        if rows:
            buffer.store(rows)
        buffer.save(tmp_path / "series" / "checkpoint-00000001")
        return tmp_path / "series"

    return saved


@pytest.fixture
def figures(monkeypatch):
    """Those that are saved."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k))
    )
    return figures


def images(figure):
    return [np.asarray(image.get_array()) for panel in figure.axes for image in panel.images]


def test_a_checkpoint_is_shown_as_tables_and_as_strict_json(run, saved):
    directory = saved(two_episodes(), sampler=rb.Prioritized())
    shown = lines(run("describe", directory))
    assert "episodes 2 whole, 0 not" in shown
    assert "FIELD SHAPE DTYPE MIN MAX MEAN STD NANS INFINITIES" in shown
    assert f"obs/{ODD[:-1]}\\x1b [2] float32 0 inf inf nan 1 1" in shown
    assert {"length 2 3 2.5 0.5", "return 1 9 5 4", "priority" + " 1" * 11} < set(shown)

    data = strict(run("describe", directory, "--json").stdout)
    assert (data["rows"], data["returns"], data["lengths"]) == (5, [1, 9], [2, 3])
    obs, fields = data["fields"][f"obs/{ODD}"], data["fields"]
    assert (obs["max"], obs["std"][1], obs["nans"]) == ([5, "Infinity"], None, 1)
    assert (fields["wave"]["mean"], fields["note"]["mean"]) == ([1, 2], None)
    assert data["priorities"]["0.5"] == 1


def test_a_served_buffer_and_its_checkpoint_are_described_alike(run, serve, tmp_path, figures):
    spec = rb.Spec(50, view=rb.Window(1), sampler=rb.Prioritized())
    replay = serve(spec, rb.Placement(shards=2), name="described")
    ray.get(replay.store(two_episodes(), np.arange(5.0)))
    ray.get(replay.save(tmp_path / "saved"))
    served, stored = (
        strict(run("describe", source, "--json", "--plot", tmp_path / "x.png").stdout)
        for source in ("described", tmp_path / "saved")
    )
    assert served == stored and sorted(served["returns"]) == [1, 9]
    for figure in figures:
        assert sorted(image[0, 0, 0] * 4 for image in images(figure)) == [0, 1, 2, 3, 4]


def test_a_checkpoints_unfilled_values_are_counted_and_not_drawn(run, tmp_path, figures):
    schema = {"x": rb.Field((), "int64"), "map": rb.Field(GREY.shape, "uint8", mutable=True)}
    buffer = rb.Buffer(rb.Spec(8, schema))
    buffer.update(buffer.store({"x": [1, 2, 3]})[1:2], {"map": GREY[None]})
    buffer.save(tmp_path / "saved")
    shown = lines(run("describe", tmp_path / "saved", "--plot", tmp_path / "x.png"))
    assert "map [14, 16] uint8 0 223 111.5 64.66 0 2" in shown and len(images(figures[0])) == 1


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest.parent.name)
def test_a_checkpoint_of_any_format_has_the_figures_of_the_buffer_it_loads_as(run, manifest):
    data = strict(run("describe", manifest.parent, "--json").stdout)
    found = rb.Buffer.load(manifest.parent, max_bytes=None).describe()
    assert data["rows"] == found.rows > 0
    for name, field in found.fields.items():
        if field.min is not None:
            np.testing.assert_allclose(np.array(data["fields"][name]["mean"], float), field.mean)


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (GREY, {}, GREY),
        (COLOUR.transpose(2, 0, 1) / 255, {"compress": "lz4"}, COLOUR),
        (np.dstack([COLOUR, GREY * 0 + 255]), {}, COLOUR),
        (np.stack([GREY[::-1]] * 3 + [GREY]), {}, GREY),
        (COLOUR[..., ::-1], {"frames": 3}, GREY),
        (np.concatenate([COLOUR[::-1], COLOUR], axis=2), {"frames": 2}, COLOUR),
        (np.stack([COLOUR[::-1], COLOUR]), {}, COLOUR),
        (np.stack([COLOUR[::-1], COLOUR], axis=-1), {}, COLOUR),
        (COLOUR, {"shape": (None, None, 3)}, COLOUR),
        (np.ones((3, 17)), {}, None),
    ],
)
def test_an_images_newest_frame_is_drawn(run, saved, tmp_path, figures, value, options, expected):
    field = rb.Field(**{"shape": value.shape, "dtype": value.dtype} | options)
    run("describe", saved({"x": value[None]}, {"x": field}), "--plot", tmp_path / "x.png")
    if expected is None:
        assert images(figures[0]) == []
    else:
        (image,) = images(figures[0])
        np.testing.assert_allclose(image, np.atleast_3d(expected) / GREY.max() * np.ones(3))


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize(
    ("rows", "file", "start"),
    [
        (two_episodes(), "x.svg", b"<?xml"),
        ({"reward": EXTREMES, "x": EXTREMES[:, 1], "done": [True] * 2}, "x.PDF", b"%PDF"),
        (None, "x.png", b"\x89PNG"),
    ],
    ids=["odd names", "odd numbers", "empty"],
)
def test_any_buffer_can_be_drawn(run, saved, tmp_path, rows, file, start):
    run("describe", saved(rows), "--plot", tmp_path / file)
    assert (tmp_path / file).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("file", "message"), [("x.txt", "ends in .png"), ("absent/x.png", "does not exist")]
)
def test_a_picture_that_cannot_be_written_is_refused_first(run, tmp_path, file, message):
    assert message in run("describe", tmp_path, "--plot", tmp_path / file, status=2).stderr


def test_only_the_picture_needs_matplotlib(run, saved, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "raybuffer.cli.plotting", raising=False)
    directory = saved({"x": [1]})
    assert "no field marks their ends" in run("describe", directory).stdout
    assert (
        "pip install" in run("describe", directory, "--plot", tmp_path / "x.png", status=1).stderr
    )
