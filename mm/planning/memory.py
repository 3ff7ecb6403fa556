"""The memory of a training job, phase by phase. docs/memory.md states the model."""

import math
from collections.abc import Mapping
from functools import cache, cached_property, partial
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from mm.data.feeds.features import samples_ahead
from mm.distributed.layout import Layout
from mm.encoders.frozen import TEXT_CACHE_BYTES
from mm.families.flops import Flops
from mm.loading import sampling_loras
from mm.loading.config import Config
from mm.loading.preserve import base_clip_shape, clips_per_step, encodes_conditions, mean_passes
from mm.loading.recipe import Passes, recipe_of
from mm.parallel.experts import census
from mm.planning.activations import Activations
from mm.planning.encoders import EncoderMemory
from mm.planning.predictor import PredictorMemory
from mm.planning.settings import TEXT_FLAG, VIDEO_FLAG, Settings, storable
from mm.planning.upscaler import UpscalerMemory
from mm.planning.weights import Placement, Weights, place
from mm.planning.workload import Workload
from mm.weights.tensors import FILE_BYTES

PARTS = (
    *("weights", "gradients", "optimizer", "gathered", "activations"),
    *("encoders", "encoder_activations", "features", "checkpoint"),
)
Bytes = dict[str, float]  # by part


def _total(parts: Bytes) -> float:
    return sum(parts.values())


class Memory(NamedTuple):
    phases: Mapping[str, Bytes]  # each on the device where it is largest
    host: float  # of the fullest process, while it trains
    loading: float = 0  # before that, as an encoder's weights pass through the host

    @property
    def phase(self) -> str:
        """The phase that needs the most memory."""
        return max(self.phases, key=self.total)

    @property
    def peak(self) -> float:
        return self.total(self.phase)

    def total(self, phase: str) -> float:
        return _total(self.phases[phase])


class TrainingMemory:
    """For one config whose precision is filled in, on any layout and with any settings."""

    def __init__(self, config: Config, workload: Workload, on_host: bool) -> None:
        self.config = config
        self.workload = workload
        self.on_host = on_host
        self.precision = config.dtype
        self.base_clip = base_clip_shape(config, workload.mostly_stills)
        self.predictor = PredictorMemory(
            config,
            self.precision,
            workload.largest,
            smallest=workload.smallest,
            references=workload.references,
            base_clip=self.base_clip,
        )
        self.spec = self.predictor.spec
        self.weights = self.predictor.weights
        self.encoders = EncoderMemory(self.spec, self.precision, on_host)
        self.activations = cache(partial(Activations, self.predictor))
        self._experts = census(config)
        roles = recipe_of(config).roles(config)
        self._trained_models = self._experts.trained * (1 + len(roles.trained))
        # With a LoRA, all roles share their expert's frozen base.
        bases = self._experts.trained if config.lora else len(roles.frozen)
        self.frozen_models = bases + self._experts.idle

    def passes(self, layout: Layout) -> Passes:
        """Of a mean step, for each sample. A generated clip counts by its FLOPs, as do fillers."""
        if not self.base_clip:
            return mean_passes(self.config)
        clips = math.ceil(clips_per_step(self.config) / layout.dp_size) * layout.dp_size
        share = clips / self.config.train.global_batch_size
        return mean_passes(self.config, share * self.samples_per_base_clip)

    @cached_property
    def samples_per_base_clip(self) -> float:
        """How many of the largest samples take as many FLOPs as one generated clip."""
        assert self.base_clip
        flops = Flops(self.spec, self.config.train.token_routing)
        return flops(self.base_clip) / flops(self.workload.largest)

    @cached_property
    def mean_block(self) -> tuple[float, float, float]:
        """For the largest clip: a block's FLOPs, those of its attention, and its video tokens."""
        flops = Flops(self.spec, self.config.train.token_routing)
        shape = self.workload.largest
        blocks = self.spec.predictor.dimensions.blocks
        tokens = fmean(flops.tokens_by_block(shape))
        return flops(shape) / blocks, flops.attention(shape) / blocks, tokens

    @cached_property
    def _sampling_adapters(self) -> int:
        return sampling_loras.device_bytes(self.config)

    @cached_property
    def _upscaler(self) -> UpscalerMemory:
        return UpscalerMemory(self.config, self.precision)

    def _decodes(self, rank: int) -> bool:
        """For a preview in two stages, every rank decodes its conditions to make them smaller."""
        shrinks = self.config.sampling.upscaler and self.spec.conditioning.in_previews
        return bool(self.config.preview and (rank == 0 or shrinks))

    def frozen(self, layout: Layout, rank: int, streamed: int) -> tuple[float, Placement]:
        """The frozen weights' bytes on a device, and where one model's are."""
        shares_slots = self._experts.shares_slots
        whole = shares_slots and streamed > 0 and not layout.uses_fsdp
        placed = place(*self._held(layout, rank), streamed, whole)
        staying = 1 if whole else self.frozen_models
        rings = 1 if shares_slots else self.frozen_models
        return staying * placed.staying / layout.sharers + rings * placed.ring, placed

    def trained_bytes(self, weights: Weights) -> float:
        return 4 * (weights.adapters if self.config.lora else weights.total)

    def online(self, settings: Settings) -> tuple[bool, bool]:
        """Whether clips, and captions, are encoded during training."""
        stored = storable(self.config) if settings.encode_once else {}
        return (
            not (self.config.load_video_features or VIDEO_FLAG in stored),
            not (self.config.load_text_features or TEXT_FLAG in stored),
        )

    def online_weights(self, settings: Settings) -> float:
        return self.encoders.weights(*self.online(settings), settings.stream_text_encoders)

    def streamed_text(self, settings: Settings) -> float:
        """The bytes that go from the host to the device for each caption of a step."""
        _, text = self.online(settings)
        return self.encoders.weights(False, text and settings.stream_text_encoders)

    def store_size(self) -> float:
        """An upper bound on the feature store's bytes, if every clip has one caption."""
        flags = storable(self.config)
        clips = self.workload.at_all_sizes
        size = 0.0
        if VIDEO_FLAG in flags:
            size += sum(count * self.encoders.entry(shape) for shape, count in clips.items())
        if TEXT_FLAG in flags:
            if not self.spec.conditioning.shown:  # A caption's states then serve every stage.
                clips = self.workload.clips
            size += sum(count * self.encoders.prompt(shape) for shape, count in clips.items())
        return size

    def __call__(self, layout: Layout, settings: Settings) -> Memory:
        ranks = [self._on_rank(layout, rank, settings) for rank in range(layout.pp_size)]
        phases: dict[str, Bytes] = {}
        for name, parts in (item for rank in ranks for item in rank.phases.items()):
            phases[name] = max(phases.get(name, {}), parts, key=_total)
        return Memory(phases, max(rank.host for rank in ranks), ranks[0].loading)

    def _on_rank(self, layout: Layout, rank: int, settings: Settings) -> Memory:
        config = self.config
        video, text = self.online(settings)
        resting = self._state(layout, rank, settings)
        encodes = rank == 0 or config.enable_encoder_dp
        online = self.online_weights(settings) if encodes else 0
        offloaded = settings.encoder_offload_interval > 1 and not self.on_host
        features, loaded, held_out = self._data(layout, rank, settings, encodes)
        # A checkpoint that is saved in the background is copied to the host whole.
        saved = sum(self.trained_state(layout, rank))
        copies = 0 < config.checkpoint.every < config.train.steps and settings.background_save
        # A preview from stored latents brings an autoencoder of its own, which waits on the host.
        brings_decoder = self._decodes(rank) and not (video and encodes)
        decoder = self.encoders.video_weights if brings_decoder else 0
        upscaler = self._upscaler.weights if config.preview else 0

        resting |= {"encoders": 0 if offloaded else online, "features": features}
        if self.on_host:
            resting["encoders"] += decoder + upscaler
            resting["features"] += loaded + held_out
            resting["checkpoint"] = saved if copies else 0
        running = resting | {"gathered": self._gathered(layout, rank)}
        phases = {"step": running | self._backward(layout, rank, settings)}
        # A store is filled before anything else is loaded, and by one encoder at a time.
        flags = storable(config) if settings.encode_once else {}
        kinds = [(flag == VIDEO_FLAG, flag == TEXT_FLAG) for flag in flags]
        if kinds:
            phases["store"] = max((self._encoding(*kind, settings) for kind in kinds), key=_total)
        if online or (encodes and video):
            phases["encode"] = resting | self._encoding(video, text, settings)
        if self.base_clip and encodes_conditions(config) and rank == 0:
            # This is done before the predictor is built.
            phases["conditions"] = {
                "encoders": self.encoders.weights(True, text, settings.stream_text_encoders),
                "encoder_activations": self.encoders.encoding(self.base_clip),
            }
        if config.validation:
            phases["validation"] = running | self._forward(layout, config.data.clips_per_sample)
            if not self.on_host:
                phases["validation"]["features"] += held_out
        if config.preview:
            batch = 2 if settings.batch_guidance else 1
            phases["preview"] = running | self._forward(layout, batch, config.preview.step_cache)
            phases["preview"]["weights"] += self._sampling_adapters
        if upscaler:
            upscaling = max(map(self._upscaler.work, self.workload.extremes))
            phases["upscale"] = running | {"encoder_activations": upscaling}
            if not self.on_host:
                phases["upscale"]["encoders"] += upscaler
        if self._decodes(rank):
            tiled = settings.tiled_decoding
            work = max(self.encoders.decoding(shape, tiled) for shape in self.workload.extremes)
            phases["decode"] = resting | {"encoder_activations": work}
            if not self.on_host and (offloaded or brings_decoder):
                phases["decode"]["encoders"] += self.encoders.video_weights
        if config.train.cuda_graph:
            phases = self._with_graphs(phases, layout, settings)
        if self.on_host:
            return Memory(phases, max(map(_total, phases.values())))

        host = (online if offloaded else 0) + decoder + upscaler + loaded + held_out
        host += self.streamed_text(settings) if encodes else 0
        host += saved if copies else min(saved, FILE_BYTES)
        host += self.frozen_models * self.frozen(layout, rank, settings.stream_blocks)[1].host
        if settings.offload_activations:
            activations = self.activations(layout, rank, settings.feed_forward_chunks)
            host += activations.on_host(activations.modes(settings))
        return Memory(
            phases, host, max([online, *(self.encoders.weights(*kind) for kind in kinds)])
        )

    def _with_graphs(
        self, phases: dict[str, Bytes], layout: Layout, settings: Settings
    ) -> dict[str, Bytes]:
        """Each trained network's graphs keep a step's activations and gradients from then on. Each
        bucket also keeps the blocks' input and output, and the gradients of both."""
        blocks, ends = self._held(layout, 0)
        gradients = self._trained_models * self.trained_bytes(Weights.sum([*blocks, ends]))
        tokens = sum(map(self.spec.tokens, self.workload.at_all_sizes)) * self.config.clips_per_pass
        if self.base_clip:
            tokens += self.spec.tokens(self.base_clip)
        fixed = 4 * tokens * self.spec.predictor.dimensions.width * self.precision.itemsize
        activations = self.activations(layout, 0, settings.feed_forward_chunks)
        pool = max(activations.during_backward(activations.modes(settings), offload=False))
        kept = self._trained_models * (pool + fixed)
        held = {}
        for name, parts in phases.items():
            work = activations.around if name == "step" else parts.get("activations", 0)
            graphs = {"gradients": gradients, "activations": work + kept}
            held[name] = parts if name in ("store", "conditions") else parts | graphs
        return held

    def _forward(self, layout: Layout, batch: int, step_cache: float = 1) -> Bytes:
        forward = self.predictor.forward(self.workload.largest, batch)
        peak = forward.peak
        if step_cache != 1:
            rows = 2 + self.spec.diffusion.perturbed_passes
            peak += layout.vpp_size * forward.step_cache(step_cache, rows, batch)
        return {"activations": peak / layout.cp_size}

    def _encoding(self, video: bool, text: bool, settings: Settings) -> Bytes:
        encoders = self.encoders
        largest = self.workload.largest
        shapes = self.workload.extremes | self.spec.reference_shapes(largest)
        clips = max(map(encoders.encoding, shapes)) if video else 0
        captions = encoders.prompt_work(largest) if text else 0
        return {
            "encoders": encoders.weights(video, text, settings.stream_text_encoders),
            "encoder_activations": max(clips, captions),
        }

    def _held(self, layout: Layout, rank: int) -> tuple[list[Weights], Weights]:
        """A pipeline rank's blocks and what surrounds them, before sharding."""
        blocks = self.weights.blocks(layout.tp_size)
        ends = zip(self.weights.ends, (0, layout.pp_size - 1), strict=True)
        mine = Weights.sum(weights for weights, holder in ends if holder == rank)
        return [blocks[index] for index in layout.blocks_on(rank, len(blocks))], mine

    def trained_state(self, layout: Layout, rank: int) -> tuple[float, float]:
        """A rank's shard of the weights that train, and of the optimizer's state with the EMA."""
        blocks, ends = self._held(layout, rank)
        held = Weights.sum([*blocks, ends])
        shard = self.trained_bytes(held) / layout.sharers
        optimizer = self._trained_models * held.moments / layout.sharers
        if self.config.ema:
            optimizer += self._experts.trained * shard
        return self._trained_models * shard, optimizer

    def _state(self, layout: Layout, rank: int, settings: Settings) -> Bytes:
        """What stays between steps."""
        trained, optimizer = self.trained_state(layout, rank)
        frozen, placed = self.frozen(layout, rank, settings.stream_blocks)
        if self.on_host:
            frozen += self.frozen_models * placed.host
        return {"weights": trained + frozen, "optimizer": optimizer}

    def _gathered(self, layout: Layout, rank: int) -> float:
        """Two blocks, one's full gradient and the buffer that reduces it, and the ends in fp32."""
        if not layout.uses_fsdp:
            return 0.0
        blocks, ends = self._held(layout, rank)
        block = max(blocks)
        itemsize = self.precision.itemsize
        gradient = self.trained_bytes(block) * (itemsize / 4 + 2)
        base = min(itemsize * block.total, block.frozen if self.config.lora else math.inf)
        return 2 * (base + itemsize * block.adapters) + gradient + 8 * ends.total

    def _backward(self, layout: Layout, rank: int, settings: Settings) -> Bytes:
        """The fullest moment. With a single micro-batch, gradients arise as activations go."""
        activations = self.activations(layout, rank, settings.feed_forward_chunks)
        blocks, ends = self._held(layout, rank)
        sizes = [self.trained_bytes(weights) / layout.sharers for weights in blocks]
        all_gradients = sum(sizes) + self.trained_bytes(ends) / layout.sharers
        if activations.micro_batches > 1 or self.config.preserve.weight:
            gradients = [all_gradients] * len(blocks)
        else:  # Only the later blocks have theirs.
            gradients = [sum(sizes) - earlier for earlier in accumulate(sizes)]
        peaks = activations.during_backward(
            activations.modes(settings), settings.offload_activations and not self.on_host
        )
        at_the_end = (all_gradients, activations.around)
        moment = max(at_the_end, *zip(gradients, peaks, strict=True), key=sum)
        return {"gradients": moment[0], "activations": moment[1]}

    def _data(
        self, layout: Layout, rank: int, settings: Settings, encodes: bool
    ) -> tuple[float, float, float]:
        """Features on the device, samples that the loader has ready, and the held-out features."""
        config, encoders = self.config, self.encoders
        shape = self.workload.largest
        video, text = self.online(settings)
        share = config.train.global_batch_size // layout.dp_size * config.data.clips_per_sample
        sample = encoders.latents(shape) + encoders.prompt(shape)
        class_text = encoders.prompt(shape) if config.preserve.weight else 0
        features = (
            (sample + class_text) * share * (settings.encoder_offload_interval if encodes else 1)
        )
        if layout.pp_size > 1 and rank in (0, layout.pp_size - 1):
            features += sample * share  # A pipeline's ends hold the step's noised batches too.
        loaded = 0.0
        if encodes:
            read = 3 * math.prod(shape) if video else sample + class_text
            references = self.spec.reference_bytes() if video else 0
            loaded = (read + references) * samples_ahead(config, share)
            if not self.on_host:
                features += read * min(share, 4)  # These are uploaded ahead.
            if text:
                captions = sum(self.workload.clips.values()) or math.inf
                captions *= 2 if class_text else 1
                features += min(TEXT_CACHE_BYTES, captions * encoders.caption)
        draws = config.validation.draws if config.validation and not self.on_host else 1
        held_out = math.ceil(self.workload.held_out / layout.dp_size) * draws * sample
        return features, loaded, held_out
