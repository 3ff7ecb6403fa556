"""The feature store: one safetensors file for each clip's latents and each caption's states.

A file's name is a digest of everything that went into it. A stale entry is therefore never
found, let alone used, and nothing depends on where the dataset is kept.
"""

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mm.common import migrations
from mm.common.errors import UserError, some
from mm.common.files import make_folder, replacing, write_json
from mm.common.memo import UNSETTLED, digest_of, settled_stamp
from mm.common.outputs import Ledger, move_aside, not_ours
from mm.common.progress import Progress
from mm.common.text import read_json
from mm.config.conditions import NO_KINDS, Kinds
from mm.data import arrow
from mm.data.dataset import Dataset
from mm.data.listing import errors_of
from mm.data.sound import sound_revisions
from mm.device.base import Device
from mm.device.cpu import HOST
from mm.distributed.world import World
from mm.loading.config import Config
from mm.loading.preserve import ClassCaptions
from mm.media.base import ClipError
from mm.media.span import WHOLE
from mm.nn.features import Latents
from mm.weights.digests import is_digest_of
from mm.weights.part import WeightedConfig

FORMAT_VERSION = 1
DECODER_VERSION = 1  # raise it when the same file and settings start to give other pixels
INDEX = "store.json"
_IN_BF16 = "latents_in_bf16"  # a field of the index, which is there only if it is true
_CHECK_ALL_UP_TO = 10_000  # clips
Item = TypeVar("Item")


class Caption(NamedTuple):
    text: str
    clip: int | None = None  # if the text encoders see pictures of it
    kinds: Kinds = NO_KINDS


def stored_parts(config: Config) -> dict[str, WeightedConfig]:
    """The encoders that the store stands in for."""
    parts = config.spec.weighted_parts.items() if config.is_diffusion else ()
    requested = {
        "ae": config.load_video_features,
        "audio_ae": config.load_video_features,
        "image_encoder": config.load_video_features,
        "text_encoder": config.load_text_features,
    }
    return {key: part for key, part in parts if requested.get(key.partition(".")[0])}


def read_index(config: Config) -> dict[str, str]:
    """The digest of each encoder's weights when it last filled the store, by their source."""
    return dict(_whole_index(config).get("weights", {}))


def _whole_index(config: Config) -> dict[str, Any]:
    path = Path(config.data.cache_dir or "", INDEX)
    if not config.data.cache_dir or not path.exists():
        return {}
    index = read_json(path)
    migrations.refuse_newer_format(path, index, FORMAT_VERSION)
    if index.get("format_version") != FORMAT_VERSION or not isinstance(index.get("weights"), dict):
        raise not_ours(path, "data.cache_dir")
    migrations.refuse_newer_fields(path, index, ("format_version", "weights", _IN_BF16))
    return index


def with_ae_dtype(config: Config, kind: type[Device]) -> Config:
    """Settle the precision of an autoencoder that its authors run in bf16, if it is left open.

    A store that has latents decides it, so that they are found again. Otherwise it is bf16 where
    an accelerator computes in that. `config` has the device's defaults.
    """
    if not (config.is_diffusion and config.spec.ae.runs_in_bf16) or config.spec.ae.dtype:
        return config
    in_bf16 = _began_in_bf16(config)
    if in_bf16 is None:
        in_bf16 = kind.accelerator and config.train.precision == "bf16"
    return config.with_values({"ae.dtype": "bf16"}) if in_bf16 else config


def _began_in_bf16(config: Config) -> bool | None:
    """Whether the store's first latents were encoded in bf16. None if it has none yet."""
    if _whole_index(config).get(_IN_BF16):
        return True
    folder = config.data.cache_dir
    return False if folder and os.path.isdir(Path(folder, "video")) else None  # noqa: PTH112


def recorded_digests(config: Config) -> dict[str, str]:
    """For encoders whose weights are not on this machine, since training does not need them."""
    absent = {key: part for key, part in stored_parts(config).items() if not part.is_cached()}
    recorded = read_index(config) if absent else {}
    sources = {key: str(part.location) for key, part in absent.items()}
    return {key: recorded[source] for key, source in sources.items() if source in recorded}


def _as_recorded(config: Config, digests: Mapping[str, str]) -> Mapping[str, str]:
    """Entries are named by the form of digest that the store was filled with."""
    recorded = read_index(config)
    kept = dict(digests)
    for key, part in stored_parts(config).items():
        stored = recorded.get(str(part.location), digests[key])
        if stored != digests[key] and part.is_cached() and is_digest_of(stored, part):
            kept[key] = stored
    return kept


def _settings(part: WeightedConfig) -> dict[str, Any]:
    places = {"from_pretrained", "subfolder", "tokenizer", "preprocessor", "connectors", "vocoder"}
    settings = part.model_dump(mode="json", exclude=places)
    if not settings.get("quantize"):  # it is part of an entry's name only where it is set
        settings.pop("quantize", None)
    return settings


class Store:
    """The entries for one config and dataset. `video` and `text` say which kinds are in use."""

    def __init__(self, config: Config, dataset: Dataset, digests: Mapping[str, str]) -> None:
        assert config.data.cache_dir, "the commands require it"
        digests = _as_recorded(config, digests)
        self.config = config
        self.dataset = dataset
        self.digests = digests
        self.root = Path(config.data.cache_dir)
        self.video = config.load_video_features
        self.text = config.load_text_features
        self._class_captions = ClassCaptions(config) if config.preserve.weight else None
        makers = {
            key: [
                _settings(part)
                | {
                    "dtype": part.dtype
                    or ("fp32" if key.endswith("ae") else config.train.precision)
                },
                digests[key],
            ]
            for key, part in stored_parts(config).items()
        }
        visual = [makers.pop(key, None) for key in ("ae", "image_encoder")]
        if "audio_ae" in makers:
            visual.append(makers.pop("audio_ae"))
        self.conditioning = config.spec.conditioning
        conditions = self.conditioning.store_key()
        self._video_maker = digest_of(
            visual, *conditions or [False], config.data.fps, DECODER_VERSION
        )
        self._text_maker = digest_of(list(makers.values()))
        self._contents = np.zeros(0, np.uint8)  # 32 bytes a clip
        self._sound_revisions: dict[int, int] = {}  # by row
        self._fact = ""  # A digest of the store's state.
        self._checked = False  # Whether the store was complete in that state.
        self._unreadable = dict(dataset.unreadable)

    def create(self) -> None:
        make_folder(self.root, "data.cache_dir")
        config = self.config
        parts = stored_parts(config).items()
        weights = read_index(config) | {str(p.location): self.digests[key] for key, p in parts}
        index = {"format_version": FORMAT_VERSION, "weights": weights}
        in_bf16 = _began_in_bf16(config)
        if in_bf16 is None:
            in_bf16 = self.video and config.spec.ae.dtype == "bf16"
        write_json(self.root / INDEX, index | {_IN_BF16: True} if in_bf16 else index)

    def identify_clips(self, world: World, progress: Progress) -> None:
        """Collective."""
        if self.video:
            table = arrow.mapped(self.dataset.hash_contents(world, progress)).read_all()
            digests = table["digest"].combine_chunks()
            self._contents = np.frombuffer(digests.buffers()[1], np.uint8, 32 * len(digests))
            for clip, reason in errors_of(table).items():
                self._unreadable[clip] = ClipError(self.dataset[clip].media.name, reason)
            self.dataset.hash_condition_files(world, progress)
            if self.config.spec.audio_ae:
                self._sound_revisions = sound_revisions(self.dataset, world, progress)

    def trust_last_check(self, world: World) -> None:
        """Collective. A large store is not gone through again until an entry comes or goes."""

        def look() -> tuple[str, bool]:
            folders = sorted(map(str, self.root.glob("[tv]*/??")))
            stamps = list(map(settled_stamp, folders))
            makers = [self.video and self._video_maker, self.text and self._text_maker]
            contents = dataset.contents and dataset.contents.name
            requested = [
                dataset.fingerprint,
                dataset.shapes,
                [window == "all" for window in dataset.windows],
                contents,
                sorted(self._unreadable),
                *filter(None, [self.video and dataset.condition_stamp]),
                *self._sound_revisions.items(),
            ]
            if self.text and (classes := self._class_captions):
                requested.append(digest_of(classes.triggers, classes.word))
            fact = "" if UNSETTLED in stamps else digest_of(makers, requested, folders, stamps)
            return fact, bool(fact) and Ledger(dataset.listing.folder).has(fact)

        if len(dataset := self.dataset) > _CHECK_ALL_UP_TO:
            self._fact, self._checked = world.on_main(look)

    def _path(self, kind: str, key: str) -> Path:
        return self.root / kind / key[:2] / f"{key}.safetensors"

    def video_path(self, clip: int) -> Path:
        content = self._contents[32 * clip : 32 * clip + 32].tobytes().hex()
        dataset = self.dataset
        key = [self._video_maker, content, self.dataset.shape(clip)]
        media = dataset[clip].media
        revision = dataset.listing.column("revision")[dataset.rows[clip]]
        if media.span != WHOLE or media.rate or revision:  # a plain file's key has none of these
            times = [round(time, 6) for time in media.span[:2]]
            key.append([*times, media.span.crop, media.rate, int(revision)])
        if files := dataset.condition_key(clip):
            key.append(files)
        if sound := self._sound_revisions.get(int(dataset.rows[clip])):
            key.append(["sound", sound])
        return self._path("video", digest_of(*key))

    def choices(self, clip: int) -> list[Kinds]:
        """The conditions that training can draw for a clip."""
        named = self.dataset.named_kinds(clip)
        return sorted(self.conditioning.choices(self.dataset.shape(clip)[0], named), key=sorted)

    def text_path(self, caption: str, clip: int | None = None, kinds: Kinds = NO_KINDS) -> Path:
        """The clip and its conditions count only if the text encoders see them."""
        key: list[object] = [self._text_maker, caption]
        if clip is not None and (shown := kinds & self.conditioning.shown):
            key += [self.video_path(clip).stem, sorted(shown)]
        return self._path("text", digest_of(*key))

    def my_clips(self, world: World) -> Iterator[tuple[int, Path]]:
        """This rank's share of the entries, each once however many clips are copies."""
        count = len(self.dataset) if self.video and not self._checked else 0
        clips = (clip for clip in range(count) if clip not in self._unreadable)
        return _share(((clip, self.video_path(clip)) for clip in clips), world)

    def my_captions(self, world: World, more: Sequence[str] = ()) -> Iterator[tuple[Caption, Path]]:
        def captions() -> Iterator[Caption]:
            yield from map(Caption, ["", *more])  # the first is what caption dropout leaves
            for clip in range(len(self.dataset) if self.text and not self._checked else 0):
                texts = self.dataset[clip].captions
                if self._class_captions:
                    changed = map(self._class_captions, texts)
                    texts = [*texts, *(text for text in changed if text is not None)]
                shown = self.conditioning.shown
                if not shown:
                    yield from map(Caption, texts)
                elif clip not in self._unreadable:
                    if self.dataset.config.caption_dropout:
                        texts = [*texts, ""]
                    for text, kinds in product(texts, self.choices(clip)):
                        yield Caption(text, clip, kinds) if kinds & shown else Caption(text)

        return _share(
            ((caption, self.text_path(*caption)) for caption in captions() if self.text), world
        )

    def require_complete(self, world: World) -> None:
        """Collective."""
        world.on_main(lambda: read_index(self.config))
        self.trust_last_check(world)
        clips = [
            self.dataset[c].media.name for c, path in self.my_clips(world) if not path.exists()
        ]
        texts = [
            repr(caption.text[:40])
            for caption, path in self.my_captions(world)
            if not path.exists()
        ]
        shares = world.gather((clips, texts))
        lacks = [
            f"{what} of {len(names)} {unit}(s): {some(names, 3)}"
            for index, (what, unit) in enumerate([("latents", "clip"), ("text states", "caption")])
            if (names := [name for share in shares for name in share[index]])
        ]
        if lacks:
            needs_more = self._class_captions and any(texts for _, texts in shares)
            hint = (
                " preserve.weight needs each caption without its trigger, too."
                if needs_more
                else ""
            )
            raise UserError(
                f"The feature store {self.root} lacks the {'; and the '.join(lacks)}. They are "
                "new, or they, their size, rate or conditions, or their encoder's weights or "
                f"precision have changed.{hint} Run mm encode with this same config and overrides."
            )
        if self._fact and not self._checked and world.is_main:
            Ledger(self.dataset.listing.folder).add(self._fact)

    def read_video(self, clip: int, kinds: Kinds = NO_KINDS) -> Latents:
        if clip in self._unreadable:
            raise self._unreadable[clip]
        tensors, failure = _read(self.video_path(clip))
        if failure:
            raise ClipError(self.dataset[clip].media.name, failure)
        return self.conditioning.select(tensors, kinds)

    def read_text(
        self, caption: str, clip: int | None = None, kinds: Kinds = NO_KINDS
    ) -> tuple[Tensor, ...]:
        tensors, _ = _read(self.text_path(caption, clip, kinds))
        return tuple(tensors[str(index)] for index in range(len(tensors)))


def _share(entries: Iterator[tuple[Item, Path]], world: World) -> Iterator[tuple[Item, Path]]:
    seen: set[int] = set()
    for item, path in entries:
        key = int(path.stem[:16], 16)
        if key % world.size == world.rank and key not in seen:
            seen.add(key)
            yield item, path


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)


def write_entry(path: Path, tensors: Mapping[str, Tensor], failure: str = "") -> None:
    """A failure is stored too, so that training skips the clip exactly as it would online."""
    tensors = {name: tensor.to(HOST).contiguous() for name, tensor in tensors.items()}
    try:
        make_folder(path.parent, "data.cache_dir")
        if "crc32" not in _notes(path):
            move_aside(path)
        with replacing(path) as scratch:
            save_file(tensors, scratch, {"crc32": _checksum(tensors), "failure": failure})
    except UserError as error:
        raise UserError(f"{error} Finished entries stay.") from None


def _notes(path: Path) -> dict[str, str]:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return file.metadata() or {}
    return {}


def is_done(path: Path) -> bool:
    """Whether an entry is complete. A stored failure is not, so that it is tried again."""
    return _notes(path).get("failure") == ""


def _read(path: Path) -> tuple[dict[str, Tensor], str]:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        notes = file.metadata() or {}
        if notes.get("crc32") == _checksum(tensors):
            return tensors, notes.get("failure", "")
    raise UserError(f"The stored features {path} are damaged. Delete that file and run mm encode.")
