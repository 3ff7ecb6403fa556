"""A model's conditioners together: what a sample draws, what is stored, and what goes in."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from torch import Generator, Tensor

from mm.conditioning.base import Conditioner, NoisedSample
from mm.conditioning.given import PICTURES, Given, MediaConditioner
from mm.config.conditions import FILE_KINDS, FRAME_KINDS, ConditionsConfig, Kinds
from mm.encoders.frozen import Encoders
from mm.nn.features import AUDIO, Latents, Tensors


class Conditioning:
    def __init__(
        self, conditioners: Sequence[Conditioner], condition_probs: ConditionsConfig
    ) -> None:
        self.conditioners, self.condition_probs = conditioners, condition_probs
        self.media = [one for one in conditioners if isinstance(one, MediaConditioner)]
        self.plugins = [one for one in conditioners if not isinstance(one, MediaConditioner)]
        self.kinds = Kinds(kind for one in self.media for kind in one.kinds)
        self.reference_videos = any(one.reference_videos for one in self.media)
        self.required = Kinds(kind for one in self.media for kind in one.required)

    @cached_property
    def followed(self) -> Kinds:
        """The kinds that the weights have learned, from their authors or in this run."""
        published = {kind for one in self.media for kind in one.published}
        return self.kinds & (published | self.condition_probs.kinds)

    @cached_property
    def in_use(self) -> list[MediaConditioner]:
        """Those that give any training sample a tensor."""
        drawn = self.condition_probs.kinds | self.required
        return [one for one in self.media if one.always or drawn & set(one.kinds)]

    @cached_property
    def shown(self) -> Kinds:
        """The kinds that the text encoders see in training."""
        kinds = (kind for one in self.media if one.shows_pictures for kind in one.kinds)
        return Kinds(kinds) & (self.condition_probs.kinds | self.required)

    def draw(self, seed: int, frames: int, files: Collection[str] = ()) -> Kinds:
        """What one sample is given. `files` are the kinds that its row names."""
        return self._possible(self.condition_probs.draw(seed), frames, files)

    def choices(self, frames: int, files: Collection[str] = FILE_KINDS) -> set[Kinds]:
        """All that `draw` can give a clip."""
        return {self._possible(kinds, frames, files) for kinds in self._outcomes}

    @cached_property
    def _outcomes(self) -> set[Kinds]:
        return self.condition_probs.outcomes()

    def _possible(self, kinds: Kinds, frames: int, files: Collection[str]) -> Kinds:
        """A still that was given its own frame would have nothing left to learn."""
        return kinds & {*files, *FRAME_KINDS * (frames > 1)} | self.required

    def encode(self, given: Given, choices: Iterable[Kinds], encoders: Encoders) -> Tensors:
        """For all of the choices at once, under names that `select` understands."""
        choices, tensors = list(choices), dict[str, Tensor]()
        for one in self.media:
            for kinds in sorted({choice & set(one.kinds) for choice in choices}, key=sorted):
                if kinds or one.always:
                    encoded = one.encode_given(given.only(kinds), encoders)
                    tensors |= {_prefix(one, kinds) + name: t for name, t in encoded.items()}
        return tensors

    def select(self, stored: Tensors, kinds: Kinds) -> Latents:
        """Without the tensors of the other choices."""
        chosen = Latents({name: tensor for name, tensor in stored.items() if ":" not in name})
        for prefix in filter(None, (_prefix(one, kinds & set(one.kinds)) for one in self.media)):
            named = (item for item in stored.items() if item[0].startswith(prefix))
            chosen.update((name.removeprefix(prefix), tensor) for name, tensor in named)
        return chosen

    def encode_one(self, given: Given, encoders: Encoders) -> Tensors:
        return self.select(self.encode(given, [given.kinds], encoders), given.kinds)

    def store_key(self) -> list[object]:
        """What decides the tensors beside a clip's latents."""
        keys: list[object] = []
        for one in self.in_use:
            own = sorted({tuple(sorted(kinds & set(one.kinds))) for kinds in self.choices(2)})
            plain = own == [tuple(sorted(one.required))]
            keys.append(one.store_key if plain else [one.identity(), own])
        if self.condition_probs.extend:
            keys.append(self.condition_probs.extend_frames)
        return keys + [one.store_key for one in self.plugins if one.shapes((1, 1, 1, 1))]

    def selected(self, stored: Latents) -> dict[str, Tensor]:
        """What `select` left of the media conditioners' tensors, for the predictor."""
        others = {name for one in self.plugins for name in one.shapes(stored["mean"].shape)}
        others |= {"mean", "logvar", AUDIO, PICTURES}
        return {name: tensor for name, tensor in stored.items() if name not in others}

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        conditions = self.selected(stored)
        for one in self.conditioners:
            conditions |= one.for_training(stored, clean, generator)
        return conditions

    def for_preview(self, stored: Latents) -> Tensors:
        conditions = self.selected(stored)
        for one in self.conditioners:
            conditions |= one.for_preview(stored)
        return conditions

    def leading(self, conditions: Tensors) -> list[Tensor]:
        frames = (one.leading(conditions) for one in self.media)
        return [latents for latents in frames if latents is not None]

    def token_shapes(self, shapes: Mapping[str, Sequence[int]]) -> list[Sequence[int]]:
        """The frames, rows and columns of those conditions that lengthen the sequence."""
        return [shapes[n][1:] for one in self.media for n in one.as_tokens if n in shapes]

    def apply(self, sample: NoisedSample) -> NoisedSample:
        for one in self.conditioners:
            sample = one.apply(sample)
        return sample

    def finish(self, latents: Tensor, conditions: Tensors) -> Tensor:
        for one in self.conditioners:
            latents = one.finish(latents, conditions)
        return latents


def _prefix(conditioner: MediaConditioner, kinds: Kinds) -> str:
    return "" if kinds == set(conditioner.required) else f"{'+'.join(sorted(kinds))}:"
