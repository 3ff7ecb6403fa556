"""The sections that only one recipe reads."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mm.config.keys import fixed, tunable
from mm.config.values import (
    Amount,
    Number,
    PathOrHubId,
    Positive,
    Rate,
    Section,
    Shift,
    UpTo64,
    UpTo1000,
)

LPIPS_VGG = "timm/vgg16.tv_in1k"  # torchvision's weights, as safetensors


class VaeConfig(Section):
    """`model_id` and `architecture` start from those of `from_pretrained`."""

    model_id: Literal["wan_vae", "kl_vae"] | None = fixed(
        None, "Left out, the source's, or `wan_vae`."
    )
    architecture: dict[str, Any] = fixed({}, "Arguments of diffusers' class, such as `z_dim`.")
    from_pretrained: PathOrHubId | None = tunable(None, "A VAE to start from, where shapes agree.")
    kl_weight: Amount = tunable(1e-6, "Weighs the KL term: its sum, divided by the pixel values.")
    perceptual: PathOrHubId | None = tunable(None, "`lpips`, or a transformers vision model.")
    lpips_vgg: PathOrHubId = tunable(LPIPS_VGG, "VGG-16 as safetensors: a hub id or a folder.")
    perceptual_weight: Amount = tunable(1.0, "The weight of the perceptual loss.")
    gan_start: Positive | None = tunable(None, "The step at which a hinge PatchGAN joins.")
    gan_weight: Amount = tunable(0.5, "The weight of the GAN's loss, times the adaptive weight.")
    gan_lr: Rate | None = tunable(None, "The GAN's learning rate. Left out, `train.lr`.")
    gan_width: Annotated[int, Field(gt=0, le=1024), Number] = fixed(64, "The GAN's width.")
    gan_layers: Annotated[int, Field(gt=0, le=8), Number] = fixed(3, "The GAN's depth.")


class DistillConfig(Section):
    method: Literal["consistency", "dmd2"] = fixed("consistency", "How the student learns.")
    teacher: PathOrHubId | None = tunable(None, "A run or pipeline. Left out, `from_pretrained`.")
    teacher_ema: bool = fixed(False, "Use that run's averaged weights.")
    teacher_steps: UpTo1000 | None = tunable(None, "The teacher's steps. Left out, its default.")
    guidance: Amount | None = tunable(None, "The teacher's guidance, which the student builds in.")
    steps: UpTo64 = fixed(4, "The student's steps.")
    critic_steps: Annotated[int, Field(gt=0, le=100), Number] | None = tunable(
        None, "The critic's updates for each of the student's. Left out, 5."
    )
    critic_lr: Rate | None = tunable(None, "The critic's learning rate. Left out, `train.lr`.")
    critic_shift: Shift | None = tunable(None, "The critic's shift. Left out, `diffusion.shift`.")


class DpoConfig(Section):
    beta: Rate = tunable(500.0, "A higher value keeps the model closer to its reference.")
