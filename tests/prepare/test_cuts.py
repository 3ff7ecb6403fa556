"""Cuts, flashes and dissolves at known frames of real footage."""

import av
import cv2
import numpy as np
import pytest

from tests.support import media
from tests.support.preparing import Page, prepare, rows_of, texture

BIKES_CUTS = [30, 76, 137, 187, 242]
# Each shot is one clip, so the rows are the shots.
WHOLE_SHOTS = ["data.frames=129", "data.buckets=auto", "--min-seconds", 0.7, "--held-out", 0]
WHOLE_SHOTS += ["--min-difference", 0, "--min-motion", 0, "--max-blur", 99]


@pytest.fixture(scope="module")
def real(footage):
    def decoded(name):
        with av.open(str(footage / f"{name}.mp4")) as file:
            frames = file.decode(video=0)
            return np.stack([f.to_ndarray(format="rgb24", width=320, height=136) for f in frames])

    return {name: decoded(name) for name in ("bikes", "bigbuckbunny", "carphone_pristine")}


def shots(tmp_path, pictures, *more, rate=25):
    """The first and the end frame of each clip."""
    pictures = np.clip(pictures, 0, 255).astype(np.uint8)
    times, options = np.arange(len(pictures)) / rate, {"crf": "18", "preset": "veryfast"}
    draw = lambda time: pictures[round(rate * time)]  # noqa: E731
    media.encode(tmp_path / "raw/a.mp4", times, rate=rate, draw=draw, options=options)
    out = prepare(tmp_path / "raw", tmp_path / "set", *WHOLE_SHOTS, *more)
    return [
        tuple(round(rate * float(row[end])) for end in ("start", "end")) for row in rows_of(out)
    ]


def grey(pictures):
    levels = np.stack([cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY) for picture in pictures])
    return levels[..., None].repeat(3, -1)


def dissolved(first, second, count, eased=False):
    share = np.arange(1, count + 1, dtype=np.float32)[:, None, None, None] / (count + 1)
    if eased:
        share = (1 - np.cos(np.pi * share)) / 2
    blend = first[-count:] * (1 - share) + second[:count] * share
    return np.concatenate([first[:-count], blend, second[count:]])


LOOKS = {
    "grey": lambda pictures: 0.7 * grey(pictures) + 30,
    "sepia": lambda pictures: grey(pictures) * np.array([0.6, 0.5, 0.35], np.float32) + 50,
    "dim": lambda pictures: 0.25 * grey(pictures),
    "log": lambda pictures: 0.2 * grey(pictures) + 0.05 * pictures + 100,
    "pillarboxed": lambda pictures: np.pad(
        0.5 * grey(pictures)[:, :, 70:250] + 60, ((0, 0), (0, 0), (30, 30), (0, 0))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("look", LOOKS)
def test_footage_with_little_colour_or_contrast_is_cut_as_in_colour(real, tmp_path, look):
    expected = list(zip([0, *BIKES_CUTS], BIKES_CUTS, strict=False))
    assert shots(tmp_path, LOOKS[look](real["bikes"])) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "strengths",
    [[1], [1, 1, 1], [1, 0.6, 0.3, 0.1], [9, 9], [1, 0, 0, 1], [-0.4]],
    ids=["one", "three", "fading", "white", "twice", "dark"],
)
def test_a_flash_is_no_cut(real, tmp_path, strengths):
    pictures = real["bigbuckbunny"][30:100].astype(np.float32)
    for frame, strength in enumerate(strengths, 30):
        pictures[frame] = (1 + strength / 2) * pictures[frame] + 90 * strength
    assert shots(tmp_path, pictures) == [(0, 70)]


@pytest.mark.slow
@pytest.mark.parametrize("between", ["white frame", "other shot", "black frame"])
def test_what_only_looks_like_a_flash_still_ends_the_clip(real, tmp_path, between):
    bunny, car = real["bigbuckbunny"], real["carphone_pristine"]
    middle, after = {
        "white frame": (0 * bunny[:1] + 255, car[:30] * (bunny.mean() / car.mean())),
        "other shot": (car[:1] + 60.0, bunny[31:61]),
        "black frame": (0 * bunny[:1], bunny[31:61]),
    }[between]
    assert shots(tmp_path, np.concatenate([bunny[:30], middle, after])) == [(0, 30), (31, 61)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "look"), [(12, None), (4, None), (25, "eased"), (50, None), (12, "pillarboxed")]
)
def test_no_clip_holds_both_sides_of_a_dissolve(real, tmp_path, count, look):
    second = real["bikes"][76:137] if count == 12 else real["carphone_pristine"]
    pictures = dissolved(real["bigbuckbunny"][: 58 + count], second, count, look == "eased")
    if look in LOOKS:
        pictures = LOOKS[look](pictures.astype(np.uint8))
    (start, first_end), (second_start, end) = shots(tmp_path, pictures)
    assert (start, end) == (0, len(pictures))
    # At most a trace of the other shot is left, and under a third of a second is lost.
    assert 58 - 8 < first_end <= 58 + count // 6
    assert 58 + count - count // 6 <= second_start < 58 + count + 8
    (card,) = Page(tmp_path / "set").dropped
    assert card.section == "Dropped: dissolve" and card.picture and "--cut-ratio" in card.text


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 255])
def test_fades_are_left_out(real, tmp_path, level):
    blank = np.full_like(real["bikes"][:16], level)
    first = dissolved(dissolved(blank, real["bigbuckbunny"][:80], 15), blank, 15)
    pictures = dissolved(np.concatenate([first, blank[:15]]), real["carphone_pristine"][:60], 15)
    found = shots(tmp_path, pictures)
    assert np.abs(np.array(found) - [(16, 66), (97, 142)]).max() <= 4


@pytest.mark.slow
def test_flicker_hides_no_cut(real, tmp_path):
    gains = 0.7 + 0.06 * np.random.default_rng(0).standard_normal((250, 1, 1, 1), np.float32)
    expected = list(zip([0, *BIKES_CUTS], BIKES_CUTS, strict=False))
    assert shots(tmp_path, gains * grey(real["bikes"]) + 20) == expected


@pytest.mark.slow
def test_a_flash_just_after_a_cut_does_not_hide_it(real, tmp_path):
    second = real["carphone_pristine"][:30].astype(np.float32)
    second[1] = 1.5 * second[1] + 90
    assert shots(tmp_path, np.concatenate([real["bigbuckbunny"][:30], second])) == [
        (0, 30),
        (30, 60),
    ]


@pytest.mark.slow
def test_two_shots_with_a_white_frame_between_them_are_no_dissolve(real, tmp_path):
    pictures = real["bikes"][76:187].copy()
    pictures[61] = 255
    assert shots(tmp_path, pictures) == [(0, 61), (62, 111)]


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["right", "up"])
def test_no_clip_holds_both_sides_of_a_wipe(real, tmp_path, direction):
    first, second = real["bigbuckbunny"][:52], real["carphone_pristine"][:52]
    down, across = np.mgrid[1:0:136j, 0:1:320j]
    pictures = np.concatenate([first, second[12:]])
    for frame in range(12):
        uncovered = (across if direction == "right" else down) < (frame + 1) / 13
        pictures[40 + frame][uncovered] = second[frame][uncovered]
    assert np.abs(np.array(shots(tmp_path, pictures)) - [(0, 39), (53, 92)]).max() <= 1


@pytest.mark.slow
def test_a_thing_that_crosses_the_picture_is_no_wipe(tmp_path):
    pictures = np.zeros((90, 96, 128, 3))
    for frame, picture in enumerate(pictures):
        picture[30:54, 5 * frame % 128 :][:, :24] = 255
    assert shots(tmp_path, pictures, "--bar-level", 0) == [(0, 90)]


def test_an_area_that_lights_up_is_no_dissolve(tmp_path):
    assert shots(tmp_path, np.stack([media.scene(frame / 25) for frame in range(50)])) == [(0, 50)]


def slides(count, seconds):
    """Still pictures at 10 fps, each with a second's dissolve into the next."""
    stills = [texture(seed)[None, :, :128].repeat(10 * seconds + 20, 0) for seed in range(count)]
    pictures = stills[0]
    for still in stills[1:]:
        pictures = dissolved(pictures, still, 10)
    return pictures


def test_every_dissolve_of_a_slide_show_is_found_and_spans_start_after_it(tmp_path):
    found = shots(tmp_path, slides(3, 4), "data.frames=17", rate=10)
    # A clip of 17 frames at 8 fps takes 22 of these.
    assert found == [(0, 22), (22, 44), (60, 82), (82, 100), (110, 132), (132, 154)]


def test_a_high_cut_ratio_keeps_dissolves(tmp_path):
    assert shots(tmp_path, slides(2, 1), "--cut-ratio", 1000, rate=10) == [(0, 50)]
