"""`mm eval`: every check that can fail quickly, then the models' videos, then the report."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mm.common.errors import UserError
from mm.common.files import write_json
from mm.common.outputs import Ledger
from mm.common.progress import Progress, silent
from mm.common.runs import holds_samples, is_eval_folder
from mm.distributed.world import connect
from mm.evaluation import report, samples
from mm.evaluation.candidates import Candidate
from mm.evaluation.clips import Prompt
from mm.evaluation.material import Material, Sampled
from mm.evaluation.metrics import Figures, Measured, diversity, figures_of
from mm.evaluation.models import Model, about, open_models
from mm.evaluation.options import Options
from mm.evaluation.page import render
from mm.evaluation.recording import Entrant, record_verdict
from mm.evaluation.verdict.answer import verdict_of
from mm.evaluation.verdict.ranking import ranked
from mm.evaluation.verdict.trial import Outcome, Trial, can_try
from mm.evaluation.workspace import CACHE, Workspace
from mm.media.base import Media

log = logging.getLogger(__name__)

REPORT, PAGE = "report.json", "index.html"


@torch.no_grad()
def evaluate(
    chosen: Sequence[Candidate], options: Options, progress: Progress = silent
) -> dict[str, Any] | None:
    """The report, on the main process. The processes share out the videos and the clips."""
    models, ledger = open_models(chosen, options), Ledger(options.output, "--output")
    first = models[0].pipeline
    with connect(first.device, first.config.parallel.timeout_seconds) as world:
        space = Workspace(options.output, world, progress if world.is_main else silent)
        if len(set(world.gather(tuple(model.checkpoint for model in models)))) > 1:
            raise UserError("A run saved a checkpoint as the processes started. Start again.")
        world.on_main(lambda: _check_output(models, options, ledger))
        world.on_main(lambda: _check_parts(models))
        evaluation = Evaluation(models, Material(models, options, space))
        results = evaluation.run()
        whole = world.on_main(lambda: evaluation.publish(results, ledger))
    return whole if world.is_main else None


def _check_output(models: Sequence[Model], options: Options, ledger: Ledger) -> None:
    sections = (data for model in models for data in (*model.data, model.config.data))
    datasets = (dataset.path for data in sections for dataset in data.datasets)
    output = options.output.resolve()
    for path in filter(None, (options.train_data, *datasets)):
        if output.is_relative_to(folder := Path(path).resolve()) and not _is_hidden(output, folder):
            raise UserError(
                f"--output: {options.output} is inside the dataset {path}, where its videos would "
                "count as clips. Choose another folder."
            )
    ledger.check(
        *(options.output / name for name in (REPORT, PAGE, f"{samples.VIDEOS}/prompts.json"))
    )


def _is_hidden(output: Path, dataset: Path) -> bool:
    """Whether it is a run's own folder for reports, which this dataset passes over."""
    if output == dataset or not is_eval_folder(output):
        return False
    # In a run that is its own dataset, a folder of that name may hold the user's clips.
    is_new = all(path.name == CACHE for path in output.glob("*"))
    return output.parent != dataset or is_new or holds_samples(output)


def _check_parts(models: Sequence[Model]) -> None:
    """Also where every video is there already, so that no weights would load."""
    for model in models:
        with about(model.name):
            model.source.check_parts()


class Evaluation:
    """Every method but `publish` is collective."""

    def __init__(self, models: Sequence[Model], material: Material) -> None:
        self._models = models
        self._material = material
        has_trial = material.space.world.on_main(lambda: can_try(models, material))
        self._trial = Trial(models, material) if has_trial else None
        self._outcome: Outcome | None = None
        self._prompts = material.prompts
        if self._trial and material.options.all_checkpoints:
            self._prompts = self._trial.prompts.subject
        self._notes = [
            *material.notes,
            *report.notes_on_training(material.trained, material.has_held_out, has_trial),
            *report.notes_on(models, self._prompts, material.framing),
            *(report.notes_on_the_base(models) if has_trial else ()),
        ]
        for note in self._notes:
            log.warning("%s", note)

    def run(self) -> list[report.Result]:
        made: dict[int, Sampled] = {}
        counts = dict.fromkeys(range(len(self._models)), len(self._prompts))
        if trial := self._trial:
            self._outcome = trial.run()
            if self._prompts == trial.prompts.subject:
                counts = {entrant.number: entrant.prompts for entrant in trial.entrants}
                made = {e.number: e.sampled[e.prompts] for e in trial.entrants}
                self._prompts = self._prompts[: max(counts.values())]
        results = []
        for number, model in enumerate(self._models):
            prompts = self._prompts[: counts[number]]
            sampled = made.get(number) or self._material.sample(model, prompts)
            results.append(self._result_of(model, prompts, sampled))
        return results

    def _result_of(self, model: Model, prompts: Sequence[Prompt], made: Sampled) -> report.Result:
        """Any videos of other subjects follow those of these prompts, and do not count."""
        material = self._material
        groups = np.array([prompt.group for prompt in prompts for _ in prompt.seeds])
        paths = made.paths[: len(groups)]
        sampled = Measured(made.measures[: len(groups)], groups)
        figures = figures_of(sampled, material.real, material.train)
        closest = None
        if material.train:
            distances = sampled.distances(material.train)
            video, clip = np.unravel_index(distances.argmin(), distances.shape)
            media = material.trained_on[material.train.groups[clip]]
            closest = report.Closest(paths[int(video)], media, float(distances.min()))
        if made.losses.overall:
            figures["val_loss"] = made.losses.overall
        return report.Result(model, made.settings, figures, made.losses.by_noise, paths, closest)

    def publish(self, results: Sequence[report.Result], ledger: Ledger) -> dict[str, Any]:
        material = self._material
        options = material.options

        def link(source: Path | Media) -> str:
            path = source if isinstance(source, Path) else material.measure.shown(source)
            return path.relative_to(ledger.folder).as_posix()

        def real_clip(prompt: Prompt) -> str | None:
            is_measured = prompt.is_caption and material.real
            return link(material.held[prompt.clip].media) if is_measured else None

        whole = report.build(results, self._real_figures(), self._prompts, real_clip, link)
        labels = [model["label"] for model in whole["models"]]
        metrics = report.ranked_by(self._models, material.has_held_out)
        if self._trial and self._outcome:
            verdict = verdict_of(self._trial, self._outcome, labels, link, real_clip)
        else:
            verdict = ranked(results, labels, metrics, len(self._prompts))
        entrants = [
            Entrant(model.name, model.trained, settings, model.pipeline.config, options.lora)
            for model, settings, *_ in results
        ]
        whole |= {"notes": self._notes, "ranked_by": metrics, "verdict": verdict}
        whole["settings"] = {
            "data": str(options.data or ", ".join(s.path for s in material.held.sources)),
            "features": options.features,
            "text_model": options.text_model,
            "real_clips": len(material.real.clips) if material.real else 0,
            "training_clips": len(material.train.clips) if material.train else 0,
            "measured_at": dict(
                zip(("frames", "height", "width", "fps"), material.framing, strict=False)
            ),
        }
        folders = (Path(model["videos"]).name for model in whole["models"])
        videos = dict(zip(folders, (result.videos for result in results), strict=True))
        samples.lay_out(videos, self._prompts, ledger)
        whole["export_command"] = record_verdict(verdict, entrants)
        write_json(ledger.folder / REPORT, whole, ledger.replacing)
        with ledger.replacing(ledger.folder / PAGE) as scratch:
            scratch.write_text(render(whole), "utf-8", errors="replace")
        log.info("See %s.", ledger.folder / PAGE)
        return whole

    def _real_figures(self) -> Figures:
        material = self._material
        if not (real := material.real):
            return {}
        figures = figures_of(real, None, material.train)
        captions = [material.held[clip].captions[0] for clip in real.groups.tolist()]
        by_caption = real._replace(groups=np.unique(captions, return_inverse=True)[1])
        return figures | {"diversity": varied} if (varied := diversity(by_caption)) else figures
