"""LPIPS (Zhang and others, 2018), version 0.1 on VGG-16.

The lpips package supplies the linear heads, and is not imported: it needs a torchvision that was
built for this very torch, and it would download VGG-16 as a pickle.
"""

from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.weights.location import Location, open_safetensors

SMALLEST_SIDE = 16  # pixels, since the last stage comes after four poolings
_STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
# ImageNet's mean and deviation, for pixels in -1..1.
_MEAN = (-0.030, -0.088, -0.188)
_STD = (0.458, 0.448, 0.450)


class Lpips(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, vgg: str) -> None:
        """`vgg` is a folder or a hub id with torchvision's VGG-16 as safetensors."""
        super().__init__()
        self.heads = nn.ParameterList(_read_heads())
        self.register_buffer("mean", torch.tensor(_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(_STD).view(3, 1, 1))
        layers: list[nn.Module] = []
        self._stages: list[range] = []
        channels = 3
        for widths in _STAGES:
            first = len(layers)
            if layers:
                layers.append(nn.MaxPool2d(2))
            for width in widths:
                layers += [nn.Conv2d(channels, width, 3, padding=1, device="meta"), nn.ReLU()]
                channels = width
            self._stages.append(range(first, len(layers)))
        self.features = nn.Sequential(*layers)
        self._load_vgg(Location.parse(vgg, "vae.lpips_vgg"))

    def _load_vgg(self, place: Location) -> None:
        shapes = {name: weight.shape for name, weight in self.features.named_parameters()}
        weights = {}
        for path in place.weight_files():
            with open_safetensors(path) as file:
                stored = set(file.keys())
                for name in shapes:
                    if f"features.{name}" in stored:
                        weights[name] = file.get_tensor(f"features.{name}").float()
        for name, shape in shapes.items():
            if name not in weights or weights[name].shape != shape:
                raise UserError(
                    f"vae.lpips_vgg: {place} is not a VGG-16 without batch norms. It has no "
                    f"features.{name} of shape {list(shape)}."
                )
        self.features.load_state_dict(weights, assign=True)

    def _unit_features(self, pictures: Tensor) -> list[Tensor]:
        states = (pictures - self.mean) / self.std
        found = []
        for stage in self._stages:
            for index in stage:
                states = self.features[index](states)
            found.append(F.normalize(states.float(), dim=1, eps=1e-10))
        return found

    def forward(self, pictures: Tensor, originals: Tensor) -> Tensor:
        """[N] distances between two batches [N, 3, H, W] in -1..1."""
        stages = zip(
            self.heads, self._unit_features(pictures), self._unit_features(originals), strict=True
        )
        distances = [(head * (a - b).square()).sum(1).mean((1, 2)) for head, a, b in stages]
        return torch.stack(distances).sum(0)


def _read_heads() -> list[Tensor]:
    package = find_spec("lpips")
    path = (
        Path(package.origin).parent / "weights/v0.1/vgg.pth" if package and package.origin else None
    )
    if not path or not path.is_file():
        raise UserError(
            "vae.perceptual=lpips needs the lpips extra, or just: pip install --no-deps lpips. "
            "vae.perceptual=microsoft/resnet-50 needs nothing more."
        )
    heads = torch.load(path, map_location="cpu", weights_only=True)
    return [heads[f"lin{stage}.model.1.weight"] for stage in range(len(_STAGES))]
