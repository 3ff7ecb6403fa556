"""A preview's files: a video grid, a sheet of first, middle and last frames, and the captions."""

import json
import logging
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mm.common.errors import UserError
from mm.common.outputs import Ledger
from mm.media.sheets import grid, strip
from mm.media.writing import write_video
from mm.sampling.previews import Panel

log = logging.getLogger(__name__)

_CELL_WIDTHS = (160, 416)  # wide enough for a label, and small enough for a dashboard
_COLUMNS = 4


class Written(NamedTuple):
    panel: Panel
    sheet: Path
    video: Path | None  # none for still images
    frames: np.ndarray
    fps: float


def write_panel(panel: Panel, ledger: Ledger, stem: Path, fps: float) -> Written | None:
    """A preview that cannot be written is no reason to stop training."""
    rows = zip(panel.rows, panel.captions, strict=True)
    cells = [
        (label, " ".join(caption.split()), clip) for row, caption in rows for label, clip in row
    ]
    across = len(panel.rows[0])
    labels = [f"{label}\n{caption}" if across > 1 else caption for label, caption, _ in cells]
    clips = [clip for *_, clip in cells]
    width = int(np.clip(max(clip.shape[2] for clip in clips), *_CELL_WIDTHS))
    height = min(2 * width, math.ceil(max(width * c.shape[1] / c.shape[2] for c in clips)))
    moving = any(len(clip) > 1 for clip in clips)
    columns = min(len(clips), across * max(1, _COLUMNS // across))
    frames = sheet = grid(clips, labels, columns, (height, width))
    if moving:
        strips = list(map(strip, clips))
        sheet = grid(strips, labels, min(columns, max(across, 2)), (height, 3 * width))
    path, video, captions = (
        ledger.place_for(stem.with_name(f"{stem.name}-{panel.name}.{suffix}"))
        for suffix in ("png", "mp4", "json")
    )
    written = Written(panel, path, video if moving else None, frames, fps)
    try:
        write_video(written.sheet, sheet, fps, ledger)
        if written.video:
            write_video(written.video, frames, fps, ledger)
        for number, (row, sound) in enumerate(zip(panel.rows, panel.sounds, strict=False)):
            if sound:  # in a grid, all rows would play at once
                row_path = ledger.place_for(
                    stem.with_name(f"{stem.name}-{panel.name}-{number}.mp4")
                )
                write_video(row_path, row[0][1], fps, ledger, sound)
        with ledger.replacing(captions) as scratch:
            notes = {"captions": panel.captions, **panel.figures}
            text = json.dumps(notes, ensure_ascii=False, indent=2)
            scratch.write_text(text + "\n", "utf-8", "replace")
    except UserError as error:
        log.warning("The preview is not saved: %s", error)
        return None
    figures = "".join(f", {name} {value:.4g}" for name, value in panel.figures.items())
    log.info("Preview: %s%s", written.video or path, figures)
    return written
