"""`mm.load(MODEL).generate(...)`."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm import device
from mm.common.errors import UserError
from mm.common.progress import Progress, silent, working
from mm.conditioning.given import PICTURES
from mm.config.conditions import Kinds
from mm.config.values import Shape
from mm.data.references import heaviest
from mm.data.store import with_ae_dtype
from mm.device import DTYPES, current
from mm.distributed.world import World
from mm.encoders.prompts import Prompt, States
from mm.families.capabilities import require, supports
from mm.loading.lora.reading import PREDICTOR
from mm.loading.projection import for_adapters
from mm.loading.source import ModelSource
from mm.media.audio import Sound
from mm.media.inputs import Source
from mm.media.references import ReferenceSets
from mm.nn.features import AUDIO, VIDEO, Tensors
from mm.nn.states import Inputs
from mm.parallel.inference import SamplingMesh
from mm.planning.sampling import Video
from mm.sampling.adapters import LoraSource, ReadLoras, read_lora, reading_key, with_their_settings
from mm.sampling.conditions import Sources, encode_sources, require_adapter
from mm.sampling.denoise import Forward, SampleInputs, Settings
from mm.sampling.encoding import Encoded, SamplingEncoders
from mm.sampling.fitting import Fitter
from mm.sampling.merging import Survival
from mm.sampling.predictors import Predictors
from mm.sampling.request import Request, read_request, read_settings
from mm.sampling.sage import check_sage
from mm.sampling.stage_loras import StageLoras
from mm.sampling.stages import Stages
from mm.sampling.triggers import Triggers

Job = tuple[str, Request]  # a prompt, and all else that decides its video
_JOBS_AHEAD = 64


def load(
    model: str | os.PathLike[str],
    *overrides: str,
    lora: LoraSource | Sequence[LoraSource] = (),
    ema: bool = False,
    offload: bool | None = None,
) -> "Pipeline":
    """Opens a model for sampling. Its weights load when the first video needs them.

    Args:
        model: A run, a checkpoint, a preset, a config file, a diffusers folder or a hub id.
        *overrides: Config keys as `key=value`, such as `train.device=cpu`.
        lora: One LoRA or several, each as `PATH[:STRENGTH][@high|@low]`. A path is a file, a run or
            a checkpoint, or a hub id.
        ema: Whether to take a run's moving average in place of its weights.
        offload: Whether each part is on the device only while it works. By default that is chosen
            where a video needs it to fit.

    Returns:
        The model. Its `generate` makes a video, and its `fps` is the rate to play that at.

    Raises:
        UserError: If the model, an override or a LoRA cannot be used.
    """
    loras = [lora] if isinstance(lora, str | os.PathLike) else lora
    return Pipeline(ModelSource.find(model, overrides, ema), loras, offload)


class Pipeline:
    """`generate`, `generate_each` and `fps` are public.

    Weights load on first use, after the settings' checks.
    """

    def __init__(
        self,
        source: ModelSource,
        loras: Sequence[LoraSource],
        offload: bool | None,
        earlier: "Pipeline | None" = None,
        merge: bool = False,
    ) -> None:
        """It shares with an `earlier` one whatever that reads or encodes, where it is the same.

        With `merge`, the predictor's adapters are rounded into its weights, as ComfyUI does it.
        """
        self._read_loras: dict[Hashable, ReadLoras] = (
            earlier._read_loras if earlier else defaultdict(ReadLoras)
        )
        known = self._read_loras[reading_key(source.config)]
        self.loras = [read_lora(lora, source, known=known) for lora in loras]
        self.stage_loras = StageLoras(source, known)
        stated = (source.run and source.run.manifest.stated) or ()
        config = self.stage_loras.with_their_settings(source.config, stated)
        config = with_their_settings(config, self.loras)
        every_lora = [*self.loras, *self.stage_loras.loras]
        updates = (update for lora in every_lora for update in lora.updates.get(PREDICTOR, ()))
        config = for_adapters(config, updates, source.trained.lora if source.trained else None)
        source = replace(source, config=config)
        self._source = source
        self.spec = source.config.spec
        self.triggers = Triggers(source, every_lora)
        self.spec.check_libraries()
        if source.config.train.stream_blocks:
            require(self.spec.predictor, "stream_blocks")
        self.device = device.select(source.config.train.device)
        self.config = with_ae_dtype(source.config.for_device(self.device), type(self.device))
        self.spec = self.config.spec
        check_sage(self.config)
        self.stages = Stages(self.config)
        stored_in = self.spec.predictor.dtype
        self.precision = DTYPES[stored_in] if stored_in else self.config.dtype
        self._merged_loras = self.stage_loras.shared if merge else []
        self._predictors = Predictors(
            source, self.config, self.precision, self.loras, merge, self._merged_loras
        )
        adapters = self._predictors.kept_beside()
        self._fitter = Fitter(self.config, self.precision, offload, source.from_files, adapters)
        self._predictors.place(self._fitter.settings.offload, self._fitter.settings.stream_blocks)
        self._encoded: Encoded = earlier._encoded if earlier else Encoded(self.config.train)
        self.encoders = SamplingEncoders(
            replace(source, config=self.config),
            self.precision,
            self.loras,
            self._fitter,
            self._encoded,
            self._predictors.unload,
        )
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
        reference: Any = None,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        fps: float | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
        step_cache: float = 1,
        return_sound: bool = False,
        **inputs: Any,
    ) -> Any:
        """Makes one video, as `mm sample` does. What is left out takes the model's default.

        A picture or a video is a path, a PIL image, or an array like the one that this returns.

        Args:
            prompt: What the video shows.
            negative_prompt: What guidance leads away from.
            image: The first frame.
            last_image: The last frame.
            video: A video to start from, or to keep where `mask` is black.
            strength: The share of the steps that run when `video` is the start, above 0 and up
                to 1. It is 0.8 by default, if there is no mask.
            extend: A video whose last frames this one begins with.
            control: A video to follow, such as edges or depth.
            mask: White where the video is to be generated.
            reference: A picture, or for some models a video, of what is to appear. MiniMax H3
                takes a list, which may also hold sounds as paths or `(samples, rate)`, and videos
                as `(frames, (samples, rate))`.
            frames: How many frames to make. 1 makes a still.
            height: In pixels.
            width: In pixels.
            fps: The frame rate, which also sets the length of any sound.
            steps: How many denoising steps to take.
            guidance: The scale of classifier-free guidance. Up to 1 turns it off.
            seed: All of the video's noise is drawn from it, on the host.
            step_cache: Faster, and approximate. Below 1, a step skips all blocks but the first
                if that one's residual has changed by less than this share. With a whole number
                above 1, only every so many steps run all blocks.
            return_sound: Whether to return the sound too.
            **inputs: A plug-in conditioner's own kinds, such as `actions=`. One that names files
                takes a path, and any other value is passed on as it is.

        Returns:
            The frames: float32 [T, H, W, 3] in 0..1. With `return_sound`, a pair of those and
            `(samples, rate)`, where the samples are float32 [channels, N]. None stands in for the
            sound of a model that makes none.

        Raises:
            UserError: If a setting or a condition does not suit the model, or the video does not
                fit the device.
        """
        given = {"image": image, "last_image": last_image, "video": video, "extend": extend}
        given |= {"control": control, "mask": mask, "reference": reference, **inputs}
        size = (frames, height, width)
        request = self.request(
            negative_prompt, given, size, fps, steps, guidance, seed, step_cache, strength
        )
        return self._result(*self.latents(prompt, request), return_sound)

    def generate_each(
        self,
        prompts: Iterable[str],
        *,
        negative_prompt: str | None = None,
        strength: float | None = None,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        fps: float | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
        step_cache: float = 1,
        return_sound: bool = False,
        **given: Any,
    ) -> Iterator[Any]:
        """Makes a video for each prompt as it is asked for, as `mm sample --prompts` does.

        It takes `generate`'s keywords, and prompt i uses the seed plus i. Where the parts take
        turns on the device or the host, the text encoders get one turn for many prompts.
        """
        if isinstance(prompts, str):
            raise UserError("generate_each takes a list of prompts. For one, use generate.")
        size = (frames, height, width)
        request = self.request(
            negative_prompt, given, size, fps, steps, guidance, seed, step_cache, strength
        )
        denoised = self.each_latents(list(prompts), request)
        return (self._result(latents, generator, return_sound) for latents, generator in denoised)

    def _result(self, latents: Tensors, generator: torch.Generator, return_sound: bool) -> Any:
        if return_sound:
            return self.decode_with_sound(latents, generator)
        return self.decode(latents[VIDEO], generator)

    def request(
        self,
        negative_prompt: str | None,
        given: Mapping[str, Any],
        size: Sequence[int | None],
        fps: float | None,
        steps: int | None,
        guidance: float | None,
        seed: int,
        step_cache: float,
        strength: float | None = None,
        *,
        as_baseline: bool = False,
    ) -> Request:
        """A baseline also takes the conditions that it follows only with an adapter."""
        settings = read_settings(self.config, size, fps, steps, guidance)
        request = read_request(
            self.config, self.stages, settings, negative_prompt, given, seed, step_cache, strength
        )
        lora = self._source.run and self._source.run.lora
        adapted = self.loras or self.stage_loras.stages[0] or (lora and lora.from_pretrained)
        if not (adapted or as_baseline):
            require_adapter(self.spec, request.sources.kinds)
        return request

    def latents(
        self, prompt: str, request: Request, world: World | None = None, progress: Progress = silent
    ) -> tuple[Tensors, torch.Generator]:
        """Denoised latents by stream, and the generator that decoding goes on drawing from.

        With several ranks, all of them share this one video.
        """
        return self.batch_latents([(prompt, request)], world, progress)[0]

    def each_latents(
        self,
        prompts: Sequence[str],
        request: Request,
        world: World | None = None,
        progress: Progress = silent,
    ) -> Iterator[tuple[Tensors, torch.Generator]]:
        """`latents` for one prompt after the other. Prompt i uses the request's seed plus i."""
        jobs = [(text, request._replace(seed=request.seed + i)) for i, text in enumerate(prompts)]
        for index, job in enumerate(jobs):
            self.encode_ahead(jobs[index : index + _JOBS_AHEAD], world)
            yield self.latents(*job, world, progress)

    @torch.no_grad()
    def encode_ahead(self, jobs: Iterable[Job], world: World | None = None) -> None:
        """If the text encoders have to come for the first job, they do some of the next too."""
        device.use(self.device)
        prompts: list[Prompt] = []
        room = self._encoded.media.maxsize  # for pictures
        sources: Sources | None = None
        pictures: list[Tensor | None] = []
        for text, request in islice(jobs, _JOBS_AHEAD):
            _, mine = self._fit_jobs([(text, request)], world or World())
            if not (self._fitter.settings.offload or self._fitter.takes_turns):
                break
            if request.sources is not sources:
                sources, pictures = request.sources, self._pictures(request)
                room -= sum(shown.nbytes for shown in pictures if shown is not None)
            by_stage = self._prompts(text, request, mine, pictures)
            prompts += [prompt for of_stage in by_stage for prompt in of_stage]
            if room <= 0 or all(map(self.encoders.has_states, prompts)):
                break
        if not all(map(self.encoders.has_states, prompts)):
            self.encoders.encode_ahead(prompts)

    @torch.no_grad()
    def batch_latents(
        self,
        jobs: Sequence[Job],
        world: World | None = None,
        progress: Progress = silent,
    ) -> list[tuple[Tensors, torch.Generator]]:
        """`latents` for several prompts, whose requests have the same settings."""
        (settings,) = {request.settings for _, request in jobs}
        device.use(self.device)
        world = world or World()
        if world.is_main:
            for prompt, _ in jobs:
                self.triggers.check(prompt)
        meshes, mine = self._fit_jobs(jobs, world)
        rows = len(jobs) * len(mine[-1])
        settings = settings._replace(batch_guidance=self._fitter.settings.batch_guidance)
        samples = [self._encode_request(prompt, request, mine) for prompt, request in jobs]
        last = self.stages.each(settings)[-1]
        self._choose_attention(last, rows if settings.batch_guidance else len(jobs), meshes[-1])
        self._make_room_for_predictor()

        def passes(stage: int) -> AbstractContextManager[Forward]:
            changes = self.stage_loras.by_expert(stage, self._merged_loras)
            return self._predictors.sampling(meshes[stage], changes)

        latents = self.stages.sample(passes, samples, settings, progress)
        return [(done, sample[0].generator) for done, sample in zip(latents, samples, strict=True)]

    def _fit_jobs(
        self, jobs: Sequence[Job], world: World
    ) -> tuple[list[SamplingMesh], list[range]]:
        """For each stage, its mesh and this rank's prompts. The negative prompt is the second."""
        settings = jobs[0][1].settings
        prompts = self.stages.prompts(settings)
        meshes = [self._mesh(world, count, max(prompts)) for count in prompts]
        mine = [mesh.own_prompts(range(count)) for mesh, count in zip(meshes, prompts, strict=True)]
        kinds = Kinds().union(*(request.sources.kinds for _, request in jobs))
        references = heaviest(self.spec, (job.sources.references(self.spec) for _, job in jobs))
        # The last stage decides the memory and the kernels. A first one has far fewer tokens.
        rows = len(jobs) * len(mine[-1])
        cp = meshes[-1].cp_size
        self._fit(Video(settings.shape, rows, cp, kinds, references, settings.step_cache), world)
        return meshes, mine

    def _mesh(self, world: World, prompts: int, most_prompts: int) -> SamplingMesh:
        """`parallel.cp` is for the stage with the most prompts. Another uses every rank too."""
        if not self._meshes:  # before the first video, since its decoder loads only at the end
            world.on_main(self._source.check_parts)
            world.on_main(self.stages.check)
        if (key := (world.size, prompts)) not in self._meshes:
            config = self.config
            if prompts < most_prompts:
                config = config.with_values({"parallel.cp": 1})
            mesh = SamplingMesh(config, *key)
            if mesh.cp_size > 1:
                check_sage(config, cp=mesh.cp_size)
            self._meshes[key] = mesh
        return self._meshes[key]

    def _encode_request(
        self, prompt: str, request: Request, mine: Sequence[range]
    ) -> list[SampleInputs]:
        """For each stage."""
        generator = torch.Generator().manual_seed(request.seed)
        encoded = self._conditions(request, generator)
        pictures = [conditions.pop(PICTURES, None) for conditions, _ in encoded]
        by_stage = self._prompts(prompt, request, mine, pictures)
        states = iter(self._states([one for of_stage in by_stage for one in of_stage]))
        return [
            SampleInputs(list(islice(states, len(prompts))), generator, conditions, start)
            for prompts, (conditions, start) in zip(by_stage, encoded, strict=True)
        ]

    def _prompts(
        self, text: str, request: Request, mine: Sequence[range], pictures: Sequence[Tensor | None]
    ) -> list[list[Prompt]]:
        """This rank's, for each stage."""
        by_stage = []
        for wanted, shown, loras in zip(mine, pictures, self.stage_loras.for_text(), strict=True):
            both = Prompt(text, shown, loras), Prompt(request.negative_prompt, None, loras)
            by_stage.append([both[index] for index in wanted])
        return by_stage

    def _pictures(self, request: Request) -> list[Tensor | None]:
        """What the text encoders are shown in each stage, on the host."""
        if not any(one.shows_pictures for one in self.spec.conditioning.conditioners):
            return [None] * len(request.sources_by_stage)
        encoded = self._conditions(request, torch.Generator().manual_seed(request.seed))
        return [found[PICTURES].cpu() if PICTURES in found else None for found, _ in encoded]

    def _states(self, prompts: Sequence[Prompt]) -> list[States]:
        return [tuple(map(current().upload, states)) for states in self.encoders.states(prompts)]

    def _choose_attention(self, settings: Settings, rows: int, mesh: SamplingMesh) -> None:
        batch = rows if supports(self.spec.predictor, "batching") else 1
        query = self.spec.attention_shape(settings.shape, batch, cp=mesh.cp_size)
        if query != self._query:
            self._query = query
            calls = self.spec.predictor.dimensions.blocks * settings.steps
            self.device.choose_attention(query, self.precision, calls)

    def make_room(self, shape: Shape, references: ReferenceSets = ()) -> None:
        """For `encoders` and `predicting`, on clips of up to this size."""
        kinds = max(self.spec.conditioning.choices(shape[0]), key=len)
        self._fit(Video(shape, 1, given=kinds | {VIDEO}, references=references), World())

    def encode_caption(self, caption: str) -> States:
        return self._states([Prompt(caption)])[0]

    @contextmanager
    def predicting(self, index: int) -> Iterator[Callable[[Inputs], Tensors]]:
        """The plain forward pass of one of the predictor's networks, in this process alone."""
        self._make_room_for_predictor()
        self._predictors.use_sampling_loras(False)
        with self._predictors.running(index, SamplingMesh(self.config, 1, 1)) as predict:
            yield lambda inputs: {name: rows.float() for name, rows in predict(inputs).items()}

    def survival(self) -> Survival | None:
        """What merging leaves of the last of `loras`, or else of a run's own adapter."""
        device.use(self.device)
        return self._predictors.survival()

    def merge_settings(self) -> list[object]:
        """What decides how its adapters are rounded. Empty if none are merged."""
        return self._predictors.merge_settings()

    def unload(self) -> None:
        """Free the weights. They load again if they are needed."""
        self.encoders.unload()
        self._predictors.unload()

    def _make_room_for_predictor(self) -> None:
        if self._fitter.takes_turns:
            self.encoders.unload_text()

    def _fit(self, video: Video, world: World) -> None:
        before = self._fitter.settings
        self._fitter.fit(video, world)
        settings = self._fitter.settings
        if settings.stream_text_encoders != before.stream_text_encoders:
            self.encoders.unload_text()  # They load again, to be placed anew.
        self._predictors.place(settings.offload, settings.stream_blocks)
        if settings.offload and not before.offload:  # smaller videos left them on the device
            self.encoders.offload()

    def _conditions(
        self, request: Request, generator: torch.Generator
    ) -> list[tuple[dict[str, Tensor], Tensors]]:
        """For each stage, the conditions and any latents that it starts from."""
        stages = list(
            zip(request.sources_by_stage, self.stages.each(request.settings), strict=True)
        )
        always = self.spec.conditioning.always
        if not (always or request.sources.kinds):
            return [({}, {}) for _ in stages]
        with self.encoders.video_on_device() as encoders:
            return [
                encode_sources(self.spec, sources, stage.shape, stage.fps, encoders, generator)
                if always or sources.kinds
                else ({}, {})
                for sources, stage in stages
            ]

    def decode(self, latents: Tensor, generator: torch.Generator) -> np.ndarray:
        return self.decode_with_sound({VIDEO: latents}, generator)[0]

    @torch.no_grad()
    @working("Decoding the video")
    def decode_with_sound(
        self, latents: Tensors, generator: torch.Generator
    ) -> tuple[np.ndarray, Sound | None]:
        device.use(self.device)
        video = latents[VIDEO]
        if not self._fitter.video:  # latents from a file
            self._fit(Video(self.spec.ae.clip_shape(video.shape[1:]), prompts=0), World())
        tiled = self._fitter.settings.tiled_decoding
        with self.encoders.video_on_device() as encoders:
            assert encoders.ae is not None
            noise = self.spec.decode_noise(generator)
            frames = _as_frames(encoders.ae.decode(current().upload(video), tiled, noise))
            return frames, encoders.decode_audio(latents[AUDIO]) if AUDIO in latents else None


def _as_frames(clip: Tensor) -> np.ndarray:
    if not clip.isfinite().all():
        raise UserError("The video has values that are not finite. Try train.precision=fp32.")
    return (clip / 2 + 0.5).clamp(0, 1).permute(1, 2, 3, 0).contiguous().numpy(force=True)
