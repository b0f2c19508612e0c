"""A run's figures as Markdown."""

import math

import targets
from contestants import CONTESTANTS
from timing import markdown
from workloads import WORKLOADS

TABULATED = ("speed", "memory")  # every other group's figures are listed


def report(figures):
    values = values_of(figures)
    groups = dict.fromkeys(name.split("/")[0] for name in figures)
    sections = {"Microseconds an operation": speed_table(figures)}
    sections |= {g.capitalize(): listing(figures, g) for g in groups if g not in TABULATED}
    if bounds := [bound for bound in targets.bounds(values) if bound.measured(values) is not None]:
        sections["Other bounds"] = targets.table(bounds, values)
    sections["Targets"] = targets.table(targets.TARGETS, values)
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text)


def values_of(figures):
    return {name: figure["value"] for name, figure in figures.items()}


def speed_table(figures):
    rows = []
    for name, contestant in CONTESTANTS.items():
        cells = [figures.get(f"speed/{workload}/{name}") for workload in WORKLOADS]
        if any(cells):
            rows.append([contestant.title, *map(_cell, cells)])
    return markdown(["", *WORKLOADS], rows) if rows else ""


def listing(figures, group):
    rows = [
        (name.removeprefix(f"{group}/"), _cell(figure), figure["unit"])
        for name, figure in figures.items()
        if name.startswith(f"{group}/")
    ]
    return markdown(("What", "Amount", "Unit"), rows) if rows else ""


def number(value):
    """Three significant digits, without an exponent."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, decimals):,.{max(0, decimals)}f}"


def _cell(figure):
    if figure is None:
        return ""
    note = figure.get("note")
    if rounds := figure.get("rounds"):
        note = f"{number(min(rounds))} to {number(max(rounds))}"
    return number(figure["value"]) + (f" ({note})" if note else "")
