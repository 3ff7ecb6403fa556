"""Footage of a white square that jumps about, and what training reads of a dataset made from it."""

import numpy as np

import mm
from mm.config.conditions import Kinds
from mm.data.loader import read_sample
from mm.data.loss_masks import read_loss_mask
from mm.data.scanning import scan
from mm.media.base import Framing
from tests.support.checking import SIZE

# So that no jump is a cut, and nothing is dropped.
KEEP_ALL = ["--cut-ratio", 1e9, "--min-difference", 0, "--max-blur", 99, "--held-out", 0]


def jumping(frame, height=64, width=128):
    """Any two frames in a row have it at least 16 pixels apart."""
    picture = np.full((height, width, 3), 70, np.uint8)
    left, top = 8 + 16 * (frame % 7), 8 + 8 * (frame % 5)
    picture[top : top + 12, left : left + 12] = 255
    return picture


def centres(frames, least):
    """[T, 2]: the middle of what is brighter than `least` in each of [T, H, W]."""
    places = [np.argwhere(frame > least) for frame in np.asarray(frames)]
    return np.array([(marked.min(axis=0) + marked.max(axis=0)) / 2 for marked in places])


def dataset_of(path, *more):
    data = mm.load_config([f"data.path={path}", *SIZE, *more]).data
    return scan(data, condition_kinds=["control"])


def samples(path, *more, start=0.0, kind="control"):
    """For each clip, the red channel of its pixels and its control or loss mask: [T, H, W] each."""
    dataset = dataset_of(path, *more)
    assert not dataset.skipped
    for clip in range(len(dataset)):
        frames, height, width = dataset.shape(clip)
        if start and frames > 1:
            frames -= 2
        framing = Framing(frames, height, width, dataset.config.rate, start if frames > 1 else 0)
        pixels, files = read_sample(dataset, clip, framing, Kinds({kind} & {"control"}), None)
        other = files[kind][0] if files else read_loss_mask(dataset, clip, framing, False)
        yield pixels[0].numpy(), other.numpy()
