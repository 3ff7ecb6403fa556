"""A loaded model's encoders. They load, and come to the device, only for work that is new."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mm import device
from mm.common.files import GIB
from mm.config.schema import TrainConfig
from mm.device import current
from mm.device.cpu import HOST
from mm.device.launch import local_size
from mm.device.memory import free_host_memory
from mm.encoders.frozen import Encoders
from mm.encoders.prompts import Prompt, States, tensor_digest
from mm.loading.source import ModelSource
from mm.nn.features import Latents
from mm.sampling.adapters import Lora
from mm.sampling.fitting import Fitter
from mm.sampling.stage_loras import TextLoras, adapts_text

T = TypeVar("T")
# Two caches of this share of the host stay within the tenth that every plan leaves free.
_SHARE = 1 / 32
_MOST_BYTES = 2 * GIB


class Encoded:
    """What encoders gave lately, on the host. Keys name the encoder, so models may share this."""

    def __init__(self, train: TrainConfig) -> None:
        free = free_host_memory() / local_size()
        if train.memory_gb and not current().accelerator:
            free = min(free, train.memory_gb * GIB)
        size = min(_SHARE * free, _MOST_BYTES)
        self.texts = LRUCache[Hashable, States](size, _bytes)
        self.media = LRUCache[Hashable, Any](size, _bytes)


class SamplingEncoders:
    """`loras` are merged into the text encoders."""

    def __init__(
        self,
        source: ModelSource,
        precision: torch.dtype,
        loras: Sequence[Lora],
        fitter: Fitter,
        encoded: Encoded,
        unload_predictor: Callable[[], None],
    ) -> None:
        self._source = source
        self._spec = spec = source.config.spec
        self._precision = precision
        self._loras = list(filter(adapts_text, loras))
        self._fitter = fitter
        self._encoded = encoded
        self._unload_predictor = unload_predictor
        self._text_keys = {key for key in spec.parts if key.startswith("text_encoder")}
        settings = tuple(part.model_dump_json() for part in spec.text_encoders)
        self._text_identity = (settings, precision, TextLoras(self._loras).key)
        self._text: Encoders | None = None
        self._video: Encoders | None = None

    def has_states(self, prompt: Prompt) -> bool:
        return self._key(prompt) in self._encoded.texts

    def states(self, prompts: Sequence[Prompt]) -> list[States]:
        """On the host, and only to be read. The encoders come to the device once at most."""
        texts = self._encoded.texts
        found = {p.key: texts[self._key(p)] for p in prompts if self.has_states(p)}
        if lacking := {prompt.key: prompt for prompt in prompts if prompt.key not in found}:
            with self._text_on_device() as encoders:
                found |= {key: self._encode(prompt, encoders) for key, prompt in lacking.items()}
        return [found[prompt.key] for prompt in prompts]

    def encode_ahead(self, prompts: Sequence[Prompt]) -> None:
        """As many of the first ones as are sure to be still there when their turn comes."""
        texts = self._encoded.texts
        room = texts.maxsize / 2
        with self._text_on_device() as encoders:
            for prompt in {prompt.key: prompt for prompt in prompts}.values():
                room -= _bytes(texts.get(self._key(prompt)) or self._encode(prompt, encoders))
                if room <= 0:
                    break

    @contextmanager
    def video_on_device(self) -> Iterator[Encoders]:
        """The autoencoders and the image encoder."""
        if not self._video:
            spec = self._spec
            self._source.check_parts(spec.parts.keys() - self._text_keys)
            parts = (spec.ae, spec.image_encoder, spec.audio_ae)
            identity = tuple(part and part.model_dump_json() for part in parts)
            built = spec.build_encoders(self._precision, video=True, text=False)
            self._video = _Remembering(built, identity, self._encoded.media)
        with self._on_device(self._video):
            yield self._video

    def offload(self) -> None:
        for encoders in filter(None, (self._text, self._video)):
            encoders.offload()

    def unload_text(self) -> None:
        if self._text:
            self._text = None
            device.free_unused()

    def unload(self) -> None:
        self._text = self._video = None

    def _key(self, prompt: Prompt) -> Hashable:
        return self._text_identity, prompt.key

    def _encode(self, prompt: Prompt, encoders: Encoders) -> States:
        return _keep(self._encoded.texts, self._key(prompt), prompt.encode(encoders))

    @contextmanager
    def _text_on_device(self) -> Iterator[Encoders]:
        if not self._text:
            if self._fitter.takes_turns:
                self._unload_predictor()
            self._source.check_parts(self._text_keys)
            streams = self._fitter.settings.stream_text_encoders
            spec = replace(self._spec, stream_text_encoders=streams)
            built = spec.build_encoders(self._precision, video=False, text=True)
            for lora in self._loras:
                lora.merge_into_text(built.text)
            self._text = built
        with self._on_device(self._text):
            yield self._text

    @contextmanager
    def _on_device(self, encoders: Encoders) -> Iterator[None]:
        """They are built on the device, so they leave it only after their first work."""
        try:
            with encoders.on_device():
                yield
        finally:
            if self._fitter.settings.offload and not encoders.offloaded:
                encoders.offload()


class _Remembering(Encoders):
    """Encodes a picture, a clip or a sound once, however many videos it is given to."""

    def __init__(self, built: Encoders, identity: Hashable, kept: LRUCache[Hashable, Any]) -> None:
        super().__init__(built.ae, [], built.image, built.audio)
        self._identity = identity
        self._kept = kept

    def encode_clip(self, clip: Tensor) -> Latents:
        encode = super().encode_clip
        return Latents(self._recall(("clip", tensor_digest(clip)), lambda: dict(encode(clip))))

    def encode_audio(self, samples: Tensor, shape: tuple[int, ...]) -> Tensor:
        key = ("audio", tensor_digest(samples), tuple(shape))
        return self._recall(key, partial(super().encode_audio, samples, shape))

    def _recall(self, key: Hashable, encode: Callable[[], T]) -> T:
        key = (self._identity, key)
        found = self._kept[key] if key in self._kept else _keep(self._kept, key, encode())
        return _copied_to(current().torch_device, found)


def _keep(kept: LRUCache[Hashable, Any], key: Hashable, tensors: T) -> T:
    tensors = _copied_to(HOST, tensors)
    with suppress(ValueError):  # larger than the whole cache
        kept[key] = tensors
    return tensors


def _copied_to(place: torch.device, tensors: T) -> T:
    copies: T = tree_map_only(Tensor, lambda tensor: tensor.to(place, copy=True), tensors)
    return copies


def _bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(tensors))
