"""What is wrong with a model, by name and in words, with the worst first."""

import math
from typing import NamedTuple

from mm.evaluation.metrics import Figures
from mm.evaluation.verdict.race import Result, Standing
from mm.evaluation.verdict.scores import LEAST_LEARNED, LIKENESS, OVER_CLIPS, PENALTIES
from mm.evaluation.verdict.trial import Entrant

_AS_LIKE = 0.9  # of the leader's likeness
_NAMES = {
    "motion": "motion",
    "sound": "sound",
    "sound_fit": "sound",
    "drift": "leak",
    "copying": "overtrained",
    "diversity": "overtrained",
    "prompt_effect": "overtrained",
    "picture_fit": "overtrained",
}
_FINDINGS = {
    "motion": "its videos move only {} as much as they should",
    "sound": "it keeps only {} of the base's loudness or clarity",
    "sound_fit": "on held-out sound it gains {} of what the best does",
    "drift": "other subjects drift {} of the way towards yours",
    "copying": "{} of its videos copy a training clip",
    "diversity": "two seeds differ only {} as much as they should",
    "prompt_effect": "the prompt has only {} of its effect on the base",
    "picture_fit": "on held-out clips it gains {} of what the best does",
}
_HEADS = {
    "motion": "has lost motion",
    "sound": "has worse sound",
    "leak": "leaks",
    "overtrained": "is overtrained",
}


class Fault(NamedTuple):
    name: str
    text: str  # It follows the model's name.


def percent(share: float) -> str:
    return f"{max(0.0, share):.0%}"


def faults_of(entrant: Entrant, result: Result[Entrant]) -> list[Fault]:
    """Those beyond noise, and for a model that was dropped also what cost it most."""
    if entrant.is_rounded_away:
        text = (
            f"is rounded away by the merge: only {percent(entrant.survival or 0)} of its update "
            "survives in these weights."
        )
        if entrant not in result.left or not result.beats_base:
            return [Fault("merge", text)]
        return [Fault("merge", text), *_measured_faults(entrant, result)]
    if entrant.as_trained is not None:
        likeness = result.standings[entrant].figures[LIKENESS].value
        text = "works as it trained, but is broken with your base, turbo adapter or steps"
        if likeness >= _AS_LIKE * entrant.as_trained:  # It lost something else.
            return [Fault("deployment", f"{text}."), *_measured_faults(entrant, result)]
        there, here = percent(entrant.as_trained), percent(likeness)
        return [Fault("deployment", f"{text}: its likeness is {there} there and {here} here.")]
    return _measured_faults(entrant, result)


def _measured_faults(entrant: Entrant, result: Result[Entrant]) -> list[Fault]:
    standing = result.standings[entrant]
    figures, factors = standing.figures, standing.score.factors
    has_learned = figures[result.learned].value >= LEAST_LEARNED[result.learned]
    # Each factor as a share of the leader's, so that the least is what cost it most.
    shares = dict(factors)
    if result.beats_base:
        leading = standing.leader.factors
        shares = {name: value / (leading.get(name) or 1) for name, value in factors.items()}
    elif has_learned:
        shares[result.learned] = 1
    level = 1 - (1 - result.level) / len(PENALTIES)
    found = {n for n in PENALTIES if n in figures and PENALTIES[n].is_proven(figures[n], level)}
    if entrant not in result.left or not result.beats_base:
        costliest = min(shares, key=shares.__getitem__) if has_learned else result.learned
        found |= {costliest} if shares[costliest] < 1 else set()
    if "motion" in found:  # Frozen videos differ less, and fit moving clips worse.
        found -= {"diversity", "prompt_effect", "picture_fit"}
    faults = []
    if "picture_fit" in found and not _is_past_its_best(entrant, result, shares[result.learned]):
        found.remove("picture_fit")
        if shares[result.learned] < _AS_LIKE:
            found.add(result.learned)
        elif result.learned not in found:
            text = f"is undertrained: {_finding('picture_fit', figures)}."
            faults.append((shares["picture_fit"], Fault("undertrained", text)))
    for name, head in _HEADS.items():
        causes = [cause for cause in _NAMES if _NAMES[cause] == name and cause in found]
        if causes:
            findings = (_finding(cause, figures) for cause in causes)
            cost = math.prod(shares[cause] for cause in causes)
            faults.append((cost, Fault(name, f"{head}: {'; '.join(findings)}.")))
    if result.learned in found:
        faults.append((shares[result.learned], _learned_less(entrant, standing, result)))
    return [fault for _, fault in sorted(faults)]


def _finding(cause: str, figures: Figures) -> str:
    value = figures[cause].value
    if cause in OVER_CLIPS and value < 0:
        return f"its held-out loss for {cause.removesuffix('_fit')} is above the base's"
    return _FINDINGS[cause].format(percent(value))


def _is_past_its_best(entrant: Entrant, result: Result[Entrant], learned: float) -> bool:
    """Why it fits held-out clips badly: it came after the best fit, or has the likeness."""
    fits = {
        e: s.figures["picture_fit"].value
        for e, s in result.standings.items()
        if "picture_fit" in s.figures
    }
    best = max(fits, key=fits.__getitem__)
    return _is_later(entrant, best) or (learned >= _AS_LIKE and not _is_later(best, entrant))


def _is_later(first: Entrant, second: Entrant) -> bool:
    """In the same run."""
    one, other = first.model, second.model
    if not (one.checkpoint and other.checkpoint):
        return False
    return one.checkpoint.parent == other.checkpoint.parent and (one.step or 0) > (other.step or 0)


def _learned_less(entrant: Entrant, standing: Standing, result: Result[Entrant]) -> Fault:
    learned = result.learned
    own = percent(standing.figures[learned].value)
    finding = (
        f"its likeness is {own}" if learned == LIKENESS else f"its held-out loss fell by {own}"
    )
    if not result.beats_base:
        return Fault("undertrained", f"is undertrained, or did not learn these clips: {finding}.")
    best = percent(standing.leader.factors[learned])
    finding += f", against {best} for the best"
    if learned == LIKENESS and standing.prompts < result.leading.prompts:
        finding += f" on the first {standing.prompts} prompts"
    if _is_later(entrant, result.left[0]):
        return Fault("overtrained", f"is overtrained: {finding}.")
    return Fault("undertrained", f"is undertrained: {finding}.")
