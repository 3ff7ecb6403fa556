"""Which clips the models trained on. A figure from those would reward a model that copies them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mm.common.errors import UserError, first_line
from mm.common.runs import INDEX, names_checkpoint, names_run
from mm.config.data import DataConfig
from mm.data.changes import as_trained, in_clip_list
from mm.data.dataset import Dataset
from mm.data.overlap import shared_clips
from mm.evaluation.clips import Scanner, unmarked_rows
from mm.evaluation.models import Model
from mm.evaluation.options import Options
from mm.loading.lora.locate import split_expert
from mm.loading.sampling_loras import split_source
from mm.loading.source import find_checkpoint
from mm.loading.stored import config_as_trained
from mm.loading.trained import Trained
from mm.media.base import Media
from mm.weights.parents import kept, run_of


def _parents(run: Trained) -> Iterator[Trained]:
    """The runs that gave this one its weights, adapters or teacher, if they are still there."""
    adapters = split_expert(run.lora.from_pretrained or "")[0] if run.lora else None
    teacher = (run.manifest.config.get("distill") or {}).get("teacher")
    for name in (run.predictor.from_pretrained, adapters, kept(run_of(run.folder), teacher)):
        with suppress(UserError):
            if name and names_checkpoint(name):
                yield Trained.open(name)


def _runs(models: Sequence[Model]) -> list[Trained]:
    """One checkpoint for each set of clips that trained a model, a LoRA or a parent."""
    runs = [model.run for model in models if model.run]
    loras = {split_source(lora)[0] for model in models for lora in model.candidate.loras}
    for name in sorted(filter(names_run, loras)):
        if found := find_checkpoint(name, ema=False):
            runs.append(Trained(*found, ema=False))
    seen = {run.folder for run in runs}
    for run in runs:  # which grows
        for parent in _parents(run):
            if parent.folder not in seen:
                seen.add(parent.folder)
                runs.append(parent)
    return list({run.manifest.data: run for run in runs}.values())


def _index(run: Trained) -> Path:
    return run_of(run.folder) / INDEX


class TrainingData:
    """Creating it is collective."""

    def __init__(
        self, models: Sequence[Model], held: Dataset, scanner: Scanner, options: Options
    ) -> None:
        self._runs = scanner.world.on_main(lambda: _runs(models))
        self.notes = list[str]()
        self._known = list[Dataset]()
        self._by_clips = dict[str, Dataset]()
        for run in self._runs:
            try:
                config = config_as_trained(run.folder, run.manifest.config)
                data = config.data.model_copy(update={"index_dir": None})
                listed = scanner.scan(data, condition_kinds=config.file_kinds)
                self._known.append(as_trained(_index(run), run.manifest.data, listed))
                self._by_clips[run.manifest.data] = self._known[-1]
            except UserError as error:
                self.notes.append(
                    f"The training data of {run_of(run.folder)} cannot be read, so copies of its "
                    f"clips may pass for held out. Give it as --train-data. {first_line(error)}"
                )
        if options.train_data:
            self.notes = []
            given = [self._named(options.train_data, held, scanner)]
        else:
            given = [unmarked_rows(held)] if held.listing.held_out.any() else []
        self._given = given
        # These are searched for the clips that the videos copy.
        self.searched = given if options.train_data else given + self._known
        if options.train_data or not self._runs:  # a run knows better which rows it left out
            self._known += given

    def of(self, model: Model) -> list[Dataset]:
        """What this model itself trained on, as far as that is known."""
        own = self._by_clips.get(model.trained.manifest.data) if model.trained else None
        return [own] if own is not None else self._given

    def before(self, model: Model) -> list[Dataset]:
        """What the runs trained on that this model started from."""
        runs = _parents(model.trained) if model.trained else filter(None, [model.run])
        found = (self._by_clips.get(run.manifest.data) for run in runs)
        return [dataset for dataset in found if dataset is not None]

    @property
    def began_from_scratch(self) -> bool:
        """Whether a model began from random weights, so that its captions are all that it knows."""
        return any(not run.predictor.from_pretrained for run in self._runs)

    @staticmethod
    def _named(path: Path, held: Dataset, scanner: Scanner) -> Dataset:
        frames, height, width = held.config.shapes[0]
        size = {"frames": frames, "height": height, "width": width, "fps": held.config.fps}
        data = DataConfig.model_validate({"path": str(path), "buckets": "auto_length", **size})
        try:
            return scanner.scan(data, needs_captions=False)
        except UserError as error:
            raise UserError(str(error).replace("data.path:", "--train-data:")) from None

    def among(self, candidates: Sequence[tuple[Dataset, Sequence[int]]]) -> set[str]:
        """The names of those that trained, of some clips of each dataset."""
        found, media = set[str](), dict[Media, None]()
        for dataset, clips in candidates:
            media |= dict.fromkeys(dataset[clip].media for clip in clips)
            for run in self._runs:  # its own list still has a clip that was moved or marked later
                listed = in_clip_list(_index(run), run.manifest.data, dataset)
                found |= {dataset[clip].media.name for clip in clips if listed[clip]}
        for dataset in self._known:
            found.update(shared_clips(list(media), dataset))
        return found
