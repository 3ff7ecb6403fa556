"""The control and mask files in a dataset. A name ends in a digest of all that went into it."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from mm.common.files import make_folder, replacing
from mm.common.outputs import Ledger
from mm.common.runs import PREPARED
from mm.config.conditions import LOSS_MASK
from mm.data.sources.manifests import tidy_path
from mm.media.base import TIME_SLACK
from mm.media.probing import probe_whole
from mm.prepare import previews
from mm.prepare.pictures import Picture, Pictures
from mm.prepare.rows import CONTROL, Row

log = logging.getLogger(__name__)

FOLDERS = {CONTROL: "controls", LOSS_MASK: "masks"}
EMPTY = "empty"  # in the name of a mask that marks nothing
_NAME = re.compile(r"\w*-[\d.]+s-(edges|depth|mask|empty)-([0-9a-f]{16})\.(?:mp4|png)", re.ASCII)
_OUTSIDE = np.array([200, 0, 110])  # the tint of what a mask leaves out, on the page

Results = Iterable[tuple[Picture, np.ndarray]]


def content_of(kind: str, cell: str) -> str | None:
    """What the name in the cell says that the file holds. None if mm did not choose that name."""
    folder, _, name = tidy_path(cell).partition("/")
    found = _NAME.fullmatch(name)
    return found[1] if found and folder == FOLDERS[kind] else None


def preview_of(output: Path, cell: str) -> Path:
    return output / PREPARED / "shown" / f"{PurePosixPath(tidy_path(cell)).stem}.jpg"


class MadeFiles:
    """Those of one kind. None is ever replaced or deleted."""

    def __init__(self, output: Path, kind: str, length_for: Callable[[int, int], float]) -> None:
        """`length_for` gives a full clip's seconds from a height and width."""
        self._output, self._kind, self._length_for = output, kind, length_for
        self._folder = output / FOLDERS[kind]
        self._ledger = Ledger(output, "--output")

    @cached_property
    def _names(self) -> dict[str, str]:
        """By digest, so that a source with a new name keeps its files."""
        found = (_NAME.fullmatch(path.name) for path in sorted(self._folder.glob("*")))
        return {match[2]: match[0] for match in found if match}

    def cell(
        self, row: Row, digest: str, content: str, pictures: Pictures, make: Callable[[], Results]
    ) -> str:
        """The file's path from the manifest. It is made only if it is missing."""
        digest, before = digest[:16], row.added.get(self._kind, "")
        if before and digest not in before and not self._ledger.may_write(self._output / before):
            log.warning("%s stays, since you changed it. Delete it for a new one.", before)
            return before
        if digest not in self._names:
            stem = re.sub(r"\W+", "_", PurePosixPath(row.file).stem, flags=re.ASCII)[:40]
            suffix = "png" if pictures.is_still else "mp4"
            name = f"{stem}-{pictures.span.start:.2f}s-{content}-{digest}.{suffix}"
            with self._ledger.replacing(self._folder / name) as scratch:
                pictures.write(scratch, self._previewed(make(), pictures, name))
            self._names[digest] = name
        return f"./{self._folder.name}/{self._names[digest]}"

    def _previewed(
        self, results: Results, pictures: Pictures, name: str
    ) -> Iterator[tuple[Picture, np.ndarray]]:
        """Passes them on, and keeps for the page those that the clip's own preview shows."""
        start, end = pictures.span[:2]
        length = self._length_for(*probe_whole(pictures.media)[:2])
        gap = previews.gap_for(max(length, end - start))
        shown: list[np.ndarray] = []
        for picture, grey in results:
            if picture.time - start >= len(shown) * gap - TIME_SLACK or not shown:
                shown.append(self._small(picture.pixels, grey))
            yield picture, grey
        path = preview_of(self._output, name)
        make_folder(path.parent, "--output")
        with replacing(path) as scratch:
            previews.write(scratch, shown, gap)

    def _small(self, pixels: np.ndarray, grey: np.ndarray) -> np.ndarray:
        if self._kind == LOSS_MASK:
            pixels = np.where(grey[..., None], pixels, 0.4 * pixels + 0.4 * _OUTSIDE)
        else:
            pixels = np.dstack([grey] * 3)
        size = previews.shrunk(grey.shape, previews.AREA)
        return cv2.resize(pixels.astype(np.uint8), size[::-1], interpolation=cv2.INTER_AREA)
