"""What a model learned and lost, as shares of what its base and the real clips have."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mm.evaluation.likeness import ASPECTS
from mm.evaluation.losses import Losses
from mm.evaluation.metrics import Figures, Measured
from mm.evaluation.statistics import Estimate, combined, mean, mean_over_pairs
from mm.evaluation.verdict.copies import TrainingClips
from mm.evaluation.verdict.scores import LIKENESS, LOSS_FALL
from mm.nn.features import AUDIO, VIDEO

Clips = Sequence[Mapping[str, Tensor]]

_LEAST_GAP = 0.02  # of similarity, for a base that looks like the subject already
_LEAST_WAY = 0.1  # from other subjects to this one, as a share of the way from the base
_CLEAR = 2  # standard deviations between the base and the real clips, for an aspect's full weight
_LEAST_CLIPS = 6  # With fewer held out, their losses' errors would hide every other difference.
_NOTHING = 1e-3  # A base with less motion, loudness or diversity has none to lose.


class Videos(NamedTuple):
    """One model's, on the first so many prompts. A prompt and its other subject are one group."""

    subject: Measured
    others: Measured | None
    texts: Sequence[str]  # of the subject's videos


def of_videos(
    models: Sequence[Videos], base: Videos, real: Clips, trained: Sequence[TrainingClips | None]
) -> list[Figures]:
    """`real` has the subject's own clips, and `trained` has each model's training clips."""
    scale = _LikenessScale(base.subject, real)
    start = scale.of(base.subject)
    likenesses = [scale.of(videos.subject) for videos in models]
    likest = max(likenesses, key=lambda likeness: likeness.value)
    every = []
    for videos, likeness, clips in zip(models, likenesses, trained, strict=True):
        figures = {LIKENESS: combined(np.subtract, likeness, start), **_kept(videos, base, real)}
        if videos.others and base.others:
            figures["drift"] = combined(
                lambda own, before, end: (own - before) / np.maximum(end - before, _LEAST_WAY),
                *(scale.of(videos.others), scale.of(base.others), likest),
            )
            figures["change"] = _change(videos.others, base.others)
        if clips:
            copies = [clips.is_copied_by(video["thumbnails"]) for video in videos.subject.clips]
            figures["copying"] = mean(np.array(copies, float), videos.subject.groups)
        every.append({name: figure for name, figure in figures.items() if figure})
    return every


class _LikenessScale:
    """On it, the real clips lie 1 above the base's videos.

    Forms and colours weigh the same, unless one of them hardly tells those two sets apart.
    """

    def __init__(self, base: Measured, real: Clips) -> None:
        before = _similarities(base.clips)
        among_real = np.ones((1, len(ASPECTS)))
        if len(real) > 1:
            apart = ~torch.eye(len(real), dtype=torch.bool)
            pairs = torch.stack([torch.stack([clip[a] for clip in real]) for a in ASPECTS], -1)
            among_real = pairs[apart].view(len(real), -1, len(ASPECTS)).mean(1).numpy()
        gaps = np.maximum(among_real.mean(0) - before.mean(0), _LEAST_GAP)
        variances = (among_real.var(0) + before.var(0)) / 2
        weights = gaps**2 / np.maximum(gaps**2, _CLEAR**2 * variances)
        self._weights = weights / weights.sum() / gaps

    def of(self, videos: Measured) -> Estimate:
        estimate = mean(_similarities(videos.clips) @ self._weights, videos.groups)
        assert estimate, "features are finite"
        return estimate


def _change(others: Measured, base: Measured) -> Estimate | None:
    """Their pixels' distance from the base's on the same seed, over that between two subjects."""
    after, before = (videos.stacked("thumbnails").flatten(1) for videos in (others, base))
    moved = mean((after - before).norm(dim=1).numpy(), base.groups)
    apart = mean_over_pairs(torch.cdist(before, before).numpy(), base.groups)
    return combined(np.divide, moved, apart) if moved and apart and apart.left_out.all() else None


def _similarities(videos: Clips) -> np.ndarray:
    """[videos, aspects], each the mean over the real clips."""
    return np.array([[video[aspect].mean().item() for aspect in ASPECTS] for video in videos])


def _kept(videos: Videos, base: Videos, real: Clips) -> dict[str, Estimate | None]:
    def share_of(name: str) -> Estimate | None:
        # Stills and silent clips are no reason to lose motion or sound.
        usual = [clip[name].item() for clip in real if name in clip and clip[name] > _NOTHING]
        most = float(np.mean(usual)) if usual else np.inf
        return _share(_mean(videos.subject, name), _mean(base.subject, name), most)

    sounds = filter(None, (share_of("loudness"), share_of("clarity")))
    own, before = _squared_distances(videos.subject), _squared_distances(base.subject)
    effects = [
        share
        for space in own
        if (
            share := _share(_prompt_effect(videos, own[space]), _prompt_effect(base, before[space]))
        )
    ]
    return {
        "motion": share_of("speed"),
        "sound": min(sounds, key=lambda share: share.value, default=None),
        "diversity": _share(
            _within_prompts(videos, np.sqrt(own["layout"])),
            _within_prompts(base, np.sqrt(before["layout"])),
        ),
        "prompt_effect": combined(lambda *each: np.mean(each, 0), *effects) if effects else None,
    }


def _mean(videos: Measured, name: str) -> Estimate | None:
    """A video that lacks the measure, as a silent one does, has 0."""
    values = [video[name].item() if name in video else 0.0 for video in videos.clips]
    return mean(np.array(values), videos.groups)


def _share(own: Estimate | None, base: Estimate | None, real: float = np.inf) -> Estimate | None:
    """Of the base's, or of the real clips' if that is less. It is at most 1."""
    if not (own and base) or base.value <= _NOTHING or base.within_noise:
        return None
    return combined(lambda a, b: np.minimum(a / np.clip(b, _NOTHING, real), 1), own, base)


def _squared_distances(videos: Measured) -> dict[str, np.ndarray]:
    """By features, and by where the light lies, which stays free when the subject is fixed."""
    light = videos.stacked("thumbnails").amax(2).flatten(1)
    layout = F.normalize(light - light.mean(1, keepdim=True))
    return {
        "features": videos.distances(videos) ** 2,
        "layout": torch.cdist(layout, layout).square().numpy(),
    }


def _within_prompts(videos: Videos, values: np.ndarray) -> Estimate | None:
    groups = videos.subject.groups
    first, second = np.nonzero(np.triu(groups[:, None] == groups, 1))
    return mean(values[first, second], groups[first])


def _prompt_effect(videos: Videos, squares: np.ndarray) -> Estimate | None:
    """The squared distance between videos of two prompts, less that between two of one prompt."""
    texts = np.unique(videos.texts, return_inverse=True)[1]
    between = mean_over_pairs(squares, videos.subject.groups, texts[:, None] != texts)
    within = _within_prompts(videos, squares)
    return combined(np.subtract, between, within) if between and within else None


def falls_of_losses(losses: Losses, base: Losses) -> Figures:
    """By how much of the base's each held-out loss is lower."""
    pairs = {
        LOSS_FALL: (losses.overall, base.overall),
        "picture_loss": (losses.by_stream.get(VIDEO), base.by_stream.get(VIDEO)),
        "sound_loss": (losses.by_stream.get(AUDIO), base.by_stream.get(AUDIO)),
    }
    return {
        name: combined(lambda a, b: 1 - a / b, own, before)
        for name, (own, before) in pairs.items()
        if own and before and own.minus(before) and before.value > 0
    }


def fits(falls: Figures, every: Sequence[Figures]) -> Figures:
    """Each stream's fall as a share of the largest, if that is beyond noise."""
    found = {}
    for stream in ("picture", "sound"):
        if not (own := falls.get(name := f"{stream}_loss")) or len(own.left_out) < _LEAST_CLIPS:
            continue
        best = max((other[name] for other in every if name in other), key=lambda e: e.value)
        if best.value > 0 and not best.within_noise:
            found[f"{stream}_fit"] = combined(np.divide, own, best)
    return found
