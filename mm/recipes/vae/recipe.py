"""The `vae` recipe: L1, KL, a perceptual loss and a hinge PatchGAN.

Its networks are not sharded: a VAE's memory goes to its activations, not its weights.
"""

import logging
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mm.common.errors import UserError, some
from mm.common.seeding import derive
from mm.config.shapes import check_multiples
from mm.data.feeds.pixels import PixelFeed
from mm.data.loader import Loaded
from mm.data.splits import Clips
from mm.device import current
from mm.encoders.autoencoders.trainable import TrainedVae
from mm.encoders.frozen import as_floats
from mm.export.vae import check_run_vae, write_run_vae
from mm.job import Job
from mm.loading.config import Config
from mm.loading.data_defaults import complete_data, named_shapes
from mm.loading.recipe_sections import VaeConfig
from mm.media.sheets import as_picture
from mm.optim.adamw import AdamW
from mm.parallel.network import Network, Totals
from mm.planning.flops import FlopMeter
from mm.recipes.base import Recipe, StepResult
from mm.recipes.vae import lpips
from mm.recipes.vae.losses import PatchGan, Perceptual, adaptive_weights, hinge
from mm.recipes.vae.networks import Reconstructor
from mm.recipes.vae.pretrained import complete_architecture, copy_weights, source_of
from mm.recipes.vae.quality import psnr, ssim
from mm.sampling.previews import Panel
from mm.weights.shards import Shard

log = logging.getLogger(__name__)

Terms = dict[str, Tensor]  # one value a sample in each


class _Clips(NamedTuple):
    inputs: tuple[Tensor, list[int]]  # pixels and seeds
    weights: Tensor
    weight: float
    loss_weights: Tensor


def _pixels(batch: list[Loaded]) -> Tensor:
    clips = [clip.video for clip in batch if isinstance(clip.video, Tensor)]
    return as_floats(current().upload(torch.stack(clips)))


def _batched(batch: list[Loaded]) -> _Clips:
    weights = [clip.weight for clip in batch]
    seeds = [clip.seed for clip in batch]
    loss_weights = [clip.weight * clip.loss_weight for clip in batch]
    on_device = current().upload(torch.tensor([weights, loss_weights]))
    return _Clips((_pixels(batch), seeds), on_device[0], sum(weights), on_device[1])


class VaeRecipe(Recipe):
    sections: ClassVar = ("vae",)
    unused_hint: ClassVar = " To start from a VAE, set vae.from_pretrained."

    @classmethod
    def complete(cls, config: Config, read_published: bool) -> None:
        config.vae = vae = config.vae or VaeConfig()
        outline = complete_architecture(vae, read_published)
        data = config.data
        if not data.listed_buckets:
            data.frames = data.frames or (1 if outline.by_frame else 17)
            data.height = data.height or 256
            data.width = data.width or 256
        complete_data(config, None)
        _, temporal, spatial = outline.geometry(vae.architecture)
        data.set_multiples((temporal, spatial, spatial))
        for shape, keys in named_shapes(config):
            check_multiples(shape, keys, data.multiples)
            if str(vae.perceptual).lower() == "lpips" and min(shape[1:]) < lpips.SMALLEST_SIDE:
                raise UserError(
                    f"vae.perceptual=lpips needs a data.height and data.width of at least "
                    f"{lpips.SMALLEST_SIDE}, and not {shape[1]} and {shape[2]}."
                )

    @classmethod
    def check(cls, config: Config) -> None:
        if config.train.precision == "fp16":
            raise UserError("recipe=vae has no train.precision=fp16. Use bf16 or fp32.")

    @classmethod
    def check_outputs(cls, run: Path) -> None:
        check_run_vae(run)

    @classmethod
    def missing_weights(cls, config: Config) -> str | None:
        return None if config.vae and config.vae.from_pretrained else "vae.from_pretrained"

    @classmethod
    def publish(cls, config: Config) -> None:
        write_run_vae(config)

    def __init__(self, job: Job, data: Clips) -> None:
        assert job.config.vae
        self.config = job.config
        self.settings = job.config.vae
        train = job.config.train
        current().seed(derive(train.seed, "vae"))
        self.model = TrainedVae(self.settings.model_id, self.settings.architecture)
        critic = PatchGan(self.settings.gan_width, self.settings.gan_layers)
        if not job.done:
            self._warm_start()
        self.network = Network(job, lambda: Reconstructor(self.model), sharded=False)
        self.critic = Network(job, lambda: critic, prefix="discriminator.", sharded=False)
        self.optimizers = [AdamW([self.network], train), AdamW([self.critic], train, "_gan")]
        self.perceptual: Perceptual | None = None
        if self.settings.perceptual:
            self.perceptual = Perceptual(self.settings.perceptual, self.settings.lpips_vgg)
        else:
            log.warning("vae.perceptual is not set, so this run has no perceptual loss.")
        self.feed: PixelFeed = PixelFeed(job, data)
        self._meter = FlopMeter(job)

    def _warm_start(self) -> None:
        if not (source := source_of(self.settings)):
            return
        taken = set(copy_weights(self.model, source))
        fresh = [name for name, _ in self.model.vae.named_parameters() if name not in taken]
        if not taken:
            raise UserError(f"vae.from_pretrained: no weight in {source} fits this architecture.")
        log.info("Took %d of %d tensors from %s.", len(taken), len(taken) + len(fresh), source)
        if fresh:
            log.info("These start fresh: %s.", some(fresh, 20))

    def weights(self) -> dict[str, Shard]:
        return self.optimizers[0].shards

    def train_step(self, step: int, lr: float) -> StepResult:
        optimizer, critic_optimizer = self.optimizers
        batches = self.feed.take(step)
        sums: Terms = {}
        start = self.settings.gan_start
        adversarial = start is not None and step >= start

        def loss(outputs: tuple[Tensor, Tensor, Tensor], batch: _Clips) -> Tensor:
            objective, terms = self._objective(*outputs, batch.inputs[0], adversarial)
            for name, values in terms.items():
                weights = batch.loss_weights if name == "loss" else batch.weights
                sums[name] = sums.get(name, 0) + (values.detach() * weights).sum()
            return objective * batch.loss_weights

        work = partial(
            self.network.forward_backward, batches, loss, prepare=_batched, scale=optimizer.scale
        )
        shapes = [[sample.shape for sample in batch] for batch in self.feed.own_batches(step)]
        (_, weight), flops = self._meter.run((adversarial, shapes), work)
        totals = dict(zip(sums, self.feed.sum(torch.stack(list(sums.values()))), strict=True))
        update = optimizer.step(lr, Totals(totals.pop("loss"), weight))
        if adversarial:  # a step that the generator skips teaches the discriminator nothing either
            share = (self.settings.gan_lr or 0) / (self.config.train.lr or 1) or 1
            critic_loss = totals["discriminator"] + (0 if update.applied else torch.nan)
            critic_optimizer.step(lr * share, Totals(critic_loss, weight))
        means = (torch.stack(list(totals.values())) / weight).tolist()
        return StepResult(update, flops, dict(zip(totals, means, strict=True)))

    def _fit(self, output: Tensor, clips: Tensor) -> Terms:
        terms = {"l1": (output - clips).abs().flatten(1).mean(1)}
        terms["loss"] = terms["l1"]
        if self.perceptual:
            with current().autocast(self.config.dtype):
                terms["perceptual"] = self.perceptual(output, clips)
            terms["loss"] = terms["l1"] + self.settings.perceptual_weight * terms["perceptual"]
        with torch.no_grad():
            return terms | {"psnr": psnr(output, clips), "ssim": ssim(output, clips)}

    def _objective(
        self, output: Tensor, mean: Tensor, logvar: Tensor, clips: Tensor, adversarial: bool
    ) -> tuple[Tensor, Terms]:
        """One value a sample whose gradient trains both networks, and the metrics to log."""
        settings = self.settings
        # Summed over the latents, and divided by the pixels that L1 is a mean over.
        kl = (mean.square() + logvar.exp() - 1 - logvar).flatten(1).sum(1) / 2 / clips[0].numel()
        terms = self._fit(output, clips) | {"kl": kl}
        fit = terms["loss"]
        terms["loss"] = fit + settings.kl_weight * kl
        if not adversarial:
            return terms["loss"], terms
        terms["adversarial"] = -self.critic(output).mean(1)
        terms["discriminator"] = hinge(self.critic(clips), self.critic(output.detach()))
        # Both gradients are taken at the output, and reach the VAE through a surrogate. So the
        # adversarial term adds nothing to the discriminator's own gradients.
        fit_grad, gan_grad = (
            torch.autograd.grad(t.sum(), output)[0] for t in (fit, terms["adversarial"])
        )
        terms["adaptive_weight"] = adaptive_weights(
            output, fit_grad, gan_grad, self.model.last_weight
        )
        factor = settings.gan_weight * terms["adaptive_weight"]
        terms["loss"] = terms["loss"] + factor * terms["adversarial"]
        surrogate = (output * (fit_grad + factor.view(-1, 1, 1, 1, 1) * gan_grad)).flatten(1).sum(1)
        return surrogate + settings.kl_weight * kl + terms["discriminator"], terms

    def _reconstruct(self, batch: list[Loaded]) -> tuple[Tensor, Tensor]:
        clips = _pixels(batch)
        return self.network((clips, ()))[0], clips

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        names = ("loss", "psnr", "ssim")
        sums = torch.zeros(len(names) + 1, device=current().torch_device)  # and the clips' count
        for batch in self.feed.held_out():
            terms = self._fit(*self._reconstruct(batch))
            sums += torch.cat([*(terms[name] for name in names), sums.new_ones(1)])
        *totals, count = self.feed.sum(sums).tolist()
        return {f"val_{name}": total / count for name, total in zip(names, totals, strict=True)}

    @torch.no_grad()
    def preview(self, step: int) -> list[Panel]:
        panels = []
        for name, batch in self.feed.previewed(step).items():
            rows = [
                [("original", as_picture(clips[0])), ("reconstruction", as_picture(output[0]))]
                for output, clips in (self._reconstruct([clip]) for clip in batch)
            ]
            panels.append(Panel(name, rows, [Path(clip.name).name for clip in batch]))
        return panels
