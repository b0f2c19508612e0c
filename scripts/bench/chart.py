"""The workloads' times as a picture: a panel a workload, a row a contestant."""

from contestants import CONTESTANTS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from report import number
from workloads import WORKLOADS

COLOURS = {"raybuffer": "#0b6bcb", "other libraries": "#d9822b", "bare limits": "#7a7a7a"}


def draw(values, machine, path):
    """Draws nothing if no workload was timed."""
    times = {
        workload: {
            n: values[key] for n in CONTESTANTS if (key := f"speed/{workload}/{n}") in values
        }
        for workload in WORKLOADS
    }
    times = {workload: found for workload, found in times.items() if found}
    if not times:
        return
    names = [name for name in CONTESTANTS if any(name in found for found in times.values())]
    names.sort(key=lambda name: (_kind(name) == "bare limits", not CONTESTANTS[name].shared))
    size = (max(8, 2.6 + 2.4 * len(times)), 1.7 + 0.3 * len(names))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(times), sharey=True, squeeze=False)[0]
    for panel, (workload, found) in zip(panels, times.items(), strict=True):
        _panel(panel, WORKLOADS[workload].title, names, found)
    panels[0].set_yticks(range(len(names)), [CONTESTANTS[name].title for name in names])
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.suptitle(
        f"Microseconds an operation: further left is faster ({machine['cores']} cores, "
        f"{machine['cpu']})"
    )
    keys = [Line2D([], [], color=c, marker="o", ls="", label=kind) for kind, c in COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=130)


def _panel(panel, title, names, times):
    """Dots, since on a log scale a bar's length would mean nothing."""
    for name, time in times.items():
        spot = (time, names.index(name))
        panel.plot(*spot, "o", color=COLOURS[_kind(name)], markersize=7)
        panel.annotate(number(time), spot, (7, 0), textcoords="offset points", va="center", size=9)
    panel.set(xscale="log", xlim=(min(times.values()) / 2, max(times.values()) * 8))
    panel.set_title(title, size=10)
    panel.minorticks_off()
    panel.tick_params(axis="y", length=0)
    panel.grid(axis="x", color="#e6e6e6")
    panel.spines[["top", "right", "left"]].set_visible(False)
    for row in range(0, len(names), 2):
        panel.axhspan(row - 0.5, row + 0.5, color="#f5f5f5", zorder=0)


def _kind(name):
    if name in ("numpy", "ray-call"):
        return "bare limits"
    return "raybuffer" if name.startswith("raybuffer") else "other libraries"
