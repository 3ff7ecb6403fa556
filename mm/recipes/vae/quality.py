"""PSNR and SSIM of clips [B, 3, T, H, W] in -1..1, one value a clip."""

import torch
import torch.nn.functional as F
from torch import Tensor

_RANGE = 2.0


def psnr(clips: Tensor, originals: Tensor) -> Tensor:
    error = (clips.clamp(-1, 1) - originals).square().flatten(1).mean(1)
    return 10 * torch.log10(_RANGE**2 / error.clamp(min=1e-10))


def ssim(clips: Tensor, originals: Tensor) -> Tensor:
    """With the usual Gaussian window of 11 pixels, for each frame and channel."""
    size = min(11, *clips.shape[-2:])
    bell = torch.exp(-((torch.arange(size, device=clips.device) - (size - 1) / 2) ** 2) / 4.5)
    bell = bell / bell.sum()

    def local(planes: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(planes, bell.view(1, 1, -1, 1)), bell.view(1, 1, 1, -1))

    x, y = ((c.clamp(-1, 1) + 1).flatten(0, 2)[:, None] / _RANGE for c in (clips, originals))
    mean_x, mean_y = local(x), local(y)
    product = mean_x * mean_y
    squares = mean_x**2 + mean_y**2
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (local(x * y) - product) + 0.03**2) / (
        local(x * x + y * y) - squares + 0.03**2
    )
    return (brightness * structure).reshape(len(clips), -1).mean(1)
