"""A model's videos for the prompts, and their copies under the names that VBench reads."""

import logging
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from mm.common.files import write_json
from mm.common.memo import settled_stamp
from mm.common.outputs import Ledger, remove_files
from mm.common.paths import without_length_limit
from mm.common.triggers import filled_in
from mm.conditioning.references import references_in
from mm.config.conditions import REFERENCE_SLOTS
from mm.data.dataset import Dataset
from mm.data.loader import read_sample
from mm.evaluation.clips import Prompt
from mm.evaluation.models import Model
from mm.evaluation.workspace import Workspace
from mm.media.base import Framing, Media
from mm.media.writing import write_video
from mm.nn.features import VIDEO
from mm.sampling.pipeline import Job
from mm.sampling.request import Request

log = logging.getLogger(__name__)

VIDEOS = "videos"
_NAME_BYTES = 230  # of the 255 that file systems allow
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|^[.\-]')


def request_for(model: Model, held: Dataset, clip: int, seed: int) -> Request:
    if not (kinds := model.given_kinds(held.named_kinds(clip))):
        return model.request({}, seed)
    framing = Framing(*model.pipeline.config.data.shapes[0], model.pipeline.fps)
    framing = framing._replace(frames=1) if kinds == {"first_frame"} else framing
    pixels, files = read_sample(held, clip, framing, kinds, model.config.spec)
    given = {kind: files[kind] for kind in kinds & files.keys()}
    several = {}
    if "reference" in kinds and model.config.spec.conditioning.several:
        given.pop("reference", None)
        several["reference"] = references_in(files)
    ends = {"first_frame": ("image", pixels[:, :1]), "last_frame": ("last_image", pixels[:, -1:])}
    given |= dict(ends[kind] for kind in kinds & ends.keys())
    given |= {VIDEO: pixels} if "mask" in kinds else {}
    row = {kind: value for kind, value in held.row(clip).items() if kind in kinds}
    request = model.request(row | several | {name: _as_array(given[name]) for name in given}, seed)
    return request._replace(sources=request.sources._replace(start=held[clip].media.span.start))


def _as_array(pixels: Tensor) -> np.ndarray:
    return pixels.permute(1, 2, 3, 0).numpy()


def version_of(media: Media) -> list[object]:
    version: list[object] = [media.name, media.rate, settled_stamp(media.path)]
    alignment = [bool(media.clock), media.stretch != 1, media.white_is_kept]
    return [*version, alignment] if any(alignment) else version


def versions_by_kind(files: Mapping[str, Media]) -> dict[str, list[object]]:
    return {kind: version_of(media) for kind, media in files.items()}


class Videos:
    """A model's videos: each prompt's in turn. Those that are there already stay.

    Every public method is collective.
    """

    def __init__(
        self,
        model: Model,
        identity: str,
        prompts: Sequence[Prompt],
        held: Dataset,
        space: Workspace,
    ) -> None:
        self._model = model
        self._identity = identity
        self._held = held
        self._space = space
        self._jobs = [(prompt, seed) for prompt in prompts for seed in prompt.seeds]
        # A prompt's seeds follow each other, and share its conditions.
        self._request = lru_cache(maxsize=1)(partial(request_for, model, held, seed=0))
        request = self._request(prompts[0].clip)
        self.settings = request.settings
        self._negative = request.negative_prompt
        world = space.world
        self.paths = world.on_main(lambda: [self._path(*job) for job in self._jobs])
        self._missing = world.on_main(
            lambda: [place for place, path in enumerate(self.paths) if not path.exists()]
        )
        self._mine = space.share_of(self._missing)

    def encode_ahead(self) -> None:
        """Before other work loads the predictor, which the text encoders might displace."""
        pipeline = self._model.pipeline
        self._space.world.everywhere(lambda: pipeline.encode_ahead(map(self._job, self._mine)))

    def make(self) -> None:
        missing = len(self._missing)
        reused = len(self._jobs) - missing
        log.info("%s: %d video(s) to make, %d reused.", self._model.name, missing, reused)
        self._space.share("sample", self._make, self._missing)

    def _make(self, place: int) -> None:
        pipeline = self._model.pipeline
        pipeline.encode_ahead(self._job(later) for later in self._mine if later >= place)
        frames, sound = pipeline.decode_with_sound(*pipeline.latents(*self._job(place)))
        write_video(self.paths[place], frames, pipeline.fps, sound=sound)

    def _job(self, place: int) -> Job:
        prompt, seed = self._jobs[place]
        return self._text(prompt), self._request(prompt.clip)._replace(seed=seed)

    def _text(self, prompt: Prompt) -> str:
        if not prompt.is_caption:
            trigger = self._model.config.data.trigger
            return filled_in(prompt.text, trigger) if trigger else prompt.text
        return self._model.with_own_trigger(prompt.text, self._held.config.trigger)

    def _path(self, prompt: Prompt, seed: int) -> Path:
        held = self._held
        files = held.condition_files(prompt.clip)
        given = {
            kind: version_of(files.get(kind, held[prompt.clip].media))
            for kind in self._model.given_kinds(held.named_kinds(prompt.clip))
        }
        if "reference" in given:
            given |= {slot: version_of(files[slot]) for slot in REFERENCE_SLOTS if slot in files}
        for kind, *key in held.row_key(prompt.clip):
            if kind in given:
                given[kind] += key
        if "mask" in given:
            given[VIDEO] = version_of(held[prompt.clip].media)
        settings = [self.settings, self._negative]
        return self._space.video(self._identity, settings, self._text(prompt), seed, given)


def safe_name(text: str, most: int = _NAME_BYTES) -> str:
    """The text itself, wherever every system allows that as a file's name."""
    return _UNSAFE.sub("_", text).encode()[:most].decode(errors="ignore")


def vbench_names(prompts: Sequence[Prompt]) -> dict[str, str]:
    """`PROMPT-N.mp4` for each video, with its prompt."""
    counts, names = Counter[str](), {}
    for prompt in prompts:
        for _ in prompt.seeds:
            stem = safe_name(prompt.text)
            names[f"{stem}-{counts[stem.casefold()]}.mp4"] = prompt.text
            counts[stem.casefold()] += 1  # some file systems ignore case
    return names


def lay_out(
    folders: Mapping[str, Sequence[Path]], prompts: Sequence[Prompt], ledger: Ledger
) -> None:
    """One folder a model, with nothing but this evaluation's videos. Earlier copies go."""
    ledger = Ledger(without_length_limit(ledger.folder), ledger.key)  # A name holds a prompt.
    names, root = vbench_names(prompts), ledger.folder / VIDEOS
    wanted = {
        root / folder / name: source
        for folder, sources in folders.items()
        for name, source in zip(names, sources, strict=False)  # A dropped model has fewer.
    }
    ledger.check(*wanted)
    stale = [path for path in root.glob("*/*.mp4") if path not in wanted and ledger.wrote(path)]
    remove_files(stale)
    for folder in {path.parent for path in stale}:
        with suppress(OSError):
            folder.rmdir()
    for path, source in wanted.items():
        with ledger.replacing(path) as scratch:
            shutil.copyfile(source, scratch)
    write_json(root / "prompts.json", names, ledger.replacing)
