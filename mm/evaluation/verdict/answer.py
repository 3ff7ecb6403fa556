"""A trial's outcome as the report's `verdict`: one answer, its reasons, and what they rest on."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mm.common.errors import some
from mm.evaluation.clips import Prompt
from mm.evaluation.options import MAX_PROMPTS, MAX_VIDEOS, Options
from mm.evaluation.statistics import Estimate
from mm.evaluation.verdict.faults import Fault, faults_of, percent
from mm.evaluation.verdict.race import SMALLEST_LEAD, Result
from mm.evaluation.verdict.scores import LEAST_LEARNED, LIKENESS, LOSS_FALL
from mm.evaluation.verdict.trial import Entrant, Outcome, Trial

_FIGURES = {
    LIKENESS: ("Likeness", "How much of the way from the base to the real clips its looks came."),
    "picture_loss": ("Held-out picture", "By how much its loss there is below the base's."),
    "sound_loss": ("Held-out sound", "By how much its loss there is below the base's."),
    "motion": ("Motion kept", "Of the base's, or of the real clips' if they move less."),
    "diversity": ("Diversity kept", "How much two seeds differ, against the base."),
    "prompt_effect": ("Prompt's effect kept", "How much two prompts differ, against the base."),
    "sound": ("Sound kept", "Its loudness or its clarity, whichever is less, against the base."),
    "drift": ("Drift of others", "How far others came towards the subject, without the trigger."),
    "change": ("Change of others", "In any direction, over the distance between two of them."),
    "copying": ("Copies", "The share of its videos that copy a training clip."),
    "survival": ("Survives the merge", "The share of its update that the rounded weights keep."),
    "score": ("Score", "What it learned, less what it lost. The base has 0."),
}
_MUCH_CHANGED = 0.5  # of the distance between the videos of two other subjects
_KEPT = ("motion", "diversity", "sound")


def verdict_with(answer: str, reasons: Sequence[str] = (), **values: Any) -> dict[str, Any]:
    """Every verdict has all of these keys."""
    return {
        "best": None,
        "strength": None,
        "outcome": "none",
        "answer": answer,
        "reasons": list(reasons) or [answer],
        "tied": [],
        "more_prompts": None,
        "figures": {},
        "judged": [],
        "videos": [],
    } | values


def verdict_of(
    trial: Trial,
    outcome: Outcome,
    labels: Sequence[str],
    link: Callable[[Path], str],
    real: Callable[[Prompt], str | None],
) -> dict[str, Any]:
    base, result = outcome
    entrants = sorted(result.standings, key=lambda e: (e.number, e.model.strength))
    # A strength that was tried in vain has no fault of its own to report.
    first_strengths = {e.number: e for e in reversed(result.standings)}
    named = [e for e in entrants if e in result.left or e is first_strengths[e.number]]
    faults = {entrant: faults_of(entrant, result) for entrant in named}

    def label(entrant: Entrant) -> str:
        tried = sum(other.number == entrant.number for other in named) > 1
        suffix = f" at strength {entrant.model.strength:g}" if tried else ""
        return labels[entrant.number] + suffix

    verdict = _answer(trial, outcome, labels)
    reasons = [_merits(label(result.left[0]), result) if result.beats_base else verdict["answer"]]
    # A failure in use explains why the rest of its run looks undertrained.
    for entrant in sorted(named, key=lambda e: (e.as_trained is None, e not in result.left)):
        reasons += [f"{label(entrant)} {fault.text}" for fault in faults[entrant][:2]]
    verdict["reasons"] = reasons + _caveats(trial, result)

    statuses = dict.fromkeys(result.left, "best" if verdict["best"] else "tied")
    if verdict["outcome"] == "none":
        statuses = {}
    rows = [_row(base, labels, "base", [], {})]
    for entrant in entrants:
        status, figures = statuses.get(entrant, "worse"), _figures(entrant, result)
        rows.append(_row(entrant, labels, status, faults.get(entrant, []), figures))
    verdict["judged"] = rows
    verdict["figures"] = {
        name: {"title": title, "meaning": meaning, "share": True}
        for name, (title, meaning) in _FIGURES.items()
        if any(name in row["figures"] for row in rows)
    }
    verdict["videos"] = _videos(trial, [base, *entrants], link, real)
    return verdict


def _answer(trial: Trial, outcome: Outcome, labels: Sequence[str]) -> dict[str, Any]:
    base, result = outcome
    leader, *others = result.left
    name = labels[leader.number]
    if result.beats_base and not others:
        model = leader.model
        strength = f", at strength {model.strength:g}" if model.has_adapter else ""
        than = "every other model" if len(labels) > 2 else "the base"
        return verdict_with(
            f"Take {name}{strength}. For what it learned and what it kept, it is better than "
            f"{than}, by more than noise.",
            best=model.name,
            strength=model.strength if model.has_adapter else None,
            outcome="winner",
        )
    if result.leading.score.value < LEAST_LEARNED[result.learned]:
        return verdict_with("None is better than the base.")
    tied = result.left if result.beats_base else [*result.left, base]
    names = ["the base" if entrant is base else labels[entrant.number] for entrant in tied]
    answer = cannot_be_told_apart(names)
    if result.beats_base:
        answer += f" {name} leads, and is better than the base."
    more = result.more_prompts()
    prompts = result.leading.prompts
    if more == 0:
        answer += f" They are within {SMALLEST_LEAD:.0%} of each other, so take any of them."
    elif more:
        videos = len(trial.prompts.subject[0].seeds) + len(trial.prompts.others[:1])
        answer += f" About {more * videos} more videos of each would tell"
        answer += how_to_get(prompts + more, trial.options)
    else:
        answer += " It takes more held-out clips, or at least two prompts, to tell."
    return verdict_with(answer, outcome="tie", tied=[e.model.name for e in tied], more_prompts=more)


def cannot_be_told_apart(labels: Sequence[str]) -> str:
    return f"{some(labels[:-1], 8)} and {labels[-1]} cannot be told apart."


def how_to_get(prompts: int, options: Options) -> str:
    """The end of a sentence."""
    if prompts > min(MAX_PROMPTS, MAX_VIDEOS // options.samples):
        return ", which is more than one evaluation takes. Choose by the videos."
    flag = "" if options.all_checkpoints else "--all-checkpoints "
    return f": run it again with {flag}--max-prompts {prompts}."


def _merits(label: str, result: Result[Entrant]) -> str:
    figures = result.leading.figures
    if result.learned == LIKENESS:
        likeness = percent(figures[LIKENESS].value)
        said = [f"{label} comes {likeness} of the way from the base's looks to the real clips'."]
    else:
        said = [f"{label} lowers the held-out loss by {percent(figures[LOSS_FALL].value)}."]
    kept = [f"{percent(figures[name].value)} of the {name}" for name in _KEPT if name in figures]
    if kept:
        said.append(f"It keeps {', '.join(kept[:-1])}{' and ' if kept[1:] else ''}{kept[-1]}.")
    if "drift" in figures:
        said.append(f"Other subjects come {percent(figures['drift'].value)} of the way towards it.")
    if "change" in figures and figures["change"].value > _MUCH_CHANGED:
        said.append("Their videos differ much from the base's, so look at those too.")
    return " ".join(said)


def _caveats(trial: Trial, result: Result[Entrant]) -> list[str]:
    caveats = []
    if not trial.has_held_out:
        prompts = "your prompts" if trial.options.prompts else "the captions with new seeds"
        prompts = "new prompts" if trial.prompts.are_new else prompts
        caveats.append(
            f"No clip is held out from training, so likeness is judged on {prompts}, against the "
            "training clips, and there is no held-out loss."
        )
        if not (trial.prompts.are_new or trial.options.prompts):
            caveats.append(
                "The base trained from scratch, and may know no other words than its captions'. "
                "To judge on new prompts that it understands, give them as --prompts."
            )
    if result.learned == LOSS_FALL:
        caveats.append(
            "No model's frames look more like the real clips than the base's, beyond noise, so "
            "they are judged by their held-out loss. That suits a movement or a voice. A character "
            "or a style is undertrained."
        )
    return caveats


def _figures(entrant: Entrant, result: Result[Entrant]) -> dict[str, Any]:
    standing = result.standings[entrant]

    def shown(estimate: Estimate) -> dict[str, Any]:
        return {"value": estimate.value, "interval": estimate.interval}

    figures = {name: shown(found) for name, found in standing.figures.items() if name in _FIGURES}
    if entrant.survival is not None:
        figures["survival"] = {"value": entrant.survival, "interval": None}
    return figures | {"score": shown(standing.score.over_prompts)}


def _row(
    entrant: Entrant,
    labels: Sequence[str],
    status: str,
    faults: Sequence[Fault],
    figures: dict[str, Any],
) -> dict[str, Any]:
    return {
        "model": entrant.number,
        "name": entrant.model.name,
        "label": labels[entrant.number],
        "strength": entrant.model.strength,
        "prompts": entrant.prompts,
        "status": status,
        "faults": [{"name": fault.name, "text": f"It {fault.text}"} for fault in faults],
        "figures": figures,
    }


def _videos(
    trial: Trial,
    entrants: Sequence[Entrant],
    link: Callable[[Path], str],
    real: Callable[[Prompt], str | None],
) -> list[dict[str, Any]]:
    subject, others, _ = trial.prompts
    seeds = len(subject[0].seeds)
    rows = []
    for kind, prompts in (("subject", subject), ("other", others)):
        for index, prompt in enumerate(prompts[: entrants[0].prompts]):
            videos = []
            for entrant in entrants:
                count = entrant.prompts
                first = index * seeds if kind == "subject" else count * seeds + index
                paths = entrant.sampled[count].paths[first : first + len(prompt.seeds)]
                videos.append([link(path) for path in paths] if index < count else [])
            text = trial.shown(prompt)
            rows.append({"kind": kind, "prompt": text, "real": real(prompt), "videos": videos})
    return rows
