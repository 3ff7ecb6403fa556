"""The clips that a LoRA's base generates once, on which `preserve` holds its motion.

They take the captions of some of the stills, with the class word in the trigger's place. The run
folder keeps their latents, so that a resumed run goes on with the same ones on any layout.
"""

import json
import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from mm.common.errors import UserError
from mm.common.files import replacing
from mm.common.outputs import not_ours
from mm.common.runs import BASE_CLIPS
from mm.common.seeding import derive
from mm.conditioning.given import PICTURES
from mm.data.feeds.features import FeatureFeed
from mm.data.order import shuffled
from mm.data.shares import stills_of
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.prompts import Prompt, States
from mm.families.spec import ModelSpec
from mm.loading.config import Config
from mm.loading.preserve import GENERATION_STEPS, ClassCaptions, encodes_conditions
from mm.loading.sampling import FEW_STEP_KEYS
from mm.media.base import ClipError, Framing, Media
from mm.media.clips import channels_first, read_frames
from mm.nn.features import VIDEO, Latents, Tensors
from mm.nn.states import Inputs
from mm.parallel.experts import Experts, index_at
from mm.sampling.conditions import Sources, encode_sources
from mm.sampling.denoise import Pass, SampleInputs, Settings, sample_latents
from mm.transforms.lora_overlay import on_predictor
from mm.transforms.training_adapters import without_training_adapters
from mm.weights.location import open_safetensors

log = logging.getLogger(__name__)

_RECORD = "mm_base_clips"  # in the file's metadata
_MOST_STILLS = 1000  # that are searched for different captions


class BaseClip(NamedTuple):
    """Its tensors wait on the host."""

    latents: Latents  # with its sound and its conditions
    text: States  # of its still's caption
    class_text: States  # of the caption that it is generated from


class BaseClips:
    """Every method is collective. What needs an encoder is done before any network is built."""

    def __init__(self, feed: FeatureFeed) -> None:
        self._feed = feed
        self._job = job = feed.job
        self._config = config = job.config
        assert config.preserve.clip_shape
        self._shape = config.preserve.clip_shape
        self._path = Path(config.train.output_dir, BASE_CLIPS)
        self._class_captions = ClassCaptions(config)
        # A resumed run that changes one of these asks for other clips.
        self._settings = {
            "clips": config.preserve.clips,
            "shape": list(self._shape),
            "triggers": sorted(self._class_captions.triggers),
            "class_word": self._class_captions.word,
        }
        self._captions, latents = job.world.on_main(lambda: self._read() or self._choose())

        prompts = [Prompt("")]
        for caption, tensors in zip(self._captions, latents, strict=True):
            class_caption = self._class_captions(caption)
            for text in (caption, caption if class_caption is None else class_caption):
                prompts.append(Prompt(text, tensors.get(PICTURES)))
        self._empty, *texts = (
            tuple(tensor.to(HOST) for tensor in states) for states in feed.encode_prompts(prompts)
        )
        self._clips = list(map(BaseClip, latents, texts[::2], texts[1::2]))

    def generated(self, network: Experts) -> list[BaseClip]:
        """The clips. Unless the run has them already, they are generated and saved."""
        if "mean" in self._clips[0].latents:
            return self._clips
        job, count = self._job, len(self._clips)
        log.info("Generating %d clip(s) of %dx%dx%d, to keep the motion.", count, *self._shape)
        # Sharded weights make every pass collective, so a group without a clip repeats the last.
        starts = range(0, count, job.mesh.layout.dp_size)
        mine = {}
        for done, start in enumerate(starts):
            job.progress("generate", done, len(starts))
            index = min(start + job.mesh.dp_rank, count - 1)
            mine[index] = self._generate(network, index)
        job.progress("generate", len(starts), len(starts))
        made = dict(item for share in job.world.gather(mine) for item in share.items())
        self._clips = [clip._replace(latents=made[i]) for i, clip in enumerate(self._clips)]
        job.world.on_main(self._write)
        return self._clips

    def _read(self) -> tuple[list[str], list[Latents]] | None:
        """None if the run has no such clips yet. Before its first checkpoint, it has none."""
        if not os.path.lexists(self._path):
            return None
        if not (record := _record_in(self._path)):
            raise not_ours(self._path, "train.output_dir")
        if not self._job.done or record["settings"] != self._settings:
            return None
        latents = [Latents() for _ in record["captions"]]
        with open_safetensors(self._path) as file:
            for key in file.keys():  # noqa: SIM118
                index, _, name = key.partition(".")
                latents[int(index)][name] = file.get_tensor(key).clone()  # so that it is unmapped
        return record["captions"], latents

    def _write(self) -> None:
        tensors = {
            f"{index}.{name}": tensor.contiguous().clone()
            for index, clip in enumerate(self._clips)
            for name, tensor in clip.latents.items()
        }
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise UserError(
                "The clips that the base generated are not finite. Check it with mm sample, or "
                "set preserve.clips=0 to train without them."
            )
        record = json.dumps({"settings": self._settings, "captions": self._captions})
        with replacing(self._path) as scratch:
            save_file(tensors, scratch, {_RECORD: record})
            if os.path.lexists(self._path) and not _record_in(self._path):
                raise not_ours(self._path, "train.output_dir")

    def _choose(self) -> tuple[list[str], list[Latents]]:
        """Some stills' captions, which differ if they can, and the conditions that are needed."""
        config, dataset = self._config, self._feed.data.train
        stills = np.flatnonzero(stills_of(dataset))
        stills = stills[shuffled(len(stills), config.train.seed, "base clips")]
        given: dict[str, Tensors] = {}  # by caption
        for still in stills[:_MOST_STILLS].tolist():
            media, (caption, *_) = dataset[still]
            if caption not in given and len(given) < config.preserve.clips:
                with suppress(ClipError):  # Training names such a file when it comes to it.
                    given[caption] = self._given(media)
        if not given:
            raise UserError("data.path: none of the stills can be read. See mm check.")
        captions = list(islice(cycle(given), config.preserve.clips))
        return captions, self._conditions([given[caption] for caption in captions])

    def _given(self, still: Media) -> Tensors:
        """A model that needs a first frame animates the still itself."""
        spec = self._config.spec
        if not spec.needs_image:
            return {}
        framing = Framing(1, *self._shape[1:], self._config.data.rate)
        pixels = channels_first(read_frames(still, framing)) / 127.5 - 1
        return {"first_frame": spec.predictor.prepare_frame(pixels)}

    @torch.no_grad()
    def _conditions(self, given: list[Tensors]) -> list[Latents]:
        config, spec = self._config, self._config.spec
        if not encodes_conditions(config):
            return [Latents() for _ in given]
        encoders = self._feed.encoders
        if encoders.ae is None:
            encoders = spec.build_encoders(config.dtype, video=True, text=False)
        generator = torch.Generator().manual_seed(derive(config.train.seed, "base conditions"))
        found = []
        with encoders.on_device(text=False):
            for sources in map(Sources, given):
                conditions, _ = encode_sources(
                    spec, sources, self._shape, config.data.rate, encoders, generator
                )
                found.append(Latents(conditions).each(lambda tensor: tensor.to(HOST)))
        return found

    def _generate(self, network: Experts, index: int) -> Latents:
        config, clip = self._config, self._clips[index]
        spec = _without_sampling_loras(config)
        steps, guidance = spec.sampling_defaults()
        settings = Settings(
            self._shape, config.data.rate, min(steps, GENERATION_STEPS), guidance, False
        )
        upload = current().upload
        prompts = [tuple(map(upload, states)) for states in (clip.class_text, self._empty)]
        conditions = {name: upload(x) for name, x in clip.latents.items() if name != PICTURES}
        generator = torch.Generator().manual_seed(derive(config.train.seed, "base clip", index))
        sample = SampleInputs(prompts[: settings.prompts(spec)], generator, conditions)
        with network.evaluating():
            (streams,) = sample_latents(spec, partial(_predict, spec, network), [sample], settings)
        latents = Latents(streams).each(lambda tensor: tensor.to(HOST))
        latents["mean"] = latents.pop(VIDEO)
        return Latents(clip.latents | latents)


def _predict(spec: ModelSpec, network: Experts, inputs: Inputs, call: Pass) -> Tensor | Tensors:
    """Where one of two experts trains, it takes all steps, since the other may not be loaded."""
    trained = list(network.trained.values())
    expert = trained[index_at(spec, call.timestep)] if len(trained) > 1 else trained[0]
    base = expert.with_adapter(None)
    with without_training_adapters(base.stages) as undoing, on_predictor(base.stages, [undoing]):
        prediction: Tensor | Tensors = base(inputs)
    return prediction


def _without_sampling_loras(config: Config) -> ModelSpec:
    """A run's steps and guidance are for those adapters, so the base takes its family's."""
    spec = config.spec
    if not config.sampling.loras:
        return spec
    defaults = spec.predictor.diffusion_defaults(())
    keys = FEW_STEP_KEYS & type(spec.diffusion).model_fields.keys()
    diffusion = spec.diffusion.model_copy(update={key: defaults.get(key) for key in keys})
    return replace(spec, diffusion=diffusion)


def _record_in(path: Path) -> dict[str, Any] | None:
    """None unless mm wrote the file. The ledger cannot tell, since a mirror does not hold it."""
    if path.is_file() and not path.is_symlink():
        with suppress(UserError, KeyError, ValueError), open_safetensors(path) as file:
            record: dict[str, Any] = json.loads((file.metadata() or {})[_RECORD])
            return record
    return None
