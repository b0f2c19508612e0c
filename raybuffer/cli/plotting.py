"""A description as a picture."""

import io
import math
import warnings
from pathlib import Path
from typing import Any

import click
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raybuffer.cli.display import counted, plain
from raybuffer.cli.frames import frames_of, scaled
from raybuffer.core.describing.description import Description, FieldDescription, number_text
from raybuffer.core.field import is_text, label
from raybuffer.core.rows.chunk import Chunk

MOST_FIELDS = 30
MOST_IMAGE_FIELDS = 8
MOST_RETURNS = 3  # elements of a reward that has several

_WIDTH = 10.0  # inches
_BLUE, _PALE, _GREY, _RED = "#0b6bcb", "#a9cdf2", "#666666", "#c62828"
_LARGEST = 1e300  # beyond which an axis overflows
_STYLE: Any = {
    "text.parse_math": False,  # a field's name may have a dollar sign
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.h_pad": 0.06,
    "figure.constrained_layout.w_pad": 0.08,
    "font.size": 9,
}


def draw(source: str, found: Description, rows: list[Chunk], path: Path) -> None:
    """`rows` are those whose images are shown."""
    images = list(frames_of(rows).items())
    bands: list[tuple[float, Any, Any]] = []
    if found.fields:
        bands.append((0.5 + 0.24 * min(len(found.fields), MOST_FIELDS), _ranges, found.fields))
    if charts := _charts(found):
        bands.append((2.3, _side_by_side, charts))
    for key, frames in images[:MOST_IMAGE_FIELDS]:
        tallest = max(frame.shape[0] / frame.shape[1] for frame in frames)
        height = 0.3 + min(tallest * _WIDTH / len(rows), 2.0)
        bands.append((height, _strip, (_short(label(key)), frames, len(rows))))
    notices = [*found.notices, *_left_out(found, len(images))]
    bands.append((0.05 + 0.33 * len(notices), _notes, notices))

    heights, picture = [height for height, _, _ in bands], io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # it shows as a box, and the table has the name
        figure = Figure(figsize=(_WIDTH, sum(heights) + 0.5), layout="constrained")
        figure.suptitle(f"{_short(source, 80)}: {counted(found.rows, 'row')}", size=12)
        parts = figure.subfigures(len(bands), 1, squeeze=False, height_ratios=heights)
        for part, (_, fill, content) in zip(parts[:, 0], bands, strict=True):
            fill(part, content)
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=100)
    path.write_bytes(picture.getvalue())
    click.echo(f"Drew {plain(path)}.", err=True)


def _short(name: Any, most: int = 32) -> str:
    text = plain(name)
    return text if len(text) <= most else f"…{text[1 - most :]}"


def _left_out(found: Description, image_fields: int) -> list[str]:
    limits = (
        (len(found.fields), MOST_FIELDS, "fields"),
        (image_fields, MOST_IMAGE_FIELDS, "image fields"),
        (len(found.named_returns()), MOST_RETURNS, "elements of the reward"),
    )
    return [
        f"Only {most} of {count:,} {noun} are drawn."
        for count, most, noun in limits
        if count > most
    ]


def _ranges(part: Any, fields: dict[Any, FieldDescription]) -> None:
    """Each field on a scale of its own, from its least value to its greatest."""
    panel, shown = part.subplots(), list(fields.items())[:MOST_FIELDS]
    for row, (_, each) in enumerate(shown):
        figures = each.overall()
        if why := _why_no_range(each, figures):
            panel.text(0.5, row, why, ha="center", va="center", color=_GREY)
        else:
            _range(panel, row, figures)
        counts = {"NaN": each.nans, "infinite": each.infinities, "unfilled": each.unfilled}
        odd = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        color = _RED if each.nans or each.infinities else _GREY
        panel.text(1.25, row, odd or "no NaN", va="center", color=color)
    panel.set_yticks(range(len(shown)), [_short(name) for name, _ in shown])
    panel.set(xlim=(-0.22, 1.5), ylim=(len(shown) - 0.5, -0.5), xticks=[], frame_on=False)
    panel.set_title("Each field's range, with its mean and one standard deviation")
    panel.tick_params(length=0)


def _why_no_range(each: FieldDescription, figures: dict[str, Any]) -> str:
    if "min" not in figures:
        return "text" if is_text(each.field.dtype) else "complex" if figures else "no values"
    return "" if figures["min"] < figures["max"] else f"always {number_text(figures['min'])}"


def _range(panel: Any, row: int, figures: dict[str, Any]) -> None:
    low, high = figures["min"], figures["max"]
    panel.plot((0, 1), (row, row), color=_GREY, linewidth=0.8, marker="|")
    for at, value, side in ((-0.015, low, "right"), (1.015, high, "left")):
        text = number_text(float(value) if abs(value) >= 1e9 else value)
        panel.text(at, row, text, ha=side, va="center")
    if 0 < (span := float(high) - float(low)) < math.inf:
        mean, std = (figures["mean"] - low) / span, figures["std"] / span
        band = np.clip([mean - std, mean + std], 0, 1)
        panel.plot(band, (row, row), color=_PALE, linewidth=7, solid_capstyle="butt")
        panel.plot(np.clip(mean, 0, 1), row, "o", color=_BLUE, markersize=5)


def _charts(found: Description) -> list[tuple[Any, str, Any]]:
    charts: list[tuple[Any, str, Any]] = []
    if found.lengths is not None and len(found.lengths):
        returns = list(found.named_returns().items())[:MOST_RETURNS]
        charts += [(_histogram, *each) for each in (*returns, ("length", found.lengths))]
    if found.priorities is not None:
        charts.append((_quantiles, "priority", found.priorities))
    return charts


def _side_by_side(part: Any, charts: list[tuple[Any, str, Any]]) -> None:
    panels = part.subplots(1, len(charts), squeeze=False)[0]
    for panel, (chart, name, values) in zip(panels, charts, strict=True):
        chart(panel, name, values)


def _histogram(panel: Any, name: str, values: np.ndarray) -> None:
    shown, title = (
        values[abs(values) < _LARGEST],
        f"{name.capitalize()} of {counted(len(values), 'episode')}",
    )
    if len(shown) < len(values):
        title += f"\n{len(values) - len(shown):,} not finite"
    if len(shown):
        panel.hist(shown, _edges(shown), color=_BLUE, rwidth=0.9)
    panel.set(title=title, xlabel=name, ylabel="episodes")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))


def _edges(values: np.ndarray, bars: int = 25) -> np.ndarray:
    """Whole numbers get bars that hold equally many of them."""
    low, high = float(values.min()), float(values.max())
    if (values % 1 == 0).all() and max(-low, high) < 2**50:
        step = (high - low) // bars + 1
        return np.arange(low - 0.5, high + step, step)
    margin = max(abs(low), abs(high)) * 1e-6
    return np.linspace(low - margin, high + margin, bars + 1)


def _quantiles(panel: Any, name: str, quantiles: dict[float, float]) -> None:
    values = np.minimum(list(quantiles.values()), _LARGEST)
    panel.plot(list(quantiles), values, "o-", color=_BLUE, markersize=4)
    panel.set(title="Priorities", xlabel="quantile", ylabel=name)
    if 0 < values[0] < values[-1] / 100 < values[0] * 1e30:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()


def _strip(part: Any, content: tuple[str, list[np.ndarray], int]) -> None:
    name, frames, places = content
    part.suptitle(name, size=10)
    panels = part.subplots(1, places, squeeze=False)[0]
    for panel in panels[len(frames) :]:
        panel.set_axis_off()
    for panel, image in zip(panels, scaled(frames), strict=False):
        panel.imshow(image)
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_visible(True)


def _notes(part: Any, notices: list[str]) -> None:
    part.text(0.02, 0.95, "\n".join(notices).replace(". ", ".\n"), va="top", color=_GREY)
