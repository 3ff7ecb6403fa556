"""`report.json`. The page and the terminal's table show this and nothing else."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import some
from mm.common.runs import CHECKPOINTS
from mm.evaluation.clips import Prompt
from mm.evaluation.deployment import Deployment
from mm.evaluation.metrics import METRICS, Figures
from mm.evaluation.models import Model
from mm.evaluation.samples import VIDEOS, safe_name
from mm.evaluation.statistics import Estimate
from mm.media.base import Framing, Media
from mm.sampling.denoise import Settings
from mm.weights.parents import run_of

_ENOUGH_PROMPTS = 10


class Closest(NamedTuple):
    """The sample that is nearest to a training clip."""

    sample: Path
    clip: Media
    distance: float


class Result(NamedTuple):
    model: Model
    settings: Settings
    figures: Figures
    by_noise: Mapping[float, Estimate]
    videos: Sequence[Path]  # each prompt's in turn
    closest: Closest | None


def notes_on(models: Sequence[Model], prompts: Sequence[Prompt], framing: Framing) -> list[str]:
    """What a reader should know before trusting the figures."""
    notes, sizes = [], {(m.pipeline.config.data.shapes[0], m.pipeline.fps) for m in models}
    if len(prompts) < _ENOUGH_PROMPTS:
        notes.append(f"With only {len(prompts)} prompt(s), the intervals are rough or missing.")
    if len(sizes) > 1:
        size = "x".join(map(str, framing[:3]))
        notes.append(f"The models make videos of different sizes. All are measured at {size}.")
    if len({model.config.data.trigger for model in models}) > 1 and not models[0].options.prompts:
        notes.append("Each run sampled with its own trigger. The prompts show the first one's.")
    if not _have_plain_loss(models):
        notes.append(
            "val_loss is the plain diffusion loss, which a distilled or preference-tuned model "
            "does not train on. So it does not rank these models."
        )
    return notes


def notes_on_the_base(models: Sequence[Model]) -> list[str]:
    """For a verdict against the first model."""
    base, notes = models[0], []
    if base.candidate.is_base and Deployment(base.options).names_weights:
        weights = base.source.config.spec.predictor.from_pretrained
        notes.append(f"The base is {weights}, as {base.options.config} says.")
    if len(set(map(_sampler, models))) > 1:
        notes.append(
            "The models sample with different steps, guidance or sampling.loras, and the verdict "
            "includes what those change. With --merge, all have the base's."
        )
    return notes


def _sampler(model: Model) -> str:
    config = model.pipeline.config
    steps, guidance = config.spec.sampling_defaults()
    given = model.candidate
    guidance = guidance if given.guidance is None else given.guidance
    return repr([given.steps or steps, guidance, config.sampling.loras])


def _have_plain_loss(models: Sequence[Model]) -> bool:
    return all(model.trained_with.get("recipe", "sora") == "sora" for model in models)


def notes_on_training(trained: Collection[str], has_held_out: bool, has_base: bool) -> list[str]:
    """`trained` names the clips of --data that a model trained on."""
    if has_base and not has_held_out:
        return [
            "The real clips are in the training data too. So there is no val_loss, and a model "
            "that copies them has the lowest distance."
        ]
    if not has_held_out:
        return [
            "The real clips are in the training data too, where a model that copies them scores "
            "best. So there is no val_loss and no verdict. For those, give --data clips that did "
            "not train."
        ]
    if not trained:
        return []
    names = some(sorted(Path(name).name for name in trained), 3)
    return [f"{len(trained)} clip(s) of --data trained a model, and are left out: {names}."]


def ranked_by(models: Sequence[Model], has_held_out: bool) -> list[str]:
    """The metrics that can tell which of these models is best."""
    if not has_held_out:
        return []
    return ["distance", "val_loss"] if _have_plain_loss(models) else ["distance"]


def labels_of(names: Sequence[str]) -> list[str]:
    """Without the folders that they all share."""
    paths = [[part for part in Path(name).parts if part != CHECKPOINTS] or [name] for name in names]
    while all(len(parts) > 1 and parts[0] == paths[0][0] for parts in paths):
        paths = [parts[1:] for parts in paths]
    return [Path(*parts).as_posix() for parts in paths]


def _figures(figures: Figures) -> dict[str, Any]:
    values = {name: figures[name].value if name in figures else None for name in METRICS}
    return values | {"intervals": {n: figures[n].interval for n in METRICS if n in figures}}


def _differences(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Of each model from every one before it."""
    found = []
    for (first, earlier), (second, later) in combinations(enumerate(results), 2):
        if len(earlier.videos) != len(later.videos):  # One of them was dropped early.
            continue
        for name in (n for n in METRICS if n in earlier.figures and n in later.figures):
            if difference := later.figures[name].minus(earlier.figures[name]):
                which = {"model": second, "baseline": first, "metric": name}
                size = {"difference": difference.value, "interval": difference.interval}
                found.append(which | size | {"within_noise": difference.within_noise})
    return found


def build(
    results: Sequence[Result],
    real: Figures,
    prompts: Sequence[Prompt],
    real_clip: Callable[[Prompt], str | None],
    link: Callable[[Path | Media], str],
) -> dict[str, Any]:
    models, labels = [], labels_of([result.model.name for result in results])
    for number, (result, label) in enumerate(zip(results, labels, strict=True), 1):
        model, settings, figures, by_noise, _, closest = result
        # At another strength, it is no point on that run's curve.
        run = model.trained if model.strength == 1 else None
        models.append(
            {"name": model.name, **_figures(figures)}
            | {
                "val_loss_by_noise": [
                    {"noise": level, "val_loss": loss.value, "interval": loss.interval}
                    for level, loss in by_noise.items()
                ],
                "label": label,
                "run": run and f"{run_of(run.folder.resolve())}{'@ema' * run.ema}",
                "step": run and run.manifest.step,
                "loras": list(model.candidate.loras),
                "sampling": {
                    k: getattr(settings, k)
                    for k in ("shape", "fps", "steps", "guidance", "step_cache")
                },
                "videos": f"{VIDEOS}/{number:02d}-{safe_name(label, 80).rstrip('. ')}",
                "closest": closest
                and {
                    "sample": link(closest.sample),
                    "training_clip": closest.clip.name,
                    "video": link(closest.clip),
                    "distance": closest.distance,
                },
            }
        )
    rows, count = [], len(prompts[0].seeds)
    for index, prompt in enumerate(prompts):
        videos = [list(map(link, r.videos[index * count : (index + 1) * count])) for r in results]
        rows.append(
            {
                "prompt": prompt.text,
                "seeds": prompt.seeds,
                "real": real_clip(prompt),
                "videos": videos,
            }
        )
    differences = _differences(results)
    return {"models": models, "real": _figures(real), "differences": differences, "prompts": rows}
