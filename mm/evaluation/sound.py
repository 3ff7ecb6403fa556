"""How loud a clip's sound is, and how far it is from noise."""

import math

import torch
from torch import Tensor

from mm.media.audio import read_audio
from mm.media.base import Framing, Media

_RATE, _WINDOW = 16_000, 512
_BAND = slice(3, 128)  # 100 to 4,000 Hz, which every codec keeps
# The geometric mean of white noise's power spectrum, over its plain mean: e to the minus gamma.
_WHITE_FLATNESS = math.exp(-0.5772)


def sound_measures(media: Media, framing: Framing) -> dict[str, Tensor]:
    """`loudness` is the root mean square. `clarity` is 0 for white noise, and 1 for a pure tone.

    A clip that is silent has neither.
    """
    samples = read_audio(media, framing, _RATE, 1)
    if samples is None or samples.shape[1] < _WINDOW:
        return {}
    wave = torch.from_numpy(samples[0]).double()
    spectrum = torch.stft(
        wave, _WINDOW, window=torch.hann_window(_WINDOW).double(), center=False, return_complex=True
    )
    power = spectrum[_BAND].abs().square() + 1e-20
    # Summing over time first lets the loud moments decide, and not the pauses.
    flatness = power.log().mean(0).exp().sum() / power.mean(0).sum()
    clarity = (1 - flatness / _WHITE_FLATNESS).clamp(min=0)
    return {"loudness": wave.square().mean().sqrt(), "clarity": clarity}
