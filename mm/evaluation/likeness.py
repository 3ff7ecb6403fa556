"""How much a video looks like the subject of some real clips, in its forms and in its colours.

Feature models are trained to ignore colour, so that is measured apart.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.memo import digest_of

ASPECTS = ("likeness_of_forms", "likeness_of_colours")
_SUBJECT_PATCHES = 64  # of one clip
_LEVELS = 5  # of each channel, in a histogram of colours
PIXELS = 4  # along each side of a patch, which give its colours


def patch_colours(pictures: Tensor) -> Tensor:
    """From [T, 3, H, W] in 0..1, a histogram for each patch: [T, rows, rows, bins].

    A pixel is shared among the nearest bins, so a small change of colour is a small change here.
    """
    levels = torch.arange(_LEVELS, device=pictures.device).view(-1, 1, 1)
    shares = (1 - (pictures[:, :, None] * (_LEVELS - 1) - levels).abs()).clamp(min=0)
    bins = torch.einsum("trhw,tghw,tbhw->trgbhw", *shares.unbind(1)).flatten(1, 3)
    return F.avg_pool2d(bins, PIXELS).permute(0, 2, 3, 1)


def within_mask(features: Mapping[str, Tensor], mask: Tensor) -> dict[str, Tensor]:
    """The patches that a mask of [T or 1, H, W] bytes covers best, and their colours."""
    patches = features["patches"]
    frames, rows = patches.shape[:2]
    shown = mask[torch.linspace(0, len(mask) - 1, frames).round().long()]
    cover = F.adaptive_avg_pool2d(shown / 255, rows).flatten()
    (inside,) = torch.nonzero(cover >= cover.max() / 2, as_tuple=True)
    count = min(len(inside), _SUBJECT_PATCHES)
    chosen = inside[torch.linspace(0, len(inside) - 1, count).round().long()].to(patches.device)
    return {
        "subject_patches": patches.flatten(0, 2)[chosen],
        "subject_colours": features["colours"].flatten(0, 2)[chosen].mean(0),
    }


class Subject:
    """The features of its real clips, with what is `within_mask` for those that have one."""

    def __init__(self, clips: Sequence[Mapping[str, Tensor]], versions: object) -> None:
        self._clips = [_summary(clip) for clip in clips]
        self.identity = digest_of(versions)

    def likeness(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each aspect, a similarity of at most 1 to each real clip.

        A generated video has no mask. So each patch within a real clip's mask finds its nearest
        patch in every frame, and neither the background nor the subject's place counts.
        """
        patches, colours = features["patches"].flatten(1, 2), features["colours"].flatten(1, 2)
        whole = colours.mean((0, 1))
        rows = []
        for kept in self._clips:
            clip = {name: tensor.to(patches.device) for name, tensor in kept.items()}
            if "patches" in clip:
                cosines, places = (patches @ clip["patches"].T).max(1)
                forms = cosines.mean()
                histogram = torch.take_along_dim(colours, places[..., None], 1).mean((0, 1))
            else:
                forms = features["looks"] @ clip["looks"]
                histogram = whole
            overlap = (histogram * clip["colours"]).sqrt().sum()  # Bhattacharyya's coefficient
            rows.append(torch.stack([forms, overlap]))
        return dict(zip(ASPECTS, torch.stack(rows).unbind(1), strict=True))


def _summary(clip: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if "subject_patches" in clip:
        return {"patches": clip["subject_patches"], "colours": clip["subject_colours"]}
    return {"looks": clip["looks"], "colours": clip["colours"].mean((0, 1, 2))}
