"""`mm.load(MODEL).generate(...)`."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm import device
from mm.common.errors import UserError
from mm.common.progress import Progress, silent
from mm.conditioning.given import PICTURES
from mm.config.conditions import Kinds
from mm.config.values import Shape
from mm.data.loader import Loaded, with_latents, with_text
from mm.device import DTYPES, current
from mm.distributed.world import World
from mm.encoders.frozen import Encoders
from mm.families.capabilities import require, supports
from mm.loading.source import ModelSource
from mm.media.audio import Sound
from mm.media.inputs import Source
from mm.nn.features import AUDIO, VIDEO, Features, Tensors
from mm.nn.predictor import Inputs
from mm.parallel.inference import SamplingMesh
from mm.planning.sampling import Video
from mm.sampling.adapters import LoraSource, read_lora, with_their_settings
from mm.sampling.conditions import Sources, encode_sources, read_sources, require_adapter
from mm.sampling.denoise import SampleInputs, Settings, sample_latents
from mm.sampling.fitting import Fitter
from mm.sampling.predictors import Predictors
from mm.sampling.triggers import Triggers

log = logging.getLogger(__name__)

MAX_STEPS = 10_000


class Request(NamedTuple):
    """One video's settings, checked and with the defaults filled in."""

    settings: Settings
    seed: int
    negative_prompt: str
    sources: Sources
    step_cache: int


def load(
    model: str | os.PathLike[str],
    *overrides: str,
    lora: LoraSource | Sequence[LoraSource] = (),
    ema: bool = False,
    offload: bool | None = None,
) -> "Pipeline":
    """Open a run, a checkpoint, a preset, a diffusers folder or a hub id.

    Overrides are `key=value`. Each LoRA is `PATH[:STRENGTH][@high|@low]`. With `offload`, each part
    is on the device only while it works. Left out, that is chosen where a video needs it to fit.
    """
    loras = [lora] if isinstance(lora, str | os.PathLike) else lora
    return Pipeline(ModelSource.find(model, overrides, ema), loras, offload)


class Pipeline:
    """`generate` and `fps` are public. Weights load on first use, after the settings' checks."""

    def __init__(
        self, source: ModelSource, loras: Sequence[LoraSource], offload: bool | None
    ) -> None:
        self.loras = [read_lora(lora, source) for lora in loras]
        source = replace(source, config=with_their_settings(source.config, self.loras))
        self._source, self.spec = source, source.config.spec
        self._triggers = Triggers(source, self.loras)
        self.spec.check_libraries()
        if source.config.train.stream_blocks:
            require(self.spec.predictor, "stream_blocks")
        self.device = device.select(source.config.train.device)
        self.config = source.config.for_device(self.device)
        stored_in = self.spec.predictor.dtype
        self.precision = DTYPES[stored_in] if stored_in else self.config.dtype
        self._predictors = Predictors(source, self.config, self.precision, self.loras)
        adapters = [self._predictors.run_adapter, *self.loras]
        self._fitter = Fitter(self.config, self.precision, offload, source.from_files, adapters)
        self._predictors.place(self._fitter.settings.offload, self._fitter.settings.stream_blocks)
        self._query: tuple[int, ...] = ()
        self._meshes: dict[tuple[int, int], SamplingMesh] = {}
        self.fps = self.config.data.rate

    def generate(
        self,
        prompt: str,
        *,
        negative_prompt: str | None = None,
        image: Source | None = None,
        last_image: Source | None = None,
        video: Source | None = None,
        strength: float | None = None,
        extend: Source | None = None,
        control: Source | None = None,
        mask: Source | None = None,
        reference: Source | None = None,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        fps: float | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
        step_cache: int = 1,
        return_sound: bool = False,
        **inputs: Any,
    ) -> Any:
        """One video: float32 [T, H, W, 3] in 0..1. With `return_sound`, that and its `Sound`."""
        size = (frames, height, width)
        given = {"image": image, "last_image": last_image, "video": video, "extend": extend}
        given |= {"control": control, "mask": mask, "reference": reference, **inputs}
        request = self.request(
            negative_prompt, given, size, fps, steps, guidance, seed, step_cache, strength
        )
        latents, generator = self.latents(prompt, request)
        pictures = self.decode(latents[VIDEO], generator)
        return (pictures, self.decode_sound(latents)) if return_sound else pictures

    def request(
        self,
        negative_prompt: str | None,
        given: Mapping[str, Any],
        size: Sequence[int | None],
        fps: float | None,
        steps: int | None,
        guidance: float | None,
        seed: int,
        step_cache: int,
        strength: float | None = None,
        *,
        as_baseline: bool = False,
    ) -> Request:
        """A baseline also takes the conditions that it follows only with an adapter."""
        usual = self.spec.sampling_defaults()
        asked = zip(size, self.config.data.shapes[0], strict=True)
        t, h, w = (default if value is None else value for value, default in asked)
        self.spec.check_shape((t, h, w), ("frames", "height", "width"))
        steps = usual[0] if steps is None else steps
        if not 0 < steps <= MAX_STEPS:
            raise UserError(f"steps={steps} must be between 1 and {MAX_STEPS}.")
        if guidance is not None and not 0 <= guidance < math.inf:
            raise UserError(f"guidance={guidance} must be 0 or more; up to 1 turns it off.")
        if not -(2**63) <= seed < 2**63:
            raise UserError(f"seed={seed} must fit in 64 bits.")
        if step_cache < 1:
            raise UserError(f"step_cache={step_cache} must be 1 or more.")
        if step_cache > 1:
            require(self.spec.predictor, "step_cache", f"step_cache={step_cache}")
        if negative_prompt and self.spec.predictor.cfg_scale(math.inf) <= 1:
            log.warning(
                "This model takes guidance as an input, so the negative prompt has no effect."
            )
        settings = Settings(
            (t, h, w), fps or self.fps, steps, usual[1] if guidance is None else guidance
        )
        sources = read_sources(self.spec, given, strength, settings.shape, settings.fps)
        lora = self._source.run and self._source.run.lora
        if not (self.loras or (lora and lora.from_pretrained) or as_baseline):
            require_adapter(self.spec, sources.kinds)
        settings = settings._replace(strength=sources.strength or 1.0)
        if settings.skipped == steps:
            raise UserError(
                f"--strength {settings.strength:g} leaves none of the {steps} steps. Raise either."
            )
        negative = self.spec.negative_prompt(negative_prompt)
        return Request(settings, seed, negative, sources, step_cache)

    def latents(
        self, prompt: str, request: Request, world: World | None = None, progress: Progress = silent
    ) -> tuple[Tensors, torch.Generator]:
        """Denoised latents by stream, and the generator that decoding goes on drawing from.

        With several ranks, all of them share this one video.
        """
        return self.batch_latents([(prompt, request)], world, progress)[0]

    @torch.no_grad()
    def batch_latents(
        self,
        jobs: Sequence[tuple[str, Request]],
        world: World | None = None,
        progress: Progress = silent,
    ) -> list[tuple[Tensors, torch.Generator]]:
        """`latents` for several prompts, whose requests have the same settings and step cache."""
        ((settings, step_cache),) = {(request.settings, request.step_cache) for _, request in jobs}
        device.use(self.device)
        world = world or World()
        if world.is_main:
            for prompt, _ in jobs:
                self._triggers.check(prompt)
        prompts = settings.prompts(self.spec)
        mesh = self._mesh(world, prompts)
        mine = mesh.own_prompts(range(prompts))
        kinds = Kinds().union(*(request.sources.kinds for _, request in jobs))
        self._fit(Video(settings.shape, len(jobs) * len(mine), mesh.cp_size, kinds), world)
        settings = settings._replace(batch_guidance=self._fitter.settings.batch_guidance)
        samples = [self._encode_request(prompt, request, mine) for prompt, request in jobs]
        rows = len(jobs) * len(mine) if settings.batch_guidance else len(jobs)
        self._choose_attention(settings, rows, mesh)
        with self._predictors.sampling(mesh, step_cache) as forward:
            latents = sample_latents(self.spec, forward, samples, settings, progress)
        return [(done, sample.generator) for done, sample in zip(latents, samples, strict=True)]

    def _mesh(self, world: World, prompts: int) -> SamplingMesh:
        if not self._meshes:  # before the first video, since its decoder loads only at the end
            world.on_main(self._source.check_parts)
        if (key := (world.size, prompts)) not in self._meshes:
            self._meshes[key] = SamplingMesh(self.config, *key)
        return self._meshes[key]

    def _encode_request(self, prompt: str, request: Request, mine: range) -> SampleInputs:
        """`mine` are this rank's prompts, of which the negative one is the second."""
        generator = torch.Generator().manual_seed(request.seed)
        conditions, start = self._conditions(request, generator)
        prompts = [(prompt, conditions.pop(PICTURES, None)), (request.negative_prompt, None)]
        with self._text.on_device():
            states = [self._text.encode_caption(*prompts[index]) for index in mine]
        return SampleInputs(states, generator, conditions, start)

    def _choose_attention(self, settings: Settings, rows: int, mesh: SamplingMesh) -> None:
        batch = rows if supports(self.spec.predictor, "batching") else 1
        query = self.spec.attention_shape(settings.shape, batch, cp=mesh.cp_size)
        if query != self._query:
            self._query = query
            calls = self.spec.predictor.dimensions.blocks * settings.steps
            self.device.choose_attention(query, self.precision, calls)

    def make_room(self, shape: Shape) -> None:
        """For `encode` and `predicting`, on clips of up to this size."""
        kinds = max(self.spec.conditioning.choices(shape[0]), key=len)
        self._fit(Video(shape, 1, given=kinds | {VIDEO}), World())

    def encode(self, loaded: Loaded) -> Features:
        """A clip and its caption, as training would encode them."""
        with self._video.on_device():
            loaded = with_latents(loaded, self.spec, self._video)
        with self._text.on_device():
            return with_text(loaded, self._text)

    def encode_caption(self, caption: str) -> tuple[Tensor, ...]:
        with self._text.on_device():
            return self._text.encode_caption(caption)

    @contextmanager
    def predicting(self, index: int) -> Iterator[Callable[[Inputs], Tensors]]:
        """The plain forward pass of one of the predictor's networks, in this process alone."""
        with self._predictors.running(index, SamplingMesh(self.config, 1, 1)) as predict:
            yield lambda inputs: {name: rows.float() for name, rows in predict(inputs).items()}

    def unload(self) -> None:
        """Free the weights. They load again if they are needed."""
        for name in ("_text", "_video"):
            vars(self).pop(name, None)
        self._predictors.unload()

    def _fit(self, video: Video, world: World) -> None:
        was_offloaded = self._fitter.settings.offload
        self._fitter.fit(video, world)
        settings = self._fitter.settings
        self._predictors.place(settings.offload, settings.stream_blocks)
        if settings.offload and not was_offloaded:  # smaller videos left them on the device
            for name in {"_text", "_video"} & set(vars(self)):
                getattr(self, name).offload()

    def _conditions(
        self, request: Request, generator: torch.Generator
    ) -> tuple[dict[str, Tensor], Tensors]:
        if not (request.sources.kinds or self.spec.conditioning.always):
            return {}, {}
        shape, fps, *_ = request.settings
        with self._video.on_device():
            return encode_sources(self.spec, request.sources, shape, fps, self._video, generator)

    @torch.no_grad()
    def decode_sound(self, latents: Tensors) -> Sound | None:
        if AUDIO not in latents:
            return None
        device.use(self.device)
        with self._video.on_device():
            return self._video.decode_audio(latents[AUDIO])

    @torch.no_grad()
    def decode(self, latents: Tensor, generator: torch.Generator) -> np.ndarray:
        device.use(self.device)
        if not self._fitter.video:  # latents from a file
            self._fit(Video(self.spec.ae.clip_shape(latents.shape[1:]), prompts=0), World())
        assert self._video.ae is not None
        tiled = self._fitter.settings.tiled_decoding
        with self._video.on_device():
            clip = self._video.ae.decode(
                current().upload(latents), tiled, self.spec.decode_noise(generator)
            )
        if not clip.isfinite().all():
            raise UserError("The video has values that are not finite. Try train.precision=fp32.")
        return (clip / 2 + 0.5).clamp(0, 1).permute(1, 2, 3, 0).contiguous().numpy(force=True)

    @cached_property
    def _text(self) -> Encoders:
        return self._encoders(video=False)

    @cached_property
    def _video(self) -> Encoders:
        return self._encoders(video=True)

    def _encoders(self, video: bool) -> Encoders:
        text = {key for key in self.spec.parts if key.startswith("text_encoder")}
        self._source.check_parts(self.spec.parts.keys() - text if video else text)
        encoders = self.spec.build_encoders(self.precision, video=video, text=not video)
        for index, encoder in enumerate(encoders.text):
            for lora in self.loras:
                lora.merge_into(encoder.model, f"text_encoder.{index}")
        if self._fitter.settings.offload:
            encoders.offload()
        return encoders
