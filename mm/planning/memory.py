"""The memory of a training job, phase by phase. docs/memory.md states the model."""

import math
from collections.abc import Mapping
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from mm.data.feeds.features import samples_ahead
from mm.distributed.layout import Layout
from mm.encoders.frozen import TEXT_CACHE_BYTES
from mm.loading.config import Config
from mm.loading.recipe import recipe_of
from mm.planning.activations import Activations
from mm.planning.encoders import EncoderMemory
from mm.planning.predictor import PredictorMemory, Weights
from mm.planning.settings import Settings, storable
from mm.planning.streaming import Placement, place
from mm.planning.workload import Workload
from mm.weights.tensors import FILE_BYTES

PARTS = (
    *("weights", "gradients", "optimizer", "gathered", "activations"),
    *("encoders", "encoder_activations", "features", "checkpoint"),
)
Bytes = dict[str, float]  # by part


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
        return sum(self.phases[phase].values())


class TrainingMemory:
    """For one config whose precision is filled in, on any layout and with any settings."""

    def __init__(self, config: Config, workload: Workload, on_host: bool) -> None:
        self.config, self.workload, self.on_host = config, workload, on_host
        self.spec = config.spec
        self.precision = config.dtype
        self.predictor = PredictorMemory(
            config, self.precision, workload.largest, smallest=workload.smallest
        )
        self.encoders = EncoderMemory(self.spec, self.precision, on_host)
        self._activations = cache(partial(Activations, self.predictor))
        experts = self.spec.predictor.experts()
        self._training = sum(expert.chosen for expert in experts)
        # The bases of a LoRA, and an expert that only previews use.
        self._frozen_experts = self._training * bool(config.lora)
        self._frozen_experts += (len(experts) - self._training) * bool(config.preview)
        self._shares_slots = len(experts) > 1 and (self._training > 1 or bool(config.preview))
        recipe = recipe_of(config)
        self.passes, self._roles = recipe.passes(config), recipe.roles(config)
        self.frozen_models = self._frozen_experts + len(self._roles.frozen) * (not config.lora)

    def activations(self, layout: Layout, rank: int, chunks: int = 1) -> Activations:
        return self._activations(layout, rank, chunks)

    def frozen(self, layout: Layout, rank: int, streamed: int) -> tuple[float, Placement]:
        """The frozen weights' bytes on a device, and where one model's are."""
        whole = bool(self._shares_slots and streamed) and not layout.uses_fsdp
        placed = place(*self._held(layout, rank), streamed, whole)
        staying = 1 if whole else self.frozen_models
        rings = 1 if self._shares_slots else self.frozen_models
        return staying * placed.staying / layout.sharers + rings * placed.ring, placed

    def online(self, settings: Settings) -> tuple[bool, bool]:
        """Whether clips, and captions, are encoded during training."""
        stored = storable(self.config) if settings.encode_once else {}
        return (
            not (self.config.load_video_features or "load_video_features" in stored),
            not (self.config.load_text_features or "load_text_features" in stored),
        )

    def online_weights(self, settings: Settings) -> float:
        video, text = self.online(settings)
        return (video and self.encoders.video_weights) + (text and self.encoders.text_weights)

    def store_size(self) -> float:
        """An upper bound on the feature store's bytes, if every clip has one caption."""
        kinds, encoders = storable(self.config), self.encoders
        return sum(
            count * encoders.entry(shape) * ("load_video_features" in kinds)
            + count * encoders.caption * ("load_text_features" in kinds)
            for shape, count in self.workload.clips.items()
        )

    def __call__(self, layout: Layout, settings: Settings) -> Memory:
        ranks = [self._on_rank(layout, rank, settings) for rank in range(layout.pp_size)]
        phases: dict[str, Bytes] = {}
        for name, parts in (item for rank in ranks for item in rank.phases.items()):
            phases[name] = max(phases.get(name, {}), parts, key=lambda p: sum(p.values()))
        return Memory(phases, max(rank.host for rank in ranks), ranks[0].loading)

    def _on_rank(self, layout: Layout, rank: int, settings: Settings) -> Memory:
        config, encoders, (video, text) = self.config, self.encoders, self.online(settings)
        state, saved = self._state(layout, rank, settings)
        encodes = rank == 0 or config.enable_encoder_dp
        online = self.online_weights(settings) * encodes
        offloaded = settings.encoder_offload_interval > 1 and not self.on_host
        features, loaded, held_out = self._data(layout, rank, settings, encodes)
        saves = 0 < config.checkpoint.every < config.train.steps and settings.background_save
        # A preview from stored latents brings an autoencoder of its own, which waits on the host.
        decoder = encoders.video_weights if config.preview and rank == 0 and not video else 0

        rest = state | {"encoders": online * (not offloaded), "features": features}
        if self.on_host:
            rest["encoders"] += decoder
            rest |= {"features": features + loaded + held_out, "checkpoint": saved * saves}
        gathered = self._gathered(layout, rank)
        phases = {"step": rest | self._backward(layout, rank, settings) | {"gathered": gathered}}
        # A store is filled before anything else is loaded, and by one encoder at a time.
        flags = storable(config) if settings.encode_once else {}
        filling = [self._encoding("video" in flag, "text" in flag) for flag in flags]
        if filling:
            phases["store"] = max(filling, key=lambda parts: sum(parts.values()))
        if online or (encodes and video):
            phases["encode"] = rest | self._encoding(video, text)
        largest = self.workload.largest
        if config.validation:
            phases["validation"] = rest | {
                "gathered": gathered,
                "activations": self.predictor.forward(largest, config.data.clips_per_sample)
                / layout.cp_size,
                "features": rest["features"] + held_out * (not self.on_host),
            }
        if config.preview:
            work = self.predictor.forward(largest, 1 + settings.batch_guidance)
            phases["preview"] = rest | {"gathered": gathered, "activations": work / layout.cp_size}
        if config.preview and rank == 0:
            shapes, tiled = self.workload.extremes, settings.tiled_decoding
            arrives = encoders.video_weights * (not self.on_host and (offloaded or not video))
            phases["decode"] = rest | {
                "encoders": rest["encoders"] + arrives,
                "encoder_activations": max(encoders.decoding(shape, tiled) for shape in shapes),
            }
        if config.train.cuda_graph:
            phases = self._with_graphs(phases, layout, settings)
        if self.on_host:
            return Memory(phases, max(sum(parts.values()) for parts in phases.values()))

        activations = self.activations(layout, rank, settings.feed_forward_chunks)
        host = online * offloaded + decoder + loaded + held_out
        host += saved if saves else min(saved, FILE_BYTES)
        host += self.frozen_models * self.frozen(layout, rank, settings.stream_blocks)[1].host
        if settings.offload_activations:
            host += activations.on_host(activations.modes(settings))
        return Memory(phases, host, max([online, *(parts["encoders"] for parts in filling)]))

    def _with_graphs(
        self, phases: dict[str, Bytes], layout: Layout, settings: Settings
    ) -> dict[str, Bytes]:
        """Each trained network's graphs keep a step's activations and gradients from then on. Each
        bucket also keeps the blocks' input and output, and the gradients of both."""
        blocks, ends = self._held(layout, 0)
        networks = self._training * (1 + len(self._roles.trained))
        gradients = networks * self._trained(Weights.sum([*blocks, ends]))
        tokens = sum(map(self.spec.tokens, self.workload.clips)) * self.config.clips_per_pass
        fixed = 4 * tokens * self.spec.predictor.dimensions.width * self.precision.itemsize
        activations = self.activations(layout, 0, settings.feed_forward_chunks)
        pool = max(activations.during_backward(activations.modes(settings), offload=False))
        held = {}
        for name, parts in phases.items():
            work = activations.around if name == "step" else parts.get("activations", 0)
            graphs = {"gradients": gradients, "activations": work + networks * (pool + fixed)}
            held[name] = parts if name == "store" else parts | graphs
        return held

    def _encoding(self, video: bool, text: bool) -> Bytes:
        encoders = self.encoders
        clips = max(map(encoders.encoding, self.workload.extremes)) if video else 0
        return {
            "encoders": (video and encoders.video_weights) + (text and encoders.text_weights),
            "encoder_activations": max(clips, text and encoders.text_work),
        }

    def _held(self, layout: Layout, rank: int) -> tuple[list[Weights], Weights]:
        """A pipeline rank's blocks and what surrounds them, before sharding."""
        blocks = self.predictor.block_weights(layout.tp_size)
        embed, head = self.predictor.end_weights
        ends = Weights.sum([embed] * (rank == 0) + [head] * (rank == layout.pp_size - 1))
        return [blocks[index] for index in layout.blocks_on(rank, len(blocks))], ends

    def _trained(self, weights: Weights) -> float:
        return 4 * (weights.adapters if self.config.lora else weights.total)

    def _state(self, layout: Layout, rank: int, settings: Settings) -> tuple[Bytes, float]:
        """What stays between steps, and the size of this rank's part of a checkpoint."""
        (blocks, ends), share = self._held(layout, rank), self._training / layout.sharers
        held = Weights.sum([*blocks, ends])
        own, networks = share * self._trained(held), 1 + len(self._roles.trained)
        trained = networks * own
        optimizer = networks * share * held.moments + bool(self.config.ema) * own
        frozen, placed = self.frozen(layout, rank, settings.stream_blocks)
        frozen += self.on_host * self.frozen_models * placed.host
        return {"weights": trained + frozen, "optimizer": optimizer}, trained + optimizer

    def _gathered(self, layout: Layout, rank: int) -> float:
        """Two blocks, one's full gradient and the buffer that reduces it, and the ends in fp32."""
        if not layout.uses_fsdp:
            return 0.0
        (blocks, ends), size = self._held(layout, rank), self.precision.itemsize
        block = max(blocks)
        gradient = self._trained(block) * (size / 4 + 2)
        base = min(size * block.total, block.frozen if self.config.lora else math.inf)
        return 2 * (base + size * block.adapters) + gradient + 8 * ends.total

    def _backward(self, layout: Layout, rank: int, settings: Settings) -> Bytes:
        """The fullest moment. With a single micro-batch, gradients arise as activations go."""
        activations = self.activations(layout, rank, settings.feed_forward_chunks)
        blocks, ends = self._held(layout, rank)
        sizes = [self._trained(weights) / layout.sharers for weights in (ends, *blocks)]
        gradients = [*accumulate(reversed(sizes), initial=0.0)][::-1][2:]
        if activations.micro_batches > 1:
            gradients = [sum(sizes)] * len(blocks)
        peaks = activations.during_backward(
            activations.modes(settings), settings.offload_activations and not self.on_host
        )
        last = (sum(sizes), activations.around)
        moment = max(last, *zip(gradients, peaks, strict=True), key=sum)
        return {"gradients": moment[0], "activations": moment[1]}

    def _data(
        self, layout: Layout, rank: int, settings: Settings, encodes: bool
    ) -> tuple[float, float, float]:
        """Features on the device, samples that the loader has ready, and the held-out features."""
        config, encoders, shape = self.config, self.encoders, self.workload.largest
        video, text = self.online(settings)
        share = config.train.global_batch_size // layout.dp_size * config.data.clips_per_sample
        sample = encoders.latents(shape) + encoders.caption
        read = 3 * math.prod(shape) if video else sample
        # A pipeline's ends hold the step's noised batches too.
        noised = layout.pp_size > 1 and rank in (0, layout.pp_size - 1)
        features = sample * share * ((settings.encoder_offload_interval if encodes else 1) + noised)
        if encodes:
            features += read * min(share, 4) * (not self.on_host)  # uploaded ahead
            captions = sum(self.workload.clips.values()) or math.inf
            features += text * min(TEXT_CACHE_BYTES, captions * encoders.caption)
        draws = config.validation.draws if config.validation and not self.on_host else 1
        held_out = math.ceil(self.workload.held_out / layout.dp_size) * draws * sample
        return features, encodes * read * samples_ahead(config, share), held_out
