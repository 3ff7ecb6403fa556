"""A report's figures and models as text, for the page and the terminal alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Report = Mapping[str, Any]
_STANDINGS = {"base": "The base", "best": "Chosen", "tied": "Tied", "worse": "Not chosen", "": ""}


class Entry(NamedTuple):
    """A model as the verdict sees it."""

    place: int  # in the list that it comes from
    label: str
    status: str  # as in the verdict, or empty
    standing: str  # the status in words
    rank: tuple[int, int]  # lowest for the winner or a tie's leader, and then for late losers


def with_margin(value: float | None, interval: list[float] | None, sign: str = "") -> str:
    """With as many digits as its interval supports."""
    if value is None:
        return "-"
    if not interval or not (margin := (interval[1] - interval[0]) / 2):
        return f"{value:{sign}.3g}"
    places = min(6, max(0, 1 - math.floor(math.log10(margin))))
    return f"{value:{sign}.{places}f} ± {margin:.{places}f}"


def figure(holder: Mapping[str, Any], metric: str) -> str:
    return with_margin(holder[metric], holder["intervals"].get(metric))


def names(report: Report) -> list[str]:
    """With each model's number, since two may have one name."""
    return [f"{number}. {model['label']}" for number, model in enumerate(report["models"], 1)]


def differences(report: Report) -> dict[tuple[int, int, str], Mapping[str, Any]]:
    """By the later model, the earlier one and the metric."""
    return {
        (pair["model"], pair["baseline"], pair["metric"]): pair for pair in report["differences"]
    }


def export_heading(report: Report) -> str:
    return "To export the leader" if report["verdict"]["outcome"] == "tie" else "To export it"


def entries(report: Report) -> list[Entry]:
    """One for each of the verdict's `judged`."""
    verdict = report["verdict"]
    most = max((row["prompts"] for row in verdict["judged"]), default=0)
    labels = names(report)
    found = []
    for place, row in enumerate(verdict["judged"]):
        label = labels[row["model"]]
        if row["status"] != "base" and row["strength"] != 1:
            label += f" at {row['strength']:g}"
        standing = _STANDINGS[row["status"]]
        if row["status"] == "worse" and row["prompts"] < most:
            standing = f"Dropped after {row['prompts']} prompt(s)"
        if row["faults"]:
            faults = dict.fromkeys(fault["name"].replace("_", " ") for fault in row["faults"])
            standing += f": {', '.join(faults)}"
        rank = (_rank(report, row["name"], row["status"]), most - row["prompts"])
        found.append(Entry(place, label, row["status"], standing, rank))
    return found


def model_entries(report: Report) -> list[Entry]:
    """One for each of the report's `models`. One that was judged twice has its better standing."""
    verdict = report["verdict"]
    judged = dict[int, Entry]()
    for entry in by_standing(entries(report)):
        judged.setdefault(verdict["judged"][entry.place]["model"], entry)
    found = []
    for place, (model, label) in enumerate(zip(report["models"], names(report), strict=True)):
        if place in judged:
            found.append(judged[place]._replace(place=place, label=label))
            continue
        status = ""
        if model["name"] in verdict["tied"]:
            status = "tied"
        elif model["name"] == verdict["best"]:
            status = "best"
        rank = (_rank(report, model["name"], status), 0)
        found.append(Entry(place, label, status, _STANDINGS[status], rank))
    return found


def _rank(report: Report, name: str, status: str) -> int:
    tied = report["verdict"]["tied"]
    if status == "best":
        return 0
    return tied.index(name) if status == "tied" and name in tied else len(tied) + 1


def by_standing(models: Sequence[Entry], base_first: bool = True) -> list[Entry]:
    """The base, then the chosen or tied ones, and last those that were dropped first."""
    ranked = sorted(models, key=lambda entry: entry.rank)
    return sorted(ranked, key=lambda entry: (entry.status == "base") != base_first)


def judged_figure(judged: Mapping[str, Any], name: str, is_share: bool) -> tuple[str, str]:
    """One of the verdict's figures, and its interval."""
    found = judged["figures"].get(name)
    if not found or found["value"] is None:
        return "-", ""
    form = ("{:z.0%}" if is_share else "{:z.3g}").format
    return form(found["value"]), " to ".join(map(form, found["interval"] or ()))
