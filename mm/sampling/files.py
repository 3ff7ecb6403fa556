"""`mm sample`'s files: prompts in, videos out, and the latents of a video that failed."""

import logging
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Generator

from mm.common.errors import CannotWrite, UserError, first_line
from mm.common.files import MIB, make_folder, replacing
from mm.common.outputs import Ledger, remove_files, unused
from mm.common.progress import Progress, silent
from mm.common.text import read_text, system_encoding
from mm.config.datasets import DatasetOptions
from mm.config.sources import combine
from mm.config.validation import validate
from mm.device.cpu import HOST
from mm.distributed.world import connect
from mm.media.writing import check_output, write_video
from mm.nn.features import AUDIO, VIDEO, Tensors
from mm.sampling.pipeline import Pipeline
from mm.sampling.request import Request
from mm.weights.location import open_safetensors

log = logging.getLogger(__name__)

MAX_PROMPT_FILE_BYTES = 16 * MIB


def read_prompts(path: Path, overrides: Sequence[str] = ()) -> list[str]:
    """One a line. Empty lines do not count.

    Its code page is the `data.encoding` among the overrides. A run's describes other files.
    """
    stated = combine(word for word in overrides if word.startswith("data.encoding="))
    encoding = validate(DatasetOptions, stated.get("data", {}), "data").encoding
    lines = read_text(path, MAX_PROMPT_FILE_BYTES, encoding or system_encoding()).split("\n")
    prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts


def numbered_outputs(folder: Path, count: int) -> tuple[list[Path], Ledger]:
    """The user names the folder and not its files, so only earlier samples may be replaced."""
    paths = [folder / f"{i:04d}.mp4" for i in range(count)]
    ledger = Ledger.outside(folder, "--output")
    ledger.check(*paths)
    return paths, ledger


def sample_files(
    pipeline: Pipeline,
    jobs: Sequence[tuple[str, Path]],
    request: Request,
    progress: Progress = silent,
    ledger: Ledger | None = None,
) -> None:
    """Write one video for each (prompt, path). Job i uses the request's seed plus i."""
    ae, fps = pipeline.spec.ae, request.settings.fps
    shape = (ae.latent_channels, *ae.latent_shape(request.settings.shape))
    has_sound = bool(pipeline.spec.audio_ae) and request.settings.shape[0] > 1
    with connect(pipeline.device, pipeline.config.parallel.timeout_seconds) as world:
        world.on_main(lambda: _prepare(jobs[0][1], has_sound))
        # Room for the latents is made sure of before the hour that they can take.
        world.on_main(lambda: remove_files([_keep({VIDEO: torch.zeros(shape)}, jobs[0][1])]))
        prompts, paths = zip(*jobs, strict=True)
        each = pipeline.each_latents(prompts, request, world, progress if world.is_main else silent)
        for path, denoised in zip(paths, each, strict=True):
            world.on_main(lambda: _finish(pipeline, *denoised, path, fps, ledger))  # noqa: B023


def decode_file(pipeline: Pipeline, kept: Path, path: Path, fps: float) -> None:
    _prepare(path, bool(pipeline.spec.audio_ae))
    with open_safetensors(kept) as file:
        video = file.get_tensor("latents").float()
        sounds = pipeline.spec.audio_ae and AUDIO in file.keys()  # noqa: SIM118
        latents = {AUDIO: file.get_tensor(AUDIO).float()} if sounds else {}
    if video.ndim != 4 or len(video) != pipeline.spec.ae.latent_channels:
        raise UserError(f"{kept} holds latents of shape {list(video.shape)}, not this model's.")
    frames, sound = pipeline.decode_with_sound({VIDEO: video} | latents, Generator().manual_seed(0))
    write_video(path, frames, fps, sound=sound)
    log.info("Wrote %s.", path)


def _prepare(path: Path, has_sound: bool) -> None:
    check_output(path, has_sound)
    make_folder(path.parent, "--output")
    if has_sound and path.suffix.lower() not in (".mp4", ".wav"):
        log.warning("%s will have no sound. An .mp4 would.", path)


def _finish(
    pipeline: Pipeline,
    latents: Tensors,
    generator: Generator,
    path: Path,
    fps: float,
    ledger: Ledger | None,
) -> None:
    """The latents are on disk until the video is.

    They are saved first, because the system may kill a decoder that runs out of memory.
    """
    kept = None
    with suppress(UserError):  # the video is smaller, and may still fit
        kept = _keep(latents, path)
    try:
        frames, sound = pipeline.decode_with_sound(latents, generator)
        write_video(path, frames, fps, ledger, sound)
    except Exception as error:
        said, hint = str(error), ""
        if not isinstance(error, CannotWrite):
            said = f"Decoding failed: {first_line(error)}"
            hint = "; sampling.tiled_decoding=true needs less memory"
        way = f"are kept. Decode them with --latents {kept} in place of the prompt"
        raise UserError(f"{said}\nThe latents {way if kept else 'found no room'}{hint}.") from error
    if kept:
        remove_files([kept])
    log.info("Wrote %s.", path)


def _keep(latents: Tensors, video: Path) -> Path:
    named = {
        "latents" if name == VIDEO else name: tensor.to(HOST) for name, tensor in latents.items()
    }

    def save(path: Path) -> Path:
        with replacing(path) as scratch:
            save_file({name: tensor.contiguous() for name, tensor in named.items()}, scratch)
        return path

    try:
        return save(unused(video.with_name(f"{video.stem[:60]}.latents.safetensors")))
    except CannotWrite:  # that disk may be the very problem
        with suppress(OSError, CannotWrite):
            return save(Path(tempfile.gettempdir(), f"mm-{uuid.uuid4().hex}.latents.safetensors"))
        raise
