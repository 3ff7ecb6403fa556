"""The perceptual and adversarial terms. Each gives one value a sample, from that sample alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.device import current
from mm.encoders.autoencoders.trainable import as_frames
from mm.encoders.vision import VisionModel
from mm.loading.recipe_sections import LPIPS_VGG
from mm.nn.model import Model
from mm.recipes.vae.lpips import Lpips


class PatchGan(Model):
    """Judges patches of each frame. Its norms are per frame: a batch norm would see the layout."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        widths = [width * min(2**level, 8) for level in range(layers + 1)]
        stack: list[nn.Module] = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        for level in range(1, layers + 1):
            size, stride = (4, 2) if level < layers else (3, 1)
            conv = nn.Conv2d(widths[level - 1], widths[level], size, stride, 1)
            stack += [conv, nn.GroupNorm(1, widths[level]), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*stack, nn.Conv2d(widths[-1], 1, 3, 1, 1))

    def forward(self, clips: Tensor) -> Tensor:
        """[B, patches], higher for what looks real."""
        return self.layers(as_frames(clips)).float().reshape(len(clips), -1)


def hinge(real: Tensor, fake: Tensor) -> Tensor:
    """From the discriminator's scores."""
    return (F.relu(1 - real).mean(1) + F.relu(1 + fake).mean(1)) / 2


def adaptive_weights(output: Tensor, fit: Tensor, gan: Tensor, last_weight: Tensor) -> Tensor:
    """For each sample, the factor that gives both gradients one norm at the decoder's last layer.

    `fit` and `gan` are the reconstruction and adversarial terms' gradients at `output`.
    """

    def norm(gradient: Tensor, sample: int) -> Tensor:
        masked = torch.zeros_like(gradient)
        masked[sample] = gradient[sample]
        return torch.autograd.grad(output, last_weight, masked, retain_graph=True)[0].norm()

    ratios = [norm(fit, sample) / (norm(gan, sample) + 1e-4) for sample in range(len(output))]
    return torch.stack(ratios).clamp(max=1e4)


class Perceptual(nn.Module):
    """LPIPS; or the distance between a vision model's features, each scaled to unit length."""

    def __init__(self, name: str, lpips_vgg: str = LPIPS_VGG) -> None:
        super().__init__()
        self.is_lpips = name.lower() == "lpips"
        self.model: Any = Lpips(lpips_vgg) if self.is_lpips else VisionModel(name, "vae.perceptual")
        self.to(current().torch_device).eval().requires_grad_(False)

    def _features(self, frames: Tensor) -> list[Tensor]:
        pixels = self.model.normalise((frames + 1) / 2)
        model = self.model.model
        if hasattr(model.config, "patch_size"):  # a transformer has positions for one size
            pixels = F.interpolate(pixels, model.config.image_size, mode="bilinear")
        states = model(pixel_values=pixels, output_hidden_states=True).hidden_states
        return [F.normalize(s.float().flatten(2) if s.ndim == 4 else s.float().mT) for s in states]

    def forward(self, clips: Tensor, originals: Tensor) -> Tensor:
        frames, wanted = as_frames(clips), as_frames(originals)
        if self.is_lpips:
            distance = self.model(frames, wanted).float()
        else:
            pairs = zip(self._features(frames), self._features(wanted), strict=True)
            distance = torch.stack([(a - b).square().sum(1).mean(1) for a, b in pairs]).mean(0)
        return distance.reshape(len(clips), -1).mean(1)
