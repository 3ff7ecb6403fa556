"""The clips of a job: those that train, those held out, and those that turn out unreadable."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from mm.common.errors import UserError, some
from mm.common.memo import digest_of
from mm.common.progress import Progress
from mm.common.runs import INDEX
from mm.config.data import DataConfig
from mm.config.schema import ValidationConfig
from mm.data import changes
from mm.data.base import Data
from mm.data.changes import Changes
from mm.data.dataset import Dataset, bucketed, scan
from mm.data.index import drop_unused
from mm.data.listing import Listing
from mm.data.order import Sample, fixed_samples
from mm.data.overlap import shared_clips
from mm.distributed.world import World
from mm.families.config import Config
from mm.families.spec import ModelSpec
from mm.loading.conditions import with_named_files
from mm.media.base import ClipError

log = logging.getLogger(__name__)


def with_validation(config: Config, train: Dataset) -> Config:
    """Held-out rows switch validation on."""
    if config.validation or not train.listing.held_out.any():
        return config
    return config.with_values({"validation": ValidationConfig()})


def marked_rows(data: DataConfig, listing: Listing) -> Dataset:
    """Those held out. However few they are, what is left of them is worth more than a stop."""
    return bucketed(data.model_copy(update={"max_skipped": 1.0}), listing, listing.held_out)


def held_out_of(config: Config, train: Dataset, read: Callable[..., Dataset] = scan) -> Dataset:
    data = config.held_out
    assert config.validation and data
    if data.path == config.data.path and train.listing.held_out.any():
        return marked_rows(data, train.listing)
    if not config.validation.path:
        raise UserError("validation.path is missing, and data.path has no held-out rows.")
    with _about_validation():
        return read(data, validating=True)


def _check_buckets(spec: ModelSpec, train: Dataset) -> None:
    """Automatic ones and those of stills, which loading the config could not know."""
    for (frames, *size), count in train.counts().items():
        check = partial(spec.predictor.check_shape, spatial_factor=spec.ae.spatial_factor)
        names = [f"data.buckets {[frames, *size]}: {key}" for key in ("frames", "height", "width")]
        check((max(frames, 2), size[0], size[1]), names=names)
        try:
            check((frames, size[0], size[1]), names=["frames"] * 3)
        except UserError as error:
            log.warning("%d still(s) teach this model nothing: %s", count, error)


@contextmanager
def _about_validation() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("data.path", "validation.path")) from None


class Clips(Data):
    def __init__(
        self, config: Config, world: World, progress: Progress, index: Path | None = None
    ) -> None:
        """The index is kept in the run, unless `index` or the config names another place."""
        self.world, self.unreadable = world, dict[str, str]()
        self._folder = Path(config.train.output_dir, INDEX)
        read = partial(
            scan,
            world=world,
            progress=progress,
            needs_captions=config.is_diffusion,
            index=index or self._folder,
            condition_kinds=config.file_kinds,
        )
        self.train = read(config.data)
        self.train.announce()
        self.fingerprint, self.shape = self.train.fingerprint, self.train.usual_shape()
        self.held_out: Dataset | None = None
        self.held_out_samples: list[Sample] = []
        config = with_validation(config, self.train)
        if config.validation:
            held = held_out_of(config, self.train, read)
            with _about_validation():
                held.announce("Validation")
            self.held_out = held
            self.held_out_samples = fixed_samples(held, config.validation.max_clips)
            method = config.validation.model_dump(exclude={"path", "every"})
            self.held_out_fingerprint = digest_of(held.fingerprint, method)
            world.on_main(lambda: self._comment_on(held))

    def __len__(self) -> int:
        return self.train.samples

    def completed(self, config: Config) -> Config:
        if config.is_diffusion:
            _check_buckets(config.spec, self.train)
        config = with_named_files(config, counts := self.train.condition_counts())
        for kind in (kind for kind in config.file_kinds if kind in counts):
            others = " The others train without one." * (counts[kind] < (total := len(self.train)))
            log.info("%d of %d clips have a %s file.%s", counts[kind], total, kind, others)
        return with_validation(super().completed(config), self.train)

    def _comment_on(self, held: Dataset) -> None:
        clips = [sample.clip for sample in self.held_out_samples]
        if len(clips) < held.samples:
            log.info("Validating on %d of them, as validation.max_clips says.", len(clips))
        if names := shared_clips([held[clip].media for clip in clips], self.train):
            log.warning(
                "%d validation clip(s) are in the training data too, so val_loss will flatter "
                "the model: %s.",
                *(len(names), some(names)),
            )

    def changes_since(self, fingerprint: str) -> Changes | None:
        found = self.world.on_main(lambda: changes.compare(self._folder, fingerprint, self.train))
        if not (found and found.lost):
            return found
        whole = changes.with_lost(self.train, found.lost)
        if whole.fingerprint == fingerprint:
            self.train, self.fingerprint, self.shape = whole, fingerprint, whole.usual_shape()
            self.unreadable |= {error.name: error.reason for error in whole.unreadable.values()}
            whole.require_usable(self.unreadable)
            log.warning(
                "%d clip(s) can no longer be read, and get stand-ins: %s.",
                *(
                    len(self.unreadable),
                    some([f"{n} ({why})" for n, why in self.unreadable.items()]),
                ),
            )
        return found

    def record(self) -> None:
        changes.keep_clip_list(self._folder, self.train)
        tables = (
            path
            for data in self.datasets
            for path in (*data.listing.files, data.contents, data.condition_contents)
        )
        drop_unused(self._folder, list(filter(None, tables)))

    @property
    def datasets(self) -> list[Dataset]:
        return [self.train] if self.held_out is None else [self.train, self.held_out]

    def note_failures(self, own: Sequence[ClipError], dataset: Dataset | None = None) -> None:
        """Collective: record clips that passed the scan and then failed to decode."""
        if not self.world.largest([len(own)])[0]:
            return
        known = self.unreadable if dataset is None else {}
        for error in (error for errors in self.world.gather(own) for error in errors):
            if error.name not in known:
                log.warning("Skipping %s", error)
            known[error.name] = error.reason
        (self.train if dataset is None else dataset).require_usable(known)

    def summary(self) -> str:
        return f"; {len(self.train.skipped) + len(self.unreadable)} clip(s) skipped"
