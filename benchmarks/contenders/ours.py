"""mm, through the engine, optimizer and denoising loop that `mm train` and `mm sample` use."""

import torch
from torch import Tensor

import mm
from contenders.common import Trial, Work, serve
from mm import device
from mm.checkpoint.source import ModelSource
from mm.config.schema import Config
from mm.distributed.mesh import Mesh
from mm.families.spec import ModelSpec
from mm.loading import weights
from mm.nn.features import Features, Visuals
from mm.nn.predictor import Inputs, Predictor
from mm.optim.adamw import AdamW
from mm.parallel.layout import Layout
from mm.parallel.network import Engine
from mm.recipes.model import stack_text
from mm.sampling.denoise import FirstFrame, Pass, Settings, sample_latents
from mm.sampling.step_cache import StepCache
from mm.transforms.compile import tune


def build(trial: Trial, variant: str) -> Work:
    settings = [f"train.compile={'eager' not in variant}"]
    if "unfolded" in variant:
        settings.append("predictor.fold_text_padding=false")
    config, here = mm.load_config(trial.config, settings), device.select(trial.device)
    config.train = here.configure(config.train)
    query = ModelSpec.of(config).attention_shape(config.data.shapes[0], 1)
    here.choose_attention(query, device.DTYPES[trial.precision])
    return _denoising(trial, config) if trial.case == "denoise" else _training(trial, config)


def _training(trial: Trial, config: Config) -> Work:
    (expert,) = ModelSpec.of(config).predictor.experts()

    def fill(predictor: Predictor) -> None:
        weights.fill(weights.base_shards(predictor), expert, 0)
        if config.lora:
            weights.fill_adapters(predictor, expert, config)

    engine = Engine(config, Mesh(Layout(), 60), expert, fill)
    optimizer = AdamW(engine.parameters, config.train)
    text = (trial.text, trial.pooled)[: len(config.text_encoder)]
    sample = Features(Visuals(trial.clean), text, seed=0)

    def step() -> Tensor:
        own = engine.accumulate([[sample]], optimizer.loss_scale)
        return torch.tensor(optimizer.step(trial.lr, *engine.totals(own, optimizer.grads())).loss)

    return step


def _denoising(trial: Trial, config: Config) -> Work:
    spec, here, dtype = ModelSpec.of(config), device.current(), device.DTYPES[trial.precision]
    predictor = ModelSource(config).predictor(spec.predictor.experts()[0], dtype, here.torch_device)
    tune(predictor.own_blocks(), "none", config.train.compile)
    settings = Settings(config.data.shapes[0], config.data.rate, trial.steps, trial.guidance)

    def forward(inputs: Inputs, call: Pass) -> Tensor:
        with here.autocast(dtype):
            return predictor(inputs)

    @torch.no_grad()
    def denoise() -> Tensor:
        predictor.run_blocks = StepCache(predictor, 1)
        text = stack_text(spec, [(trial.text,), (trial.negative,)])
        return sample_latents(spec, forward, text, FirstFrame(), settings, torch.manual_seed(0))

    return denoise


if __name__ == "__main__":
    serve(build)
