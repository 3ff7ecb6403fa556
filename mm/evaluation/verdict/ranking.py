"""The verdict on models that have no base among them: which is nearest to the held-out clips."""

import math
from collections.abc import Sequence
from typing import Any

from mm.common.errors import some
from mm.evaluation.metrics import METRICS
from mm.evaluation.report import Result
from mm.evaluation.verdict.answer import cannot_be_told_apart, verdict_with
from mm.evaluation.verdict.race import corrected_level


def ranked(
    results: Sequence[Result], labels: Sequence[str], metrics: Sequence[str], prompts: int
) -> dict[str, Any]:
    """Each metric in turn drops those that it shows to be worse."""
    if len(results) < 2:
        return verdict_with("There is only one model, so nothing is compared.")
    if not metrics:
        return verdict_with("No clip is held out from training, so the models are not ranked.")
    level = corrected_level(len(results) * len(metrics))
    left = list(range(len(results)))
    reasons = []
    growths = []  # of the prompts, at which the margins would be as small as the leads
    for metric in metrics:
        figures = {n: results[n].figures[metric] for n in left if metric in results[n].figures}
        if len(left) < 2 or len(figures) < len(left):
            continue
        title = METRICS[metric].title
        best, *others = sorted(left, key=lambda number: figures[number].value)
        leads = {n: lead for n in others if (lead := figures[n].minus(figures[best]))}
        if len(leads) < len(others):
            reasons.append(f"{title} does not compare these models: their data or noise differ.")
            continue
        close = [n for n, lead in leads.items() if lead.value <= lead.margin_at(level)]
        if not close:
            reasons.append(f"{title} is lowest for {labels[best]}, by more than noise.")
        else:
            near = some([labels[number] for number in close], 8)
            reasons.append(f"{title} is lowest for {labels[best]}, but within noise of {near}.")
        if metric == "distance":
            ratios = (leads[n].margin_at(level) / leads[n].value for n in close if leads[n].value)
            growths = [ratio**2 for ratio in ratios]
        left = [best, *close]
    names = [results[number].model.name for number in left]
    if len(left) == 1:
        answer = f"Take {labels[left[0]]}. It is nearest to the held-out clips, by more than noise."
        return verdict_with(answer, reasons, best=names[0], outcome="winner")
    answer = cannot_be_told_apart([labels[number] for number in left])
    more = None
    if growths and math.isfinite(max(growths)):
        more = max(1, math.ceil(prompts * (max(growths) - 1)))
        answer += f" About {more} more prompts, each with a held-out clip, would tell."
    return verdict_with(answer, reasons, outcome="tie", tied=names, more_prompts=more)
