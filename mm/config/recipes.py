"""The sections that only one recipe reads."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mm.config.values import Amount, Number, PathOrHubId, Positive, Rate, Section, Shift

LPIPS_VGG = "timm/vgg16.tv_in1k"  # torchvision's weights, as safetensors


class VaeConfig(Section):
    """`model_id` and `architecture` start from those of `from_pretrained`."""

    model_id: Literal["wan_vae", "kl_vae"] | None = None
    architecture: dict[str, Any] = Field(default_factory=dict)  # diffusers' arguments
    from_pretrained: PathOrHubId | None = None
    kl_weight: Amount = 1e-6
    perceptual: PathOrHubId | None = None  # "lpips", or a transformers vision model
    lpips_vgg: PathOrHubId = LPIPS_VGG
    perceptual_weight: Amount = 1.0
    gan_start: Positive | None = None  # the discriminator's first step
    gan_weight: Amount = 0.5
    gan_lr: Rate | None = None
    gan_width: Annotated[int, Field(gt=0, le=1024), Number] = 64
    gan_layers: Annotated[int, Field(gt=0, le=8), Number] = 3


class DistillConfig(Section):
    method: Literal["consistency", "dmd2"] = "consistency"
    teacher: PathOrHubId | None = None  # `from_pretrained` when left out
    teacher_ema: bool = False
    teacher_steps: Annotated[int, Field(gt=0, le=1000), Number] | None = None
    guidance: Amount | None = None  # the teacher's, which the student then has built in
    steps: Annotated[int, Field(gt=0, le=64), Number] = 4
    critic_steps: Annotated[int, Field(gt=0, le=100), Number] | None = None  # for each student step
    critic_lr: Rate | None = None  # `train.lr` when left out
    critic_shift: Shift | None = None  # of the levels that it judges at; else `diffusion.shift`


class DpoConfig(Section):
    beta: Rate = 500.0  # higher keeps the model closer to its reference
