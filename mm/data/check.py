"""`mm check`: what would train, found with the trainer's own code and no model."""

import logging
import math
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
from mm.data.changes import different_dataset
from mm.data.dataset import Dataset
from mm.data.index import PROBE_ALL_UP_TO
from mm.data.loader import SampleReader, prefetch, read_sample
from mm.data.loss_masks import read_loss_mask
from mm.data.order import Sample, clips_of, order_of
from mm.data.scanning import bucketed, scan
from mm.data.shares import SourceShare, numbered_folders, shares_of
from mm.data.sound import SoundCount, count_sound
from mm.data.sources.entry import paths_by_kind
from mm.data.splits import Clips
from mm.data.stages import Stage, stages_of
from mm.distributed.world import World
from mm.encoders.text.base import TextEncoderConfig
from mm.loading.config import Config
from mm.media.base import ClipError, Framing, Media
from mm.media.sheets import grid, strip
from mm.media.writing import check_output, write_video
from mm.nn.features import AUDIO
from mm.weights.checkpoint import latest_readable

log = logging.getLogger(__name__)

DECODED_CLIPS = 200
_SHEET_SAMPLES, _SHEET_COLUMNS, _SHEET_HEIGHT = 24, 3, 112
_SEARCHED_SAMPLES = 100_000  # for a dataset that seldom comes


@dataclass
class Report:
    dataset: Dataset
    decoded: int  # how many clips were decoded in full
    failed: dict[int, ClipError]  # of those
    truncated: list[tuple[str, int, int]] | None  # clip, tokens, limit; None without a tokenizer
    steps_per_epoch: int
    sheet: Path | None

    held_out: Dataset | None  # the rows that are marked so
    refusal: UserError | None  # why training would stop, apart from the clips in `failed`
    stages: list[Stage]
    sound: SoundCount | None  # for a model with sound

    @property
    def failures(self) -> dict[str, str]:
        return {error.name: error.reason for error in self.failed.values()}

    @property
    def condition_counts(self) -> dict[str, int]:
        """Without the clips that failed when they were decoded."""
        pairing, failed = self.dataset.listing.pairing, self.dataset.rows[list(self.failed)]
        counts = self.dataset.condition_counts().items()
        return {kind: count - int(pairing.names(kind)[failed].sum()) for kind, count in counts}

    @property
    def sources(self) -> list[SourceShare]:
        return shares_of(self.dataset, self.failed)

    @property
    def numbered_folders(self) -> list[Path]:
        return numbered_folders(self.dataset)

    @property
    def skipped(self) -> list[tuple[Media, str]]:
        held = {} if self.held_out is None else self.held_out.errors
        rows = sorted((self.dataset.errors | held).items())
        late = [(self.dataset[clip].media, error.reason) for clip, error in self.failed.items()]
        rows += [(row, "it also validates") for row, _ in sorted(self.dataset.left_out)]
        return [*((self.dataset.listing[row].media, why) for row, why in rows), *late]

    def require_usable(self) -> None:
        """Raise if training would stop. The clips that were decoded stand for the others."""
        self.dataset.require_usable(self.failures)
        if len(self.failed) > self.dataset.config.max_skipped * self.decoded:
            raise UserError(
                f"{len(self.failed)} of the {self.decoded} clips that were decoded failed. To "
                "train on the rest, set data.max_skipped=1."
            )
        if self.refusal:
            raise self.refusal

    def as_json(self) -> dict[str, object]:
        return {
            "clips": [
                _row(self.dataset, c) for c in range(len(self.dataset)) if c not in self.failed
            ],
            "skipped": [_skipped_row(media, reason) for media, reason in self.skipped],
            "held_out": [
                _row(held, c) for held in filter(None, [self.held_out]) for c in range(len(held))
            ],
            "sources": [source._asdict() for source in self.sources],
            "numbered_folders": [folder.as_posix() for folder in self.numbered_folders],
            "footage": {f"{k}_seconds": v for k, v in self.dataset.coverage()._asdict().items()},
            **({"stages": [stage.as_json() for stage in self.stages]} if self.stages else {}),
            **({"sound": _sound_json(self.sound)} if self.sound else {}),
        }


def _row(dataset: Dataset, clip: int) -> dict[str, object]:
    (media, captions), (start, end) = dataset[clip], dataset.times(clip)
    row: dict[str, object] = {
        "path": media.file,
        "captions": captions,
        "bucket": dataset.shape(clip),
    }
    if len(dataset.sources) > 1:
        row["source"] = int(dataset.source[clip])
    row |= {"start": round(start, 6), "end": round(end, 6)}
    named = dataset.listing.pairing.files(int(dataset.rows[clip]))
    paths = paths_by_kind({slot: file.media.file for slot, file in named.items()})
    row |= {f"{kind}_path": found[0] if len(found) == 1 else found for kind, found in paths.items()}
    return {**row, **({"crop": media.span.crop} if media.span.crop else {})}


def _skipped_row(media: Media, reason: str) -> dict[str, object]:
    span, row = media.span, {"path": media.file, "reason": reason}
    known = span.end < math.inf and not span.counts_frames
    return {**row, **({"start": span.start, "end": span.end} if known else {})}


def _sound_json(sound: SoundCount) -> dict[str, object]:
    return {
        "checked": sound.checked,
        "with_sound": sound.with_sound,
        "without": [_skipped_row(media, cause) for media, cause in sound.without],
    }


def check(config: Config, sheet: Path | None, decode_all: bool, progress: Progress) -> Report:
    if is_plugin(config.recipe) and not config.is_diffusion:
        raise UserError(f"mm check reads clips. recipe={config.recipe} reads its own data.")
    ledger = None
    if not sheet:
        ledger = Ledger(Path(config.train.output_dir))
        sheet = ledger.place_for(ledger.folder / "contact-sheet.png")
    check_output(sheet)
    kinds = config.file_kinds
    dataset = scan(
        config.data, progress=progress, needs_captions=config.is_diffusion, condition_kinds=kinds
    )
    if not ledger:
        _check_sheet(sheet, config, dataset)
    refusal = None
    stages: list[Stage] = []
    try:
        dataset, stages = _as_training_starts(config, dataset, progress)
    except UserError as error:  # the report comes first, since it often shows the cause
        refusal = error
    decoded = len(dataset) if decode_all else min(len(dataset), DECODED_CLIPS)
    spread = np.linspace(0, len(dataset), decoded, endpoint=False).astype(int).tolist()
    failures = _decode(config, dataset, spread, progress)
    sound = None
    if config.is_diffusion and config.predictor and (ae := config.spec.audio_ae):
        most = len(dataset) if decode_all else PROBE_ALL_UP_TO
        sound = count_sound(dataset, ae, most, World(), progress, failures)
    drawn = len(dataset) > len(failures) and _draw(config, dataset, sheet, ledger)
    steps = math.ceil(dataset.epoch_samples / config.train.global_batch_size)
    listing = dataset.listing
    held = bucketed(config.data, listing, listing.held_out) if listing.held_out.any() else None
    return Report(
        dataset,
        decoded,
        failures,
        _truncated(config, dataset),
        steps,
        sheet if drawn else None,
        held,
        refusal,
        stages,
        sound,
    )


def _as_training_starts(
    config: Config, scanned: Dataset, progress: Progress
) -> tuple[Dataset, list[Stage]]:
    """What would train. Raises what training would, on the data and its validation."""
    data = Clips(config, World(), progress, scanned=scanned)
    stages = stages_of(data.completed(config), data.train.counts())
    run = config.given("train.output_dir")  # the default folder may hold any other job's run
    last = latest_readable(Path(run)) if run else None
    if last and last[1].data != data.fingerprint and config.data.on_change == "refuse":
        raise different_dataset(last[0], data.changes_since(last[1].data))
    if data.held_out is not None:
        failures = _decode(config, data.held_out, data.held_out_clips, progress)
        data.note_failures(list(failures.values()), data.held_out)
    return data.train, stages


def _check_sheet(sheet: Path, config: Config, dataset: Dataset) -> None:
    if not sheet.exists() or Ledger.outside(sheet.parent, "--sheet").wrote(sheet):
        return
    listings = [dataset.listing]
    with suppress(UserError):  # this command does not need those clips
        if config.held_out:
            listings.append(scan(config.held_out, needs_captions=config.is_diffusion).listing)
    inputs = (
        media.path
        for listing in listings
        for row in range(len(listing))
        for media in (
            listing[row].media,
            *(file.media for file in listing.pairing.files(row).values()),
        )
    )
    check_named(sheet, inputs, "--sheet")


def _decode(
    config: Config, dataset: Dataset, clips: list[int], progress: Progress
) -> dict[int, ClipError]:
    """With their sound and all of their condition files, as far as the model takes those."""
    spec = config.spec if config.is_diffusion and config.predictor else None

    def attempt(clip: int) -> ClipError | None:
        framing = Framing(*dataset.shape(clip), dataset.config.rate)
        try:
            _, files = read_sample(dataset, clip, framing, dataset.named_kinds(clip), spec)
            read_loss_mask(dataset, clip, framing, AUDIO in files)
        except ClipError as error:
            return error
        return None

    failures, workers = {}, dataset.config.workers
    for done, error in enumerate(prefetch(attempt, clips, workers, 2 * workers), 1):
        progress("decode", done, len(clips))
        if error:
            failures[clips[done - 1]] = error
    return failures


def _first_samples(config: Config, dataset: Dataset) -> list[Sample]:
    """The first of each dataset, since one may fill many batches. A clip is shown once."""
    order = order_of(dataset, config.train.global_batch_size, config.train.seed)
    sizes = np.bincount(dataset.source) // order.stride
    each = _SHEET_SAMPLES // order.stride // int(np.count_nonzero(sizes))
    room = sizes.clip(max=max(1, each))
    samples = (sample for step in count(1) for sample in order.samples(step))
    shown: dict[int, Sample] = {}
    for sample in islice(samples, _SEARCHED_SAMPLES):
        source = dataset.source[sample.clip]
        if room[source] and sample.clip not in shown:
            shown[sample.clip] = sample
            room[source] -= 1
        if not room.any():
            break
    return list(clips_of(list(shown.values()), order.stride))


def _draw(config: Config, dataset: Dataset, path: Path, ledger: Ledger | None) -> bool:
    """The run's first samples, each as its first, middle and last frame, with any loss mask."""
    strips, labels = [], list[str]()
    for loaded in map(SampleReader(dataset, config.train.seed), _first_samples(config, dataset)):
        assert not isinstance(loaded.video, dict)
        frames = loaded.video.permute(1, 2, 3, 0).numpy()
        mask = None if loaded.loss_mask is None else loaded.loss_mask.numpy()
        strips.append(strip(frames, mask))
        caption = " ".join(loaded.caption.split()) or "(caption dropped)" * config.is_diffusion
        side = ("chosen  ", "rejected  ")[len(labels) % 2] if config.data.pairs else ""
        size = "x".join(map(str, frames.shape[:3]))
        labels.append(f"{side}{size}  {Path(loaded.name).name}\n{caption}")
    try:
        make_folder(path.parent, "--sheet")
        write_video(
            path,
            grid(
                strips,
                labels,
                2 if config.data.pairs else _SHEET_COLUMNS,
                (_SHEET_HEIGHT, 4 * _SHEET_HEIGHT),
            ),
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
