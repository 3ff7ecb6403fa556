"""What `mm prepare` says at its end, on the page and in the terminal."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from mm.common.errors import UserError, some
from mm.common.memo import digest_of
from mm.common.outputs import Ledger
from mm.common.runs import PREPARED
from mm.common.terminal import command_line
from mm.config.conditions import LOSS_MASK
from mm.config.data import DataConfig
from mm.config.datasets import FOLDER_KEYS
from mm.data.coverage import clock
from mm.data.sources.manifests import tidy_path
from mm.media.base import ClipError
from mm.prepare import page, previews
from mm.prepare.analysis import identity_of
from mm.prepare.made import EMPTY, FOLDERS, content_of, preview_of
from mm.prepare.manifest import NAME
from mm.prepare.page import Card
from mm.prepare.rows import CONTROL, SPEECH, Row, Spans
from mm.prepare.selection import Clip
from mm.prepare.sources import Source

log = logging.getLogger(__name__)

_HINT = (
    "To change a caption or remove a clip, edit clips.csv. Running mm prepare again keeps your "
    "edits, and updates this page."
)
_ORIGINS = {"you": "", "model": "the captioner's words", "default": "the default caption"}
_ADDITIONS = {CONTROL: "a control", LOSS_MASK: "a loss mask", SPEECH: "transcribed speech"}
# These describe SOURCE, and are untrue of clips.csv.
_SOURCE_KEYS = ("path_column", "caption_column", "media_root", "spans", "masklabel", *FOLDER_KEYS)


def _cards(
    sources: Sequence[Source],
    clips: Sequence[Clip],
    rows: Sequence[Row],
    output: Path,
    data: DataConfig,
) -> list[Card]:
    names = {tidy_path(source.path): source.name for source in sources}
    known = {(tidy_path(clip.source.path), clip.span): clip.preview for clip in clips}
    cards = []
    for row in sorted(rows, key=lambda row: (row.held_out, row.key)):
        if row.origin == "emptied":
            note = "you emptied its caption"
        else:
            note = _ORIGINS[row.origin] if row.captions else "no caption yet"
        if not (preview := known.get((row.file, row.span))):
            try:
                media = row.media(output, data.rate)
                name = digest_of(row.path, row.span, identity_of(media))[:32]
                previews.make(preview := output / PREPARED / "edited" / f"{name}.jpg", media)
            except (ClipError, OSError) as error:
                preview, note = None, f"cannot be read: {error}"
        section = "Held out for validation" if row.held_out else "Training"
        if _marks_nothing(row):
            note = ", ".join(filter(None, [note, "no subject found: its picture will not train"]))
        made = [preview_of(output, row.added[kind]) for kind in FOLDERS if row.added.get(kind)]
        title = names.get(row.file, row.path)
        cards.append(Card(section, title, row.span, row.full_captions, note, preview, made))
    listed, dropped = Spans(rows), []
    for clip in clips:
        if not listed.cover(clip.source.path, clip.span):
            kind, _, why = (
                clip.reason or "removed: its row was deleted from the manifest"
            ).partition(": ")
            dropped.append(
                Card(f"Dropped: {kind}", clip.source.name, clip.span, [why], "", clip.preview)
            )
    return cards + sorted(dropped, key=lambda card: card.section)


def _marks_nothing(row: Row) -> bool:
    return content_of(LOSS_MASK, row.added.get(LOSS_MASK, "")) == EMPTY


def _has(row: Row, kind: str) -> bool:
    return bool(row.added.get(kind) or (kind != SPEECH and row.own_file(kind)))


def _warn_of_gaps(rows: Sequence[Row], kinds: Collection[str]) -> None:
    for kind, flag in ((CONTROL, "--control"), (LOSS_MASK, "--mask")):
        lacking = [row for row in rows if kind not in row.added and not row.own_file(kind)]
        if kind in kinds and lacking:
            log.warning(
                "%d clip(s) lack %s, and will train without one. %s makes them.",
                len(lacking),
                _ADDITIONS[kind],
                flag,
            )
    if empty := [f"{row.file}{row.span}" for row in rows if _marks_nothing(row)]:
        log.warning(
            "No subject was found in %s, so none of the picture will train. To train on all of it, "
            "empty the cell under loss_mask_path.",
            some(empty),
        )


def report(
    sources: Sequence[Source],
    clips: Sequence[Clip],
    rows: Sequence[Row],
    output: Path,
    data: DataConfig,
    kinds: Collection[str],
) -> None:
    """`kinds` are those that this run or the last one added to the rows."""
    cards = _cards(sources, clips, rows, output, data)
    kept, total = (
        sum(s.end - s.start for s in spans if s.end < float("inf"))
        for spans in ([row.span for row in rows], [clip.span for clip in clips])
    )
    held = sum(row.held_out for row in rows)
    drops = Counter(card.section.partition(": ")[2] for card in cards[len(rows) :])
    summary = [
        f"{len(rows)} clip(s) from {len(sources)} file(s): {len(rows) - held} to train on "
        f"and {held} held out."
        + (f" They are {clock(kept)} of {clock(total)} of footage." if total else ""),
        f"Dropped: {', '.join(f'{count} {kind}' for kind, count in drops.items()) or 'nothing'}.",
    ]
    summary += [
        f"{sum(_has(row, kind) for row in rows)} of {len(rows)} clip(s) have {name}."
        for kind, name in _ADDITIONS.items()
        if kind in kinds
    ]
    ledger = Ledger(output, "--output")
    path = ledger.place_for(output / page.NAME)
    page.write_page(path, output.resolve().name, [*summary, _HINT], cards, ledger)
    broken = [card for card in cards if card.section in ("Dropped: unreadable", "Dropped: damaged")]
    for card in broken[:20]:
        log.warning("Skipping %s%s: %s.", card.file, card.span, card.texts[0])
    log.info("%s\nLook through them in %s, and edit %s.", "\n".join(summary), path, output / NAME)
    both = {row.file for row in rows if row.held_out} & {
        row.file for row in rows if not row.held_out
    }
    if both:
        log.warning(
            "val_loss will flatter the model: %s both train and validate.", some(sorted(both))
        )
    if not rows:
        short = ""
        if "too short" in drops and not data.auto_length:
            short = " For shorter shots, lower data.frames or set data.buckets=auto."
        raise UserError(f"No clip is left. {path} gives the reason for each, and its flag.{short}")
    _warn_of_gaps(rows, kinds)
    if spoken := len([row for row in rows if row.full_captions and not row.captions]):
        log.warning("%d caption(s) hold only speech. --captioner MODEL adds what is seen.", spoken)
    if bare := len([row for row in rows if not row.full_captions and row.origin != "emptied"]):
        log.warning(
            "%d clip(s) have no caption, and will not train. Add --captioner MODEL (such as "
            "HuggingFaceTB/SmolVLM2-2.2B-Instruct) or data.default_caption=TEXT, or fill in the "
            "caption column.",
            bare,
        )
    else:
        words = [f"data.{key}=null" for key in _SOURCE_KEYS if getattr(data, key) is not None]
        # Among several datasets, the override would take the place of the others.
        if not (isinstance(data.path, list) and data.sized_at(output.absolute())):
            words.insert(0, f"data.path={output}")
        log.info("Train with the same config%s.", f", and {command_line(words)}" if words else "")
