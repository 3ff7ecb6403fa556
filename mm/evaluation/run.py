"""`mm eval`: every check that can fail quickly, then one model at a time, then the report."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mm.common.errors import UserError
from mm.common.files import write_json
from mm.common.outputs import Ledger
from mm.common.progress import Progress, silent
from mm.distributed.world import connect
from mm.evaluation import clips, report, samples
from mm.evaluation.losses import Losses, validation_losses, validation_samples
from mm.evaluation.measuring import Measurer
from mm.evaluation.metrics import Measured, diversity, figures_of
from mm.evaluation.models import Candidate, Model, about, open_models
from mm.evaluation.options import Options
from mm.evaluation.page import render
from mm.evaluation.trained_on import TrainingData
from mm.evaluation.workspace import CACHE, Workspace
from mm.media.base import ClipError, Media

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
        world.on_main(lambda: _check_output(models, options, ledger))
        world.on_main(lambda: _check_parts(models))
        evaluation = Evaluation(models, options, space)
        results = [evaluation.result_of(model) for model in models]
        whole = world.on_main(lambda: evaluation.publish(results, ledger))
    return whole if world.is_main else None


def _check_output(models: Sequence[Model], options: Options, ledger: Ledger) -> None:
    trained_on = (
        dataset.path for model in models for data in model.data for dataset in data.datasets
    )
    for path in filter(None, (options.data, options.train_data, *trained_on)):
        if options.output.resolve().is_relative_to(Path(path).resolve()):
            raise UserError(
                f"--output: {options.output} is inside the dataset {path}, where its videos would "
                "count as clips. Choose another folder."
            )
    ledger.check(
        *(options.output / name for name in (REPORT, PAGE, f"{samples.VIDEOS}/prompts.json"))
    )


def _check_parts(models: Sequence[Model]) -> None:
    """Also where every video is there already, so that no weights would load."""
    for model in models:
        with about(model.name):
            model.source.check_parts()


class Evaluation:
    """Every method but `publish` is collective."""

    def __init__(self, models: Sequence[Model], options: Options, space: Workspace) -> None:
        self.options = options
        self.space = space
        self.scanner = clips.Scanner(space.folder / CACHE / "index", space.world, space.progress)
        lead = next((model for model in models if model.run), models[0])
        self.held = held = self.scanner.held_out(lead, models)
        self.framing = clips.common_framing(models, held)
        assert lead.config.validation
        most = max(lead.config.validation.max_clips, options.max_prompts or 0)
        chosen = clips.real_clips(held, self.framing, most)
        training = TrainingData(models, held, self.scanner, options)
        self.trained = self._trained_clips(models, chosen, training)
        unseen = [clip for clip in chosen if held[clip].media.name not in self.trained]
        self.has_held_out = bool(unseen)
        self.notes = training.notes + report.notes_on_training(self.trained, self.has_held_out)
        chosen = unseen or chosen
        prompts = clips.prompts_for(held, chosen, options)
        for model in models:
            with about(model.name), suppress(ClipError):  # such a clip is left out below
                samples.request_for(model, held, prompts[0].clip, 0)
        self.measure = Measurer(options, self.framing, space)
        space.world.on_main(space.create)

        media, captions = zip(*((held[c].media, held[c].captions[0]) for c in chosen), strict=True)
        self.real = self._readable("real clips", media, chosen, captions)
        if not self.real:
            raise UserError(f"--data: none of the held-out clips of {options.data} can be read.")
        self.prompts = clips.prompts_for(held, self.real.groups.tolist(), options)

        self.trained_on, notes = space.world.on_main(
            lambda: clips.training_clips(training.searched, self.framing, options.train_clips)
        )
        self.train = self._readable("training clips", self.trained_on, range(len(self.trained_on)))
        self.notes += notes + report.notes_on(models, self.prompts, self.framing)
        for note in self.notes:
            log.warning("%s", note)

    def _trained_clips(
        self, models: Sequence[Model], real: Sequence[int], training: TrainingData
    ) -> set[str]:
        """The names of those that would be measured against, and that any model trained on."""
        candidates = [(self.held, real)]
        for model in models:
            with about(model.name):
                held = self.scanner.held_out(model)
            candidates.append((held, [sample.clip for sample in validation_samples(model, held)]))
        return self.space.world.on_main(lambda: training.among(candidates))

    def _readable(
        self,
        task: str,
        media: Sequence[Media],
        groups: Sequence[int],
        captions: Sequence[str] = (),
    ) -> Measured | None:
        measured, kept = [], []
        for found, group in zip(self.measure(task, media, captions), groups, strict=True):
            if isinstance(found, ClipError):
                log.warning("Skipping %s", found)
            else:
                measured.append(found)
                kept.append(group)
        return Measured(measured, np.array(kept)) if measured else None

    def result_of(self, model: Model) -> report.Result:
        space, each = self.space, [prompt for prompt in self.prompts for _ in prompt.seeds]
        with about(model.name):
            identity = space.world.on_main(model.identity)
            videos = samples.Videos(model, identity, self.prompts, self.held, space)
            videos.encode_ahead()
            losses = Losses(None, {})
            if self.has_held_out:
                held = self.scanner.held_out(model)
                losses = validation_losses(model, identity, held, self.trained, space)
            videos.make()
        paths = videos.paths
        model.pipeline.unload()
        measured = []
        for found in self.measure(
            "measure", [Media(str(p)) for p in paths], [p.text for p in each]
        ):
            if isinstance(found, ClipError):
                raise UserError(f"{found} Delete it, and it is made again.")
            measured.append(found)
        sampled = Measured(measured, np.array([prompt.group for prompt in each]))
        figures, closest = figures_of(sampled, self.real, self.train), None
        if self.train:
            distances = sampled.distances(self.train)
            video, clip = np.unravel_index(distances.argmin(), distances.shape)
            media = self.trained_on[self.train.groups[clip]]
            closest = report.Closest(paths[video], media, float(distances.min()))
        figures |= {"val_loss": losses.overall} if losses.overall else {}
        return report.Result(model, videos.settings, figures, losses.by_noise, paths, closest)

    def publish(self, results: Sequence[report.Result], ledger: Ledger) -> dict[str, Any]:
        assert self.real
        real, held = figures_of(self.real, None, self.train), self.held
        captions = [held[clip].captions[0] for clip in self.real.groups.tolist()]
        by_caption = self.real._replace(groups=np.unique(captions, return_inverse=True)[1])
        real |= {"diversity": varied} if (varied := diversity(by_caption)) else {}

        def link(source: Path | Media) -> str:
            path = source if isinstance(source, Path) else self.measure.shown(source)
            return path.relative_to(ledger.folder).as_posix()

        shown = [None if p.group != p.clip else held[p.clip].media for p in self.prompts]
        whole = report.build(results, real, self.prompts, shown, link)
        whole["notes"] = self.notes
        whole["ranked_by"] = report.ranked_by(
            [result.model for result in results], self.has_held_out
        )
        whole["settings"] = {
            "data": str(self.options.data),
            "features": self.options.features,
            "text_model": self.options.text_model,
            "real_clips": len(self.real.clips),
            "training_clips": len(self.train.clips) if self.train else 0,
            "measured_at": dict(
                zip(("frames", "height", "width", "fps"), self.framing, strict=False)
            ),
        }
        folders = (Path(model["videos"]).name for model in whole["models"])
        videos = dict(zip(folders, (result.videos for result in results), strict=True))
        samples.lay_out(videos, self.prompts, ledger)
        write_json(ledger.folder / REPORT, whole, ledger.replacing)
        with ledger.replacing(ledger.folder / PAGE) as scratch:
            scratch.write_text(render(whole), "utf-8", errors="replace")
        log.info("See %s.", ledger.folder / PAGE)
        return whole
