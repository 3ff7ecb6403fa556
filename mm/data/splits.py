"""The clips of a job: those that train, those held out, and those that turn out unreadable."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from mm.common import migrations
from mm.common.errors import UserError, some
from mm.common.progress import Progress
from mm.common.runs import INDEX
from mm.config.conditions import AUDIO_FILE, FILE_KINDS
from mm.config.data import DataConfig
from mm.config.schema import ValidationConfig
from mm.config.values import Shape
from mm.data import changes
from mm.data.base import Data
from mm.data.changes import Changes
from mm.data.coverage import LONG_SECONDS
from mm.data.dataset import Dataset, Place
from mm.data.fingerprint import Fingerprint
from mm.data.index import drop_unused
from mm.data.listing import Listing
from mm.data.named_files import announce_loss_masks, require_matches
from mm.data.order import Sample, clips_of, fixed_samples
from mm.data.overlap import shared_places
from mm.data.scanning import bucketed, scan
from mm.data.sound import count_sound
from mm.data.stages import by_stage, stages_of, warn_if_unfinished
from mm.distributed.world import World
from mm.loading.conditions import with_named_files
from mm.loading.config import Config
from mm.media.base import TIME_SLACK, ClipError
from mm.nn.routing import kept_tokens
from mm.weights.checkpoint import latest_readable

log = logging.getLogger(__name__)

_LISTENED_CLIPS = 500  # Of a larger dataset, a sample of this many tells how many have sound.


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
    if config.validation.path in (None, config.data.path) and train.listing.held_out.any():
        return marked_rows(data, train.listing)
    if not config.validation.path:
        raise UserError("validation.path is missing, and data.path has no held-out rows.")
    if config.validation.path != config.data.path and (buckets := train.buckets_for_others()):
        data = data.model_copy(update={"buckets": buckets})
    with _about_validation():
        return read(data, validating=True)


def _require_cut(train: Dataset) -> None:
    """Refuse to train on nothing but the first seconds of long files, unless the user asks to."""
    file_seconds = train.listing.column("file_seconds")[train.rows]
    is_whole = (train.starts == 0) & (train.seconds >= file_seconds - TIME_SLACK)
    uncut = np.flatnonzero(is_whole & train.with_window(None) & (train.seconds > LONG_SECONDS))
    if not len(uncut):
        return
    _, firsts = np.unique(train.listing.file_ids.to_numpy()[train.rows[uncut]], return_index=True)
    uncut, found = uncut[np.sort(firsts)], train.coverage()
    if 2 * train.seconds[uncut].sum() > found.total and 10 * found.used < found.total:
        whole = "random" if train.config.pairs else "all"
        raise UserError(
            f"data.path: only {found}, since it is mostly in {len(uncut)} uncut file(s) of over a "
            f"minute, such as {train[int(uncut[0])].media.name}, and only their starts would "
            f"train. Cut them into shots with mm prepare, or set data.window: {whole} trains on "
            "all of each file, and start on its start alone."
        )


def _check_buckets(config: Config, counts: Mapping[Shape, int], key: str) -> None:
    """Automatic ones and those of stills, which loading the config could not know."""
    spec, sharers = config.spec, config.parallel.cp
    for (frames, *size), count in counts.items():
        check = partial(spec.predictor.check_shape, spatial_factor=spec.ae.spatial_factor)
        names = [f"{key} {[frames, *size]}: {name}" for name in ("frames", "height", "width")]
        check((max(frames, 2), size[0], size[1]), names=names)
        if sharers > 1:
            tokens = kept_tokens(spec.tokens((1, size[0], size[1])), config.train.token_routing)
            if tokens < sharers:
                raise UserError(
                    f"parallel.cp={sharers} is more than the {tokens} tokens of one frame of the "
                    f"bucket {[frames, *size]}. Lower it."
                )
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
        self,
        config: Config,
        world: World,
        progress: Progress,
        index: Path | None = None,
        scanned: Dataset | None = None,
    ) -> None:
        """The index is kept in the run, unless `index` or the config names another place.

        A caller that has `scanned` the data reports on it by itself, and nothing is written.
        """
        self.world, self.unreadable = world, dict[str, str]()
        run = Path(config.train.output_dir)
        self._folder = run / INDEX
        self._quiet = scanned is not None
        read = partial(
            scan,
            world=world,
            progress=progress,
            needs_captions=config.is_diffusion,
            index=None if self._quiet else index or self._folder,
            condition_kinds=config.file_kinds,
        )
        self._whole = read(config.data) if scanned is None else scanned
        self._announce(self._whole, "Data")
        _require_cut(self._whole)
        self.buckets = self._whole.buckets_for_others()
        last = world.on_main(lambda: latest_readable(run))
        self.held_out: Dataset | None = None
        self.held_out_samples: list[Sample] = []
        shared = frozenset[Place]()
        config = with_validation(config, self._whole)
        if config.validation:
            held = held_out_of(config, self._whole, read)
            with _about_validation():
                self._announce(held, "Validation")
            self.held_out = held
            self.held_out_samples = fixed_samples(held, config.validation.max_clips)
            if (count := len(self.held_out_samples)) < held.samples:
                log.info("Validating on %d of them, as validation.max_clips says.", count)
            method = config.validation.model_dump(exclude={"path", "every"})
            if self.buckets:  # Losses at other sizes do not compare.
                method["buckets"] = list(held.counts())
            stored = last[1].held_out if last else None
            self.held_out_fingerprint = migrations.held_out_digest(stored, held.fingerprint, method)
            if config.data.on_overlap == "skip":
                media = [held[clip].media for clip in self.held_out_clips]
                shared = world.on_main(lambda: shared_places(media, self._whole))
        self._train_on(self._whole.without(shared))
        self.fingerprint = self.train.fingerprint
        if last and last[1].data != self.fingerprint:  # now, since an epoch's length follows
            self.changes_since(last[1].data)
        self._comment_on(shared, bool(last and last[1].held_out == self.held_out_fingerprint))
        self.shape = self.train.usual_shape()
        self.may_have_silent_clips = AUDIO_FILE in config.file_kinds  # for a model with sound
        if not self._quiet and AUDIO_FILE in config.file_kinds and (ae := config.spec.audio_ae):
            sound = count_sound(self.train, ae, _LISTENED_CLIPS, world, progress)
            sound.announce()
            self.may_have_silent_clips = sound.with_sound < sound.total

    def _train_on(self, train: Dataset) -> None:
        self.train = train
        self.by_stage = by_stage(train)

    def _announce(self, dataset: Dataset, title: str) -> None:
        if self._quiet:
            dataset.require_usable({})
        else:
            dataset.announce(title)

    @property
    def held_out_clips(self) -> list[int]:
        """Those that validate, with both clips of a pair."""
        size = self._whole.config.clips_per_sample
        return [sample.clip for sample in clips_of(self.held_out_samples, size)]

    def __len__(self) -> int:
        return self.train.epoch_samples

    def completed(self, config: Config) -> Config:
        if config.is_diffusion and config.predictor:
            for index, source in enumerate(config.data.datasets):
                key = f"data.path.{index}.buckets" if source.has_sizes else "data.buckets"
                _check_buckets(config, self.train.counts(index), key)
            for index, dataset in enumerate(self.by_stage[:-1]):
                _check_buckets(config, dataset.counts(), f"data.stages.{index}")
        require_matches(self._whole)
        config = with_named_files(config, counts := self.train.condition_counts())
        announce_loss_masks(config, self.train)
        for kind in config.file_kinds:
            if count := counts.get(kind := kind.removesuffix("_path")):
                self._report_condition(config, kind, count)
        config = with_validation(super().completed(config), self.train)
        if config.data.stages and not self._quiet:
            log.info("Stages: %s.", "; ".join(map(str, stages_of(config, self.train.counts()))))
        warn_if_unfinished(config)
        return config

    def _report_condition(self, config: Config, kind: str, count: int) -> None:
        total = len(self.train)
        if count < total and kind in config.spec.conditioning.required:
            lacking = self.train.rows[~self.train.listing.pairing.names(kind)[self.train.rows]]
            names = [self.train.listing[row].media.name for row in lacking[:3].tolist()]
            raise UserError(
                f"data.path: every sample of this model needs {kind}, and {total - count} clip(s) "
                f"have none, such as {some(names)}. Fill in those rows, or remove them."
            )
        what = f"a {kind} file" if kind in FILE_KINDS else kind
        others = " The others train without one." if count < total else ""
        if kind == AUDIO_FILE:
            what, others = "their sound in another file", ""
        log.info("%d of %d clips have %s.%s", count, total, what, others)

    def _comment_on(self, shared: frozenset[Place], same_validation: bool) -> None:
        """`shared` are the clips of the training data that also validate."""

        def names(places: Collection[Place]) -> str:
            rows = sorted({row for row, _ in places})
            return some([self._whole.listing[row].media.name for row in rows])

        left_out = self.train.left_out
        if not len(self.train):
            raise UserError(
                f"validation.path: every training clip also validates, so none is left to train "
                f"on: {names(shared)}. Hold out other clips. To measure the loss on clips that "
                "train, set data.on_overlap=keep."
            )
        if left_out and not self._quiet:
            log.info("Leaving out %d clip(s) that validate: %s.", len(left_out), names(left_out))
        trained = shared - left_out
        if trained and not same_validation:
            raise UserError(
                f"validation: this run has trained on {len(trained)} clip(s) that would validate "
                f"now: {names(trained)}. Validate on others. To measure the loss on clips that "
                "train, set data.on_overlap=keep."
            )
        if trained:
            log.warning(
                "This run has trained on %d clip(s) that validate, and keeps its data, so val_loss "
                "will flatter the model: %s.",
                *(len(trained), names(trained)),
            )

    def changes_since(self, fingerprint: str) -> Changes | None:
        saved, folder, whole = Fingerprint.parse(fingerprint), self._folder, self._whole
        if migrations.may_have_unprobed_spans(fingerprint) and whole.listing.as_stated is not None:
            whole = bucketed(whole.config, whole.listing.as_stated, whole.included)
        places = self.world.on_main(lambda: changes.left_out_of(folder, fingerprint, whole.listing))
        data = self.train if places is None else whole.without(places)
        found = self.world.on_main(lambda: changes.compare(folder, fingerprint, data))
        restored = changes.with_lost(data, found.lost) if found and found.lost else data
        now = Fingerprint.parse(restored.fingerprint)
        if now.listed != saved.listed or (found and found.names):
            return found
        if saved.buckets not in ("", now.buckets):
            shapes = ["x".join(map(str, shape)) for shape in restored.counts()]
            return Changes({"bucket(s) now, as the held-out clips have changed": shapes}, {})
        # With the list of clips, a checksum that is merely no longer known has not counted.
        if saved.contents not in ("", now.contents) and not found:
            return None
        self._train_on(restored)
        self.fingerprint = fingerprint
        self.shape = restored.usual_shape()
        if restored.unreadable:
            self.unreadable |= {error.name: error.reason for error in restored.unreadable.values()}
            restored.require_usable(self.unreadable)
            log.warning(
                "%d clip(s) can no longer be read, and get stand-ins: %s.",
                *(
                    len(self.unreadable),
                    some([f"{n} ({why})" for n, why in self.unreadable.items()]),
                ),
            )
        return found

    def record(self) -> None:
        # A fingerprint that was taken over may say less. The main rank writes the next manifest.
        self.fingerprint = self.train.fingerprint
        changes.keep_clip_list(self._folder, self.train)
        tables = (
            path
            for data in (self._whole, *self.datasets)
            for path in (*data.listing.files, data.contents, data.condition_contents, data.sounds)
        )
        drop_unused(self._folder, list(filter(None, tables)))

    @property
    def datasets(self) -> list[Dataset]:
        return [self.train] if self.held_out is None else [self.train, self.held_out]

    def note_failures(self, failures: Sequence[ClipError], dataset: Dataset | None = None) -> None:
        """Collective: record clips that passed the scan and then failed to decode."""
        if not self.world.largest([len(failures)])[0]:
            return
        known = self.unreadable if dataset is None else {}
        for error in (error for errors in self.world.gather(failures) for error in errors):
            if error.name not in known:
                log.warning("Skipping %s", error)
            known[error.name] = error.reason
        (self.train if dataset is None else dataset).require_usable(known)

    def summary(self) -> str:
        return f"; {len(self.train.skipped) + len(self.unreadable)} clip(s) skipped"
