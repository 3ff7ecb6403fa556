"""Masks as editors, segmenters and background removers save them."""

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter

import mm
from mm.data.condition_files import read_condition_file
from mm.media.base import Framing, Media
from mm.media.mask_files import mask_content
from mm.sampling.conditions import read_sources

WHITE = np.zeros((32, 64), np.uint8)
WHITE[8:24, 32:56] = 255
OBJECTS = (WHITE // 255 * (1 + (np.arange(64) >= 44))).astype(np.uint8)
RANDOM = np.random.default_rng(0)
PHOTO = RANDOM.integers(0, 256, (4, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
DARK = RANDOM.integers(0, 12, (32, 64, 3), np.uint8)
NOISE = RANDOM.integers(0, 2, (32, 64), np.uint8)
SKY = np.broadcast_to(np.where(np.arange(32) < 12, 255, 0).astype(np.uint8)[:, None], (32, 64))
SOFT = (WHITE * np.linspace(0, 1, 64)).astype(np.uint8)
ON_WHITE = np.full((32, 64, 3), 245, np.uint8)
PAGE = ON_WHITE.copy()
ON_WHITE[18:26, 8:20] = RANDOM.integers(0, 200, (8, 12, 3))
PAGE[14, 8:20] = 0


def plain(*colour):
    return np.broadcast_to(np.array(colour, np.uint8), (32, 64, 3))


def read(path, kind="mask", frames=1, **fields):
    media = Media(f"{path}/", rate=8) if path.is_dir() else Media(str(path))
    framing = Framing(frames, 32, 64, 8)
    return read_condition_file(kind, media._replace(**fields), framing)[0].numpy()


def saved_as(path, pixels):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)
    return path


def film(path, frames, codec="png", pixels="rgb24", options=None):
    """A path with no suffix is a folder."""
    if not path.suffix:
        path.mkdir()
        for index, frame in enumerate(frames):
            saved_as(path / f"{index}.png", frame)
        return path
    source = "gray16le" if frames[0].itemsize == 2 else "gray" if frames[0].ndim == 2 else "rgba"
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 8, options)
        stream.height, stream.width, stream.pix_fmt = 32, 64, pixels
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, source)))
        file.mux(stream.encode())
    return path


ERASED = {
    "colours kept": (PHOTO, WHITE),
    "colours zeroed": (PHOTO * (WHITE == 0)[..., None], WHITE),
    "soft edges": (PHOTO, SOFT),
    "a faint brush": (PHOTO, WHITE // 3),
    "up to the edge": (PHOTO, SKY),
    "a dark picture": (DARK, WHITE),
    "a dark picture, up to the edge": (DARK, SKY),
    "a small subject on white, up to the edge": (ON_WHITE, SKY),
    "a white page with a little writing": (PAGE, WHITE),
    "a black picture": (plain(0, 0, 0), WHITE),
    "a green picture": (plain(0, 200, 0), WHITE),
}


@pytest.mark.parametrize("name", ERASED)
def test_a_pictures_missing_part_is_generated_and_the_rest_is_learnt(tmp_path, name):
    """ComfyUI's editor saves 255 less the mask as alpha, and its LoadImage undoes that."""
    picture, mask = ERASED[name]
    path = saved_as(tmp_path / "a.png", np.dstack([picture, 255 - mask]))
    assert (read(path) == mask).all()
    assert (read(path, white_is_kept=True) == mask).all()
    assert (read(path, "loss_mask") == 255 - mask).all()
    assert mask_content(Media(str(path))).revision == 1


@pytest.mark.parametrize("name", ["clipspace-mask-17.png", "clipspace-painted-masked-17.png"])
@pytest.mark.parametrize("mask", [SKY, 0 * SKY])
def test_the_editors_own_files_mark_what_was_painted_on_any_picture(tmp_path, name, mask):
    path = saved_as(tmp_path / name, np.dstack([plain(255, 255, 255), 255 - mask]))
    assert (read(path) == mask).all() and (read(path, "loss_mask") == mask).all()


@pytest.mark.parametrize(
    ("colour", "mask"),
    [
        ((255, 255, 255), SOFT),
        ((255, 255, 255), 255 - WHITE),
        ((0, 0, 0), WHITE),
        ((200, 0, 0), SKY),
    ],
)
def test_paint_on_transparency_is_marked(tmp_path, colour, mask):
    path = saved_as(tmp_path / "clipspace-paint-17.png", np.dstack([plain(*colour), mask]))
    assert (read(path) == mask).all() and (read(path, "loss_mask") == mask).all()
    assert (read(path, white_is_kept=True) == 255 - mask).all()
    assert mask_content(Media(str(path))).revision == 0


def test_a_compressed_white_shape_on_transparency_is_marked(tmp_path):
    shape = np.roll(WHITE, (3, 3), (0, 1))
    path = film(tmp_path / "a.webm", [np.dstack([shape] * 4)] * 3, "libvpx-vp9", "yuva420p")
    assert ((read(path, frames=3) > 127) == (shape > 0)).all()


@pytest.mark.parametrize("name", ["frames", "a.mov"])
def test_frames_with_nothing_erased_or_nothing_left_read_like_the_others(tmp_path, name):
    masks = [0 * WHITE, WHITE, 0 * WHITE + 255]
    path = film(tmp_path / name, [np.dstack([PHOTO, 255 - mask]) for mask in masks], pixels="rgba")
    assert (read(path, frames=3) == masks).all()


def with_palette(colours):
    image = Image.fromarray(OBJECTS)
    image.putpalette(colours)
    return image


NUMBERED = {
    "bytes": OBJECTS,
    "16 bits": OBJECTS.astype(np.uint16),
    "classes": np.array([0, 3, 57], np.uint8)[OBJECTS],
    "thousands": OBJECTS.astype(np.uint16) * 1000,
    "grey in RGB": np.dstack([OBJECTS] * 3),
    "grey in RGBA": np.dstack([OBJECTS] * 3 + [0 * WHITE + 255]),
    "a grey palette": with_palette([0, 0, 0, 1, 1, 1, 2, 2, 2]),
    "a coloured palette": with_palette([0, 0, 0, 128, 0, 0, 0, 128, 0]),
    "its colours": with_palette([0, 0, 0, 128, 0, 0, 0, 128, 0]).convert("RGB"),
}


@pytest.mark.parametrize("name", NUMBERED)
def test_numbered_objects_are_white(tmp_path, name):
    path = saved_as(tmp_path / "a.png", NUMBERED[name])
    assert (read(path) == WHITE).all()
    assert name == "classes" or (read(path, "loss_mask") == WHITE).all()
    assert mask_content(Media(str(path))).revision == 1


FILMS = [
    ("frames", None, None),
    ("a.mov", "png", "rgb24"),
    ("a.mkv", "ffv1", "gray"),
    ("a.mkv", "ffv1", "gray16le"),
    ("a.mp4", "libx264", "yuv444p", {"qp": "0"}),
]


@pytest.mark.parametrize("form", FILMS)
def test_numbers_are_judged_for_the_whole_clip(tmp_path, form):
    name, *encoding = form
    kind, white = (np.uint16, 65535) if "gray16le" in encoding else (np.uint8, 255)
    empty, objects = np.zeros_like(WHITE, kind), OBJECTS.astype(kind)
    brief = film(tmp_path / f"brief{name}", [empty, objects, *[empty] * 18], *encoding)
    assert (read(brief, frames=3) == [empty, WHITE, empty]).all()

    fading_in = [NOISE.astype(kind), objects, (WHITE // 255).astype(kind) * white]
    mask = read(film(tmp_path / f"fading{name}", fading_in, *encoding), frames=3)
    assert mask[:2].max() <= 2 and mask[2].max() == 255
    noisy = film(tmp_path / f"noisy{name}", [NOISE.astype(kind)] * 3, *encoding)
    assert read(noisy, frames=3).max() <= 2


DIM = {
    "flat": WHITE // 2,
    "feathered": np.asarray(Image.fromarray(WHITE // 4).filter(ImageFilter.BoxBlur(1))),
    "a ramp": np.tile(np.arange(64, dtype=np.uint8) // 4 * 4, (32, 1)),
}


@pytest.mark.parametrize("name", DIM)
def test_a_dim_mask_stays_soft(tmp_path, name):
    path = saved_as(tmp_path / "a.png", DIM[name])
    assert (read(path) == DIM[name]).all() and (read(path, "loss_mask") == DIM[name]).all()
    assert mask_content(Media(str(path))).revision == 0


def test_a_jpeg_has_no_numbers(tmp_path):
    assert read(saved_as(tmp_path / "a.jpg", OBJECTS)).max() <= 3


def test_sampling_reads_files_pictures_and_arrays_alike(saved, tmp_path):
    spec = mm.load_config(f"from_pretrained={saved('vace')}").spec
    erased = Image.fromarray(np.dstack([PHOTO, 255 - WHITE]))
    files = [saved_as(tmp_path / "painted.png", erased), saved_as(tmp_path / "labels.png", OBJECTS)]
    for mask in [*files, erased, Image.fromarray(OBJECTS), OBJECTS]:
        given = {"mask": mask, "video": np.stack([PHOTO] * 5)}
        found = read_sources(spec, given, None, (5, 32, 64), 8).media["mask"]
        assert (found.numpy() == WHITE / 255).all()
