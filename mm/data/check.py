"""`mm check`: what would train, found with the trainer's own code and no model."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import numpy as np

from mm.common.errors import UserError
from mm.common.files import make_folder
from mm.common.outputs import Ledger, check_named
from mm.common.progress import Progress
from mm.config.registry import is_plugin
from mm.data.dataset import Dataset, scan
from mm.data.loader import SampleReader, prefetch
from mm.data.order import order_of
from mm.encoders.text.base import TextEncoderConfig
from mm.families.config import Config
from mm.media.base import ClipError, Framing
from mm.media.clips import read_frames
from mm.media.sheets import grid, strip
from mm.media.writing import check_output, write_video

log = logging.getLogger(__name__)

DECODED_CLIPS = 200
_SHEET_SAMPLES, _SHEET_COLUMNS, _SHEET_HEIGHT = 24, 3, 112


@dataclass
class Report:
    dataset: Dataset
    decoded: int  # how many clips were decoded in full
    failures: dict[str, str]  # of those, by name
    truncated: list[tuple[str, int, int]] | None  # clip, tokens, limit; None without a tokenizer
    steps_per_epoch: int
    sheet: Path | None

    @property
    def skipped(self) -> list[tuple[str, str]]:
        return [*self.dataset.skipped, *self.failures.items()]

    def clips(self) -> Iterator[dict[str, object]]:
        for clip in range(len(self.dataset)):
            media, captions = self.dataset[clip]
            if media.name not in self.failures:
                yield {"path": media.name, "captions": captions, "bucket": self.dataset.shape(clip)}


def check(config: Config, sheet: Path | None, decode_all: bool, progress: Progress) -> Report:
    if is_plugin(config.recipe) and not config.is_diffusion:
        raise UserError(f"mm check reads clips. recipe={config.recipe} reads its own data.")
    ledger = None
    if not sheet:
        ledger = Ledger(Path(config.train.output_dir))
        sheet = ledger.place_for(ledger.folder / "contact-sheet.png")
    check_output(sheet)
    dataset = scan(config.data, progress=progress, needs_captions=config.is_diffusion)
    if not ledger:
        _check_sheet(sheet, config, dataset)
    decoded = len(dataset) if decode_all else min(len(dataset), DECODED_CLIPS)
    failures = _decode(dataset, decoded, progress)
    drawn = len(dataset) > len(failures) and _draw(config, dataset, sheet, ledger)
    steps = math.ceil(len(dataset) / config.train.global_batch_size)
    return Report(
        dataset, decoded, failures, _truncated(config, dataset), steps, sheet if drawn else None
    )


def _check_sheet(sheet: Path, config: Config, dataset: Dataset) -> None:
    if not sheet.exists() or Ledger.outside(sheet.parent, "--sheet").wrote(sheet):
        return
    listings = [dataset.listing]
    with suppress(UserError):  # this command does not need those clips
        if config.held_out:
            listings.append(scan(config.held_out, needs_captions=config.is_diffusion).listing)
    check_named(
        sheet, (own[row].media.path for own in listings for row in range(len(own))), "--sheet"
    )


def _decode(dataset: Dataset, clips: int, progress: Progress) -> dict[str, str]:
    def attempt(clip: int) -> ClipError | None:
        try:
            read_frames(dataset[clip].media, Framing(*dataset.shape(clip), dataset.config.rate))
        except ClipError as error:
            return error
        return None

    failures, workers = {}, dataset.config.workers
    spread = np.linspace(0, len(dataset), clips, endpoint=False).astype(int).tolist()
    for done, error in enumerate(prefetch(attempt, spread, workers, 2 * workers), 1):
        progress("decode", done, clips)
        if error:
            failures[error.name] = error.reason
    return failures


def _draw(config: Config, dataset: Dataset, path: Path, ledger: Ledger | None) -> bool:
    """The run's first samples, each as its first, middle and last frame."""
    order = order_of(dataset, config.train.global_batch_size, config.train.seed)
    samples = (sample for step in count(1) for sample in order.samples(step))
    strips, labels = [], []
    for loaded in map(
        SampleReader(dataset, config.train.seed), islice(samples, min(len(dataset), _SHEET_SAMPLES))
    ):
        assert not isinstance(loaded.video, dict)
        frames = loaded.video.permute(1, 2, 3, 0).numpy()
        strips.append(strip(frames))
        caption = " ".join(loaded.caption.split()) or "(caption dropped)" * config.is_diffusion
        labels.append(
            f"{'x'.join(map(str, frames.shape[:3]))}  {Path(loaded.name).name}\n{caption}"
        )
    try:
        make_folder(path.parent, "--sheet")
        write_video(
            path,
            grid(strips, labels, _SHEET_COLUMNS, (_SHEET_HEIGHT, 4 * _SHEET_HEIGHT)),
            1,
            ledger,
        )
        if not ledger:  # among the clips, it would otherwise count as one the next time
            Ledger.outside(path.parent, "--sheet").adopt(path)
    except UserError as error:  # the report is still worth having
        log.warning("%s", error)
        return False
    return True


def _truncated(config: Config, dataset: Dataset) -> list[tuple[str, int, int]] | None:
    encoders = [part for part in config.text_encoder if isinstance(part, TextEncoderConfig)]
    try:
        tokenizers = [encoder.load_tokenizer() for encoder in encoders]
    except UserError as error:
        log.warning("%s", error)
        return None
    found = {}
    for encoder, tokenizer in zip(encoders, tokenizers, strict=True):
        for clip in range(len(dataset)):
            media, captions = dataset[clip]
            ids = tokenizer([encoder.prepare(text) for text in captions], verbose=False).input_ids
            if (longest := max(map(len, ids)) - encoder.lead_in) > encoder.max_length:
                found[clip] = (media.name, longest, encoder.max_length)
    return list(found.values()) if encoders else None
