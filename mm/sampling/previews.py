"""Sampling with the engines that train, so that previews work on every layout.

Each data-parallel group samples its own rows. All of them run the same number of passes, since
sharded weights make every pass a meeting of the ranks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm.config.values import Shape
from mm.data.feeds.features import features_of
from mm.data.loader import SampleReader
from mm.data.order import Sample, fixed_samples, order_of
from mm.device import DTYPES, current
from mm.device.cpu import HOST
from mm.encoders.autoencoders.base import DecodeNoise
from mm.encoders.frozen import Encoders
from mm.families.spec import ModelSpec
from mm.media.sheets import as_picture
from mm.nn.features import Features, Visuals
from mm.nn.predictor import Inputs
from mm.objectives.base import Guidance
from mm.parallel.network import Engine
from mm.recipes.base import Job, Panel
from mm.recipes.model import stack_text
from mm.sampling.denoise import FirstFrame, Pass, Settings, sample_latents

States = tuple[Tensor, ...]


class Variant(NamedTuple):
    """One column of a preview."""

    label: str
    engines: Sequence[Engine]  # one an expert
    steps: int
    guidance: Guidance


class _Row(NamedTuple):
    """A later pipeline stage knows only the shape."""

    shape: Shape
    caption: str = ""
    text: States = ()
    first: FirstFrame = FirstFrame()
    truth: Tensor | None = None  # pixels as bytes, or latents if only those are stored


def caption_states(
    job: Job, reader: SampleReader, encoders: Encoders, captions: Sequence[str]
) -> list[States]:
    """From the encoders or the store. If neither has them, encoders are built just for this."""
    if not encoders.text:
        if (store := reader.store) and all(store.text_path(text).exists() for text in captions):
            return [tuple(map(current().upload, store.read_text(text))) for text in captions]
        precision = DTYPES[job.config.train.precision or "fp32"]
        encoders = Encoders.build(ModelSpec.of(job.config), precision, video=False)
    with encoders.on_device():
        return [encoders.encode_caption(text) for text in captions]


class Previewer:
    def __init__(self, job: Job, reader: SampleReader, encoders: Encoders) -> None:
        config, dataset = job.config, reader.dataset
        assert config.preview
        self.job, self.settings, self.spec = job, config.preview, ModelSpec.of(config)
        self.encoders, self.mesh = encoders, job.mesh
        steps, guidance = self.spec.sampling_defaults()
        own = self.settings.guidance
        self.usual = self.settings.steps or steps, guidance if own is None else own
        captioned = replace(
            dataset, config=dataset.config.model_copy(update={"caption_dropout": 0})
        )
        self._reader = SampleReader(captioned, reader.seed, reader.store)
        self._order = order_of(dataset, config.train.global_batch_size, config.train.seed)
        self._shows = self.mesh.pp_rank == self.mesh.cp_rank == self.mesh.tp_rank == 0
        self._decoder = encoders
        if self._shows and encoders.ae is None:
            self._decoder = Encoders(self.spec.ae.build(), [])
            self._decoder.offload()

        prompts = self.settings.prompts
        texts: list[States] = [()] * (len(prompts) + 1)
        if self.mesh.pp_rank == 0:
            negative = self.spec.negative_prompt(self.settings.negative_prompt)
            texts = caption_states(job, reader, encoders, [*prompts, negative])
        self._negative, self._prompts = texts[-1], []
        starts = fixed_samples(dataset, len(prompts))
        for index in self._mine(len(prompts)):
            row = _Row(dataset.usual_shape())
            if config.task == "i2v":  # the first frames come from the training data
                row = self._read(starts[index % len(starts)])
            self._prompts.append(
                row._replace(caption=prompts[index], text=texts[index], truth=None)
            )

    def _mine(self, count: int) -> list[int]:
        """This group's rows. If it has fewer than the others, it repeats the last one."""
        groups = self.mesh.layout.dp
        return [min(start + self.mesh.dp_rank, count - 1) for start in range(0, count, groups)]

    def _read(self, sample: Sample) -> _Row:
        if self.mesh.pp_rank:
            return _Row(sample.shape)
        loaded = self._reader(sample)
        with self.encoders.on_device():
            features = features_of(loaded, self.encoders)
        truth = loaded.video.mean if isinstance(loaded.video, Visuals) else loaded.video
        return _Row(sample.shape, loaded.caption, features.text, self._first_frame(features), truth)

    def _first_frame(self, features: Features) -> FirstFrame:
        mean, _, condition, image = features.video
        clean = condition is None and self.job.config.task == "i2v" and mean.shape[1] > 1
        return FirstFrame(mean[:, :1] if clean else None, condition, image)

    @torch.no_grad()
    def panels(self, step: int, variants: Sequence[Variant]) -> list[Panel]:
        samples = self._order.samples(max(step, 1))[: self.settings.batch]
        batch = [self._read(samples[index]) for index in self._mine(len(samples))]
        kinds = (
            ("prompts", self._prompts, len(self.settings.prompts)),
            ("batch", batch, len(samples)),
        )
        return [self._panel(name, rows, count, variants) for name, rows, count in kinds if count]

    def _panel(self, name: str, rows: list[_Row], count: int, variants: Sequence[Variant]) -> Panel:
        shown = []
        for turn, (index, row) in enumerate(zip(self._mine(count), rows, strict=True)):
            clips = [(v.label, *self._sample(row, v, self.settings.seed + index)) for v in variants]
            if self._shows and index == turn * self.mesh.layout.dp + self.mesh.dp_rank:
                clips += [] if row.truth is None else [("ground truth", row.truth, None)]
                with self._decoder.on_device(text=False):
                    pictures = [(label, self._picture(clip, noise)) for label, clip, noise in clips]
                shown.append((index, row.caption, pictures))
        shown = sorted(self.job.world.collect(shown), key=lambda entry: entry[0])
        return Panel(name, [entry[2] for entry in shown], [entry[1] for entry in shown])

    def _sample(self, row: _Row, variant: Variant, seed: int) -> tuple[Tensor, DecodeNoise | None]:
        config = self.job.config
        batched = config.sampling.batch_guidance is not False
        settings = Settings(row.shape, config.data.rate, variant.steps, variant.guidance, batched)
        prompts = [row.text, self._negative][: settings.prompts(self.spec)]
        text = stack_text(self.spec, prompts) if row.text else ()

        def forward(inputs: Inputs, call: Pass) -> Tensor:
            return variant.engines[call.expert].predict(inputs)

        generator = torch.Generator().manual_seed(seed)
        latents = sample_latents(self.spec, forward, text, row.first, settings, generator)
        return latents, self.spec.decode_noise(generator)

    def _picture(self, clip: Tensor, noise: DecodeNoise | None) -> np.ndarray:
        assert self._decoder.ae is not None
        if clip.is_floating_point():
            tiled = bool(self.job.config.sampling.tiled_decoding)
            clip = self._decoder.ae.decode(current().upload(clip), tiled, noise)
        return as_picture(clip.to(HOST))
