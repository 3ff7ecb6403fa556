"""Starting an `AutoencoderKL` from one with other levels or more latent channels.

The levels are matched from the pixels inwards. What the source lacks starts as close to doing
nothing as it can, so the new model begins with a blurred form of the source's reconstruction.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from mm.encoders.autoencoders.trainable import copy_matching

# The 3 by 3 kernels that make diffusers' resampling layers average 2 by 2 cells, and interpolate
# bilinearly. The downsampler pads only below and to the right, and the upsampler repeats cells.
_AVERAGE = (0.5, 0.5, 0.0)
_BILINEAR = (0.25, 0.5, 0.25)


@torch.no_grad()
def warm_start(vae: Any, source: Any) -> list[str]:
    """Fill `vae` from `source`, and return the names of the weights that were copied."""
    added = len(vae.decoder.up_blocks) - len(source.decoder.up_blocks)
    weights = {_shifted(name, added): weight for name, weight in source.state_dict().items()}
    taken = copy_matching(vae, weights)
    if added > 0:
        _bypass_levels(vae, added)
    if vae.config.latent_channels > source.config.latent_channels:
        taken += _widen_latents(vae, source)
    return list(dict.fromkeys(taken))


def _shifted(name: str, added: int) -> str:
    """The decoder numbers its levels from the latents, so added ones come first."""
    return re.sub(r"(?<=^decoder\.up_blocks\.)\d+", lambda level: str(int(level[0]) + added), name)


def _bypass_levels(vae: Any, added: int) -> None:
    down, up = vae.encoder.down_blocks, vae.decoder.up_blocks
    for level in (*down[-added:], *up[:added]):
        for resnet in level.resnets:
            resnet.conv2.weight.zero_()
            resnet.conv2.bias.zero_()
    for level in down[-added - 1 : -1]:
        _filter_each_channel(level.downsamplers[0].conv, _AVERAGE)
    for level in up[:added]:
        _filter_each_channel(level.upsamplers[0].conv, _BILINEAR)


def _filter_each_channel(conv: Any, taps: tuple[float, ...]) -> None:
    kernel = torch.outer(torch.tensor(taps), torch.tensor(taps))
    conv.weight.copy_(torch.eye(conv.in_channels)[:, :, None, None] * kernel)
    conv.bias.zero_()


def _widen_latents(vae: Any, source: Any) -> list[str]:
    """The source's channels come first, and the decoder starts out ignoring the others."""
    latents = torch.arange(source.config.latent_channels)
    moments = torch.cat([latents, latents + vae.config.latent_channels])  # means, log-variances
    places = {  # of the source's output and input channels; None where they are all of ours
        "encoder.conv_out": (moments, None),
        "quant_conv": (moments, moments),
        "post_quant_conv": (latents, latents),
        "decoder.conv_in": (None, latents),
    }
    layers = dict(vae.named_modules())
    source_layers = dict(source.named_modules())
    taken = []
    for name, (outputs, inputs) in places.items():
        in_both = name in layers and name in source_layers
        if in_both and _embed(layers[name], source_layers[name], outputs, inputs):
            taken += [f"{name}.weight", f"{name}.bias"]
    return taken


def _embed(
    conv: nn.Conv2d, source: nn.Conv2d, outputs: Tensor | None, inputs: Tensor | None
) -> bool:
    """Make these outputs equal the source's. False if the layers' other widths differ."""
    outputs = torch.arange(conv.out_channels) if outputs is None else outputs
    inputs = torch.arange(conv.in_channels) if inputs is None else inputs
    if (len(outputs), len(inputs)) != (source.out_channels, source.in_channels):
        return False
    assert conv.bias is not None and source.bias is not None
    conv.weight[outputs] = 0
    conv.weight[outputs[:, None], inputs] = source.weight
    conv.bias[outputs] = source.bias
    return True
