"""Published models at their full size on the null driver, without their files.

The predictor and the autoencoder are the real ones, with weights that were never written. Encoders
of text, pictures and sound are stand-ins that take the real ones' memory.
"""

import math
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import mm
from mm.checkpoint.saver import Saver
from mm.common.files import GIB, MIB
from mm.device.memory import USABLE
from mm.device.transfer import HostCopy
from mm.encoders.frozen import Encoders
from mm.families.spec import ModelSpec
from mm.media.audio import Sound
from mm.media.writing import write_video
from mm.parallel import experts
from mm.planning.predictor import PredictorMemory
from mm.recipes import sora
from mm.training import fitting
from mm.transforms import streaming
from tests.cuda import probe

CAPTIONS = {"short": "a fox", "long": "a fox " * 1200}  # A word is a token here.
CONTEXT_BYTES = 450 * MIB
VISIBLE_SHARE = 0.98  # Of a 24 GB card's 24,576 MiB, CUDA reports 24,080.
_TRACES = {}


def usable_gib(card_gb):
    return VISIBLE_SHARE * card_gb - CONTEXT_BYTES / GIB


def _cap_allocator(size):
    whole = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / whole))


@contextmanager
def card_of(card_gb):
    """Inside, a job plans for such a card. The allocator then runs out where it would on the
    smallest card that this plan is accepted for, since with room to spare it keeps its holes."""
    announce = fitting.Fitter._announce

    def announce_and_cap(fitter, estimate):
        announce(fitter, estimate)
        _cap_allocator(estimate.memory.peak / USABLE)

    _cap_allocator(usable_gib(card_gb) * GIB)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fitting.Fitter, "_announce", announce_and_cap)
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class StandIn(nn.Module):
    """Holds this many bytes on the card. When it moves, only the card's side is real."""

    def __init__(self, size, encode):
        super().__init__()
        self.size, self.encode = int(size), encode
        self.to("cuda")

    def to(self, place):
        on_card = torch.device(place).type == "cuda"
        self.ballast = None
        self.ballast = torch.empty(self.size, dtype=torch.uint8, device="cuda") if on_card else None
        return self


def _text_encoder(config, width, precision):
    fixed = getattr(config, "padding", None) == "kept" or config.model_id.startswith(
        ("gemma", "clip")
    )
    dtype = config.dtype_at(precision)

    def encode(caption, pictures=None):
        rows = config.max_states if fixed else min(1 + len(caption.split()), config.max_states)
        rows = 1 if getattr(config, "output", None) == "pooled" else rows
        return torch.empty(rows, width, dtype=dtype, device="cuda")

    return StandIn(config.weight_bytes(precision), encode)


def _build_encoders(spec, dtype, *, video, text):
    pairs = zip(spec.text_encoders, spec.text_widths, strict=True)
    encoders = Encoders(None, [_text_encoder(*pair, dtype) for pair in pairs] if text else [])
    if video:
        encoders.ae = spec.ae.outline().to_empty(device="cuda")
        if spec.ae.always_tiles:
            encoders.ae.vae.enable_tiling()
    if video and spec.audio_ae:
        size = spec.audio_ae.weight_count() * spec.audio_ae.torch_dtype.itemsize
        encoders.audio = StandIn(size, lambda _, shape: torch.empty(shape, device="cuda"))
    return encoders


def _pin_untouched(unit):
    """A streamed block gets its host memory, which takes no RAM as long as nothing is written."""
    unit.unbind()
    unit._on_host = HostCopy(torch.empty(unit._size, dtype=torch.uint8))


def _digests(config, resuming):
    return dict.fromkeys(config.spec.weighted_parts, "none")


@contextmanager
def without_weights():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelSpec, "build_encoders", _build_encoders)
        patch.setattr(sora.SoraRecipe, "digests", staticmethod(_digests))
        patch.setattr(experts, "fill_base", lambda *_: None)
        patch.setattr(experts, "fill_adapters", lambda *_: None)
        patch.setattr(streaming._Unit, "pin", _pin_untouched)
        patch.setattr(fitting, "free_host_memory", lambda: 512 * GIB)
        patch.setattr(Saver, "save", lambda *_, **__: None)
        yield


@contextmanager
def _sharing_traces(job):
    """A job's blocks take the same memory on every card, and tracing them takes many seconds."""
    trace, known = PredictorMemory._blocks, _TRACES.setdefault(job, {})

    def blocks(memory, *settings):
        if settings not in known:
            known[settings] = trace(memory, *settings)
        return known[settings]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PredictorMemory, "_blocks", blocks)
        yield


def write_clips(folder, shapes, fps):
    """Each shape with each caption. They are small, and scaled up as they are read."""
    folder.mkdir(parents=True)
    for number, (frames, height, width) in enumerate(shapes):
        pictures = np.full((frames + 1, height // 8, width // 8, 3), 60 * number, np.uint8)
        tone = np.sin(np.arange(math.ceil(16_000 * (frames + 1) / fps), dtype=np.float32))
        for name, caption in CAPTIONS.items():
            path = folder / f"{number}-{name}.mp4"
            write_video(path, pictures, fps, sound=Sound(tone[None] / 2, 16_000))
            path.with_suffix(".txt").write_text(caption)


def train(preset, card_gb, folder, *settings):
    """Three steps at the preset's defaults, on its clip size and on a shorter, upright one."""
    config = mm.load_config(preset, "from_pretrained=null", *settings)
    frames, height, width = config.data.shapes[0]
    shapes = [
        [frames, height, width],
        [config.spec.ae.fitting_frames(frames * 2 // 3), width, height],
    ]
    write_clips(folder / "clips", shapes, config.data.rate)
    job = [preset, "from_pretrained=null", f"data.path={folder}/clips", f"data.buckets={shapes}"]
    job += ["train.steps=3", f"train.output_dir={folder}/run", "logging.tensorboard=false"]
    with without_weights(), card_of(card_gb), _sharing_traces((preset, *settings)):
        return probe.train(*job, *settings)
