"""Masks, controls and speech for the rows. Each result is kept as soon as it is made.

A model loads only if a result is missing, and is freed when its step ends.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from mm.common.errors import UserError
from mm.common.files import make_folder, write_json
from mm.common.memo import digest_of
from mm.common.runs import PREPARED
from mm.config.conditions import AUDIO_FILE, LOSS_MASK
from mm.loading.config import Config
from mm.media.probing import probe
from mm.media.span import WHOLE
from mm.prepare import masks, sounds, speech
from mm.prepare.added import lacks
from mm.prepare.analysis import identity_of
from mm.prepare.depth import Depth
from mm.prepare.detector import Detector
from mm.prepare.edges import edges
from mm.prepare.made import EMPTY, MadeFiles
from mm.prepare.options import Options
from mm.prepare.pictures import MODEL_AREA, Pictures
from mm.prepare.rows import CONTROL, Place, Row, media_at
from mm.prepare.segmenter import Segmenter
from mm.prepare.selection import Fit
from mm.prepare.sharing import Ranks
from mm.prepare.transcriber import Transcriber

VERSION = 2  # Raise it when the same clip and settings start to give other results.
_LEAST_EDGES_AREA = 256 * 144


class Additions:
    """All but `check` are collective."""

    def __init__(self, options: Options, config: Config, output: Path, ranks: Ranks) -> None:
        self._options, self._config, self._output, self._ranks = options, config, output, ranks
        self._work = output / PREPARED

    def check(self) -> None:
        """Before the long work, so that a wrong name shows at once."""
        options, predictor = self._options, self._config.predictor
        if options.transcriber:
            if predictor and not self._config.audio_ae:
                raise UserError(
                    f"--transcriber: {predictor.model_id} has no sound, so it cannot learn what "
                    "is said. Leave the flag out, or prepare for LTX-2 or MiniMax H3."
                )
            Transcriber(options).check()
        if options.mask:
            Detector(options).check()
            Segmenter(options).check()
        if options.control == "depth":
            Depth(options, self._work).check()

    def _pictures(self, row: Row, area: int = MODEL_AREA) -> Pictures:
        return Pictures(row.media(self._output, self._config.data.rate), area)

    def _kept(self, folder: str, digest: str, compute: Callable[[], Any]) -> Any:
        path = self._work / folder / f"{digest[:32]}.json"
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        value = compute()
        make_folder(path.parent, "--output")
        write_json(path, value)
        return value

    def detect(self, rows: Sequence[Row]) -> dict[Place, list[Any]]:
        """For each row that is to get a mask, the boxes of the subject in each key frame."""
        detector, rate = Detector(self._options), self._options.mask_rate

        def boxes_of(row: Row) -> list[Any]:
            pictures = self._pictures(row)
            found = self._kept(
                "boxes",
                _digest(pictures, detector.source.digest, detector.labels, rate),
                lambda: [detector(g[-1].pixels) for g in masks.up_to_key_frames(pictures, rate)],
            )
            return [boxes.tolist() for boxes in masks.steady_boxes(found, detector.threshold)]

        boxes = self._ranks.each("search", [row for row in rows if lacks(LOSS_MASK, row)], boxes_of)
        if rows and len(boxes) == len(rows) and not any(map(any, boxes.values())):
            raise UserError(
                f"--mask: the detector found no {' or '.join(detector.labels)} in any clip, so the "
                f"dataset is left as it was. Try another label, a --mask-threshold under "
                f"{detector.threshold:g}, or another --detector."
            )
        return boxes

    def mask(
        self, rows: Sequence[Row], found: Mapping[Place, list[Any]], fit: Fit
    ) -> dict[Place, str]:
        segmenter, files = Segmenter(self._options), MadeFiles(self._output, LOSS_MASK, fit.length)
        rate = self._options.mask_rate

        def mask_of(row: Row) -> str:
            pictures, boxes = self._pictures(row), found[row.place]
            make = partial(masks.masks, masks.up_to_key_frames(pictures, rate), boxes, segmenter)
            digest = _digest(pictures, segmenter.source.digest, boxes, rate)
            return files.cell(row, digest, "mask" if any(boxes) else EMPTY, pictures, make)

        return self._ranks.each("mask", [row for row in rows if row.place in found], mask_of)

    def control(self, rows: Sequence[Row], fit: Fit) -> dict[Place, str]:
        files = MadeFiles(self._output, CONTROL, fit.length)
        depth = Depth(self._options, self._work) if self._options.control == "depth" else None
        # Lines are a pixel wide, so they are drawn near the size that trains.
        edges_area = max(_LEAST_EDGES_AREA, *(prod(shape[1:]) for shape in fit.shapes))

        def control_of(row: Row) -> str:
            pictures = self._pictures(row, MODEL_AREA if depth else edges_area)
            digest = _digest(pictures, depth.source.digest if depth else "edges")
            content, make = ("depth", depth) if depth else ("edges", edges)
            return files.cell(row, digest, content, pictures, partial(make, pictures))

        return self._ranks.each("draw", rows, control_of)

    def transcribe(self, rows: Sequence[Row]) -> dict[Place, str]:
        """For each row, the sentence for its caption. It is empty if nobody speaks."""
        transcriber, rate = Transcriber(self._options), self._config.data.rate
        model_id = self._config.predictor.model_id if self._config.predictor else ""

        def speech_of(row: Row) -> str:
            facts = probe(media := row.media(self._output, rate))
            start, seconds = float(facts.start), facts.seconds
            if not seconds:
                return ""
            if name := row.own_file(AUDIO_FILE):
                clip, media = media, media_at(self._output, name, WHOLE, rate)
                begins = row.audio_start
                start -= sounds.start_of(media, clip) if begins is None else begins
            method = transcriber.source.digest, transcriber.language
            digest = digest_of(VERSION, identity_of(media), start, seconds, method)
            heard = self._kept("speech", digest, partial(transcriber, media.whole, start, seconds))
            return speech.sentence(heard[0], heard[1], model_id) if heard else ""

        return self._ranks.each("transcribe", rows, speech_of)


def _digest(pictures: Pictures, *method: object) -> str:
    media, times = pictures.media, [float(time) for time in pictures.span[:2]]
    clip = identity_of(media), times, media.span.crop, media.rate, pictures.size
    return digest_of(VERSION, clip, method)
