"""mm, through the network, optimizer and denoising loop that `mm train` and `mm sample` use."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from trials import SKIPPING, features

import mm
from contenders.common import Trial, Work, draw_weights, serve
from mm import device
from mm.common.progress import silent
from mm.distributed.layout import Layout
from mm.distributed.mesh import Mesh
from mm.distributed.world import World
from mm.job import Job
from mm.loading import weights
from mm.loading.config import Config
from mm.loading.source import ModelSource
from mm.nn.features import Tensors, by_name
from mm.nn.predictor import Predictor
from mm.optim.adamw import AdamW
from mm.parallel.inference import SamplingMesh
from mm.parallel.network import Network
from mm.recipes.losses import stream_losses, total_loss
from mm.recipes.noising import NoisedBatch, add_noise
from mm.sampling.denoise import SampleInputs, Settings, sample_latents
from mm.sampling.predictors import Predictors


def build(trial: Trial, variant: str, selective: int | None = None) -> Work:
    """With `selective`, so many blocks recompute selectively, and those before them in full."""
    config = _configured(trial, variant)
    if trial.case == "denoise":
        return _denoising(trial, config)
    modes = []
    if selective is not None:
        full = trial.recomputed_blocks - selective
        modes = ["full"] * full + ["selective"] * selective + ["none"]
    network = _network(trial, config, modes)
    optimizer = AdamW([network], config.train)
    forward_backward = _pass(trial, config, network)

    def step() -> Tensor:
        update = optimizer.step(trial.lr, forward_backward(scale=optimizer.scale))
        return torch.tensor([update.loss, update.grad_norm])

    return step


def gradients(trial: Trial, variant: str) -> dict[str, Tensor]:
    """Of one pass, in which every block recomputes selectively."""
    config = _configured(trial, variant)
    network = _network(trial, config, ["selective"] * (trial.recomputed_blocks + 1))
    _pass(trial, config, network)()
    return {name: w.grad for name, w in network.parameters.items() if w.grad is not None}


def _configured(trial: Trial, variant: str) -> Config:
    settings = [f"train.compile={'eager' not in variant}", *SKIPPING.get(variant, [])]
    if "unfolded" in variant:
        settings.append("predictor.fold_text_padding=false")
    config, here = mm.load_config(trial.config, settings), device.select(trial.device)
    config = config.for_device(here)
    query = config.spec.attention_shape(config.data.shapes[0], 1)
    here.choose_attention(query, device.DTYPES[trial.precision], calls=math.inf)
    return config


def _network(trial: Trial, config: Config, modes: list[str]) -> Network:
    (expert,) = config.spec.predictor.experts()

    def fill(predictor: Predictor) -> None:
        if trial.hollow:
            draw_weights(predictor)
            return
        weights.fill_base(predictor, expert, 0)
        if config.lora:
            weights.fill_adapters(predictor, expert, config)

    job = Job(config, World(), Mesh(Layout(), 60), silent, {}, 0, modes)
    return Network(job, expert.config.build, fill, weights=expert.config)


def _pass(trial: Trial, config: Config, network: Network) -> Callable[..., Any]:
    """The forward and backward pass of the trial's sample."""
    spec = config.spec
    (expert,) = spec.predictor.experts()

    def loss(prediction: Tensor | Tensors, batch: NoisedBatch) -> Tensor:
        return total_loss(stream_losses(by_name(prediction), batch.targets), spec.diffusion)

    return partial(
        network.forward_backward,
        [[features(vars(trial), trial.stored)]],
        loss,
        prepare=lambda samples: add_noise(samples, config, spec, expert.noise),
    )


def _denoising(trial: Trial, config: Config) -> Work:
    predictors = Predictors(ModelSource(config), config, device.DTYPES[trial.precision])
    predictors[0]  # It loads now, outside the timing.
    mesh = SamplingMesh(config, 1, 1)
    settings = Settings(config.data.shapes[0], config.data.rate, trial.steps, trial.guidance)

    @torch.no_grad()
    def denoise() -> Tensor:
        sample = SampleInputs([(trial.text,), (trial.negative,)], torch.manual_seed(0))
        with predictors.sampling(mesh, [[]]) as forward:
            return sample_latents(config.spec, forward, [sample], settings)[0]["video"]

    return denoise


if __name__ == "__main__":
    serve(build)
