"""Sampling with the networks that train, so that previews work on every layout.

Each data-parallel group samples its own rows. All of them run the same number of passes, since
sharded weights make every pass collective.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mm.conditioning.given import PICTURES
from mm.config.values import Shape
from mm.data.feeds.features import FeatureFeed
from mm.data.loader import SampleReader
from mm.data.order import Sample, fixed_samples
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.autoencoders.base import DecodeNoise
from mm.encoders.frozen import Encoders
from mm.encoders.prompts import Prompt, States
from mm.loading.source import ModelSource
from mm.media.audio import Sound
from mm.media.sheets import as_picture
from mm.nn.features import AUDIO, VIDEO, Latents, Tensors
from mm.nn.states import Inputs
from mm.nn.transformer import Transformer
from mm.objectives.base import Guidance
from mm.parallel.experts import index_at
from mm.parallel.network import Network
from mm.sampling.denoise import Forward, Pass, SampleInputs, Settings
from mm.sampling.stage_loras import StageLoras
from mm.sampling.stages import Stages
from mm.sampling.step_cache import Peers
from mm.sampling.triggers import with_trigger
from mm.transforms.lora_overlay import on_predictor
from mm.transforms.training_adapters import without_training_adapters

T = TypeVar("T")
_ROWS_AHEAD = 32  # of later previews, whose captions are encoded while the encoders are loaded


@dataclass
class Panel:
    """Rows of labelled clips, [T, H, W, 3] bytes each."""

    name: str
    rows: list[list[tuple[str, np.ndarray]]]
    captions: list[str]  # one a row
    figures: dict[str, float] = field(default_factory=dict)
    sounds: list[Sound | None] = field(default_factory=list)  # of each row's first clip


class Variant(NamedTuple):
    """One column of a preview."""

    label: str
    network: Network
    steps: int
    guidance: Guidance


class _Row(NamedTuple):
    shape: Shape
    conditions: Sequence[Tensors]  # by stage
    text: Sequence[States] = ()  # by stage
    caption: str = ""
    truth: Tensor | None = None  # pixels as bytes, or latents if only those are stored
    pictures: Tensor | None = None  # that the text encoders read with a caption


class _Sampled(NamedTuple):
    """A row before it is decoded."""

    place: int  # in its panel
    caption: str
    clips: list[tuple[str, Tensor, DecodeNoise | None]]  # each with its label
    audio: Tensor | None


@contextmanager
def _cached(network: Network, call: Pass) -> Iterator[None]:
    """Inside, this rank's stages run their blocks through the step cache."""
    peers = Peers(network.mesh.sum_within_stage, network.mesh.all_sharers)
    usual = {stage: stage.runner for stage in network.stages if isinstance(stage, Transformer)}
    for stage in usual:
        stage.runner = call.cache.runner(call.name, stage, peers, keep_keys=False)
    try:
        yield
    finally:
        for stage, runner in usual.items():
            stage.runner = runner


class Previewer:
    def __init__(self, feed: FeatureFeed) -> None:
        config, reader, encoders = feed.config, feed.reader, feed.encoders
        dataset = reader.dataset
        self._loras = StageLoras(ModelSource(config), feed.job.read_loras)
        config = self._loras.with_their_settings(config, feed.job.stated or ())
        assert config.preview
        self.feed = feed
        self.job = feed.job
        self.mesh = feed.mesh
        self.settings = config.preview
        self.spec = config.spec
        steps, guidance = self.spec.sampling_defaults()
        if self.settings.guidance is not None:
            guidance = self.settings.guidance
        self.usual = self.settings.steps or steps, guidance
        captioned = replace(
            dataset, config=dataset.config.model_copy(update={"caption_dropout": 0})
        )
        self._reader = SampleReader(captioned, reader.seed, reader.store, self.spec)
        self._shows = self.mesh.pp_rank == self.mesh.cp_rank == self.mesh.tp_rank == 0
        self._stages = Stages(config)
        self._stages.check()  # A missing upscaler must stop the run before it trains.
        # With two stages, every rank encodes the conditions again at the first one's size.
        shrinks = self._stages.is_two and self.spec.conditioning.in_previews
        self._decoder = encoders
        audio = self.spec.audio_ae
        if (self._shows or shrinks) and encoders.ae is None:
            self._decoder = Encoders(
                self.spec.ae.build(), [], None, audio.build() if audio else None
            )
            self._decoder.offload()

        # Everything is encoded in one go, since the text encoders may be built for it.
        rows = self._prompt_rows()
        negative = self.spec.negative_prompt(self.settings.negative_prompt)
        captions = [(negative, None), *((row.caption, row.pictures) for row in rows)]
        self._batch_texts: dict[int, list[list[States]]] = {}  # by step, on the host
        steps_ahead = self._steps_ahead(self.job.done) if config.load_text_features else []
        self._negative, *texts = self._encode(captions, steps_ahead)
        self._prompts = [row._replace(text=text) for row, text in zip(rows, texts, strict=True)]

    def _mine(self, count: int) -> list[int]:
        """This group's rows. If it has fewer than the others, it repeats the last one."""
        groups = self.mesh.layout.dp_size
        return [min(start + self.mesh.dp_rank, count - 1) for start in range(0, count, groups)]

    def _prompt_rows(self) -> list[_Row]:
        """Without their text. Their conditions come from the data."""
        dataset = self._reader.dataset
        prompts = self.settings.prompts
        mine = self._mine(len(prompts))
        rows = [_Row(dataset.usual_shape(), [{}] * len(self._loras.stages))] * len(mine)
        if self.spec.conditioning.in_previews:
            starts = fixed_samples(dataset, len(prompts))
            wanted = [starts[index % len(starts)] for index in mine]
            distinct = list(dict.fromkeys(wanted))
            read = dict(zip(distinct, self._read(distinct, text=False), strict=True))
            rows = [read[sample] for sample in wanted]
        return [
            row._replace(caption=with_trigger(prompts[index], self.job.config.data), truth=None)
            for index, row in zip(mine, rows, strict=True)
        ]

    def _batch_samples(self, step: int) -> list[Sample]:
        samples = self.feed.first_samples(step)
        return [samples[index] for index in self._mine(len(samples))]

    def _batch_rows(self, step: int) -> list[_Row]:
        rows = self._read(self._batch_samples(step), text=not self._loras.adapts_text)
        if not (rows and self._loras.adapts_text):
            return rows
        if not self.job.config.load_text_features:
            texts = self._encode([(row.caption, row.pictures) for row in rows])
        else:  # Stored states lack the adapters' changes.
            if step not in self._batch_texts:
                self._encode([], self._steps_ahead(step))
            texts = tree_map_only(Tensor, current().upload, self._batch_texts.pop(step))
        return [row._replace(text=text) for row, text in zip(rows, texts, strict=True)]

    def _read(self, samples: Sequence[Sample], text: bool) -> list[_Row]:
        rows = []
        read = self.feed.read(self._reader, samples, text)
        for sample, (features, loaded) in zip(samples, read, strict=True):
            conditions = self.spec.conditioning.for_preview(features.video)
            row = _Row(
                sample.shape,
                self._by_stage(conditions, sample.shape),
                [features.text] * len(self._loras.stages),
                pictures=features.video.get(PICTURES),
            )
            if loaded:
                truth = loaded.video["mean"] if isinstance(loaded.video, Latents) else loaded.video
                row = row._replace(caption=loaded.caption, truth=truth)
            rows.append(row)
        return rows

    def _steps_ahead(self, first: int) -> list[int]:
        """This preview's step and the next ones', if adapters change their captions' states."""
        if not (self._loras.adapts_text and self.settings.batch):
            return []
        every, last = self.settings.every, self.job.config.train.steps
        count = max(1, _ROWS_AHEAD // self.settings.batch)
        later = range((first // every + 1) * every, last, every)
        return list(dict.fromkeys([first, *later[:count], last]))[:count]

    def _encode(
        self, captions: Sequence[tuple[str, Tensor | None]], steps_ahead: Sequence[int] = ()
    ) -> list[list[States]]:
        """Each caption's states for every stage. Those of the steps' batches are kept for later."""
        ahead = {step: self._batch_captions(step) for step in steps_ahead}
        adapters = self._loras.for_text()
        wanted = chain(captions, *ahead.values())
        prompts = [Prompt(*caption, of_stage) for caption in wanted for of_stage in adapters]
        states = iter(self.feed.encode_prompts(prompts))

        def take(count: int) -> list[list[States]]:
            return [list(islice(states, len(adapters))) for _ in range(count)]

        texts = take(len(captions))
        self._batch_texts = {step: _on_host(take(len(rows))) for step, rows in ahead.items()}
        return texts

    def _batch_captions(self, step: int) -> list[tuple[str, Tensor | None]]:
        return [
            (loaded.caption if loaded else "", _on_host(features.video.get(PICTURES)))
            for features, loaded in self.feed.read(self._reader, self._batch_samples(step), False)
        ]

    @torch.no_grad()
    def panels(self, step: int, variants: Sequence[Variant]) -> list[Panel]:
        kinds = (
            ("prompts", self._prompts, len(self.settings.prompts)),
            ("batch", self._batch_rows(step), len(self.feed.first_samples(step))),
        )
        sampled = {
            name: self._sample_rows(rows, count, variants) for name, rows, count in kinds if count
        }
        # The decoder comes to the device once for all rows.
        with self._decoder.on_device(text=False) if any(sampled.values()) else nullcontext():
            decoded = {name: list(map(self._decode, rows)) for name, rows in sampled.items()}
        panels = []
        for name, mine in decoded.items():
            shown = sorted(self.job.world.collect(mine), key=lambda entry: entry[0])
            pictures = [entry[1] for entry in shown]
            captions = [entry[2] for entry in shown]
            panels.append(Panel(name, pictures, captions, sounds=[entry[3] for entry in shown]))
        return panels

    def _sample_rows(
        self, rows: list[_Row], count: int, variants: Sequence[Variant]
    ) -> list[_Sampled]:
        """Those that this rank is to show."""
        shown = []
        for turn, (index, row) in enumerate(zip(self._mine(count), rows, strict=True)):
            sampled = [self._sample(row, v, self.settings.seed + index) for v in variants]
            if self._shows and index == turn * self.mesh.layout.dp_size + self.mesh.dp_rank:
                pairs = zip(variants, sampled, strict=True)
                clips = [(v.label, latents[VIDEO], noise) for v, (latents, noise) in pairs]
                clips += [] if row.truth is None else [("ground truth", row.truth, None)]
                shown.append(_Sampled(index, row.caption, clips, sampled[0][0].get(AUDIO)))
        return shown

    def _decode(self, row: _Sampled) -> tuple[int, list[tuple[str, np.ndarray]], str, Sound | None]:
        pictures = [(label, self._picture(clip, noise)) for label, clip, noise in row.clips]
        sound = None if row.audio is None else self._decoder.decode_audio(row.audio)
        return row.place, pictures, row.caption, sound

    def _sample(self, row: _Row, variant: Variant, seed: int) -> tuple[Tensors, DecodeNoise | None]:
        config = self.job.config
        batched = config.sampling.batch_guidance is not False
        settings = Settings(row.shape, config.data.rate, variant.steps, variant.guidance, batched)
        settings = settings._replace(step_cache=self.settings.step_cache)

        def forward(stage: int, inputs: Inputs, call: Pass) -> Tensor | Tensors:
            network = variant.network.at(call.timestep)
            changes = self._loras.by_expert(stage)[index_at(config.spec, call.timestep)]
            with (
                without_training_adapters(network.stages) as undoing,
                on_predictor(network.stages, [undoing, *changes]),
                _cached(network, call),
            ):
                return network(inputs)

        def passes(stage: int) -> AbstractContextManager[Forward]:
            return nullcontext(partial(forward, stage))

        generator = torch.Generator().manual_seed(seed)
        by_stage = zip(self._stages.prompts(settings), row.conditions, strict=True)
        sample = [
            SampleInputs([row.text[stage], self._negative[stage]][:prompts], generator, conditions)
            for stage, (prompts, conditions) in enumerate(by_stage)
        ]
        with variant.network.evaluating():
            (latents,) = self._stages.sample(passes, [sample], settings)
        return _on_host(dict(latents)), self.spec.decode_noise(generator)

    def _by_stage(self, conditions: Tensors, shape: Shape) -> list[Tensors]:
        stages, first = self._stages, conditions
        if not stages.is_two:
            return [first]
        if first:
            assert self._decoder.ae is not None
            with self._decoder.on_device(text=False):
                first = stages.shrink_latents(first, shape, self._decoder.ae)
        return [first, stages.for_refining(conditions)]

    def _picture(self, clip: Tensor, noise: DecodeNoise | None) -> np.ndarray:
        assert self._decoder.ae is not None
        if clip.is_floating_point():
            tiled = bool(self.job.config.sampling.tiled_decoding)
            clip = self._decoder.ae.decode(current().upload(clip), tiled, noise)
        return as_picture(clip.to(HOST))


def _on_host(tree: T) -> T:
    moved: T = tree_map_only(Tensor, lambda tensor: tensor.to(HOST), tree)
    return moved
