"""What every diffusion objective offers. An objective has no state, so it is its own config."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import Discriminator, Field, Tag, model_validator
from torch import Tensor

from mm.common.errors import UserError
from mm.config.keys import fixed, free, tunable
from mm.config.values import Amount, Share, Size
from mm.nn.features import AUDIO, Tensors
from mm.nn.states import Perturbation
from mm.objectives.preset_schedulers import PRESET_SCHEDULERS
from mm.weights.hub import OutOfReach
from mm.weights.part import PretrainedConfig

SCHEDULER_CONFIG = "scheduler_config.json"
Span = tuple[float, float]  # of noise levels, where 0 is clean and 1 is pure noise
Guidance = float | tuple[float, float]  # a pair is for high noise, and then for low
_GuidanceKey = Annotated[
    Annotated[Amount, Tag("<one>")] | Annotated[tuple[Amount, Amount], Tag("<two>")],
    Discriminator(lambda value: "<two>" if isinstance(value, list | tuple) else "<one>"),
]


class Noised(NamedTuple):
    """One sample's noised latents, and what the predictor should make of them.

    Attributes:
        latents: The predictor's input, shaped like the clean latents: [C, T, H, W] for a video.
        target: What its prediction is compared with, in the same shape.
        timestep: The noise level on the predictor's scale, from 0 to `num_train_timesteps`.
        weight: The factor on this sample's loss.
    """

    latents: Tensor
    target: Tensor
    timestep: float
    weight: float = 1.0


class Sampler(NamedTuple):
    """The steps that denoise one stream of one sample. It may keep a solver's state.

    Its latents and predictions have a batch of one: [1, C, T, H, W] for a video.

    Attributes:
        timesteps: What the predictor is told at each step, [steps], in fp32 on the device.
        step: Takes the guided prediction, the step's index and the latents, and returns the next
            latents.
        noise_scale: The factor on the standard normal noise that sampling starts from.
        as_input: Takes the latents and the step's index, and returns what the predictor gets.
        start_at: For video-to-video. Takes clean latents, noise and the first step's index, and
            returns that step's latents. Without it, sampling cannot start from a video.
    """

    timesteps: Tensor
    step: Callable[[Tensor, int, Tensor], Tensor]
    noise_scale: float = 1.0
    as_input: Callable[[Tensor, int], Tensor] = lambda latents, index: latents
    start_at: Callable[[Tensor, Tensor, int], Tensor] | None = None


class StreamObjective(NamedTuple):
    """How a stream beside the video, such as its sound, is noised and sampled.

    Attributes:
        noise: Takes the stream's clean latents, the sample's generator and the video's timestep.
        start_sampling: Like `Objective.start_sampling`, and with as many steps.
    """

    noise: Callable[[Tensor, torch.Generator, float], Noised]
    start_sampling: Callable[[int, int, torch.Generator], Sampler]


class Step(NamedTuple):
    """One sample's step, as `Objective.guide` sees it.

    Attributes:
        latents: By stream, each with a batch of one.
        timesteps: By stream, each a scalar.
        guidance: The scale of classifier-free guidance, where 1 is none.
        predict: Runs one more pass for the prompt alone, with that perturbation.
    """

    latents: Tensors
    timesteps: Tensors
    guidance: float
    predict: Callable[[Perturbation], Tensors]


class Objective(PretrainedConfig, ABC):
    """How noise is added in training, and removed in sampling. Its fields are `diffusion.*`.

    A subclass supplies `noise`, `start_sampling` and `scheduler`. It has no state: all randomness
    comes from the sample's generator and is drawn on the host, so that no layout or device shows
    in the result.
    """

    num_train_timesteps: Size = fixed(1000, "The timestep of pure noise.")
    noise_range: tuple[Share, Share] = fixed(
        (0.0, 1.0), "The noise levels to train on, where 0 is clean and 1 is pure noise."
    )
    stratified: bool = tunable(
        False, "Spread the timesteps of successive samples evenly over their distribution."
    )
    condition_frames: list[Share] | None = fixed(
        None, "Item k is the probability that a sample's first k latent frames are given clean."
    )
    audio_weight: Amount | None = fixed(None, "The weight of the sound's loss; 1 when left out.")
    distilled_guidance: Annotated[Amount, Field(ge=1, le=100)] | None = fixed(
        None, "The guidance built into the weights, which training keeps. 1 is the plain loss."
    )
    sample_steps: Size | None = free(None, "The default steps, in place of the family's.")
    sample_guidance: _GuidanceKey | None = free(
        None, "The default guidance, in place of the family's; or a pair for high and low noise."
    )
    sample_negative_prompt: str = free("", "The default negative prompt.")
    decode_timestep: Share = free(0.0, "The timestep for a decoder that also denoises.")
    decode_noise_scale: Share = free(0.0, "The share of noise that such a decoder is given.")

    @model_validator(mode="after")
    def _ranges(self) -> Self:
        if self.noise_range[0] >= self.noise_range[1]:
            raise ValueError("diffusion.noise_range must go from a lower level to a higher one")
        if self.condition_frames is not None and abs(sum(self.condition_frames) - 1) > 1e-6:
            raise ValueError("diffusion.condition_frames are probabilities, and must add up to 1")
        return self

    @classmethod
    def read_pipeline(cls, read: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """The settings that follow from the pipeline's other files."""
        return {}

    @property
    def keeps_guidance(self) -> bool:
        """Whether training keeps a guidance that was distilled into the weights."""
        return (self.distilled_guidance or 1) > 1

    @property
    def default_steps(self) -> int | None:
        """None leaves them to the family."""
        return self.sample_steps

    def expert_timestep(self, timestep: float) -> float:
        """A timestep of the expert that samples at this one."""
        return timestep

    def within(self, span: Span) -> Span:
        """The part of the span that lies in `noise_range`."""
        return max(span[0], self.noise_range[0]), min(span[1], self.noise_range[1])

    def for_stage(self, length: float, area: float) -> Self:
        """The objective for a clip that has these shares of its final latent frames and area.

        Fewer tokens hide a picture at less noise. By SD3's rule (arXiv 2403.03206), the ratio of
        noise to signal that hides as much goes with the square root of their number.
        """
        return self

    def guidance_at(self, guidance: float, timestep: float, steps: int) -> float:
        """The scale at this timestep, for guidance that varies over the `steps`."""
        return guidance

    @property
    def needs_negative_prompt(self) -> bool:
        """Whether `guide` needs the negative prompt even where the guidance is 1."""
        return False

    @property
    def perturbed_passes(self) -> int:
        """The most passes that `guide` asks for with `Step.predict`, for the memory plan."""
        return 0

    def guide(self, predictions: Tensors, step: Step) -> Tensors:
        """Returns the prediction that each stream's sampler follows, [1, ...].

        `predictions` are one sample's by stream: [2, ...] for the prompt and then the negative
        prompt, or [1, ...] if there is no guidance.
        """
        return {
            name: rows[1:] + step.guidance * (rows[:1] - rows[1:]) if len(rows) == 2 else rows
            for name, rows in predictions.items()
        }

    def stream_weight(self, name: str) -> float:
        """The factor on that stream's loss."""
        return self.audio_weight if name == AUDIO and self.audio_weight is not None else 1.0

    def for_stream(self, name: str) -> StreamObjective:
        """How a stream other than the video follows it. By default, it can only be sampled."""

        def refuse(clean: Tensor, generator: torch.Generator, timestep: float) -> Noised:
            what = "sound" if name == AUDIO else f"the stream {name}"
            raise UserError(f"diffusion.model_id={self.model_id} cannot train {what}.")

        return StreamObjective(refuse, self.start_sampling)

    @abstractmethod
    def noise(
        self, clean: Tensor, generator: torch.Generator, span: Span = (0, 1), patch: int = 1
    ) -> Noised:
        """Draws a timestep and noise for one sample's video.

        Args:
            clean: Its latents in fp32, [C, T, H, W], on the device.
            generator: The sample's own, on the host.
            span: The noise levels to draw from. `within` narrows it to `noise_range`.
            patch: How many latents make one token.
        """

    @abstractmethod
    def scheduler(self) -> Any:
        """A fresh diffusers scheduler that undoes this objective's noise. Exports save it."""

    def schedulers(self) -> dict[str, Any]:
        """Every scheduler, by its name in an exported pipeline."""
        return {"scheduler": self.scheduler()}

    @abstractmethod
    def start_sampling(self, steps: int, tokens: int, generator: torch.Generator) -> Sampler:
        """Returns a fresh sampler for one sample's video.

        Args:
            steps: How many steps the user asked for.
            tokens: The length of the sample's sequence, for a schedule that depends on it.
            generator: The sample's own, for a sampler that adds noise.
        """

    def published_scheduler(self) -> dict[str, Any] | None:
        """The config of the pipeline's scheduler, if that is one of this objective's."""
        if not self.location:
            return None
        try:
            published = self.location.json(SCHEDULER_CONFIG)
        except OutOfReach:
            if self.location.root not in PRESET_SCHEDULERS:
                raise
            published = PRESET_SCHEDULERS[self.location.root]
        return published if self.recognises(published) else None
