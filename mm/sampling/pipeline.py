"""`mm.load(MODEL).generate(...)`."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
from mm.device.cpu import HOST
from mm.distributed.world import World
from mm.encoders.frozen import Encoders
from mm.loading.source import ModelSource
from mm.media.audio import Sound
from mm.media.inputs import Source
from mm.nn.features import AUDIO, VIDEO, Features, Tensors, by_name
from mm.nn.predictor import Inputs, Predictor, Transformer
from mm.parallel.inference import SamplingMesh
from mm.planning.sampling import Video
from mm.sampling.adapters import LoraSource, own_adapter, read_lora, with_their_settings
from mm.sampling.conditions import Sources, encode_sources, read_sources, require_adapter
from mm.sampling.denoise import Pass, Settings, sample_latents
from mm.sampling.fitting import Fitter
from mm.sampling.step_cache import StepCache
from mm.sampling.triggers import Triggers
from mm.transforms.compile import compile_block
from mm.transforms.streaming import Slots, WeightStream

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
        self._own_adapter = own_adapter(source, self.loras)
        source = replace(source, config=with_their_settings(source.config, self.loras))
        self._source, self.spec = source, source.config.spec
        self._triggers = Triggers(source, self.loras)
        self.spec.check_libraries()
        if source.config.train.stream_blocks and not self.spec.predictor.family.splittable:
            raise UserError("train.stream_blocks is for the video transformers only. Remove it.")
        self.device = device.select(source.config.train.device)
        self.config = source.config.for_device(self.device)
        stored_in = self.spec.predictor.dtype
        self.precision = DTYPES[stored_in] if stored_in else self.config.dtype
        adapters = [self._own_adapter, *self.loras]
        self._fitter = Fitter(self.config, self.precision, offload, source.from_files, adapters)
        self._slots = Slots()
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
    ) -> Any:
        """One video: float32 [T, H, W, 3] in 0..1. With `return_sound`, that and its `Sound`."""
        size = (frames, height, width)
        given = {"image": image, "last_image": last_image, "video": video, "extend": extend}
        given |= {"control": control, "mask": mask, "reference": reference}
        request = self.request(
            negative_prompt, given, size, fps, steps, guidance, seed, step_cache, strength
        )
        latents, generator = self.latents(prompt, request)
        pictures = self.decode(latents[VIDEO], generator)
        return (pictures, self.decode_sound(latents)) if return_sound else pictures

    def request(
        self,
        negative_prompt: str | None,
        given: Mapping[str, Source | None],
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
        # Like pipeline stages, it runs the blocks apart from the rest.
        if step_cache > 1 and "pp" not in (own := self.spec.predictor).layouts:
            raise UserError(f"step_cache={step_cache} must be 1 for {own.model_id}.")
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
            require_adapter(self.spec, sources.media)
        settings = settings._replace(strength=sources.strength or 1.0)
        if settings.skipped == steps:
            raise UserError(
                f"--strength {settings.strength:g} leaves none of the {steps} steps. Raise either."
            )
        negative = self.spec.negative_prompt(negative_prompt)
        return Request(settings, seed, negative, sources, step_cache)

    @torch.no_grad()
    def latents(
        self, prompt: str, request: Request, world: World | None = None, progress: Progress = silent
    ) -> tuple[Tensors, torch.Generator]:
        """Denoised latents by name, and the generator that decoding goes on drawing from.

        With several ranks, all of them share this one video.
        """
        device.use(self.device)
        prompts = [prompt, request.negative_prompt][: request.settings.prompts(self.spec)]
        world = world or World()
        if world.is_main:
            self._triggers.check(prompt)
        if not self._meshes:  # before the first video, since its decoder loads only at the end
            world.on_main(self._source.check_parts)
        if (key := (world.size, len(prompts))) not in self._meshes:
            self._meshes[key] = SamplingMesh(self.config, *key)
        mesh, generator = self._meshes[key], torch.Generator().manual_seed(request.seed)
        mine = mesh.own_prompts(range(len(prompts)))
        kinds = Kinds(request.sources.media) - {AUDIO}
        self._fit(Video(request.settings.shape, len(mine), mesh.cp_size, kinds), world)
        together = self._fitter.settings.batch_guidance and self.spec.predictor.family.batched
        batched = together or len(mine) == 1
        settings = request.settings._replace(batch_guidance=batched)
        given, start = self._conditions(request, generator)
        pictures = [given.pop(PICTURES, None), None]  # the negative prompt goes without
        with self._text.on_device():
            states = [self._text.encode_caption(prompts[index], pictures[index]) for index in mine]
        text = self.spec.stack_text(states)
        query = self.spec.attention_shape(
            settings.shape, len(mine) if batched else 1, cp=mesh.cp_size
        )
        if query != self._query:
            self._query = query
            calls = self.spec.predictor.dimensions.blocks * settings.steps
            self.device.choose_attention(query, self.precision, calls)

        with ExitStack() as stack:
            running: dict[int, Predictor] = {}
            caches: dict[int, StepCache] = {}  # of the running expert, by prompt

            def forward(inputs: Inputs, call: Pass) -> Tensors:
                if call.expert not in running:
                    caches.clear()
                    stack.close()  # the expert before it is finished
                    running[call.expert] = stack.enter_context(self._running(call.expert, mesh))
                cache = caches.setdefault(
                    call.prompt, StepCache(request.step_cache, not self._streamed)
                )
                predictor, cache.step = running[call.expert], call.step
                runner = [cache] if isinstance(predictor, Transformer) else []
                with current().autocast(self.precision):
                    output = by_name(predictor(inputs, *runner))
                return {name: mesh.all_prompts(own) for name, own in output.items()}

            latents = sample_latents(
                self.spec, forward, text, given, settings, generator, progress, start
            )
        return latents, generator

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
    def predicting(self, expert: int) -> Iterator[Callable[[Inputs], Tensors]]:
        """That expert's plain forward pass, in this process alone."""

        def predict(inputs: Inputs) -> Tensors:
            with current().autocast(self.precision):
                return {name: own.float() for name, own in by_name(predictor(inputs)).items()}

        with self._running(expert, SamplingMesh(self.config, 1, 1)) as predictor:
            yield predict

    def unload(self) -> None:
        """Free the weights. They load again if they are needed."""
        for name in ("_predictors", "_text", "_video"):
            vars(self).pop(name, None)
        self._slots = Slots()
        device.free_unused()

    @property
    def _offload(self) -> bool:
        return self._fitter.settings.offload

    @property
    def _streamed(self) -> int:
        return self._fitter.settings.stream_blocks

    def _fit(self, video: Video, world: World) -> None:
        before, streamed = self._offload, self._streamed
        self._fitter.fit(video, world)
        if self._streamed != streamed:  # the predictors load again, to be placed anew
            vars(self).pop("_predictors", None)
            self._slots = Slots()
            device.free_unused()
        if self._offload and not before:  # smaller videos may have left parts on the device
            self._slots.release()
            for predictor in vars(self).get("_predictors", ()):
                predictor.to(HOST)
            for name in {"_text", "_video"} & set(vars(self)):
                getattr(self, name).offload()

    @contextmanager
    def _running(self, expert: int, mesh: SamplingMesh) -> Iterator[Predictor]:
        predictor = self._predictors[expert].to(self.device.torch_device)
        if isinstance(predictor, Transformer):
            mesh.split(predictor)
        try:
            yield predictor
        finally:
            if self._offload:
                self._slots.release()  # which leaves a streamed predictor nothing to move
                predictor.to(HOST)
                self.device.release_memory()

    def _conditions(
        self, request: Request, generator: torch.Generator
    ) -> tuple[dict[str, Tensor], Tensors]:
        if not (request.sources.media or any(c.always for c in self.spec.conditioning.media)):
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
    def _predictors(self) -> list[Predictor]:
        predictors, waits = [], self._offload or self._streamed
        home = HOST if waits else self.device.torch_device
        for expert in self.spec.predictor.experts():
            part, source = f"predictor{expert.suffix}", self._source
            if part not in self._own_adapter.updates:
                source = source.without_adapter()
            predictor = source.predictor(expert, self.precision, home)
            for lora in self.loras:
                lora.merge_into(predictor, part)
            predictor.chunk_feed_forwards(self.config.train.feed_forward_chunks or 1)
            for block in predictor.own_blocks() if self.config.train.compile else ():
                compile_block(block)
            if self._streamed:
                WeightStream(predictor, self._streamed, self._slots, whole=True).start()
            predictors.append(predictor)
        return predictors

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
        if self._offload:
            encoders.offload()
        return encoders
