"""Clips side by side, each with a label."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from mm.media.writing import as_bytes

_GAP, _LINE, _PAPER, _INK = 6, 15, (245, 245, 245), (20, 20, 20)
_VEIL = np.array([110.0, 0.0, 110.0])  # Purple shows on dark footage too.
_VEIL_OPACITY = 0.7


def grid(
    clips: Sequence[np.ndarray], labels: Sequence[str], columns: int, cell: tuple[int, int]
) -> np.ndarray:
    """[T, H, W, 3] bytes. Each clip is scaled to a (height, width) cell; short ones freeze."""
    font = ImageFont.load_default(12)
    height, width = cell
    lines = max(label.count("\n") + 1 for label in labels)
    step_x, step_y = width + _GAP, height + lines * _LINE + 2 * _GAP
    size = (columns * step_x + _GAP, math.ceil(len(clips) / columns) * step_y + _GAP)
    corners = [
        (_GAP + i % columns * step_x, _GAP + i // columns * step_y) for i in range(len(clips))
    ]

    page = Image.new("RGB", size, _PAPER)
    draw = ImageDraw.Draw(page)
    for (x, y), label in zip(corners, labels, strict=True):
        for row, line in enumerate(label.split("\n")):
            text = line[:200]
            while len(text) > 4 and font.getlength(text) > width:
                text = text[:-4] + "..."
            draw.text((x, y + height + 3 + row * _LINE), text, _INK, font)

    frames = []
    for index in range(max(len(clip) for clip in clips)):
        for corner, clip in zip(corners, clips, strict=True):
            picture = Image.fromarray(as_bytes(clip[min(index, len(clip) - 1)]))
            scale = min(height / picture.height, width / picture.width)
            fitted = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
            page.paste(picture.resize(fitted, Image.Resampling.BICUBIC), corner)
        frames.append(np.array(page))
    return np.stack(frames)


def strip(frames: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """A clip's first, middle and last frame, as one picture [1, H, W, 3].

    It is veiled where the `mask` is black. That has bytes, [T, H, W] or [1, H, W].
    """
    chosen = sorted({0, len(frames) // 2, len(frames) - 1})
    shown = as_bytes(frames[chosen])
    if mask is not None:
        outside = 1 - np.broadcast_to(mask, frames.shape[:3])[chosen, ..., None] / 255
        shown = (shown + _VEIL_OPACITY * outside * (_VEIL - shown)).round().astype(np.uint8)
    spaced = np.pad(shown, ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=_PAPER[0])
    return np.hstack(list(spaced))[None]


def as_picture(clip: Tensor) -> np.ndarray:
    """From [3, T, H, W], as bytes or in -1..1, to [T, H, W, 3] bytes."""
    if clip.is_floating_point():
        clip = (clip.nan_to_num().clamp(-1, 1) * 127.5 + 127.5).round().byte()
    return clip.permute(1, 2, 3, 0).contiguous().numpy(force=True)
