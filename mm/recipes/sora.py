"""The `sora` recipe: a SoRAModel's predictor learns its diffusion objective."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mm.common.errors import UserError
from mm.common.progress import Progress
from mm.common.seeding import derive
from mm.config.schema import Config
from mm.data.dataset import Dataset
from mm.data.feeds.features import Feed, StepData, features_of, with_fillers
from mm.data.loader import SampleReader
from mm.data.splits import Clips
from mm.data.store import Store, recorded_digests, stored_parts
from mm.device import DTYPES, current
from mm.device.cpu import HOST
from mm.distributed.world import World
from mm.encoders.frozen import Encoders
from mm.families.base import Expert
from mm.families.spec import ModelSpec
from mm.loading import weights
from mm.nn.features import Features
from mm.nn.predictor import Predictor
from mm.optim.adamw import AdamW
from mm.parallel.network import Engine
from mm.planning.settings import storable
from mm.recipes.base import Job, Panel, Recipe, StepResult
from mm.recipes.model import Batch
from mm.sampling.previews import Previewer, Variant
from mm.storage.shards import Shard

log = logging.getLogger(__name__)


class SoraRecipe(Recipe):
    @staticmethod
    def read_data(config: Config, world: World, progress: Progress) -> Clips:
        if ModelSpec.of(config).predictor.dtype not in (None, "fp32"):
            raise UserError(
                "predictor.dtype is for sampling. Set train.precision=bf16: trained weights then "
                "stay in fp32, and a LoRA's frozen base is kept in bf16."
            )
        if stored_parts(config) and not config.data.cache_dir:
            raise UserError(
                "load_video_features and load_text_features need data.cache_dir, the folder that "
                "mm encode fills. Set it, or set both to false."
            )
        if config.encode_once and not storable(config):
            raise UserError(
                "encode_once=true has nothing to store. Leave load_video_features and "
                "load_text_features out: it sets them itself."
            )
        return Clips(config, world, progress)

    @staticmethod
    def digests(config: Config, resuming: bool) -> dict[str, str]:
        """Reads each weight file the first time; after that its digest is remembered."""
        parts, recorded = ModelSpec.of(config).weighted_parts, recorded_digests(config)
        if resuming and not config.lora:  # the checkpoint replaces the predictor's
            parts = {k: p for k, p in parts.items() if "predictor" not in k or p.is_cached()}
        return {key: recorded.get(key) or part.weights_digest() for key, part in parts.items()}

    def __init__(self, job: Job, data: Clips) -> None:
        config, mesh = job.config, job.mesh
        self.job, self.config, self.spec, self.clips = job, config, ModelSpec.of(config), data
        readers = [self._reader(dataset) for dataset in data.datasets]
        self.reader, self.encoders = readers[0], Encoders(None, [])
        if mesh.pp_rank == 0 or config.enable_encoder_dp:
            self.encoders = Encoders.needed(config, DTYPES[config.train.precision or "fp32"])
        self._held_out = self._encode_held_out(readers[-1]) if config.validation else []
        self.previewer = Previewer(job, readers[0], self.encoders) if config.preview else None
        self.feed = Feed(config, readers[0], mesh, self.encoders, first_step=job.done + 1)
        query = self.spec.attention_shape(
            data.shape, config.train.micro_batch_size, mesh.layout.tp * mesh.layout.cp
        )
        if kernel := current().choose_attention(query, DTYPES[config.train.precision or "fp32"]):
            log.info("The fastest attention kernel here is %s.", kernel)
        # A preview needs the expert that does not train, too.
        experts = [e for e in self.spec.predictor.experts() if e.chosen or config.preview]
        self.all_engines = [self.engine_for(expert, frozen=not expert.chosen) for expert in experts]
        self.engines = [engine for engine in self.all_engines if not engine.frozen]
        self.optimizers = [AdamW(e.parameters, config.train, e.expert.suffix) for e in self.engines]
        self._last = StepData()

    def _reader(self, dataset: Dataset) -> SampleReader:
        job, store = self.job, None
        if stored_parts(job.config):
            store = Store(job.config, dataset, job.digests)
            store.identify_clips(job.world, job.progress)
            store.require_complete(job.world)
        return SampleReader(dataset, job.config.train.seed * (dataset is self.clips.train), store)

    def engine_for(self, expert: Expert, frozen: bool) -> Engine:
        config, resuming = self.config, self.job.done > 0

        def fill(predictor: Predictor) -> None:
            """What a checkpoint will set stays empty."""
            if frozen or config.lora or not resuming:
                self.fill_base(weights.base_shards(predictor), expert)
            if config.lora and not frozen and not resuming:
                weights.fill_adapters(predictor, expert, config)

        return Engine(
            config, self.job.mesh, expert, fill, frozen=frozen, recompute=self.job.recompute
        )

    def fill_base(self, shards: Mapping[str, Shard], expert: Expert) -> None:
        weights.fill(shards, expert, self.config.train.seed)

    def weights(self) -> dict[str, Shard]:
        models = (model for engine in self.engines for model in engine.models)
        return {name: s for model in models for name, s in model.sharded_state_dict().items()}

    def close(self) -> None:
        self.feed.close()

    def problems(self, micro_batches: list[list[Features]]) -> Sequence[Batch]:
        """What the predictor is asked. Here the model draws that itself."""
        return micro_batches

    @property
    def passes(self) -> int:
        """A step's work, in forward passes. Frozen weights need no gradients."""
        return 2 if self.config.lora else 3

    def train_step(self, step: int, lr: float) -> StepResult:
        self._last = data = self.feed.take(step)
        self.clips.note_failures(data.failures)
        # Experts take turns. A whole step goes to one, so that every rank runs the same weights.
        turn = (step - 1) % len(self.engines)
        engine, optimizer = self.engines[turn], self.optimizers[turn]
        own = engine.accumulate(self.problems(data.micro_batches), optimizer.loss_scale)
        self.feed.upload_ahead()
        update = optimizer.step(lr, *engine.totals(own, optimizer.grads()))
        return StepResult(update, self.passes * sum(map(self.spec.flops, data.shapes)))

    def sample_names(self) -> list[str]:
        return self._last.names

    def _encode_held_out(self, reader: SampleReader) -> list[list[Features]]:
        """Once, and kept on the host. Only the first stage gets real batches."""
        assert self.config.validation
        mesh, samples = self.job.mesh, self.clips.held_out_samples
        draws, mine = self.config.validation.draws, samples[mesh.dp_rank :: mesh.layout.dp]
        batches: list[list[Features]] = [[]] * (mesh.pp_rank > 0)
        failures = []
        for loaded in map(reader, mine or samples[:1]) if mesh.pp_rank == 0 else ():
            failures += loaded.failures
            sample = features_of(loaded, self.encoders).each(lambda tensor: tensor.to(HOST))
            sample.weight = float(bool(mine) and not loaded.failures)  # no stand-ins here
            batches += [[replace(sample, seed=derive(sample.seed, n))] for n in range(draws)]
        self.clips.note_failures(failures, reader.dataset)
        return with_fillers(
            batches, mesh.layout.forward_count(-(-len(samples) // mesh.layout.dp) * draws)
        )

    def validate(self) -> dict[str, float]:
        batches = [[sample.each(current().upload) for sample in batch] for batch in self._held_out]
        losses = [engine.evaluate(self.problems(batches)) for engine in self.engines]
        return {"val_loss": sum(losses) / len(losses)}

    def preview(self, step: int) -> list[Panel]:
        assert self.previewer
        return self.previewer.panels(
            step, [Variant("sample", self.all_engines, *self.previewer.usual)]
        )
