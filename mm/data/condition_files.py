"""Reading the control, mask and reference files that a manifest names beside a clip."""

from torch import Tensor

from mm.config.conditions import LOSS_MASK
from mm.media.base import Framing, Media
from mm.media.clips import channels_first, read_frames
from mm.media.mask_files import mask_content
from mm.media.masks import MaskStyle
from mm.media.probing import probe_whole
from mm.media.references import reference_size


def read_condition_file(kind: str, media: Media, framing: Framing) -> Tensor:
    """[3, T, H, W] bytes, framed like the clip.

    A mask is grey: white where to generate, or in a loss mask, where the loss counts.
    A still is repeated, unless it is a reference: that is [3, 1, h, w], whole and at its own size.
    """
    facts = probe_whole(media)
    if not facts.seconds and kind == "reference":
        uncropped = Framing(1, *reference_size(facts.height, facts.width), framing.fps)
        return channels_first(read_frames(media.whole, uncropped))
    to_read = framing if facts.seconds else framing._replace(frames=1, start=0.0)
    style = _mask_style(kind, media)
    frames = channels_first(read_frames(media, to_read, style))
    if style:  # so that pure red marks as much as white does
        frames = frames.amax(dim=0, keepdim=True)
        frames = 255 - frames if style.inverted else frames
    return frames.expand(3, framing.frames, -1, -1).contiguous()


def _mask_style(kind: str, media: Media) -> MaskStyle | None:
    if kind == LOSS_MASK:
        return mask_content(media).style("loss")
    if kind == "mask":
        return mask_content(media).style("keep" if media.white_is_kept else "generate")
    return None
