"""The models that are compared: their weights, their adapters, and what they were tuned from."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.runs import EMA_MARK, names_run, split_ema
from mm.common.triggers import has_trigger_word, with_other_trigger, with_trigger_word
from mm.config.conditions import Kinds
from mm.config.data import DataConfig
from mm.config.sources import Tree, merge_sources
from mm.config.validation import validate
from mm.evaluation import data_settings
from mm.evaluation.candidates import Candidate, find_run, is_student, started_from
from mm.evaluation.deployment import SIZE, Deployment, exported, with_sampler_of, without_judged
from mm.evaluation.options import Options
from mm.loading.config import Config
from mm.loading.exported import carried_by
from mm.loading.parent import PARTS
from mm.loading.sampling_loras import split_source
from mm.loading.source import ModelSource
from mm.loading.trained import Trained
from mm.sampling.merging import Survival
from mm.sampling.pipeline import Pipeline
from mm.sampling.request import Request
from mm.weights.digests import is_digest_of

_HARMLESS = 0.01  # of an update: what a merge may lose of it, or add to it as noise


@dataclass(eq=False)
class Model:
    candidate: Candidate
    options: Options
    pipeline: Pipeline
    source: ModelSource
    config: Config  # the pipeline's, with the data and validation sections of training
    trained: Trained | None = None  # the checkpoint that it stands for
    adapter: str | None = None  # where its adapter is read, with any @high or @low
    strength: float = 1.0

    @property
    def run(self) -> Trained | None:
        """Its own checkpoint, or else the one that its base comes from."""
        return self.trained or self.source.trained

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def checkpoint(self) -> Path | None:
        """The folder that it stands for, also where it is judged as an exported file."""
        return self.trained.folder if self.trained else None

    @property
    def step(self) -> int | None:
        return self.trained.manifest.step if self.trained else None

    @property
    def has_adapter(self) -> bool:
        return self.adapter is not None

    @property
    def trained_with(self) -> Tree:
        return self.run.manifest.config if self.run else {}

    @property
    def data(self) -> list[DataConfig]:
        """What it trained on, if that is known."""
        return [validate(DataConfig, self.trained_with["data"], "data")] if self.run else []

    def given_kinds(self, files: Collection[str]) -> Kinds:
        """What it cannot do without, and those of a clip's kinds of file that it follows."""
        conditioning = self.config.spec.conditioning
        usable = conditioning.followed & conditioning.columns.union(self.config.file_kinds)
        kinds = conditioning.required | usable.intersection(files)
        return kinds | {"first_frame"} if self.config.task == "i2v" else kinds

    def with_own_trigger(self, caption: str, other: str | None) -> str:
        """A caption that was read with the other trigger, as this model would have read it."""
        trigger = (self.config.data.trigger or "").strip()
        other = (other or "").strip()
        if not trigger or trigger == other:
            return caption
        if other and not caption.startswith(f"{other} ") and has_trigger_word(caption, other):
            return with_other_trigger(caption, other, trigger)  # It stood for a placeholder.
        return with_trigger_word(caption.removeprefix(f"{other} "), trigger)

    def request(self, given: Mapping[str, Any], seed: int) -> Request:
        steps, guidance = self.candidate.steps, self.candidate.guidance
        negative = self.options.negative_prompt
        step_cache = self.options.step_cache
        return self.pipeline.request(
            negative, given, [None] * 3, None, steps, guidance, seed, step_cache, as_baseline=True
        )

    def identity(self) -> str:
        """All that decides its videos, bar the request. It reads each weight file once."""
        return self._identity

    @cached_property
    def _identity(self) -> str:
        tree, run = self.pipeline.config.as_tree(), self.source.run
        parts = self.config.spec.weighted_parts.items()
        weights = {k: p.weights_digest() for k, p in parts if not (run and "predictor" in k)}
        weights |= self.source.base_digests()
        return digest_of(
            [tree[key] for key in ("task", "lora", "sampling", *PARTS)],
            [tree["train"][key] for key in ("precision", "seed")],
            weights,
            run and [run.manifest.files, run.manifest.weights, run.ema, self.source.adapted],
            [lora.digest() for lora in self.pipeline.loras],
            self.pipeline.stage_loras.digests(),
            self.pipeline.stages.digest(),
            *self.pipeline.merge_settings(),
        )

    def is_tuned_from(self, base: "Model") -> bool:
        """Whether it is an adapter on that model, or a run that started from it."""
        if base is self or base.candidate.is_lora:
            return False
        is_on_it = self.candidate.is_lora and self.candidate.model == base.candidate.model
        if is_on_it and self.candidate.before_training == base.candidate.before_training:
            # On a LoRA run, an adapter takes the place of the run's own.
            return self.source.adapted == base.source.adapted
        if not (run := self.trained):
            return False
        if base.candidate.before_training and base.trained_with == run.manifest.config:
            return True
        if base.source.trained and base.source.adapted and started_from(run, base.source.trained):
            return True
        if base.trained or _architecture(self.source) != _architecture(base.source):
            return False
        predictor = base.source.config.spec.predictor
        if Deployment(self.options).names_weights:  # The user's own files stand for the base.
            return base.candidate.is_base
        stored = run.manifest.weights.get("predictor")
        return bool(stored and is_digest_of(stored, predictor.experts()[0].config))

    def at_strength(self, strength: float) -> "Model":
        """With its adapter at this strength in place of its own. Its name stays."""
        assert self.adapter, "only an adapter has a strength"
        source = self.source if self.candidate.is_lora else self.source.without_adapter()
        others = self.candidate.loras[:-1] if self.candidate.is_lora else self.candidate.loras
        loras = [*others, f"{self.adapter}:{strength}"]
        pipeline = Pipeline(source, loras, None, self.pipeline, self.options.merges)
        return replace(self, pipeline=pipeline, strength=strength)

    def sampling_as(self, base: "Model") -> "Model":
        """A full fine-tune with its base's sampler, which an adapter has by lying on that base."""
        source = with_sampler_of(self.source, base.pipeline.config)
        pipeline = Pipeline(source, self.candidate.loras, None, self.pipeline, self.options.merges)
        data = {"data": self.config.data, "validation": self.config.validation}
        return replace(
            self, pipeline=pipeline, source=source, config=pipeline.config.with_values(data)
        )

    def survival(self) -> float | None:
        """The share of its adapter's update that the merge keeps. None if nothing is merged."""
        return self._survival.share if self._survival else None

    @cached_property
    def _survival(self) -> Survival | None:
        if not self.has_adapter or (self.options.lora and not self.candidate.is_lora):
            return None
        return self.pipeline.survival()

    def as_trained(self, tuned: "Model | None" = None) -> "Model | None":
        """Its weights, exact, on the base and with the sampler of its run, with no other adapter.

        A base takes the run of a model that is `tuned` from it. The size and the prompts stay. None
        if that is no different from this model, or if those weights are not on this machine.
        """
        run = (tuned or self).trained
        has_others = self.options.lora or self.pipeline.stage_loras.loras
        if not (run and (self.options.as_used or has_others)):
            return None
        with suppress(UserError):
            source = Deployment(self.options).as_trained(run, before_training=bool(tuned))
            size = {key: getattr(self.pipeline.config.data, key) for key in SIZE}
            source = data_settings.at_size(source, size, stated=())
            loras = []
            if self.has_adapter and not tuned:
                source = source.without_adapter()
                loras = [f"{_name_of(run)}:{self.strength}"]
            if not _is_here(source):
                return None
            source.check_parts()
            pipeline = Pipeline(source, loras, None, self.pipeline)
            data = {"data": self.config.data, "validation": self.config.validation}
            other = replace(
                self,
                candidate=self.candidate._replace(steps=None, guidance=None),
                options=replace(self.options, lora=(), merge=False),
                pipeline=pipeline,
                source=source,
                config=pipeline.config.with_values(data),
            )
            return other if has_others or self._differs_from(other) else None
        return None

    def _differs_from(self, other: "Model") -> bool:
        survival = self._survival
        if survival and max(abs(1 - survival.share), survival.noise) > _HARMLESS:
            return True
        return self._setting() != other._setting()

    def _setting(self) -> list[object]:
        """Its base's weights and its sampler, however they were named."""
        config = self.pipeline.config
        spec = config.spec
        steps, guidance = spec.sampling_defaults()
        sampler = spec.diffusion.model_dump(mode="json")
        keys = ("sampler", "sample_sigmas", "sample_schedule", "sample_shift", "sample_boundary")
        return [
            _base_weights(self.source),
            spec.predictor.quantize,
            self.pipeline.precision,
            self.candidate.steps or steps,
            guidance if self.candidate.guidance is None else self.candidate.guidance,
            [sampler.get(key) for key in keys],
            config.sampling.upscaler,
        ]


@contextmanager
def about(name: str) -> Iterator[None]:
    """So that an error says which of the models it is about."""
    try:
        yield
    except UserError as error:
        raise error if name in str(error) else UserError(f"{name}: {error}") from None


def open_models(chosen: Sequence[Candidate], options: Options) -> list[Model]:
    """No weights load yet. A base or a published model follows the first judged run's data."""
    deployment = Deployment(options)
    opened = _open_sources(chosen, options, deployment)
    pairs = list(zip(chosen, opened, strict=True))
    judged = [(source, run) for candidate, (source, run) in pairs if run and not candidate.is_base]
    any_runs = [(source, source.run) for source, _ in opened if source.run]
    lead_source, lead = next(iter(judged or any_runs), (None, None))
    clips = options.data or data_settings.own_clips(lead)
    typed = merge_sources(options.overrides).stated
    files = [split_source(c.loras[-1])[0] for c in chosen if c.is_lora]
    runs = [run for _, run in judged if run.lora]
    size = data_settings.size_of(lead) if lead else {}
    bases = [source for candidate, (source, _) in pairs if candidate.is_base]
    bases = [base for base in bases if lead_source and _family(base) == _family(lead_source)]
    if lead and judged and bases:
        size = data_settings.video_size(lead, bases[0])

    models: list[Model] = []
    for candidate, (source, trained) in pairs:
        alike = bool(lead_source and _family(lead_source) == _family(source))
        own = None if candidate.is_base and judged and alike else trained
        if not trained and candidate.is_lora and not (judged and alike):
            own = source.run
        stated = source.config.stated_keys() - (deployment.stated - typed)
        keeps_size = own and not candidate.is_lora and own.manifest.shape[0] > 1
        if alike and not keeps_size:
            source = data_settings.at_size(source, size, typed | deployment.stated)
        with about(candidate.name):
            if options.as_used:
                source = without_judged(source, runs, files)
            loras = list(candidate.loras)
            adapter, strength = _adapter(candidate, trained, options)
            if candidate.is_lora:
                loras[-1] = f"{adapter}:{strength}"
            earlier = models[0].pipeline if models else None
            pipeline = Pipeline(source, loras, None, earlier, options.merges)
            manifest = run.manifest if (run := own or lead) else None
            sized = bool(own) or alike
            config = data_settings.with_data(pipeline.config, manifest, sized, stated, clips)
            triggers = _triggers_in_files(candidate, source, pipeline)
        if triggers and not trained and "data.trigger" not in stated:
            config = config.with_values({"data.trigger": triggers[0]})
        model = Model(candidate, options, pipeline, source, config, trained, adapter, strength)
        if (
            options.as_used
            and trained
            and not (candidate.is_lora or candidate.is_base or is_student(trained))
        ):
            own_bases = (base for base in models if base.candidate.is_base)
            if base := next(filter(model.is_tuned_from, own_bases), None):
                model = model.sampling_as(base)
        models.append(model)
    return models


def _open_sources(
    chosen: Sequence[Candidate], options: Options, deployment: Deployment
) -> list[tuple[ModelSource, Trained | None]]:
    """Each one's whole model, and the checkpoint that it stands for."""
    adapters = [_adapter_run(candidate, options) for candidate in chosen]
    any_run = any(adapters) or any(names_run(candidate.model) for candidate in chosen)
    opened = list[tuple[ModelSource, Trained | None]]()
    for_loras: dict[tuple[str, bool], ModelSource] = {}
    base = None
    for candidate, adapter in zip(chosen, adapters, strict=True):
        key = (candidate.model, candidate.before_training)
        if candidate.is_lora and key in for_loras:
            opened.append((for_loras[key], adapter))
            continue
        ema = options.ema and (names_run(candidate.model) or not any_run)
        with about(candidate.name):
            if candidate.is_base or candidate.is_lora:
                if ema and any_run and not find_run(candidate.model).manifest.config.get("ema"):
                    ema = False
                pairs = zip(chosen, adapters, strict=True)
                on_it = [run for other, run in pairs if run and other.model == candidate.model]
                task = _task_of(on_it[0]) if on_it and options.as_used else {}
                source = deployment.base(candidate.model, ema, candidate.before_training, task)
            else:
                source = deployment.whole(candidate.model, ema)
        is_own = source.adapted and not candidate.is_lora
        opened.append((source, source.run if is_own else adapter))
        is_given_base = candidate.is_base and options.as_used
        base = for_loras[key] = source if is_given_base else _base_for_loras(source, base)
    return opened


def _adapter_run(candidate: Candidate, options: Options) -> Trained | None:
    if not (candidate.is_lora and names_run(name := split_source(candidate.loras[-1])[0])):
        return None
    with about(candidate.name):
        run = find_run(name, options.ema and (options.as_used or _is_of_model(name, candidate)))
    if not run.lora:
        raise UserError(f"{name} is not a LoRA run, so it takes no strength and no expert.")
    return run


def _is_of_model(name: str, candidate: Candidate) -> bool:
    return split_ema(name)[0].resolve() == split_ema(candidate.model)[0].resolve()


def _adapter(
    candidate: Candidate, run: Trained | None, options: Options
) -> tuple[str | None, float]:
    """Where its adapter is read, and its strength."""
    if not candidate.is_lora:
        return _name_of(run) if run and run.lora else None, 1.0
    name, expert, strength = split_source(candidate.loras[-1])
    if run:
        name = str(exported(run, options.output)) if options.as_used else _name_of(run)
    return f"{name}@{expert}" if expert else name, strength


def _name_of(run: Trained) -> str:
    return f"{run.folder}{EMA_MARK if run.ema else ''}"


def _task_of(run: Trained) -> Tree:
    """The conditions that an adapter trained with, which its base must then take too."""
    saved = run.manifest.config
    task = {key: saved[key] for key in ("conditions", "conditioner") if saved.get(key)}
    return task | {"task": "i2v"} if saved["task"] == "i2v" else task


def _triggers_in_files(candidate: Candidate, source: ModelSource, pipeline: Pipeline) -> list[str]:
    """Those of an export. A file that names none gets that of the run it is compared with."""
    if candidate.is_lora:
        return [trigger for entry in pipeline.loras[-1].metadata for trigger in entry.triggers]
    return [] if source.run else list(carried_by(source.config.spec.predictor).triggers)


def _base_for_loras(source: ModelSource, before: ModelSource | None) -> ModelSource:
    """A LoRA stands in for a LoRA run's own adapter, so that the run's export equals the run."""
    if not (source.run and source.run.lora):
        return source
    if before and source.run.manifest.config.get("distill"):  # its few steps suit no other LoRA
        return before
    return source.without_adapter()


def _family(source: ModelSource) -> list[object]:
    spec = source.config.spec
    return [spec.predictor.model_id, spec.ae.model_id, spec.multiples]


def _architecture(source: ModelSource) -> list[object]:
    return [*_family(source), source.config.spec.predictor.dimensions]


def _is_here(source: ModelSource) -> bool:
    """Whether it loads without a download."""
    parts = source.config.spec.weighted_parts.items()
    needed = (part for key, part in parts if source.from_files or "predictor" not in key)
    return all(part.is_cached() for part in needed)


def _base_weights(source: ModelSource) -> list[str]:
    """Digests that are the same for a run, and for a config that starts from it."""
    experts = source.config.spec.predictor.experts()
    if not (run := source.run):
        return [expert.config.weights_digest() for expert in experts]
    own = digest_of(run.manifest.files, run.ema)
    bases = [None if run.lora and source.adapted else run.base(expert) for expert in experts]
    return [base.config.weights_digest() if base else own for base in bases]
