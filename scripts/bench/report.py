"""A run's figures as Markdown."""

import math

import targets
from contestants import CONTESTANTS
from estimate import estimate
from timing import markdown
from workloads import WORKLOADS

LISTED = ("growth", "load", "shards", "costs", "shapes", "startup")


def report(figures):
    values = values_of(figures)
    sections = {"Microseconds an operation": speed_table(figures)}
    sections |= {group.capitalize(): listing(figures, group) for group in LISTED}
    if rows := [(what, number(amount), unit) for what, amount, unit in estimate(values)]:
        sections["An estimate, not a measurement"] = markdown(("What", "Amount", "Unit"), rows)
    wanted = [*targets.speed_targets(), *targets.size_targets(values)]
    sections["Targets"] = targets.table(wanted, values)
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
    return number(figure["value"]) + (f" ({figure['note']})" if figure.get("note") else "")
