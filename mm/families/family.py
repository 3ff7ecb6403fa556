"""A family's default parts and clip, and the conventions of its diffusers pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mm.config.values import Shape


@dataclass(frozen=True)
class Family:
    """What a config gets where neither the user, a preset nor the weights say otherwise.

    Attributes:
        shape: The usual clip's frames, height and width, in pixels.
        fps: Its frame rate.
        guidance: The guidance scale for sampling.
        text_encoders: Each text encoder's keys, with its `model_id`.
        diffusion: The objective's keys, with its `model_id`.
        ae: The autoencoder's `model_id`.
        pipelines: diffusers' pipeline class for each task, `t2v` and `i2v`. Without any, a run
            exports only as a LoRA.
        steps: The number of sampling steps.
        component: The predictor's folder in a pipeline.
        other_components: More folders of the pipeline, which an export copies.
        audio_ae: The `model_id` of the autoencoder for sound, if the family has sound.
        image_encoder: The image encoder's `model_id`, for a config that has an `image_width`.
        stills_only: It is an image model.
        frames_first: Its pipeline draws noise as [T, C, H, W].
        samples_video_latents: Its video-to-video pipeline draws from the video's posterior, where
            others take the mean.
    """

    shape: Shape
    fps: float
    guidance: float
    text_encoders: Sequence[Mapping[str, Any]]
    diffusion: Mapping[str, Any]
    ae: str
    pipelines: Mapping[str, str] = field(default_factory=dict)
    steps: int = 50
    component: str = "transformer"
    other_components: tuple[str, ...] = ()
    audio_ae: str = ""
    image_encoder: str = "clip_vision"
    stills_only: bool = False
    frames_first: bool = False
    samples_video_latents: bool = False
