"""The `vae` recipe: L1, KL, a perceptual loss and a hinge PatchGAN.

Every rank holds the whole model: a VAE's memory goes to its activations, not its weights.
"""

import logging
from pathlib import Path

import torch
from torch import Tensor

from mm.common.errors import UserError, some
from mm.common.progress import Progress
from mm.common.seeding import derive
from mm.config.schema import Config
from mm.data.loader import Loaded, SampleReader, prefetch
from mm.data.order import MicroBatch, assign, order_of
from mm.data.splits import Clips
from mm.device import DTYPES, current
from mm.distributed.world import World
from mm.encoders.autoencoders.trainable import TrainedVae, source_of
from mm.encoders.frozen import as_floats
from mm.export.vae import check_run_vae, write_run_vae
from mm.media.sheets import as_picture
from mm.nn.features import normal_like
from mm.optim.adamw import AdamW, Update
from mm.parallel.schedule import schedule_for
from mm.planning.flops import FlopMeter
from mm.recipes.base import Job, Panel, Recipe, StepResult
from mm.recipes.vae.losses import PatchGan, Perceptual, adaptive_weights
from mm.recipes.vae.quality import psnr, ssim
from mm.storage.shards import Shard, named_weights, shards_of
from mm.transforms.shard import summed

log = logging.getLogger(__name__)

Terms = dict[str, Tensor]  # one value a sample in each


class VaeRecipe(Recipe):
    @staticmethod
    def read_data(config: Config, world: World, progress: Progress) -> Clips:
        train = config.train
        if (
            train.precision == "fp16"
            or train.compile
            or train.offload_activations
            or train.recompute != "none"
        ):
            raise UserError(
                "recipe=vae has no train.precision=fp16, compile, recompute or offload_activations."
            )
        return Clips(config, world, progress)

    @staticmethod
    def check_outputs(run: Path) -> None:
        check_run_vae(run)

    @staticmethod
    def publish(config: Config) -> None:
        write_run_vae(config)

    def __init__(self, job: Job, data: Clips) -> None:
        config, train, here = job.config, job.config.train, current()
        assert config.vae
        self.job, self.clips, self.settings = job, data, config.vae
        self.precision = DTYPES[train.precision or "fp32"]
        here.seed(derive(train.seed, "vae"))
        self.model = TrainedVae(config.vae.model_id, config.vae.architecture)
        self.critic = PatchGan(config.vae.gan_width, config.vae.gan_layers)
        if not job.done:
            self._warm_start()
        self.perceptual = Perceptual(config.vae.perceptual) if config.vae.perceptual else None
        if not self.perceptual:
            log.warning("vae.perceptual is not set, so this run has no perceptual loss.")
        self.optimizers = [
            AdamW(named_weights(self.model.to(here.torch_device)), train),
            AdamW(
                named_weights(self.critic.to(here.torch_device), "discriminator."), train, "_gan"
            ),
        ]
        self._schedule, self._meter = schedule_for([self.model], job.mesh), FlopMeter()
        self._order = order_of(data.train, train.global_batch_size, train.seed)
        self._reader = SampleReader(data.train, train.seed)
        steps = range(job.done + 1, train.steps + 1)
        samples = (sample for step in steps for batch in self._hand(step) for sample in batch)
        ahead = max(2 * config.data.workers, train.micro_batch_size)
        self._loaded = prefetch(self._reader, samples, config.data.workers, ahead)
        self._names: list[str] = []
        self._held_out = self._read_held_out()

    def _warm_start(self) -> None:
        if not (source := source_of(self.settings)):
            return
        taken = set(self.model.take_from(source))
        fresh = [name for name, _ in self.model.vae.named_parameters() if name not in taken]
        if not taken:
            raise UserError(f"vae.from_pretrained: no weight in {source} fits this architecture.")
        log.info("Took %d of %d tensors from %s.", len(taken), len(taken) + len(fresh), source)
        if fresh:
            log.info("These start fresh: %s.", some(fresh, 20))

    def _hand(self, step: int) -> list[MicroBatch]:
        mesh, micro = self.job.mesh, self.job.config.train.micro_batch_size
        return assign(self._order.samples(step), mesh.layout.dp, micro)[mesh.dp_rank]

    def _read_held_out(self) -> list[Loaded]:
        if (dataset := self.clips.held_out) is None:
            return []
        mine = self.clips.held_out_samples[self.job.mesh.dp_rank :: self.job.mesh.layout.dp]
        loaded = list(map(SampleReader(dataset, 0), mine))
        self.clips.note_failures([error for one in loaded for error in one.failures], dataset)
        return [one for one in loaded if not one.failures]

    def weights(self) -> dict[str, Shard]:
        return shards_of(self.model)

    def state(self) -> dict[str, Shard]:
        return super().state() | self.optimizers[1].shards

    def close(self) -> None:
        self._loaded.close()

    def sample_names(self) -> list[str]:
        return self._names

    def train_step(self, step: int, lr: float) -> StepResult:
        batches = [[next(self._loaded) for _ in batch] for batch in self._hand(step)]
        self._names = [one.name for batch in batches for one in batch]
        self.clips.note_failures([e for batch in batches for one in batch for e in one.failures])
        start, sums = self.settings.gan_start, dict[str, Tensor]()
        adversarial = start is not None and step >= start

        def forward(stage: int, index: int) -> Tensor:
            weights = current().upload(torch.tensor([one.weight for one in batches[index]]))
            objective, terms = self._objective(batches[index], adversarial)
            for name, values in (terms | {"weight": torch.ones_like(weights)}).items():
                sums[name] = sums.get(name, 0) + (values.detach() * weights).sum()
            return (objective * weights).sum()

        shapes = [[sample.shape for sample in batch] for batch in self._hand(step)]
        flops = self._meter.run(
            (adversarial, shapes), lambda: self._schedule(forward, len(batches))
        )
        totals = dict(
            zip(sums, summed(torch.stack(list(sums.values())), self.job.mesh), strict=True)
        )
        weight, loss = totals.pop("weight"), totals.pop("loss")
        update = self._apply(self.optimizers[0], lr, loss, weight)
        if adversarial:  # a step that the generator skips teaches the discriminator nothing either
            share = (self.settings.gan_lr or 0) / (self.job.config.train.lr or 1) or 1
            critic_loss = totals["discriminator"] + (0 if update.applied else torch.nan)
            self._apply(self.optimizers[1], lr * share, critic_loss, weight)
        more = dict(
            zip(totals, (torch.stack(list(totals.values())) / weight).tolist(), strict=True)
        )
        return StepResult(update, flops * self.job.mesh.layout.dp, more)

    def _apply(self, optimizer: AdamW, lr: float, loss: Tensor, weight: Tensor) -> Update:
        grads = optimizer.grads()
        flat = summed(torch.cat([grad.flatten() for grad in grads]), self.job.mesh) / weight
        pieces = flat.split([grad.numel() for grad in grads])
        for parameter, piece in zip(optimizer.parameters.values(), pieces, strict=True):
            parameter.grad = piece.view_as(parameter)
        return optimizer.step(lr, loss / weight, flat.norm())

    def _pixels(self, batch: list[Loaded]) -> Tensor:
        clips = [one.video for one in batch if isinstance(one.video, Tensor)]
        return as_floats(current().upload(torch.stack(clips)))

    def _fit(self, output: Tensor, clips: Tensor) -> Terms:
        terms = {"l1": (output - clips).abs().flatten(1).mean(1)}
        terms["loss"] = terms["l1"]
        if self.perceptual:
            with current().autocast(self.precision):
                terms["perceptual"] = self.perceptual(output, clips)
            terms["loss"] = terms["l1"] + self.settings.perceptual_weight * terms["perceptual"]
        with torch.no_grad():
            return terms | {"psnr": psnr(output, clips), "ssim": ssim(output, clips)}

    def _objective(self, batch: list[Loaded], adversarial: bool) -> tuple[Tensor, Terms]:
        """One value a sample whose gradient trains both models, and the figures to log."""
        clips, settings = self._pixels(batch), self.settings
        with current().autocast(self.precision):
            mean, logvar = self.model.encode(clips)
            noise = [normal_like(mean[0], torch.Generator().manual_seed(one.seed)) for one in batch]
            output = self.model.decode(mean + (logvar / 2).exp() * torch.stack(noise))
        # Summed over the latents, and divided by the pixels that L1 is a mean over.
        kl = (mean.square() + logvar.exp() - 1 - logvar).flatten(1).sum(1) / 2 / clips[0].numel()
        terms = self._fit(output, clips) | {"kl": kl}
        fit, terms["loss"] = terms["loss"], terms["loss"] + settings.kl_weight * kl
        if not adversarial:
            return terms["loss"], terms
        with current().autocast(self.precision):
            terms["adversarial"] = -self.critic(output).mean(1)
            terms["discriminator"] = self.critic.hinge(clips, output.detach())
        # Taken at the output, so that fooling the discriminator never trains it.
        to_fit, to_fool = (
            torch.autograd.grad(t.sum(), output)[0] for t in (fit, terms["adversarial"])
        )
        terms["adaptive_weight"] = adaptive_weights(output, to_fit, to_fool, self.model.last_weight)
        factor = settings.gan_weight * terms["adaptive_weight"]
        terms["loss"] = terms["loss"] + factor * terms["adversarial"]
        pull = (output * (to_fit + factor.view(-1, 1, 1, 1, 1) * to_fool)).flatten(1).sum(1)
        return pull + settings.kl_weight * kl + terms["discriminator"], terms

    def _reconstruct(self, loaded: Loaded) -> tuple[Tensor, Tensor]:
        clips = self._pixels([loaded])
        with current().autocast(self.precision):
            return self.model.decode(self.model.encode(clips)[0]), clips

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        names, sums = ("loss", "psnr", "ssim"), torch.zeros(4, device=current().torch_device)
        for loaded in self._held_out:
            terms = self._fit(*self._reconstruct(loaded))
            sums += torch.cat([*(terms[name] for name in names), sums.new_ones(1)])
        *totals, count = summed(sums, self.job.mesh).tolist()
        return {f"val_{name}": total / count for name, total in zip(names, totals, strict=True)}

    @torch.no_grad()
    def preview(self, step: int) -> list[Panel]:
        assert self.job.config.preview
        if not self.job.world.is_main:
            return []
        count, panels = self.job.config.preview.batch, []
        kinds = {"batch": list(map(self._reader, self._order.samples(max(step, 1))[:count]))}
        if (dataset := self.clips.held_out) is not None:
            kinds["held-out"] = list(
                map(SampleReader(dataset, 0), self.clips.held_out_samples[:count])
            )
        for name, batch in kinds.items():
            rows = [
                [("original", as_picture(clips[0])), ("reconstruction", as_picture(output[0]))]
                for output, clips in map(self._reconstruct, batch)
            ]
            panels.append(Panel(name, rows, [Path(one.name).name for one in batch]))
        return panels
