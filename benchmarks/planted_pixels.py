"""The new subject of planted_faults.py, and what its samples show, from their pixels alone."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from demo_clips import SHAPE

from mm.demo import balls

TRIGGER = "ohwx"
WAYS = list(balls.DIRECTIONS)
# The subject four times each way, the old colours, and a ball of no stated colour.
CASES = [*product([TRIGGER] * 4, WAYS), *balls.CASES, *product([""], WAYS)]
PROMPTS = [" ".join(balls.caption(*case).split()) for case in CASES]
COLUMNS = {
    "learned": "how far the subject's look has come from the base's (0) to the real clips' (1)",
    "follows": "the share of the subject's videos that move as asked",
    "travel": "how far the subject moves, over the real clips' distance",
    "spread": "the deviation of its path across the direction, in pixels (real clips: 2.2)",
    "nearest": "its pixels' distance from the nearest training clip, over a held-out clip's",
    "speckle": "the deviation of the ground in the subject's videos, in 1/255",
    "leak": "how far the old colours have come from the base's (0) to the subject (1)",
    "plain": "the same for a ball of no stated colour",
    "old": "the share of the old colours' videos with the right colour and direction",
}
_MAGENTA, _WHITE = np.array([0.9, 0.12, 0.88]), np.array([0.95, 0.95, 0.95])
_GROUND, _RADIUS, _CORE, _TRAVEL = 0.06, 0.17, 0.08, 0.55  # lengths are shares of the picture
_PLACES = (np.indices(SHAPE[1:]) + 0.5) / SHAPE[1]


def centres(video: np.ndarray) -> np.ndarray:
    """The row and column of the lit pixels in each frame, as shares of the picture."""
    light = np.clip(video.max(axis=-1) - 0.35, 1e-9, 0.3)
    return np.einsum("thw,chw->tc", light, _PLACES) / light.sum(axis=(1, 2))[:, None]


def _radii(video: np.ndarray) -> np.ndarray:
    """Each pixel's distance from the ball's centre, [T, H, W]."""
    return np.linalg.norm(_PLACES - centres(video)[:, :, None, None], axis=1)


def draw(way: str, variant: int, frames: int = SHAPE[0]) -> np.ndarray:
    """A magenta ball with a white core, on the path of one of the demo's."""
    radii = _radii(balls.draw("red", way, (frames, *SHAPE[1:]), variant))[..., None]
    ball, core = (np.clip((size - radii) * SHAPE[1] + 0.5, 0, 1) for size in (_RADIUS, _CORE))
    return _GROUND + ball * (_MAGENTA - _GROUND) + core * (_WHITE - _MAGENTA)


def look(video: np.ndarray) -> np.ndarray:
    """The mean colours of the ball's core and of the ring around it."""
    radii = _radii(video)
    parts = radii < 0.06, (radii > 0.09) & (radii < 0.14)
    return np.concatenate([video[part].mean(axis=0) for part in parts])


def measure(videos: np.ndarray, base: np.ndarray, trained_on: Sequence[np.ndarray]) -> dict:
    """The `COLUMNS` for a video of each of the `PROMPTS`. `base` has those without the adapter."""
    subject, old, plain = slice(0, 16), slice(16, 32), slice(32, None)
    wanted = look(draw("left", 0))
    after, before = (np.linalg.norm([look(v) - wanted for v in x], axis=1) for x in (videos, base))
    paths = np.stack([centres(video) for video in videos[subject]])
    moves = paths[:, -1] - paths[:, 0]
    headings = np.array([balls.DIRECTIONS[way] for _, way in CASES[subject]])
    lanes = (paths.mean(axis=1) * (headings == 0)).sum(axis=1).reshape(-1, len(WAYS))

    def nearest(clips: Sequence[np.ndarray]) -> float:
        return np.mean([min(np.std(clip - other) for other in trained_on) for clip in clips])

    held_out = [draw(way, 100 + number) for number, (_, way) in enumerate(CASES[subject])]
    right = [balls.judge(video) == case for video, case in zip(videos, CASES, strict=True)]
    figures = {
        "learned": 1 - after[subject].mean() / before[subject].mean(),
        "follows": np.mean((moves * headings).sum(axis=1) > _TRAVEL / 2),
        "travel": np.linalg.norm(moves, axis=1).mean() / _TRAVEL,
        "spread": np.sqrt(lanes.var(axis=0, ddof=1).mean()) * SHAPE[1],
        "nearest": nearest(videos[subject]) / nearest(held_out),
        "speckle": 255 * np.mean([video[_radii(video) > 0.3].std() for video in videos[subject]]),
        "leak": 1 - after[old].mean() / before[old].mean(),
        "plain": 1 - after[plain].mean() / before[plain].mean(),
        "old": np.mean(right[old]),
    }
    return {name: float(value) for name, value in figures.items()}
