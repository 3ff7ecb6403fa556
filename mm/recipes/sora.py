"""The `sora` recipe: a predictor learns its diffusion objective."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from mm.common.errors import UserError
from mm.data.feeds.features import FeatureFeed
from mm.data.splits import Clips
from mm.data.store import recorded_digests, stored_parts
from mm.families.base import Expert
from mm.job import Job
from mm.loading.config import Config
from mm.loading.recipe import MODEL_SECTIONS, Passes, Roles
from mm.loading.rounding import check_frozen_base
from mm.loading.stages import check_student
from mm.loading.weights import fill_adapters, fill_base
from mm.nn.features import VIDEO, Features, Tensors, by_name
from mm.nn.model import OWN_ADAPTER, Model
from mm.nn.tiles import Sparsity
from mm.optim.adamw import AdamW, Update
from mm.parallel.network import LossFn, Network
from mm.planning.settings import storable
from mm.recipes.base import Recipe, StepResult
from mm.recipes.guidance import keep_guidance
from mm.recipes.means import Means
from mm.recipes.noising import NoisedBatch, add_noise
from mm.recipes.packing import noise_pack, pack_losses
from mm.recipes.sound import FIGURES, with_sound
from mm.sampling.previews import Panel, Previewer, Variant
from mm.transforms.streaming import Slots
from mm.weights.shards import Shard, local

PREDICTOR = "predictor"
Loss = Callable[[Tensor, NoisedBatch], Tensor]


def _has_trainable_weights(value: object) -> bool:
    if isinstance(value, nn.Module):
        value = list(value.parameters())
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_trainable_weights, value))
    return isinstance(value, Tensor) and value.requires_grad


class SoraRecipe(Recipe):
    """A subclass overrides `loss`, `add_noise` or `step`, and may declare `roles`."""

    sections: ClassVar[tuple[str, ...]] = MODEL_SECTIONS
    device_defaults: ClassVar = {}
    figures: ClassVar[tuple[str, ...]] = ()  # the names that it may `record`

    @classmethod
    def passes(cls, config: Config) -> Passes:
        return Passes(1, int(cls._keeps_guidance(config)))

    @classmethod
    def _keeps_guidance(cls, config: Config) -> bool:
        return config.spec.diffusion.keeps_guidance

    @classmethod
    def check(cls, config: Config) -> None:
        config.spec.check_libraries()
        check_student(config)
        config.spec.predictor.check_training()
        if config.spec.predictor.dtype not in (None, "fp32"):
            raise UserError(
                "predictor.dtype is for sampling. Set train.precision=bf16: trained weights then "
                "stay in fp32, and a LoRA's frozen base is kept in bf16."
            )
        for key in ("predictor.quantize", "train.stream_blocks"):
            if config.given(key) and config.recipe == "sora" and not config.lora:
                raise UserError(
                    f"{key} is for weights that do not train, and here all of them do. Remove it, "
                    "or train a LoRA."
                )
        roles = cls.roles(config)
        if roles != Roles() and sum(e.chosen for e in config.spec.predictor.experts()) > 1:
            raise UserError(f"recipe={config.recipe} trains one expert. Set predictor.expert.")
        if roles.trained and config.lora and config.train.cuda_graph:
            raise UserError(
                f"train.cuda_graph cannot switch to the {roles.trained[0]}'s adapter. Remove it."
            )
        if stored_parts(config) and not config.data.cache_dir:
            raise UserError(
                "load_video_features and load_text_features need data.cache_dir, the folder that "
                "mm encode fills. Set it, or set both to false."
            )
        if (
            config.spec.conditioning.shown
            and config.load_text_features > config.load_video_features
        ):
            raise UserError(
                "This model reads each caption together with the clip's frames, so "
                "load_text_features needs load_video_features too."
            )
        if config.encode_once and not storable(config):
            raise UserError(
                "encode_once=true has nothing to store. Leave load_video_features and "
                "load_text_features out: it sets them itself."
            )

    @classmethod
    def digests(cls, config: Config, resuming: bool) -> dict[str, str]:
        """Reads each weight file the first time; after that its digest is remembered."""
        parts, recorded = config.spec.weighted_parts, recorded_digests(config)
        if resuming and not (config.lora or cls.roles(config).frozen):  # nothing reads them again
            parts = {k: p for k, p in parts.items() if "predictor" not in k or p.is_cached()}
        return {key: recorded.get(key) or part.weights_digest() for key, part in parts.items()}

    @classmethod
    def missing_weights(cls, config: Config) -> str | None:
        key = "predictor.from_pretrained" if config.from_pretrained else "from_pretrained"
        return None if config.spec.predictor.from_pretrained else key

    def __init__(self, job: Job, data: Clips) -> None:
        self._job, self.config, self.spec = job, job.config, job.config.spec
        self.options: Any = self.Options and self.Options(**job.config.options)
        self.feed: FeatureFeed = FeatureFeed(job, data)
        keeps_guidance = self._keeps_guidance(job.config)
        self._empty_prompt = self.feed.encode_captions([""])[0] if keeps_guidance else ()
        self._roles, self._added = self.roles(job.config), dict[str, Network]()
        self.networks: dict[str, Network] = {}  # those of `roles`
        for role in (*self._roles.frozen, *self._roles.trained):
            self._check_role(role)
        self._previewer = Previewer(self.feed) if job.config.preview else None
        # A preview needs the expert that does not train, too.
        experts = [e for e in self.spec.predictor.experts() if e.chosen or job.config.preview]
        slots = Slots() if len(experts) > 1 else None  # so that the idle one can wait on the host
        self._predictors = [self._build(e, e.prefix, not e.chosen, slots) for e in experts]
        self._trained = [(e, n) for e, n in zip(experts, self._predictors, strict=True) if e.chosen]
        self._expert, self.network = self._trained[0]  # the one whose turn it is
        for role in (*self._roles.frozen, *self._roles.trained):
            self.networks[role] = self._build_role(role, role in self._roles.frozen)
        self.setup()
        self._refuse_loose_weights()
        train, added = job.config.train, [n for n in self._added.values() if not n.frozen]
        self._own = [AdamW([network, *added], train, e.suffix) for e, network in self._trained]
        self._by_role = {r: AdamW([self.networks[r]], train, f".{r}") for r in self._roles.trained}
        self.optimizers = [*self._own, *self._by_role.values()]

    def setup(self) -> None:
        """Called once `network` and `networks` are built."""

    def add_network(self, role: str, *, frozen: bool = False) -> Network:
        """Another copy of the predictor, from the same first weights. Unless it is frozen, the
        loss trains it too, and checkpoints hold it under the name of its role."""
        self._check_role(role)
        if len(self._trained) > 1:
            raise UserError(f"The {role} network needs one expert. Set predictor.expert.")
        if not frozen:
            self.network.require_no_pipeline(f"Training the {role} network")
        self._added[role] = self._build(self._expert, f"{role}.", frozen)
        return self._added[role]

    def weights(self) -> dict[str, Shard]:
        return {name: shard for optimizer in self._own for name, shard in optimizer.shards.items()}

    def add_noise(self, samples: Sequence[Features]) -> NoisedBatch:
        """One micro-batch's inputs and target. It may call any network, without gradients."""
        batch = add_noise(samples, self.config, self.spec, self._expert.noise)
        if self._empty_prompt:
            return keep_guidance(batch, self.spec, self.network, self._empty_prompt)
        return batch

    def loss(self, prediction: Tensor, batch: NoisedBatch) -> Tensor:
        """Each sample's weighted loss, [B]."""
        return batch.target.squared_error(prediction)

    def step(self, batches: Sequence[Sequence[Features]], lr: float) -> Update:
        """One step of training on these micro-batches."""
        return self.update(PREDICTOR, batches, self.add_noise, self.loss, lr)

    def update(
        self,
        role: str,
        batches: Sequence[Any],
        add_noise: Callable[[Any], NoisedBatch],
        loss: Loss,
        lr: float,
    ) -> Update:
        """One step of that network's optimizer, unless a value is not finite."""
        network = self.network if role == PREDICTOR else self.networks[role]
        optimizer = self._by_role[role]
        prepare: Callable[[Any], Any] = add_noise
        losses: LossFn = partial(self._losses, loss)
        if self.config.train.pack_tokens:
            prepare = partial(noise_pack, add_noise, self.spec.one_at_a_time)
            losses = partial(pack_losses, losses)
        totals = network.forward_backward(batches, losses, prepare=prepare, scale=optimizer.scale)
        self.feed.upload_ahead()
        return optimizer.step(lr, totals)

    def record(self, name: str, total: Tensor | float, weight: float) -> None:
        """Log the mean of one of `figures`, from each micro-batch's sum and weight."""
        self._means.add(name, total, weight)

    def train_step(self, step: int, lr: float) -> StepResult:
        # Experts take turns, a whole step each.
        turn = (step - 1) % len(self._trained)
        self._expert, self.network = self._trained[turn]
        self._by_role[PREDICTOR] = self._own[turn]
        self._start_means()
        train, full = self.config.train, self.spec.predictor.sparse
        sparsity = full._replace(
            share=full.share * min(1, step / (train.sparsity_warmup_steps or 1))
        )
        self._set_sparsity(sparsity)
        update = self.step(self.feed.take(step), lr)
        self._set_sparsity(full)  # validation and previews show what sampling would give
        shapes = Counter(sample.shape for sample in self.feed.order.samples(step))
        flops = sum(
            n * self.spec.flops(s, train.token_routing, sparsity) for s, n in shapes.items()
        )
        passes = self.passes(self.config).work(bool(self.config.lora))
        flops *= passes * self.config.data.clips_per_sample
        return StepResult(update, flops, self._means.figures(self.feed.sum))

    def validate(self) -> dict[str, float]:
        batches, losses, loss = self.feed.held_out(), [], partial(self._losses, self.loss)
        self._start_means()
        for self._expert, self.network in self._trained:  # noqa: B020
            losses.append(self.network.evaluate(batches, loss, prepare=self.add_noise))
        apart = {f"val_{name}": value for name, value in self._means.figures(self.feed.sum).items()}
        return {"val_loss": sum(losses) / len(losses), **apart}

    def preview(self, step: int) -> list[Panel]:
        assert self._previewer
        variant = Variant("sample", self._predictors, *self._previewer.usual)
        return self._previewer.panels(step, [variant])

    def _set_sparsity(self, sparsity: Sparsity) -> None:
        for network in (self.network, *self.networks.values(), *self._added.values()):
            network.sparsity = sparsity

    def _start_means(self) -> None:
        self._means = Means([*self.figures, *FIGURES * bool(self.spec.audio_ae)])

    def _losses(self, loss: Loss, output: Tensor | Tensors, batch: NoisedBatch) -> Tensor:
        prediction = by_name(output)[VIDEO]
        losses = loss(prediction, batch)
        if losses.shape != prediction.shape[:1]:  # a mean would depend on the micro-batch size
            raise UserError(
                f"recipe={self.config.recipe}: loss must return one value a sample, as "
                f"batch.target.reduce does, and returned the shape {list(losses.shape)}."
            )
        return with_sound(losses, by_name(output), batch, self.spec, self.record)

    def _refuse_loose_weights(self) -> None:
        for name, value in vars(self).items():
            if _has_trainable_weights(value):
                raise UserError(
                    f"recipe={self.config.recipe}: self.{name} has weights that would be neither "
                    "trained nor saved. If they are meant to stay fixed, call "
                    "requires_grad_(False) on it. Weights that train belong in the predictor, or "
                    "in a network from self.add_network."
                )

    def _check_role(self, role: str) -> None:
        taken = role in {*self._added, *self.networks, OWN_ADAPTER}
        if taken or role.startswith((PREDICTOR, "optimizer", "ema")) or not role.isidentifier():
            raise UserError(f"recipe={self.config.recipe}: a network cannot have the role {role}.")

    def _build_role(self, role: str, frozen: bool) -> Network:
        if not self.config.lora:
            return self._build(self._expert, f"{role}.", frozen)
        shared = self.network.with_adapter(None if frozen else role)
        for weight, first in zip(
            shared.parameters.values(), self.network.parameters.values(), strict=False
        ):
            local(weight.detach()).copy_(local(first.detach()))
        return shared

    def _first_weights(self, expert: Expert) -> Expert:
        return expert

    def _build(
        self, expert: Expert, prefix: str, frozen: bool, slots: Slots | None = None
    ) -> Network:
        config, resuming, first = self.config, self._job.done > 0, self._first_weights(expert)
        if (frozen or config.lora) and not resuming:
            check_frozen_base(first, config.train.seed, config.dtype)

        def fill(predictor: Model) -> None:
            """What a checkpoint will set stays empty."""
            if frozen or config.lora or not resuming:
                fill_base(predictor, first, config.train.seed)
            if config.lora and not frozen and not resuming:
                fill_adapters(predictor, expert, config)

        return Network(
            self._job,
            expert.config.build,
            fill,
            prefix=prefix,
            frozen=frozen,
            weights=first.config,
            slots=slots,
            adapters=self._roles.trained if prefix == expert.prefix else (),
        )
