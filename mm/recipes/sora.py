"""The `sora` recipe: a predictor learns its diffusion objective."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.config.conditions import LOSS_MASK
from mm.data.dataset import Dataset
from mm.data.feeds.features import FeatureFeed
from mm.data.splits import Clips
from mm.data.store import recorded_digests
from mm.job import Job
from mm.loading import training_adapters
from mm.loading.config import Config
from mm.loading.preserve import clips_per_step, holds_motion, is_held
from mm.loading.recipe import MODEL_SECTIONS, Passes
from mm.nn.features import VIDEO, Features, Tensors, by_name
from mm.nn.model import OWN_ADAPTER
from mm.nn.states import hidden_name
from mm.nn.tiles import Sparsity
from mm.nn.transformer import Transformer
from mm.optim.adamw import AdamW, Trainable, Update
from mm.parallel.experts import Experts, require_one_trained
from mm.parallel.network import LossFn, Network
from mm.planning.weights import PredictorWeights
from mm.recipes.base import Recipe, StepResult
from mm.recipes.checks import check_predictor, check_store
from mm.recipes.guidance import keep_guidance
from mm.recipes.losses import bypasses_reduce, checked_losses, stream_losses, total_loss
from mm.recipes.means import Means
from mm.recipes.modules import AddedModule
from mm.recipes.motion import MOTION_LOSS, MotionLoss
from mm.recipes.noising import NoisedBatch, add_noise, stream_names
from mm.recipes.packing import noise_pack, pack_losses
from mm.recipes.preservation import PRESERVE_LOSS, Preservation, holds_base_clips, holds_samples
from mm.sampling.base_clips import BaseClips
from mm.sampling.previews import Panel, Previewer, Variant
from mm.weights.shards import Shard

PREDICTOR = "predictor"
AddNoise = Callable[[Any], NoisedBatch]
Loss = Callable[[Tensor, NoisedBatch], Tensor | Tensors]
_Module = TypeVar("_Module", bound=nn.Module)


class SoraRecipe(Recipe):
    """Trains a predictor on its diffusion objective. It is the base of a plug-in recipe.

    A subclass overrides `loss`, `add_noise`, `setup` or `step`, and may declare `roles`. It is
    written as for one device. Every rank must make the same calls of its networks, so it must not
    branch on the data.

    Attributes:
        config: The run's config.
        options: The config's `options`, as an instance of the recipe's `Options`.
        Options: A `Section` subclass that declares the recipe's keys, if it has any.
        defaults: A mapping such as `{"train": {"lr": 1e-5}}`, for keys that nothing else sets.
        takes_pairs: Allows `data.pairs`. A micro-batch then has each pair's two clips in turn.
        network: The predictor. Call it with a batch's `inputs`.
        networks: The further networks that `roles` declares, by role.
        figures: The names of the metrics that the recipe may `record`.
        hidden_blocks: The predictor's blocks, counted from 0, whose outputs `loss` finds in
            `batch.hidden_states`. `setup` may set it too.
    """

    sections: ClassVar[tuple[str, ...]] = (*MODEL_SECTIONS, "preserve")
    device_defaults: ClassVar = {}
    figures: ClassVar[tuple[str, ...]] = ()
    hidden_blocks: tuple[int, ...] = ()
    _logs_stream_losses: ClassVar[bool] = True

    @classmethod
    def passes(cls, config: Config) -> Passes:
        """How often a step runs a network on each micro-batch, for `mm plan` and `tflops`."""
        return Passes(1, 1) if cls._keeps_guidance(config) else Passes(1, 0)

    @classmethod
    def check(cls, config: Config) -> None:
        check_predictor(config, cls.roles(config))
        check_store(config)

    @classmethod
    def digests(cls, config: Config, resuming: bool) -> dict[str, str]:
        """Reads each weight file the first time; after that its digest is remembered."""
        parts = config.spec.weighted_parts
        if resuming and not (config.lora or cls.roles(config).frozen):
            # The checkpoint replaces the predictor's first weights, so they need not be fetched.
            parts = {k: p for k, p in parts.items() if PREDICTOR not in k or p.is_cached()}
        recorded = recorded_digests(config)
        digests = {key: recorded.get(key) or part.weights_digest() for key, part in parts.items()}
        return digests | training_adapters.digests(config)

    @classmethod
    def missing_weights(cls, config: Config) -> str | None:
        if config.spec.predictor.from_pretrained:
            return None
        return "predictor.from_pretrained" if config.from_pretrained else "from_pretrained"

    def __init__(self, job: Job, data: Clips) -> None:
        self._job = job
        self.config = config = job.config
        self.spec = config.spec
        self.options: Any = self.Options and self.Options(**config.options)
        has_base_clips = holds_base_clips(config, data)
        self._holds_samples = holds_samples(config, data)
        self.feed: FeatureFeed = FeatureFeed(job, data)
        self._preservation = Preservation(config, self._add_noise_again, self.record)
        base_clips = BaseClips(self.feed) if has_base_clips else None
        self._motion: MotionLoss | None = None
        # It adds this step's gradients of `preserve`, and is dropped once the predictor updates.
        self._hold: Callable[[Tensor], None] | None = None
        self._weighting = _weighting(data.train)
        keeps_guidance = self._keeps_guidance(config)
        self._empty_prompt = self.feed.encode_captions([""])[0] if keeps_guidance else ()
        self._previewer = Previewer(self.feed) if config.preview else None
        self._backward_share = PredictorWeights(config, config.dtype).backward_share
        self._taken_names = {OWN_ADAPTER}  # of its networks and modules
        self._added_networks: list[Network] = []
        self._added_modules: list[AddedModule] = []
        self.optimizers = []

        roles = self.roles(config)
        all_roles = (*roles.frozen, *roles.trained)
        for role in all_roles:
            self._take_name(role)
        self.network = Experts(job, self._first_checkpoint(), roles.trained)
        self.networks = {r: self.network.for_role(r, r in roles.frozen) for r in all_roles}
        self.setup()
        self._check_setup()
        if base_clips:
            clips = base_clips.generated(self.network)
            self._motion = MotionLoss(job, clips, self._preservation.noise, self.record)

        added: list[Trainable] = [n for n in self._added_networks if not n.frozen]
        added += self._added_modules
        self._predictor_optimizers = {
            suffix: AdamW([network, *added], config.train, suffix)
            for suffix, network in self.network.trained.items()
        }
        self._role_optimizers = {
            role: AdamW([self.networks[role]], config.train, f".{role}") for role in roles.trained
        }
        self.optimizers = [*self._predictor_optimizers.values(), *self._role_optimizers.values()]

    def setup(self) -> None:
        """Called once `network` and `networks` exist. Call `add_network` and `add_module` here."""

    def add_network(self, role: str, *, frozen: bool = False) -> Network:
        """Build and return another copy of the predictor, from the same first weights.

        Unless it is `frozen`, the loss trains it too, and checkpoints hold it under the name of
        its `role`. Under pipeline parallelism it must be frozen, and only `add_noise` may call it.
        """
        self._take_name(role)
        if not frozen:
            self.network.require_no_pipeline(f"Training the {role} network")
        self._added_networks.append(self.network.copy(role, frozen))
        return self._added_networks[-1]

    def add_module(self, name: str, create: Callable[[], _Module]) -> _Module:
        """Create and return a small module that `loss` uses and trains, such as a projection.

        The predictor's optimizer clips and updates it in the same step. Checkpoints and the EMA
        hold it, and sampling and exports leave it out. Every rank keeps all of it, in fp32.

        Args:
            name: An identifier, with which its weights' names in a checkpoint start.
            create: Returns the module, which must have neither buffers nor dropout. It runs with
                torch's generator seeded from `train.seed` and `name`.
        """
        self._take_name(name)
        require_one_trained(self.config, f"A recipe with the module {name}")
        self._added_modules.append(AddedModule(self._job, name, create))
        return self._added_modules[-1].module  # type: ignore[return-value]

    def add_noise(self, samples: Sequence[Features]) -> NoisedBatch:
        """Turn B encoded samples of one shape into the predictor's inputs and their targets.

        It runs without gradients, and may call any network. To give the same run on every layout,
        take all randomness from the samples' `seed`s.
        """
        batch = add_noise(samples, self.config, self.spec, self.network.noise)
        if self._empty_prompt:
            return keep_guidance(batch, self.spec, self.network, self._empty_prompt)
        return batch

    def loss(self, prediction: Tensor, batch: NoisedBatch) -> Tensor | Tensors:
        """Return each sample's loss. End with a target's `reduce`, which weights and masks it.

        Args:
            prediction: The video's prediction, [B, C, T, H, W] in fp32.
            batch: What `add_noise` returned, with `predictions` and `hidden_states` filled in.

        Returns:
            The video's loss, [B], or such a tensor for each of some streams by name. A stream that
            is left out gets its squared error. The sound's is then multiplied by
            `diffusion.audio_weight`, and added to the video's.
        """
        return batch.target.squared_error(prediction)

    def reduce_tokens(self, error: Tensor, batch: NoisedBatch) -> Tensor:
        """Like the video target's `reduce`, for an error of each token's hidden state, [B, L]."""
        mask = batch.target.mask
        if mask is not None:
            mask = F.avg_pool3d(mask.mean(1, keepdim=True), self.spec.predictor.patch)
        return batch.target._replace(mask=mask).reduce(error)

    def step(self, batches: Sequence[Sequence[Features]], lr: float) -> Update:
        """Train one step on this rank's micro-batches. Return what the last `update` returned."""
        return self.update(PREDICTOR, batches, self.add_noise, self.loss, lr)

    def update(
        self, role: str, batches: Sequence[Any], add_noise: AddNoise, loss: Loss, lr: float
    ) -> Update:
        """Take one step of a network's optimizer, unless a value is not finite.

        Args:
            role: `"predictor"`, or one of the trained `roles`.
            batches: This rank's micro-batches, in any form that `add_noise` takes.
            add_noise: Turns one of them into a `NoisedBatch`, without gradients.
            loss: Like the method `loss`. It gets hidden states only from the predictor.
            lr: The learning rate.
        """
        network: Network
        if role == PREDICTOR:
            network = self.network
            optimizer = self._predictor_optimizers[self.network.suffix]
            add_noise = partial(self._asking_for_hidden_states, add_noise)
        else:
            network = self.networks[role]
            optimizer = self._role_optimizers[role]
        for added in self._added_modules:
            added.module.zero_grad()  # Another role's loss may have used it.
        prepare: Callable[[Any], Any] = add_noise
        losses: LossFn = partial(self._sample_losses, loss)
        if self.config.train.pack_tokens:
            prepare = partial(noise_pack, add_noise, self.spec.one_at_a_time)
            losses = partial(pack_losses, losses)
        if role == PREDICTOR and self._hold:
            self._hold(optimizer.scale)
            self._hold = None
        totals = network.forward_backward(batches, losses, prepare=prepare, scale=optimizer.scale)
        self.feed.upload_ahead()
        if type(self).step is SoraRecipe.step:  # This update is the step's last, and it waits.
            self._means.close(self.feed.sum)
        return optimizer.step(lr, totals)

    def record(self, name: str, total: Tensor | float, weight: float) -> None:
        """Add one micro-batch to a metric in `figures`, whose mean over the step is logged.

        `total` is the sum over the micro-batch, and `weight` is usually `batch.weight`.
        """
        self._means.add(name, total, weight)

    def weights(self) -> dict[str, Shard]:
        optimizers = self._predictor_optimizers.values()
        return {name: shard for optimizer in optimizers for name, shard in optimizer.shards.items()}

    def train_step(self, step: int, lr: float) -> StepResult:
        train = self.config.train
        self.network.take_turn(step)
        self._means = Means(self._metric_names())
        full = self.spec.predictor.sparse
        warmed_up = min(1, step / (train.sparsity_warmup_steps or 1))
        sparsity = full._replace(share=full.share * warmed_up)
        self._set_sparsity(sparsity)
        batches = self.feed.take(step)
        self._hold = None
        if self._motion and self._holds_motion_in(step):
            self._hold = partial(self._motion.forward_backward, self.network, step)
        elif self._holds_samples_in(step):
            self._hold = partial(self._preservation.forward_backward, self.network, batches)
        update = self.step(batches, lr)
        self._set_sparsity(full)  # Validation and previews show what sampling would give.
        return StepResult(update, self._flops(step, sparsity), self._means.result(self.feed.sum))

    def validate(self) -> dict[str, float]:
        self._means = Means(self._metric_names())
        batches = self.feed.held_out()
        prepare = partial(self._asking_for_hidden_states, self.add_noise)
        loss = partial(self._sample_losses, self.loss)
        losses = [
            self.network.evaluate(batches, loss, prepare=prepare) for _ in self.network.turns()
        ]
        metrics = {"loss": sum(losses) / len(losses), **self._means.result(self.feed.sum)}
        return {f"val_{name}": value for name, value in metrics.items()}

    def preview(self, step: int) -> list[Panel]:
        assert self._previewer
        variant = Variant("sample", self.network, *self._previewer.usual)
        return self._previewer.panels(step, [variant])

    @classmethod
    def _keeps_guidance(cls, config: Config) -> bool:
        return config.spec.diffusion.keeps_guidance

    def _first_checkpoint(self) -> str | None:
        """The checkpoint that its networks start from, in place of the config's weights."""
        return None

    def _set_sparsity(self, sparsity: Sparsity) -> None:
        for network in (self.network, *self.networks.values(), *self._added_networks):
            network.sparsity = sparsity

    def _holds_motion_in(self, step: int) -> bool:
        return self._motion is not None and holds_motion(self.config, step)

    def _holds_samples_in(self, step: int) -> bool:
        is_due = is_held(self.config, step) and not self._holds_motion_in(step)
        return is_due and self._holds_samples

    def _flops(self, step: int, sparsity: Sparsity) -> float:
        config = self.config
        shapes = Counter(sample.shape for sample in self.feed.samples(step))
        forward = sum(count * self.feed.flops(shape, sparsity) for shape, count in shapes.items())
        forward *= config.data.clips_per_sample
        held = forward if self._holds_samples_in(step) else 0.0
        if self._holds_motion_in(step):
            assert config.preserve.clip_shape
            held = clips_per_step(config) * self.feed.flops(config.preserve.clip_shape, sparsity)
        costs = bool(config.lora), self._backward_share
        return forward * self.passes(config).work(*costs) + held * Passes(1, 1).work(*costs)

    def _logged_streams(self) -> tuple[str, ...]:
        """Where there are several streams, each one's loss is logged too."""
        others = stream_names(self.spec)
        return (VIDEO, *others) if others and self._logs_stream_losses else ()

    def _metric_names(self) -> list[str]:
        names = [*self.figures, *(f"{name}_loss" for name in self._logged_streams())]
        return [*names, PRESERVE_LOSS, MOTION_LOSS] if self.config.preserve.weight else names

    def _add_noise_again(self, samples: Sequence[Features]) -> NoisedBatch:
        """For `preserve`, which needs no guided target. What `add_noise` records is dropped."""
        means, empty_prompt = self._means, self._empty_prompt
        self._means, self._empty_prompt = Means(self._metric_names()), ()
        try:
            return self.add_noise(samples)
        finally:
            self._means, self._empty_prompt = means, empty_prompt

    def _asking_for_hidden_states(self, add_noise: AddNoise, samples: Any) -> NoisedBatch:
        batch = add_noise(samples)
        if self._weighting and batch.target.mask is None and _has_masks(samples):
            raise UserError(
                f"recipe={self.config.recipe}: add_noise gave the target no mask, so it would "
                f"ignore {self._weighting}."
            )
        inputs = batch.inputs._replace(hidden_blocks=tuple(self.hidden_blocks))
        return batch._replace(inputs=inputs)

    def _sample_losses(self, loss: Loss, output: Tensor | Tensors, batch: NoisedBatch) -> Tensor:
        """Each sample's whole loss, [B], from what a network returned."""
        outputs = by_name(output)
        predictions = {name: outputs[name] for name in batch.inputs.all_streams}
        batch = batch._replace(
            # A network that the loss calls with these inputs returns its plain prediction.
            inputs=batch.inputs._replace(hidden_blocks=()),
            predictions=predictions,
            hidden_states={i: outputs[hidden_name(i)] for i in batch.inputs.hidden_blocks},
        )
        given = checked_losses(loss(predictions[VIDEO], batch), batch, self.config.recipe)
        if self._weighting and bypasses_reduce(given.values(), outputs.values()):
            raise UserError(
                f"recipe={self.config.recipe}: a term of its loss ends with neither a target's "
                f"reduce nor reduce_tokens, so it would ignore {self._weighting}."
            )
        losses = stream_losses(predictions, batch.targets, given)
        for name in self._logged_streams():
            if name in losses:
                self.record(f"{name}_loss", losses[name].sum(), batch.weight)
        return total_loss(losses, self.spec.diffusion)

    def _take_name(self, name: str) -> None:
        """The name starts those of its weights in a checkpoint."""
        recipe = f"recipe={self.config.recipe}"
        if self.optimizers:
            raise UserError(f"{recipe}: {name} is added too late to train. Add it in setup.")
        reserved = name.startswith((PREDICTOR, "optimizer", "ema"))
        if name in self._taken_names or reserved or not name.isidentifier():
            raise UserError(f"{recipe}: a network or module cannot have the name {name}.")
        self._taken_names.add(name)

    def _check_setup(self) -> None:
        recipe = f"recipe={self.config.recipe}"
        if self.hidden_blocks and not isinstance(self.network.stages[0], Transformer):
            raise UserError(f"{recipe} has hidden_blocks, and a UNet has no row of blocks.")
        added = {id(w) for module in self._added_modules for w in module.parameters.values()}
        for name, value in vars(self).items():
            if any(id(weight) not in added for weight in _trainable_weights(value)):
                raise UserError(
                    f"{recipe}: self.{name} has weights that would be neither trained nor saved. "
                    "If they are meant to stay fixed, call requires_grad_(False) on it. To train "
                    "them, create the module with self.add_module."
                )


def _weighting(data: Dataset) -> str:
    """What weights the loss in this job, if anything does, and how to do without it."""
    if data.config.use_loss_masks and LOSS_MASK in data.condition_counts():
        return "the loss masks. To train without them, set data.use_loss_masks=false"
    if any(source.loss_weight not in (None, 1) for source in data.sources):
        return "loss_weight. To train without it, remove it from data.path"
    return ""


def _has_masks(samples: object) -> bool:
    """A recipe's own `step` may pass its micro-batches in any form."""
    listed = samples if isinstance(samples, list | tuple) else ()
    return any(isinstance(sample, Features) and sample.mask is not None for sample in listed)


def _trainable_weights(value: object) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        value = list(value.parameters())
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _trainable_weights(item)
    elif isinstance(value, Tensor) and value.requires_grad:
        yield value
