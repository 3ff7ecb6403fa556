"""`val_loss`, from the samples, noise and code of training's own validation."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm.common.memo import digest_of
from mm.common.seeding import derive
from mm.conditioning.given import PICTURES
from mm.data.dataset import Dataset
from mm.data.loader import Loaded, SampleReader, held_out_draws, with_latents
from mm.data.order import Sample, fixed_samples
from mm.data.references import heaviest_references
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.frozen import Encoders
from mm.encoders.prompts import Prompt
from mm.evaluation.models import Model
from mm.evaluation.samples import version_of, versions_by_kind
from mm.evaluation.statistics import Estimate, mean
from mm.evaluation.workspace import Workspace
from mm.families.base import Expert
from mm.nn.features import AUDIO, VIDEO, Features, Latents, Tensors
from mm.nn.states import Inputs
from mm.objectives.base import Span
from mm.recipes.guidance import keep_guidance
from mm.recipes.losses import stream_losses, total_loss
from mm.recipes.noising import add_noise

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.85, 0.95)
_STREAMS = (VIDEO, AUDIO)
_WIDTH = 0.001  # of a level, so that it holds one of a discrete objective's timesteps


class Losses(NamedTuple):
    overall: Estimate | None
    by_noise: dict[float, Estimate]
    # Of the picture and of the sound, unweighted. A clip without sound counts only for the first.
    by_stream: Mapping[str, Estimate] = MappingProxyType({})


def validation_samples(model: Model, held: Dataset) -> list[Sample]:
    assert model.config.validation
    return fixed_samples(held, model.config.validation.max_clips)


def validation_losses(
    model: Model, identity: str, held: Dataset, trained: Collection[str], space: Workspace
) -> Losses:
    """Collective. `trained` names the clips to leave out."""
    config = model.config
    spec = config.spec
    assert config.validation
    samples = [s for s in validation_samples(model, held) if held[s.clip].media.name not in trained]
    if not samples:
        return Losses(None, {})
    draws = config.validation.draws
    task = space.world.on_main(
        lambda: digest_of(
            [[*version_of(held[s.clip].media), held[s.clip].captions, s] for s in samples],
            [versions_by_kind(held.named_files(s.clip)) for s in samples],
            [held.row_key(s.clip) for s in samples],
            [draws, config.data.rate, config.condition_probs.model_dump(), LEVELS, _STREAMS],
        )
    )
    if not (found := space.world.on_main(lambda: space.recall([identity, task]))):
        measured = _measure(model, held, samples, space)
        found = space.world.on_main(lambda: space.keep([identity, task], measured))
    # A loss says nothing about another that has other latents, noise or targets.
    noise_ranges = [expert.noise for expert in spec.predictor.experts() if expert.chosen]
    parts = [spec.ae.identity(), spec.ae.from_pretrained and spec.ae.weights_digest()]
    basis = digest_of(task, parts, spec.diffusion.identity(), noise_ranges)

    def estimate(losses: Tensor) -> Estimate | None:
        return mean(losses.double().numpy(), np.arange(len(losses)), basis)

    by_noise = {level: estimate(found[str(level)]) for level in LEVELS if str(level) in found}
    by_stream = {name: estimate(found[name]) for name in _STREAMS if name in found}
    return Losses(
        estimate(found["all"]),
        {level: loss for level, loss in by_noise.items() if loss},
        {name: loss for name, loss in by_stream.items() if loss},
    )


def _encode(
    model: Model, held: Dataset, samples: Sequence[Sample], space: Workspace
) -> tuple[list[bool], dict[Sample, list[Features]]]:
    """Which samples can be read, and the draws of this process's share, as training has them.

    The clips come first and then the captions, so each encoder comes to the device once.
    """
    spec, encoders = model.config.spec, model.pipeline.encoders
    assert model.config.validation
    draws = model.config.validation.draws
    reader = SampleReader(held, 0, None, spec)
    clips: dict[Sample, tuple[Loaded, Latents]] = {}
    encoded: dict[Sample, list[Features]] = {}

    def encode_clip(video_encoders: Encoders, sample: Sample) -> bool:
        if not (loaded := reader(sample)).failures:
            video = with_latents(loaded, spec, video_encoders).video
            assert isinstance(video, Latents)
            video = video.each(lambda tensor: tensor.to(HOST))
            clips[sample] = replace(loaded, video=video, files={}), video
        return not loaded.failures

    def encode_captions() -> None:
        prompts = [Prompt(loaded.caption, video.get(PICTURES)) for loaded, video in clips.values()]
        texts = encoders.states(prompts)
        for (sample, (loaded, video)), text in zip(clips.items(), texts, strict=True):
            features = Features(video, text, loaded.seed, mask=loaded.loss_mask)
            encoded[sample] = held_out_draws(loaded, features, draws)

    with encoders.video_on_device() as video_encoders:
        readable = space.share("encode", partial(encode_clip, video_encoders), samples)
    space.world.everywhere(encode_captions)
    return readable, encoded


def _measure(model: Model, held: Dataset, samples: Sequence[Sample], space: Workspace) -> Tensors:
    """Each readable clip's loss: over all noise as in training, of each stream, and at each level.

    A stream has values only for the clips that have it.
    """
    config = model.config
    spec = config.spec
    pipeline = model.pipeline
    largest = max((sample.shape for sample in samples), key=math.prod)
    pipeline.make_room(largest, heaviest_references(spec, [held]))
    readable, encoded = _encode(model, held, samples, space)
    empty = pipeline.encode_caption("") if spec.diffusion.keeps_guidance else None

    def loss(
        predict: Callable[[Inputs], Tensors], features: Features, span: Span
    ) -> dict[str, float]:
        batch = add_noise([features.each(current().upload)], config, spec, span)
        batch = keep_guidance(batch, spec, predict, empty) if empty else batch
        losses = stream_losses(predict(batch.inputs), batch.targets)
        losses["all"] = total_loss(losses, spec.diffusion)
        return {name: value.item() for name, value in losses.items()}

    def losses(
        predict: Callable[[Inputs], Tensors], expert: Expert, sample: Sample
    ) -> dict[str, float]:
        if not (draws := encoded.get(sample)):
            return {}
        found = dict[str, float]()
        low, high = spec.diffusion.within(expert.noise)
        if expert.chosen:
            drawn = [loss(predict, draw, expert.noise) for draw in draws]
            found = {name: float(np.mean([row[name] for row in drawn])) for name in drawn[0]}
        for level in (level for level in LEVELS if low <= level < high):
            fresh = replace(draws[0], seed=derive(draws[0].seed, str(level)))
            found[str(level)] = loss(predict, fresh, (level, level + _WIDTH))["all"]
        return found

    columns = dict[str, list[list[float]]]()
    for number, expert in enumerate(spec.predictor.experts()):
        with pipeline.predicting(number) as predict:
            rows = space.share("val_loss", partial(losses, predict, expert), samples)
        rows = [row for row, fine in zip(rows, readable, strict=True) if fine]
        for name in {name for row in rows for name in row} if rows else ["all"]:
            columns.setdefault(name, []).append([row[name] for row in rows if name in row])
    return {name: torch.tensor(rows, dtype=torch.float64).mean(0) for name, rows in columns.items()}
