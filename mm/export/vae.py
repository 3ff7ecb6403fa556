"""A trained VAE as a diffusers folder, with its latents' statistics measured on its data."""

import logging
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.outputs import Ledger, not_ours, scratch_folder
from mm.common.runs import INDEX, list_checkpoints
from mm.data.dataset import Dataset
from mm.data.loader import SampleReader, prefetch
from mm.data.order import fixed_samples
from mm.data.scanning import scan
from mm.device import current
from mm.encoders.autoencoders.trainable import TrainedVae
from mm.encoders.frozen import as_floats
from mm.loading.config import Config
from mm.weights import tensors
from mm.weights.checkpoint import EMA, verify_once
from mm.weights.shards import Shard

log = logging.getLogger(__name__)

_MEASURED_CLIPS = 256
_WEIGHTS = "diffusion_pytorch_model.safetensors"
_FILES = (_WEIGHTS, "config.json")


def check_run_vae(run: Path) -> None:
    """Before training, since a run ends by writing these."""
    ledger = Ledger(run)
    paths = [run / "vae" / name for name in _FILES]
    if (run / "vae").is_file():
        raise not_ours(run / "vae", ledger.key)
    # Files that the ledger lacks are still ours if a checkpoint of this run gives them.
    unknown = paths[0].is_file() and not ledger.wrote(paths[0])
    if unknown and any(_was_exported(paths[0], folder) for folder in list_checkpoints(run)):
        for path in filter(Path.is_file, paths):
            ledger.adopt(path)
    ledger.check(*paths)


def _was_exported(weights: Path, checkpoint: Path) -> bool:
    with suppress(UserError, SafetensorError):
        state = load_file(weights)
        shards = {f"vae.{name}": Shard.of(torch.empty_like(t)) for name, t in state.items()}
        tensors.read(checkpoint, shards)
        return all(map(torch.equal, state.values(), (shard.local for shard in shards.values())))
    return False


def write_run_vae(config: Config) -> None:
    """From the run's last checkpoint, unless that is there already. Other files there stay."""
    run = Path(config.train.output_dir)
    ledger = Ledger(run)
    checkpoint = list_checkpoints(run)[-1]
    fact = ("vae", digest_of(verify_once(checkpoint).files))
    if ledger.has(*fact) and all(ledger.wrote(run / "vae" / name) for name in _FILES):
        return
    with scratch_folder(run, ledger.key) as folder, ExitStack() as stack:
        # Both are whole before either takes its name.
        scratches = [stack.enter_context(ledger.replacing(run / "vae" / name)) for name in _FILES]
        write_vae(config, checkpoint, folder, ema=False, index=run / INDEX)
        for name, scratch in zip(_FILES, scratches, strict=True):
            shutil.move(folder / name, scratch)
    ledger.add(*fact)
    log.info("Exported %s to %s.", checkpoint, run / "vae")


def write_vae(
    config: Config, checkpoint: Path, folder: Path, ema: bool, index: Path | None = None
) -> None:
    assert config.vae
    with torch.device("meta"):
        model = TrainedVae(config.vae.model_id, config.vae.architecture)
    model.to_empty(device=current().torch_device).eval()
    tensors.read(checkpoint, model.shards(EMA if ema else ""))
    statistics = _measure(model, scan(config.data, needs_captions=False, index=index))
    model.vae.register_to_config(**model.architecture.measured(*statistics))
    model.vae.save_pretrained(folder, max_shard_size="1000GB")


@torch.no_grad()
def _measure(model: TrainedVae, dataset: Dataset) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and spread of each channel of the posterior's draws. Each clip counts once."""
    moments = []
    workers = dataset.config.workers
    samples = fixed_samples(dataset, _MEASURED_CLIPS)
    for loaded in prefetch(SampleReader(dataset, 0), samples, workers, 2 * workers):
        if loaded.weight and isinstance(loaded.video, torch.Tensor):
            mean, logvar = model.encode(as_floats(current().upload(loaded.video))[None])
            moments.append(torch.cat([mean, mean.square() + logvar.exp()]).flatten(2).mean(2))
    if not moments:
        raise UserError("data.path: no clip can be read to measure the latents on.")
    mean, square = torch.stack(moments).mean(0)
    return mean, (square - mean.square()).clamp(min=1e-8).sqrt()
