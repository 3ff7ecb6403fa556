"""Controls and masks that were saved at another rate or size than their clips."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import mm
from mm.common.progress import silent
from mm.data.condition_files import read_condition_file
from mm.data.scanning import scan
from mm.distributed.world import World
from mm.media.base import Framing
from mm.media.clips import channels_first, read_frames
from mm.sampling.conditions import read_sources
from tests.support.checking import SIZE

EVEN = np.arange(90) / 30
WITH_A_PAUSE = EVEN + 0.5 * (np.arange(90) >= 20)


def numbered(index, height=16, width=32):
    """Its level tells which frame it is."""
    return np.full((height, width, 3), 70 + 2 * index, np.uint8)


def write(path, times, pictures=None):
    """Without loss, and with picture i at times[i]. A path with no suffix is a folder."""
    pictures = pictures or [numbered(index) for index in range(len(times))]
    images = list(map(Image.fromarray, pictures))
    if not path.suffix:
        path.mkdir()
        for index, image in enumerate(images):
            image.save(path / f"{index}.png")
    elif path.suffix in (".gif", ".webp"):
        delay = round(1000 * times[1])
        images[0].save(path, save_all=True, append_images=images[1:], duration=delay, lossless=True)
    else:
        with av.open(str(path), "w") as file:
            codec, pixels = ("ffv1", "bgr0") if path.suffix == ".mkv" else ("png", "rgb24")
            stream = file.add_stream(codec, rate=round(1 / (times[-1] - times[-2])))
            stream.height, stream.width, stream.pix_fmt = *pictures[0].shape[:2], pixels
            stream.codec_context.time_base = Fraction(1, 1200)
            for time, picture in zip(times, pictures, strict=True):
                frame = av.VideoFrame.from_ndarray(picture, "rgb24")
                frame.pts, frame.time_base = round(time * 1200), Fraction(1, 1200)
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
    return path


def scanned(root, row, *words):
    (root / "m.jsonl").write_text(json.dumps({"video": "a.mov", "caption": "a"} | row))
    config = mm.load_config(f"data.path={root}/m.jsonl", SIZE, *words)
    return scan(config.data, index=root / "index", condition_kinds=("control", "mask", "reference"))


def both(dataset, clip, kind, framing):
    file = read_condition_file(kind, dataset.condition_files(clip)[kind], framing)
    return channels_first(read_frames(dataset[clip].media, framing)).int(), file.int()


def revision(dataset):
    dataset.hash_condition_files(World(), silent)
    return dataset.condition_key(0)[0][-1]


@pytest.mark.parametrize(
    ("clip_times", "kind", "name", "times"),
    [
        (EVEN, "control", "b.mov", np.arange(90) / 16),
        (EVEN, "control", "b.mkv", np.arange(90) / 60),
        (EVEN, "reference", "b.avi", np.arange(91) / 25),
        (EVEN, "control", "b.gif", np.arange(89) / 10),
        (EVEN[:88], "control", "b.webp", np.arange(85) / 20),
        (EVEN[:88], "control", "b.mov", np.arange(81) / 16),
        (EVEN, "control", "b.mov", np.arange(81) / 16),
        (EVEN, "control", "b.mov", np.arange(93) / 16),
        (WITH_A_PAUSE, "mask", "masks", EVEN),
        (WITH_A_PAUSE, "mask", "b.mov", EVEN),
        (EVEN, "control", "b.mov", WITH_A_PAUSE),
    ],
)
def test_a_file_with_a_frame_for_each_of_the_clips_pairs_one_for_one(
    tmp_path, clip_times, kind, name, times
):
    write(tmp_path / "a.mov", clip_times)
    write(tmp_path / name, times)
    row = {f"{kind}_path": name, "start": 0.3, "end": 2.6}
    dataset = scanned(tmp_path, row, "data.window=all")
    assert len(dataset) == 2 and revision(dataset) == [0, "retimed"]
    for clip, start in [(0, 0), (0, 0.04), (1, 0)]:
        video, file = both(dataset, clip, kind, Framing(9, 16, 32, 8, start))
        assert video.equal(file) and len(video.unique()) > 4


@pytest.mark.parametrize("name", ["b.gif", "b.webp"])
def test_equal_frames_that_a_file_stores_as_one_still_count(tmp_path, name):
    pictures = [numbered(index if index < 30 else index // 10 * 10) for index in range(90)]
    write(tmp_path / "a.mov", EVEN, pictures)
    with Image.open(write(tmp_path / name, np.arange(90) / 10, pictures)) as stored:
        assert stored.n_frames == 36
    dataset = scanned(tmp_path, {"mask_path": name})
    for start in (0, 0.04, 1.1, 1.97):
        video, mask = both(dataset, 0, "mask", Framing(9, 16, 32, 8, start))
        assert video.equal(mask)


@pytest.mark.parametrize(
    ("clip_rate", "rate", "count"), [(30, 16, 48), (30, 16, 45), (30, 30, 70), (25, 24, 85)]
)
def test_a_resampled_control_pairs_by_time_and_keeps_its_stored_latents(
    tmp_path, clip_rate, rate, count
):
    write(tmp_path / "a.mov", np.arange(88) / clip_rate)
    write(tmp_path / "b.mov", np.arange(count) / rate)
    dataset = scanned(tmp_path, {"control_path": "b.mov", "start": 1})
    _, control = both(dataset, 0, "control", Framing(9, 16, 32, 8))
    times = (control[0, :, 0, 0].numpy() - 70) / 2 / rate
    assert np.abs(times - 1 - np.arange(9) / 8).max() <= 0.51 / rate
    assert revision(dataset) == 0


def test_a_control_that_was_cut_is_too_short_only_for_the_clips_last_frames(tmp_path):
    write(tmp_path / "a.mov", EVEN[:88])
    write(tmp_path / "b.mov", np.arange(81) / 16)
    assert len(scanned(tmp_path, {"control_path": "b.mov", "start": 1.6})) == 1
    late = scanned(tmp_path, {"control_path": "b.mov", "start": 1.8})
    assert "too short: it ends at 2.70 s" in late.skipped[0][1]


def gradient(height, width):
    down, across = (np.mgrid[:height, :width] + 0.5) / np.reshape([height, width], (2, 1, 1))
    return (255 * np.dstack([across, down, down])).astype(np.uint8)


@pytest.mark.parametrize("size", [(368, 640), (352, 640), (384, 640), (320, 640), (480, 832)])
def test_a_control_of_a_rounded_size_is_scaled_back(tmp_path, size):
    write(tmp_path / "a.mov", [0, 1], [gradient(360, 640)] * 2)
    write(tmp_path / "b.mov", [0, 1], [gradient(*size)] * 2)
    Image.fromarray(gradient(*size)).save(tmp_path / "b.png")
    for row in [{"control_path": "b.mov"}, {"control_path": "b.png", "crop": [40, 440, 20, 340]}]:
        dataset = scanned(tmp_path, row)
        video, control = both(dataset, 0, "control", Framing(1, 64, 64, 8))
        assert (video - control).abs().max() <= 2
        assert revision(dataset) == [0, "stretched"]


def test_other_proportions_are_still_skipped(tmp_path):
    write(tmp_path / "a.mov", [0, 1], [gradient(360, 640)] * 2)
    for size in [(400, 640), (480, 640), (370, 640), (640, 384), (512, 768), (64, 64)]:
        Image.new("L", size[::-1]).save(tmp_path / f"{size[0]}.png")
        dataset = scanned(tmp_path, {"control_path": f"{size[0]}.png"})
        assert "has other proportions" in dataset.skipped[0][1]


@pytest.mark.parametrize("mask", ["masks", "mask.mov"])
def test_sampling_lines_them_up_with_its_video(saved, tmp_path, mask):
    def marked(height):
        return [gradient(height, 160)[..., [0] * 3] // 4 + 2 * index for index in range(90)]

    given = {
        "video": write(tmp_path / "a.mov", WITH_A_PAUSE, marked(90)),
        "control": write(tmp_path / "b.mov", np.arange(90) / 16, marked(96)),
        "mask": write(tmp_path / mask, np.arange(90) / 60, marked(96)),
    }
    spec = mm.load_config(f"from_pretrained={saved('vace')}").spec
    read = read_sources(spec, given, None, (25, 32, 32), 8).media
    assert (read["control"] - read["video"]).abs().max() < 1.1 / 127.5
    assert (2 * read["mask"] - 1 - read["video"]).abs().max() < 1.1 / 127.5
