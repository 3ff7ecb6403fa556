"""Sound as arrays: from any speakers to one or two, and from one sample rate to another."""

from collections.abc import Sequence

import av
import numpy as np

LAYOUTS = {1: "mono", 2: "stereo"}
_HALF_POWER = 0.5**0.5
# What players assume when a file gives only the number of its channels.
_ASSUMED = {2: "FL FR", 6: "FL FR FC LFE BL BR", 8: "FL FR FC LFE BL BR SL SR"}
_LEFT = frozenset(("FL", "FLC", "BL", "SL", "DL", "WL", "SDL", "TFL", "TBL", "TSL"))
_RIGHT = frozenset(("FR", "FRC", "BR", "SR", "DR", "WR", "SDR", "TFR", "TBR", "TSR"))


def in_range(samples: np.ndarray) -> np.ndarray:
    """Float32 in -1..1. What is not finite becomes silence."""
    return np.nan_to_num(samples, nan=0, posinf=0, neginf=0).clip(-1, 1).astype(np.float32)


def _gains(speaker: str) -> tuple[float, float]:
    """Into left and right: the centre and the surrounds at -3 dB, and no subwoofer."""
    if speaker.startswith("LFE"):
        return 0, 0
    gain = 1 if speaker in ("FL", "FR") else _HALF_POWER
    return 0.0 if speaker in _RIGHT else gain, 0.0 if speaker in _LEFT else gain


def mixing_matrix(speakers: Sequence[str], channels: int) -> np.ndarray:
    """[channels, speakers]. Each row adds up to 1, so the level stays and nothing clips.

    FFmpeg's own matrices make mono 3 dB quieter in stereo, and let a downmix of floats overflow.
    """
    if not (_LEFT | _RIGHT) & set(speakers) and len(speakers) in _ASSUMED:
        speakers = _ASSUMED[len(speakers)].split()
    matrix = np.array([_gains(speaker) for speaker in speakers], np.float32).T
    if not matrix.any(axis=1).all():  # a lone channel, whatever it is called
        matrix = np.ones_like(matrix)
    matrix /= matrix.sum(axis=1, keepdims=True)
    return matrix if channels == 2 else matrix.mean(axis=0, keepdims=True)


def as_frame(samples: np.ndarray, rate: int) -> av.AudioFrame:
    """From [1 or 2, N]."""
    planes = np.ascontiguousarray(samples, np.float32)
    frame = av.AudioFrame.from_ndarray(planes, "fltp", LAYOUTS[len(samples)])
    frame.sample_rate = rate
    return frame


def resampled(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """[1 or 2, N], with the first sample at the same instant."""
    if rate == new_rate:
        return samples
    resampler = av.AudioResampler("fltp", LAYOUTS[len(samples)], new_rate)
    # The filter gives nothing for a piece that is shorter than itself.
    padded = np.pad(samples, ((0, 0), (0, 64 * (1 + rate // new_rate))))
    frames = [*resampler.resample(as_frame(padded, rate)), *resampler.resample(None)]
    joined = np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
    return joined[:, : round(samples.shape[1] * new_rate / rate)]
