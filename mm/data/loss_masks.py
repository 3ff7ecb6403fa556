"""Where a sample's loss counts: from the file that its row names to a weight for each latent."""

import math

import torch
from torch import Tensor

from mm.config.conditions import LOSS_MASK
from mm.data.condition_files import read_condition_file
from mm.data.dataset import Dataset
from mm.encoders.autoencoders.base import AutoencoderConfig
from mm.media.base import ClipError, Framing, Media

_NOISE = 8  # levels by which compression may move black or white
_SURVEY_FRAMES = 64
_SURVEY_SIDE = 512


def read_loss_mask(
    dataset: Dataset, clip: int, framing: Framing, has_sound: bool = False
) -> Tensor | None:
    """[T, H, W] bytes, framed like the clip, or [1, H, W] for a still. None if it has no mask.

    A clip that can never add to the loss is a bad clip.
    """
    if not (media := dataset.named_files(clip).get(LOSS_MASK)):
        return None
    pairing = dataset.listing.pairing
    row = int(dataset.rows[clip])
    is_still = not pairing.size(row, LOSS_MASK)[2]
    try:
        mask = _read(media, framing, is_still)
        if mask.any() or has_sound:
            return mask
        survey = _all_that_can_train(dataset, clip, framing)
        if survey != framing and _read(media, survey, is_still).any():
            return mask
        reason = "it is black wherever the clip trains, and only what is white adds to the loss"
    except ClipError as error:
        reason = error.reason
    raise ClipError(dataset[clip].media.name, pairing.explain(row, LOSS_MASK, reason))


def _read(media: Media, framing: Framing, is_still: bool) -> Tensor:
    framing = framing._replace(frames=1) if is_still else framing
    mask = read_condition_file(LOSS_MASK, media, framing)[0]
    return mask.masked_fill(mask <= _NOISE, 0).masked_fill_(mask >= 255 - _NOISE, 255)


def _all_that_can_train(dataset: Dataset, clip: int, framing: Framing) -> Framing:
    """A coarse view of what a random window or crop may show in other samples of the clip."""
    if dataset.config.crop == "random":
        height, width = dataset.listing.facts[dataset.rows[clip], :2].tolist()
        scale = min(1, _SURVEY_SIDE / max(height, width))
        framing = framing._replace(height=round(height * scale), width=round(width * scale))
    if dataset.window(clip) == "random" and (seconds := float(dataset.seconds[clip])):
        frames = max(1, min(_SURVEY_FRAMES, math.floor(seconds * framing.fps)))
        framing = framing._replace(frames=frames, fps=frames / seconds, start=0.0)
    return framing


def latent_weights(mask: Tensor, frames: int, ae: AutoencoderConfig) -> Tensor:
    """[1, t, h, w] in 0..1: the mask's mean over the frames and pixels that each latent covers."""
    side = ae.spatial_factor
    counts = ae.frames_of_latents(frames)
    parts = mask.split(counts) if len(mask) > 1 else [mask]
    cells = (part.unflatten(2, (-1, side)).unflatten(1, (-1, side)) for part in parts)
    weights = torch.stack([cell.double().mean((0, 2, 4)) / 255 for cell in cells]).float()
    return weights.expand(len(counts), -1, -1)[None].contiguous()
