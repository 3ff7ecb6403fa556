"""Whether a job may continue a run folder."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mm.checkpoint.format import Manifest
from mm.common.errors import UserError, some
from mm.common.files import make_folder
from mm.common.runs import CHECKPOINTS, is_run
from mm.config.schema import Config
from mm.device.world import World
from mm.models.resolve import resolve
from mm.models.spec import ModelSpec

log = logging.getLogger(__name__)

_FIX = "Restore it to continue that run, or set another train.output_dir to start a new one."
# These do not change what is learned, so changing them is not worth a warning.
_FREE = {
    "output_dir",
    "steps",
    "micro_batch_size",
    "device",
    "compile",
    "memory_gb",
    "recompute",
    "activation_budget_gb",
    "offload_activations",
    "cuda_graph",
    "path",
    "workers",
    "cache_dir",
    "media_root",
}


@contextmanager
def claim(run: Path, world: World) -> Iterator[None]:
    """Hold the run folder for this job. The system drops the lock however the process ends."""
    lock = FileLock(run / ".lock", timeout=0)

    def acquire() -> None:
        if (run / "config.json").exists() and not is_run(run):
            raise UserError(
                f"train.output_dir: {run} is not a run, and its config.json would be overwritten. "
                "Choose another folder."
            )
        make_folder(run / CHECKPOINTS, "train.output_dir")
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another job is training in {run}. Stop it, or set another train.output_dir."
            ) from None

    world.on_main(acquire)
    try:
        yield
    finally:
        lock.release()


def check_settings(folder: Path, saved: Manifest, config: Config) -> None:
    """Refuse another model or other clip shapes; mention other changes that affect learning."""
    before = resolve(saved.config, read_published=False)
    if changes := _changes(_identity(before), _identity(config)):
        raise UserError(f"{folder} holds a different model: {some(changes)}. {_FIX}")
    if changes := _changes(_sampling(before), _sampling(config)):
        raise UserError(f"{folder} was trained on different data: {some(changes)}. {_FIX}")
    if changes := _changes(_tuning(before), _tuning(config)):
        log.warning("Resuming with changed settings: %s.", some(changes, 20))


def check_contents(folder: Path, saved: Manifest, data: str, weights: Mapping[str, str]) -> None:
    if saved.data != data:
        raise UserError(
            f"{folder} was trained on a different dataset: clips or captions under data.path "
            f"were added, removed or changed. {_FIX}"
        )
    if parts := [
        part for part, digest in weights.items() if saved.weights.get(part, digest) != digest
    ]:
        raise UserError(
            f"{folder} holds a different model: the weights that it started from have changed "
            f"for {some(parts)}. {_FIX}"
        )


def _identity(config: Config) -> dict[str, Any]:
    settings = {"recipe": config.recipe, "task": config.task}
    if config.lora:
        settings |= {f"lora.{key}": value for key, value in config.lora if key != "from_pretrained"}
    if vae := config.vae:
        settings |= {f"vae.architecture.{key}": value for key, value in vae.architecture.items()}
        settings |= {
            f"vae.{key}": getattr(vae, key) for key in ("model_id", "gan_width", "gan_layers")
        }
    if config.distill:
        settings |= {
            f"distill.{key}": getattr(config.distill, key) for key in ("steps", "teacher_ema")
        }
    settings |= {f"options.{key}": value for key, value in config.options.items()}
    for key, part in ModelSpec.of(config).parts.items() if config.is_diffusion else ():
        settings |= {f"{key}.{name}": value for name, value in part.identity().items()}
    return settings


def _sampling(config: Config) -> dict[str, Any]:
    data = config.data
    if data.buckets:
        return {"data.buckets": data.shapes, "data.fps": data.fps}
    return {f"data.{key}": getattr(data, key) for key in ("frames", "height", "width", "fps")}


def _tuning(config: Config) -> dict[str, Any]:
    sections = {name: getattr(config, name) for name in ("train", "data", "vae", "distill", "ema")}
    weights = [dataset.weight for dataset in config.data.datasets]
    return {"the weights in data.path": weights} | {
        f"{name}.{key}": value
        for name, section in sections.items()
        if section
        for key, value in section.model_dump(exclude=_FREE).items()
    }


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
