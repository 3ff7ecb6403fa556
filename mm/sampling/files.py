"""`mm sample`'s files: prompts in, videos out, and the latents of a video that failed."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Generator, Tensor

from mm.common.errors import UserError, first_line
from mm.common.files import MIB, make_folder, read_text, replacing
from mm.common.progress import Progress, silent
from mm.data.writing import check_output, write_video
from mm.device.cpu import HOST
from mm.device.world import connect
from mm.models.pretrained import open_safetensors
from mm.sampling.pipeline import Pipeline, Request

log = logging.getLogger(__name__)

MAX_PROMPT_FILE_BYTES = 16 * MIB


def read_prompts(path: Path) -> list[str]:
    """One a line. Empty lines do not count."""
    lines = read_text(path, MAX_PROMPT_FILE_BYTES).split("\n")
    prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts


def sample_files(
    pipeline: Pipeline,
    jobs: Sequence[tuple[str, Path]],
    request: Request,
    progress: Progress = silent,
) -> None:
    """Write one video for each (prompt, path). Job i uses the request's seed plus i."""
    with connect(pipeline.device, pipeline.config.parallel.timeout_seconds) as world:
        world.on_main(lambda: _prepare(jobs[0][1]))
        for index, (prompt, path) in enumerate(jobs):
            seeded = request._replace(seed=request.seed + index)
            denoised = pipeline.latents(
                prompt, seeded, world, progress if world.is_main else silent
            )
            world.on_main(lambda: _finish(pipeline, *denoised, path, request.settings.fps))  # noqa: B023


def decode_file(pipeline: Pipeline, kept: Path, path: Path, fps: float) -> None:
    _prepare(path)
    with open_safetensors(kept) as file:
        latents = file.get_tensor("latents").float()
    if latents.ndim != 4 or len(latents) != pipeline.spec.ae.latent_channels:
        raise UserError(f"{kept} holds latents of shape {list(latents.shape)}, not this model's.")
    write_video(path, pipeline.decode(latents, Generator().manual_seed(0)), fps)
    log.info("Wrote %s.", path)


def _prepare(path: Path) -> None:
    check_output(path)
    make_folder(path.parent, "--output")


def _finish(
    pipeline: Pipeline, latents: Tensor, generator: Generator, path: Path, fps: float
) -> None:
    """Denoising can take an hour, so the latents are on disk until the video is.

    They are saved first, because the system may kill a decoder that runs out of memory.
    """
    kept = _keep(latents, path)
    try:
        write_video(path, pipeline.decode(latents, generator), fps)
    except Exception as error:
        raise UserError(
            f"Decoding failed: {first_line(error)}\nThe latents are kept. Decode them with "
            f"--latents {kept} in place of the prompt; "
            "sampling.tiled_decoding=true needs less memory."
        ) from error
    kept.unlink()
    log.info("Wrote %s.", path)


def _keep(latents: Tensor, video: Path) -> Path:
    name, tensors = f"{video.stem}.latents.safetensors", {"latents": latents.to(HOST).contiguous()}
    try:
        with replacing(video.with_name(name)) as scratch:
            save_file(tensors, scratch)
        return video.with_name(name)
    except (OSError, SafetensorError):  # that disk may be the very problem
        elsewhere = Path(tempfile.mkdtemp(prefix="mm-"), "latents.safetensors")
        save_file(tensors, elsewhere)
        return elsewhere
