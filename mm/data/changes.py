"""How a dataset differs from the one that a run trained on."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mm.common.errors import UserError, some
from mm.config.conditions import LOSS_MASK
from mm.data import arrow
from mm.data.dataset import Dataset, Place
from mm.data.fingerprint import Fingerprint
from mm.data.index import FACTS
from mm.data.listing import Listing
from mm.data.scanning import bucketed
from mm.media.base import ABSENT, ClipError, Framing
from mm.media.clips import read_frames

CLIP_LISTS = "clips-*.arrow"
_DECODED = 32  # changed clips to test by decoding; any more are assumed to be readable
_OTHER_FILES = "with other conditions"
_CONTENTS = {"content": "replaced", "named_content": _OTHER_FILES}  # as in `Listing.contents`


class Lost(NamedTuple):
    """What the run recorded about a clip that can no longer be read."""

    mark: int
    facts: list[float]
    contents: list[int]
    reason: str


class Changes(NamedTuple):
    names: dict[str, list[str]]  # by what happened to them
    lost: dict[int, Lost]  # by row

    def __str__(self) -> str:
        kinds = (f"{len(clips)} {kind} ({some(clips, 8)})" for kind, clips in self.names.items())
        return "; ".join(kinds) or "its clips are listed in another order, or more or less often"


def different_dataset(checkpoint: Path, changes: Changes | None) -> UserError:
    what = changes or "clips or captions under data.path were added, removed or changed"
    return UserError(
        f"{checkpoint} was trained on a different dataset: {what}. Restore that, or set "
        "data.on_change=continue to go on with the data as it is now. A new run needs another "
        "train.output_dir."
    )


def _stem(fingerprint: str) -> str:
    parts = Fingerprint.parse(fingerprint)
    return f"clips-{parts.contents or parts.listed[:16]}"


def keep_clip_list(folder: Path, dataset: Dataset) -> None:
    if arrow.find_table(folder, _stem(dataset.fingerprint)):
        return
    listing, rows = dataset.listing, np.unique(dataset.rows)
    columns = {"name": listing.names.take(rows), "text": listing.text_marks[rows]}
    columns |= {"mark": listing.marks[rows], **dict(zip(FACTS, listing.facts[rows].T, strict=True))}
    if (named := listing.pairing.marks[rows]).any():
        columns["named"] = named
    for name, contents in zip(_CONTENTS, listing.contents[rows].T, strict=True):
        if contents.any():
            columns[name] = contents
    left_out = [(*place, int(listing.marks[place[0]])) for place in sorted(dataset.left_out)]
    notes = {"left_out": left_out, "settings": dataset.config.epoch_settings}
    table = pa.table(columns, metadata={name: json.dumps(value) for name, value in notes.items()})
    arrow.write_table(folder, _stem(dataset.fingerprint), table.schema, table.to_batches())


def left_out_of(folder: Path, fingerprint: str, listing: Listing) -> frozenset[Place] | None:
    """The clips that the run left out since they validated. None if their rows have changed."""
    if not (path := arrow.find_table(folder, _stem(fingerprint))):
        return frozenset()
    recorded = json.loads((arrow.mapped(path).schema.metadata or {}).get(b"left_out", "[]"))
    if any(row >= len(listing) or listing.marks[row] != mark for row, _, mark in recorded):
        return None
    return frozenset((row, window) for row, window, _ in recorded)


def as_trained(folder: Path, fingerprint: str, dataset: Dataset) -> Dataset:
    """A fresh scan of a run's data, without the clips that the run is known to have left out."""
    return dataset.without(left_out_of(folder, fingerprint, dataset.listing) or ())


def in_clip_list(folder: Path, fingerprint: str, dataset: Dataset) -> np.ndarray:
    """For each clip, whether the run's list has it with the same name, caption and content."""
    if not (path := arrow.find_table(folder, _stem(fingerprint))):
        return np.zeros(len(dataset), bool)
    table, listing = arrow.mapped(path).read_all(), dataset.listing
    before = _joined(table["text"].to_numpy(), table["mark"].to_numpy())
    return np.isin(_joined(listing.text_marks, listing.marks)[dataset.rows], before)


def compare(folder: Path, fingerprint: str, dataset: Dataset) -> Changes | None:
    """The changes since the run saved its list of clips, or None if it saved none."""
    if not (path := arrow.find_table(folder, _stem(fingerprint))):
        return None
    table, listing = arrow.mapped(path).read_all(), dataset.listing
    before = _joined(table["text"].to_numpy(), table["mark"].to_numpy())
    now = _joined(listing.text_marks, listing.marks)[dataset.rows]
    clip_at = {int(dataset.rows[c]): c for c in np.flatnonzero(~np.isin(now, before)).tolist()}
    rows_named = defaultdict(list)
    for row in sorted([*clip_at, *dataset.errors]):
        rows_named[listing.names[row].as_py()].append(row)

    names, lost = defaultdict[str, list[str]](list), {}
    if settings := _changed_settings(table, dataset):
        names["changed setting(s)"] = settings
    for old in table.filter(~np.isin(before, now)).to_pylist():
        name, rows = arrow.decoded(old["name"]), rows_named[old["name"]]
        # The rows of one clip differ in their files, so take the one that has the same.
        rows.sort(key=lambda row: listing.pairing.marks[row] != old.get("named", 0))
        if not rows or dataset.errors.get(row := rows.pop(0)) == ABSENT:
            names["removed"].append(name)
        elif listing.text_marks[row] != old["text"]:
            names["with another caption"].append(name)
        elif listing.pairing.marks[row] != old.get("named", 0):
            names[_OTHER_FILES].append(name)
        elif reason := listing.errors.get(row) or (
            row in clip_at
            and len(names.get("replaced", ())) < _DECODED
            and _failure(dataset, clip_at[row])
        ):
            facts, contents = ([old.get(key, 0) for key in keys] for keys in (FACTS, _CONTENTS))
            lost[row] = Lost(old["mark"], facts, contents, reason)
        else:
            names["replaced"].append(name)
    for data, rows in rows_named.items():
        if added := [arrow.decoded(data) for row in rows if row in clip_at]:
            names["added"] += added
    _, old_places, clips = np.intersect1d(before, now, return_indices=True)
    for column, (key, kind) in enumerate(_CONTENTS.items()):
        if key not in table.column_names:
            continue
        then = table[key].to_numpy()[old_places]
        since = listing.contents[dataset.rows[clips], column]
        changed = np.sort(clips[(then != since) & (then != 0) & (since != 0)]).tolist()
        for count, clip in enumerate(changed):
            # A clip that was damaged is no change: it gets a stand-in when it is read.
            if kind == _OTHER_FILES or count >= _DECODED or not _failure(dataset, clip):
                names[kind].append(arrow.decoded(listing.names[int(dataset.rows[clip])].as_py()))
    if _OTHER_FILES in names and listing.pairing.names(LOSS_MASK).any():
        names[f"{_OTHER_FILES} or loss masks"] = names.pop(_OTHER_FILES)
    return Changes(dict(names), lost)


def _changed_settings(clip_list: pa.Table, dataset: Dataset) -> list[str]:
    before = json.loads((clip_list.schema.metadata or {}).get(b"settings", "{}"))
    now = dataset.config.epoch_settings
    return [
        f"{key} was {before.get(key, 'left out')} and is now {now.get(key, 'left out')}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def _joined(text_marks: np.ndarray, marks: np.ndarray) -> np.ndarray:
    return text_marks.astype(np.uint64) << np.uint64(32) | marks


def _failure(dataset: Dataset, clip: int) -> str:
    try:
        read_frames(dataset[clip].media, Framing(*dataset.shape(clip), dataset.config.rate))
    except ClipError as error:
        return error.reason
    return ""


def with_lost(dataset: Dataset, lost: dict[int, Lost]) -> Dataset:
    """Lost clips keep their places in the order, where they get stand-ins."""
    listing = dataset.listing
    marks, facts = listing.marks.copy(), listing.facts.copy()
    contents = listing.contents.copy()
    for row, clip in lost.items():
        marks[row], facts[row] = clip.mark, clip.facts
        contents[row] = clip.contents
    errors = {row: why for row, why in listing.errors.items() if row not in lost}
    listing = replace(listing, marks=marks, facts=facts, contents=contents, errors=errors)
    whole = bucketed(dataset.config, listing, dataset.included).without(dataset.left_out)
    for row, clip in lost.items():
        for place in range(*np.searchsorted(whole.rows, [row, row + 1])):
            whole.unreadable[place] = ClipError(whole[place].media.name, clip.reason)
    return whole
