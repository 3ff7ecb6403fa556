"""The protocol of all conditioners, built in or plugged in."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic import model_validator
from torch import Generator, Tensor

from mm.conditioning.given import Given, GivenImage
from mm.config.conditions import MEDIA_KINDS, RESERVED_NAMES
from mm.config.keys import fixed, free
from mm.encoders.frozen import Encoders
from mm.nn.features import Latents, Tensors
from mm.weights.part import PartConfig

# Shapes by name. None stands for a length that varies, which only the first dimension may.
StoredShapes = dict[str, tuple[int | None, ...]]
Names = tuple[str, ...]


class NoisedSample(NamedTuple):
    """One sample on its way into the predictor, in training and at each step of sampling.

    Attributes:
        latents: The video's noised latents, [C, T, H, W].
        timesteps: Their timestep: [], or [T] if the frames differ.
        conditions: The tensors that the predictor finds in `inputs.conditions`, without a batch.
        mask: Loss weights that broadcast to the latents, or None for equal weights.
    """

    latents: Tensor
    timesteps: Tensor
    conditions: Tensors
    mask: Tensor | None = None


class Conditioner(PartConfig):
    """Turns what a sample is given into named tensors, and puts those into the sample.

    It has no weights and no state, so it is its own config. Its methods run in this order:

    1. `encode_given` makes the tensors. In training, they are kept beside the clip's latents.
    2. `for_training` or `for_preview` chooses from what was kept.
    3. `apply` changes the noised sample, in training and at each step of sampling.
    4. `finish` changes the sampled latents.

    A kind of condition is a name. `first_frame`, `last_frame`, `extend`, `control`, `mask` and
    `reference` are pixels, which mm reads and frames. Any other name is a column of the manifest,
    a keyword of `generate`, and a name for `mm sample --input`. `conditions.NAME` is the share of
    training samples that get it. A conditioner without kinds is given the clip alone.
    """

    kinds: Names = fixed((), "The kinds of condition that it takes.")
    required: Names = fixed((), "Those of its kinds that no sample can do without.")
    files: Names = free((), "Those of its kinds whose column holds the path of a file.")
    published: Names = fixed((), "Those of its kinds that the published weights follow.")
    needs_adapter: Names = fixed((), "Those of the published kinds that need a LoRA as well.")
    always: bool = fixed(False, "Whether it encodes even a sample that has none of its kinds.")
    reference_videos: bool = fixed(False, "Whether a reference may be a video.")
    shows_pictures: bool = fixed(False, "Whether it returns `pictures` for the text encoders.")
    as_tokens: Names = fixed((), "Its tensors that lengthen the sequence, each [C, T, h, w].")

    @model_validator(mode="after")
    def _check_kinds(self) -> Self:
        for kind in self.columns:
            if not kind.isidentifier() or kind in RESERVED_NAMES or kind.endswith("_path"):
                raise ValueError(
                    f"{self.model_id} cannot call a kind {kind!r}. It must be an identifier that "
                    "does not end in _path, and is no other argument of generate or encode"
                )
        if strangers := sorted({*self.required, *self.files} - set(self.kinds)):
            raise ValueError(f"{self.model_id} names {strangers[0]!r}, which is not in its kinds")
        return self

    @property
    def columns(self) -> Names:
        """Those of its kinds that are not pixels, and so arrive in `Given.row`."""
        return tuple(kind for kind in self.kinds if kind not in MEDIA_KINDS)

    @property
    def needs_image(self) -> bool:
        """Whether sampling is refused without a first frame."""
        return "first_frame" in self.required

    @property
    def takes_image(self) -> bool:
        """Whether sampling accepts a first frame for it, whatever the model was trained with."""
        return self.needs_image

    @property
    def store_key(self) -> object:
        """The JSON value that goes into the names of the feature store's entries."""
        unused = () if self.kinds else Conditioner.model_fields.keys() - {"model_id"}
        return {key: value for key, value in self.identity().items() if key not in unused}

    def shapes(self, latent_shape: Sequence[int]) -> StoredShapes:
        """Return the shapes of what it encodes in training, for latents of shape (C, T, H, W).

        A conditioner whose kinds are all pixels may declare none. `mm plan` then finds them by
        running `encode_given` on the meta device.
        """
        return {}

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        """Return one sample's tensors by name, on any device and without a batch dimension.

        The feature store keeps the result for each combination of kinds that training can draw,
        so in training it must depend on `given` alone. By default it is `encode` of the clip in
        training, and `for_sampling` of the first frame in sampling.
        """
        if given.clip is not None:
            return self.encode(given.clip, encoders)
        if given.image and given.generator and self.takes_image:
            return self.for_sampling(given.image, encoders, given.generator)
        return {}

    def encode(self, clip: Tensor, encoders: Encoders) -> Tensors:
        """Return what to keep beside the latents of a clip, which is [3, T, H, W] in -1..1."""
        return {}

    def for_sampling(self, image: GivenImage, encoders: Encoders, generator: Generator) -> Tensors:
        """Return the conditions for the user's first frame: by default, `encode` of that frame."""
        return self.encode(image.frame, encoders)

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        """Return a training sample's conditions: by default, those of `for_preview`.

        Samples that share a micro-batch must get the same names, so drop a condition as zeros.

        Args:
            stored: The clip's `mean` and what every conditioner encoded.
            clean: The latents that were noised, [C, T, H, W].
            generator: The sample's generator, from which every random draw must come.
        """
        return self.for_preview(stored)

    def for_preview(self, stored: Latents) -> Tensors:
        """Return a preview's conditions, from what was encoded for a training clip.

        By default these are the tensors that `shapes` names. Any that it does not name reach the
        predictor in any case.
        """
        return {name: stored[name] for name in self.shapes(stored["mean"].shape) if name in stored}

    def leading(self, conditions: Tensors) -> Tensor | None:
        """Return latents, [C, frames, H, W], to denoise in front of the video and then drop."""
        return None

    def apply(self, sample: NoisedSample) -> NoisedSample:
        """Return the sample with other latents, timesteps, conditions or loss mask."""
        return sample

    def finish(self, latents: Tensor, conditions: Tensors) -> Tensor:
        """Return the sampled latents, [C, T, H, W], as they are to be decoded."""
        return latents
