"""Datasets, video in and out, and the order of samples. `read_clip` is the public part."""

from mm.media.clips import read_clip

__all__ = ["read_clip"]
