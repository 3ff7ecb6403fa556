"""What every diffusion objective offers. An objective has no state, so it is its own config."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Discriminator, Field, Tag, model_validator
from torch import Tensor

from mm.common.errors import UserError
from mm.config.values import Amount, Share, Size
from mm.nn.features import AUDIO, Tensors
from mm.nn.predictor import Perturbation
from mm.weights.part import PretrainedConfig

SCHEDULER_CONFIG = "scheduler_config.json"
Span = tuple[float, float]  # of noise levels, where 0 is clean and 1 is pure noise
Guidance = float | tuple[float, float]  # or one for each expert, high noise first
_GuidanceKey = Annotated[
    Annotated[Amount, Tag("<one>")] | Annotated[tuple[Amount, Amount], Tag("<two>")],
    Discriminator(lambda value: "<two>" if isinstance(value, list | tuple) else "<one>"),
]


class Noised(NamedTuple):
    """One sample's noised latents, and what the predictor should make of them."""

    latents: Tensor
    target: Tensor
    timestep: float  # on the predictor's scale
    weight: float = 1.0  # of its loss


class Sampler(NamedTuple):
    timesteps: Tensor
    step: Callable[[Tensor, int, Tensor], Tensor]  # prediction, index, latents -> latents
    noise_scale: float = 1.0
    as_input: Callable[[Tensor, int], Tensor] = lambda latents, index: latents
    # For video-to-video: clean latents, noise and the first step's index -> that step's latents.
    start_at: Callable[[Tensor, Tensor, int], Tensor] | None = None


class StreamObjective(NamedTuple):
    """How a stream beside the video, such as its sound, is noised and sampled."""

    noise: Callable[[Tensor, torch.Generator, float], Noised]  # last comes the video's timestep
    start_sampling: Callable[[int, int, torch.Generator], Sampler]


class Step(NamedTuple):
    """One step of sampling, for guidance that needs more than the two prompts."""

    latents: Tensors  # by name, each with a batch of one
    timesteps: Tensors
    guidance: float
    predict: Callable[[Perturbation], Tensors]  # one more pass, for the prompt alone


class Objective(PretrainedConfig, ABC):
    ignored_on_resume: ClassVar[frozenset[str]] = PretrainedConfig.ignored_on_resume | {
        "sample_steps",
        "sample_guidance",
        "sample_negative_prompt",
        "sampler",
        "decode_timestep",
        "decode_noise_scale",
    }

    num_train_timesteps: Size = 1000
    noise_range: tuple[Share, Share] = (0.0, 1.0)
    condition_frames: list[Share] | None = None  # item k: the chance of k clean latent frames
    audio_weight: Amount | None = None  # of the sound's loss; 1 when left out
    # The guidance that the weights have built in, and that training keeps. 1 is the plain loss.
    distilled_guidance: Annotated[Amount, Field(ge=1, le=100)] | None = None
    # For a model whose family's sampling defaults do not suit it.
    sample_steps: Size | None = None
    sample_guidance: _GuidanceKey | None = None
    sample_negative_prompt: str = ""
    # For a decoder that also denoises. The others ignore them.
    decode_timestep: Share = 0.0
    decode_noise_scale: Share = 0.0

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
        return (self.distilled_guidance or 1) > 1

    def within(self, span: Span) -> Span:
        return max(span[0], self.noise_range[0]), min(span[1], self.noise_range[1])

    def guidance_at(self, guidance: float, timestep: float, steps: int) -> float:
        return guidance

    @property
    def needs_negative_prompt(self) -> bool:
        """Even where the guidance is 1."""
        return False

    def guide(self, predictions: Tensors, step: Step) -> Tensors:
        """From one prediction for each prompt, the negative one second, to the one to follow."""
        return {
            name: own[1:] + step.guidance * (own[:1] - own[1:]) if len(own) == 2 else own
            for name, own in predictions.items()
        }

    def stream_weight(self, name: str) -> float:
        """The factor on that stream's loss."""
        return self.audio_weight if name == AUDIO and self.audio_weight is not None else 1.0

    def for_stream(self, name: str) -> StreamObjective:
        return StreamObjective(self.noise_audio, self.start_audio_sampling)

    def noise_audio(self, clean: Tensor, generator: torch.Generator, timestep: float) -> Noised:
        """The sound of a sample whose video is at that timestep."""
        raise UserError(f"diffusion.model_id={self.model_id} cannot train sound.")

    def start_audio_sampling(self, steps: int, tokens: int, generator: torch.Generator) -> Sampler:
        return self.start_sampling(steps, tokens, generator)

    @abstractmethod
    def noise(
        self, clean: Tensor, generator: torch.Generator, span: Span = (0, 1), patch: int = 1
    ) -> Noised:
        """Draw a timestep within the span, and noise, for fp32 latents [C, T, H, W].

        `patch` latents make a token.
        """

    @abstractmethod
    def scheduler(self) -> Any:
        """A fresh diffusers scheduler that undoes this objective's noise."""

    def schedulers(self) -> dict[str, Any]:
        """By their names in an exported pipeline."""
        return {"scheduler": self.scheduler()}

    @abstractmethod
    def start_sampling(self, steps: int, tokens: int, generator: torch.Generator) -> Sampler: ...

    def published_scheduler(self) -> dict[str, Any] | None:
        published = self.location.json(SCHEDULER_CONFIG) if self.location else None
        return published if published and self.recognises(published) else None
