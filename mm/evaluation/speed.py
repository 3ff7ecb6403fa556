"""How fast things move in a clip, by optical flow. Contrast, noise and flicker do not count."""

import numpy as np
import torch
from torch import Tensor

_SIDE = 128  # the shorter one, at which flow is followed
_PAIRS = 16  # of neighbouring frames, spread over the clip


def speed(clip: np.ndarray, fps: float) -> Tensor:
    """In shorter sides a second, for [T, H, W, 3] bytes. Each pixel counts as its edges do."""
    import cv2

    scale = min(1, _SIDE / min(clip.shape[1:3]))

    def grey(frame: np.ndarray) -> np.ndarray:
        small = cv2.resize(frame.max(-1), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        smooth = cv2.GaussianBlur(small.astype(np.float32), (0, 0), 1)
        # Farneback's method sees less flow where there is less contrast.
        return 48 * (smooth - smooth.mean()) / max(smooth.std(), 8)

    lengths = []
    for index in np.unique(np.linspace(0, len(clip) - 2, _PAIRS).round().astype(int)):
        first, second = grey(clip[index]), grey(clip[index + 1])
        flow = np.zeros((*first.shape, 2), np.float32)
        flow = cv2.calcOpticalFlowFarneback(first, second, flow, 0.5, 3, 15, 3, 5, 1.2, 0)
        edges = np.square(np.gradient(first)).sum(0) + 1e-6
        lengths.append(np.average(np.linalg.norm(flow, axis=-1), weights=edges) / min(first.shape))
    return torch.tensor(np.mean(lengths) * fps)
