"""A report's figures and verdicts as text, for the page and the terminal alike."""

import math
from collections.abc import Mapping
from typing import Any

from mm.evaluation.metrics import METRICS

Report = Mapping[str, Any]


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


def verdicts(report: Report) -> list[str]:
    """Which model is best, and which cannot be told from it."""
    models, paired, labels, said = report["models"], differences(report), names(report), []
    if len(models) > 1 and not report["ranked_by"]:
        return ["No clip is held out from training, so the models are not ranked."]
    for metric in report["ranked_by"]:
        ranked = sorted((m[metric], n) for n, m in enumerate(models) if m[metric] is not None)
        if len(ranked) < 2:
            continue
        title, (best, *others) = METRICS[metric].title, [number for _, number in ranked]
        against = {n: paired.get((max(n, best), min(n, best), metric)) for n in sorted(others)}
        if not all(against.values()):
            said.append(f"{title} does not compare these models: their data or noise differ.")
        elif close := [labels[n] for n, pair in against.items() if pair and pair["within_noise"]]:
            said.append(
                f"{title} is lowest for {labels[best]}, but within noise of {', '.join(close)}."
            )
        else:
            said.append(f"{title} is lowest for {labels[best]}, by more than noise.")
    return said
