"""What the configs of published parts share: how they are recognised and checked."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from cachetools import LRUCache
from safetensors import SafetensorError

from mm.common.errors import UserError, first_line, some
from mm.common.memo import digest_of
from mm.common.progress import working
from mm.common.text import read_json
from mm.config.keys import Resume, encoding, free, names_with
from mm.config.schema import Part
from mm.config.values import Dtype, PathOrHubId
from mm.device.base import DTYPES
from mm.weights.finite import require_finite
from mm.weights.location import Location, count_weights
from mm.weights.naming import FileSpec, Settings, Shapes
from mm.weights.quantization import Format
from mm.weights.single_file import SingleFileWeights
from mm.weights.stored import StoredFile, open_stored

_MATCHED = LRUCache[object, SingleFileWeights](16)  # matching a file builds its model's outline


class Surroundings(NamedTuple):
    """What else a config names, beside one encoder."""

    pipeline: str | None
    pipeline_is_stated: bool  # by the user. A preset's own is asked for only as a last resort
    files: tuple[Location, ...]  # each part that is a single file, with the predictor first


class PartConfig(Part):
    published_as: ClassVar[tuple[str, ...]] = ()  # class names, or transformers model types

    @classmethod
    def recognises(cls, published: dict[str, Any]) -> bool:
        return published_name(published) in cls.published_as

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        """Our settings, from the part's own config file."""
        return {}

    def identity(self) -> dict[str, Any]:
        """The settings that make this part a different model when they change."""
        names = names_with(type(self), Resume.FIXED)
        return self.model_dump(mode="json", include=names, exclude_none=True)


class PretrainedConfig(PartConfig):
    from_pretrained: PathOrHubId | None = free(None, "A folder, a single file, a hub id or a run.")
    subfolder: PathOrHubId | None = free(None, "The part's folder within `from_pretrained`.")

    @property
    def location(self) -> Location | None:
        return Location(self.from_pretrained, self.subfolder) if self.from_pretrained else None


class WeightedConfig(PretrainedConfig):
    unused_weights: ClassVar[tuple[str, ...]] = ()  # in published files, and read by no model
    file_spec: ClassVar[FileSpec | None] = None  # if it can be read from a single file
    saved_prefix: ClassVar[str] = ""  # of our names in a folder, where we build part of its model

    dtype: Dtype | None = encoding(None, "The precision that it is held and run in.")

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype or "fp32"]

    @classmethod
    def companions(cls, settings: Settings, around: Surroundings) -> dict[str, Any]:
        """More keys of an encoder's section, which say where the pieces that go with it are."""
        return {}

    def components(self) -> dict[str, "WeightedConfig"]:
        """The further models that load with it, by their folders in a pipeline."""
        return {}

    def check_published(self, key: str, published: dict[str, Any]) -> None:
        """Refuse settings that contradict the weights they would be used with."""
        if not self.recognises(published):
            raise UserError(
                f"{key}.model_id={self.model_id}, but {self.location} holds a "
                f"{published_name(published)}."
            )
        settings = self.model_dump(mode="json")
        for name, value in self.read_published(published).items():
            if settings[name] != value:
                raise UserError(
                    f"{key}.{name}={settings[name]}, but the weights at {self.location} have "
                    f"{value}. Remove the setting, or the preset that makes it."
                )

    def check_diffusers(self) -> None:
        """Refuses an export to diffusers of what it could not load."""

    def fetch(self, key: str) -> list[Path]:
        """The weight files, on this machine and checked against these settings."""
        if self.location is None:
            raise UserError(f"{key}.from_pretrained is missing: {self.model_id} needs weights.")
        published = {} if self.location.is_file else self.location.json("config.json")
        if self.is_single_file:
            self.file_weights()
        else:
            self.check_published(key, published)
        return self.location.weight_files()

    @property
    def is_single_file(self) -> bool:
        """Or its authors' own folder, which has the same names. Nothing is downloaded."""
        if not self.location or self.location.is_file:
            return bool(self.location)
        original = self.file_spec and self.file_spec.original_class
        file = original and self.location.cached_file("config.json")
        return bool(file and published_name(read_json(file)) == original)

    def file_settings(self) -> Settings:
        """What its config.json has, or would have."""
        raise NotImplementedError

    def tensor_shapes(self) -> Shapes:
        raise NotImplementedError

    def file_weights(self) -> SingleFileWeights:
        """Its files' tensors by our names, checked against these settings."""
        if not (self.location and self.file_spec):
            raise UserError(f"{self.model_id} cannot be read from the file {self.location}.")
        files = [open_stored(location.weight_files()) for location in self.weight_locations]
        settings = self.file_settings()
        if (key := (type(self), *files, json.dumps(settings))) not in _MATCHED:
            _MATCHED[key] = self.match_files(files, settings)
        return _MATCHED[key]

    @property
    def weight_locations(self) -> list[Location]:
        """Its own place, and then any other file that holds some of its weights."""
        return [self.location] if self.location else []

    def match_files(self, files: Sequence[StoredFile], settings: Settings) -> SingleFileWeights:
        """`files` are those of `weight_locations`."""
        assert self.file_spec
        return SingleFileWeights(files[0], self.file_spec, settings, self.tensor_shapes())

    def is_cached(self) -> bool:
        """Whether the weights, if it has any, can be read without a download."""
        try:
            places = (replace(location, offline=True) for location in self.weight_locations)
            return all(place.weight_files() for place in places)
        except UserError:
            return False

    def weight_count(self) -> int:
        """From the files' headers if they are on this machine; otherwise a typical figure."""
        if not self.location or not self.is_cached():
            return self.typical_weight_count()
        if self.is_single_file:
            return sum(map(math.prod, self.file_weights().shapes.values()))
        return count_weights(self.location.weight_files(), self.unused_weights)

    def stored_formats(self) -> Mapping[str, Format]:
        """The matrices that its files hold quantised, by parameter name."""
        return self.file_weights().formats() if self.is_single_file and self.is_cached() else {}

    def typical_weight_count(self) -> int:
        return 0

    def weights_digest(self) -> str:
        digests = [location.digest() for location in self.weight_locations]
        return digests[0] if len(digests) == 1 else digest_of(digests or None)


def published_name(published: dict[str, Any]) -> str:
    return str(published.get("_class_name") or published.get("model_type") or "unnamed model")


@working("Loading weights")
def load_frozen(
    kind: Any,
    folder: Path,
    dtype: torch.dtype,
    device: torch.device,
    unused: tuple[str, ...] = (),
    unneeded: tuple[str, ...] = (),
) -> Any:
    """Load a diffusers or transformers model, strictly, and move it to the device.

    Both libraries only warn about a missing weight and then initialise it at random.
    `unused` names the prefixes that the file may hold beyond the model's own weights, and
    `unneeded` those of layers whose output we never read.
    """
    library = kind.__module__.partition(".")[0]
    options = {"dtype" if library == "transformers" else "torch_dtype": dtype}
    try:
        with _quiet(library):
            model, report = kind.from_pretrained(
                folder, use_safetensors=True, output_loading_info=True, **options
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot load the weights in {folder}: {first_line(error)}") from None
    extra = [name for name in report["unexpected_keys"] if not name.startswith(unused)]
    missing = [name for name in report["missing_keys"] if not name.startswith(unneeded)]
    for problem, names in (("lack", missing), ("have unknown tensors:", extra)):
        if names:
            raise UserError(f"The weights in {folder} {problem} {some(sorted(names))}.")
    if dtype != torch.float16:  # in which a sound weight may overflow
        for name, weight in model.named_parameters():
            require_finite(weight.detach(), name, folder)
    return model.to(device).eval().requires_grad_(False)


@contextmanager
def _quiet(library: str) -> Iterator[None]:
    """Our own check replaces the library's load report and its progress bars."""
    logger = logging.getLogger(library)
    switches = __import__(library).utils.logging
    level, bars = logger.level, switches.is_progress_bar_enabled()
    logger.setLevel(logging.ERROR)
    switches.disable_progress_bar()
    try:
        yield
    finally:
        logger.setLevel(level)
        if bars:
            switches.enable_progress_bar()
