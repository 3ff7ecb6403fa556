"""Where each clip's sound comes from, and which clips have any to learn from."""

import hashlib
import json
import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mm.common.errors import UserError, some
from mm.common.memo import Memo, digest_of
from mm.common.progress import Progress
from mm.config.conditions import AUDIO_FILE, REFERENCE_SLOTS
from mm.data import arrow
from mm.data.dataset import Dataset
from mm.data.index import SLOTS, Indexer
from mm.data.pairing import item_of
from mm.data.workers import Workers, chunks
from mm.distributed.world import World
from mm.encoders.autoencoders.audio import AudioAutoencoderConfig
from mm.media.audio import REVISION, read_audio, why_no_sound
from mm.media.base import ClipError, Framing, Media
from mm.media.span import Span

log = logging.getLogger(__name__)

_ALREADY_CUT = 0.25  # seconds by which a file may differ from the span that it was cut to


class SoundCount(NamedTuple):
    total: int  # of the usable clips
    checked: int  # of those, spread evenly
    without: list[tuple[Media, str]]  # of those, with the cause

    @property
    def with_sound(self) -> int:
        return self.checked - len(self.without)

    def __str__(self) -> str:
        sampled = f", in a sample of the {self.total}" if self.checked < self.total else ""
        return f"{self.with_sound} of {self.checked} clip(s) have sound to learn from{sampled}."

    def announce(self) -> None:
        if not self.without:
            log.info("%s", self)
            return
        names = some([f"{media.name} ({cause})" for media, cause in self.without], 3)
        level = logging.INFO if self.with_sound else logging.WARNING
        log.log(level, "%s These train without sound: %s. mm check lists them.", self, names)


class _Question(NamedTuple):
    media: Media
    framing: Framing
    rate: int
    channels: int


def sound_start(span: Span, seconds: float) -> float:
    """Where a sound of this length begins in its clip's file, if the row does not say.

    It begins with the span if it is as long as that, and too short to hold it.
    """
    is_as_long = abs(span.end - span.start - seconds) <= _ALREADY_CUT
    return span.start if is_as_long and span.end > seconds + _ALREADY_CUT else 0.0


def sound_source(dataset: Dataset, clip: int) -> Media:
    """The clip itself, or the span of the file that its row names which plays with it."""
    named = dataset.named_files(clip).get(AUDIO_FILE)
    if named is None:
        return dataset[clip].media
    row, pairing = int(dataset.rows[clip]), dataset.listing.pairing
    begins = pairing.files(row)[AUDIO_FILE].begins
    if begins is None:
        begins = sound_start(dataset.listing[row].media.span, pairing.size(row, AUDIO_FILE)[2])
    if not begins:
        return named
    return named._replace(span=Span(named.span.start - begins, named.span.end - begins))


def read_sound(
    dataset: Dataset, clip: int, framing: Framing, ae: AudioAutoencoderConfig
) -> np.ndarray | None:
    try:
        return read_audio(sound_source(dataset, clip), framing, ae.sample_rate, ae.channels)
    except ClipError as error:
        raise ClipError(dataset[clip].media.name, _explain(dataset, clip, error.reason)) from None


def _explain(dataset: Dataset, clip: int, reason: str) -> str:
    if AUDIO_FILE not in dataset.named_files(clip):
        return reason
    return dataset.listing.pairing.explain(int(dataset.rows[clip]), AUDIO_FILE, reason)


def sound_revisions(dataset: Dataset, world: World, progress: Progress) -> dict[int, int]:
    """Collective. By row, the highest `sound_revision` of the files that it is heard from.

    Rows of revision 0 are left out. Each version of a file is read once.
    """
    listing = dataset.listing
    pairing = listing.pairing
    heard = [AUDIO_FILE, *REFERENCE_SLOTS] if pairing.takes_several else [AUDIO_FILE]
    rows, slots = np.divmod(pairing.items, SLOTS)
    is_heard = np.isin(slots, [item_of(0, slot) for slot in heard]) & np.isin(rows, dataset.rows)
    own = dataset.rows[~pairing.names(AUDIO_FILE)[dataset.rows]].astype(np.int64)
    items = np.union1d(own * SLOTS, pairing.items[is_heard])
    if not len(items):
        return {}
    name = digest_of([path.name for path in listing.files], hashlib.sha256(items.data).hexdigest())
    indexer = Indexer(listing.folder, Workers(world), progress)
    dataset.sounds = indexer.workers.lead(
        lambda: indexer.revise_sounds(name, listing.file_of, items)
    )
    revisions = arrow.mapped(dataset.sounds).read_all()["revision"].to_numpy()
    revised = sorted(np.flatnonzero(revisions).tolist(), key=revisions.__getitem__)
    return {int(items[place]) // SLOTS: int(revisions[place]) for place in revised}


def count_sound(
    dataset: Dataset,
    ae: AudioAutoencoderConfig,
    most: int,
    world: World,
    progress: Progress,
    failed: Collection[int] = (),
) -> SoundCount:
    """Collective. Listens to the first sample of at most `most` clips, and remembers the result."""
    usable = np.setdiff1d(np.arange(len(dataset)), [*failed, *dataset.unreadable])
    places = np.linspace(0, len(usable), min(most, len(usable)), endpoint=False).astype(int)
    clips = usable[places].tolist()
    workers = Workers(world)

    def question(clip: int) -> tuple[str, str, _Question]:
        framing = Framing(dataset.shape(clip)[0], 1, 1, dataset.config.rate)
        asked = _Question(sound_source(dataset, clip), framing, ae.sample_rate, ae.channels)
        return asked.media.path, json.dumps(asked), asked

    def listen() -> list[tuple[Media, str]]:
        memo = Memo(f"sound-{REVISION}")
        without = []
        for chunk in chunks(len(clips), workers.chunk):
            progress("listen", chunk.start, len(clips))
            answers = memo.recall(_cause, list(map(question, clips[chunk])), workers.map)
            for clip, (_, cause) in zip(clips[chunk], answers, strict=True):
                if isinstance(cause, UserError):
                    cause = cause.reason if isinstance(cause, ClipError) else str(cause)
                if cause:
                    without.append((dataset[clip].media, _explain(dataset, clip, cause)))
            progress("listen", chunk.stop, len(clips))
        return without

    return SoundCount(len(usable), len(clips), workers.lead(listen))


def _cause(question: _Question) -> str | None:
    return why_no_sound(*question) if question.framing.frames > 1 else "it is a still"
