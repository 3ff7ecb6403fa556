import struct
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import mm
from mm.media import video
from mm.media.base import Media
from mm.media.probing import probe
from mm.media.writing import write_video
from tests.support.media import assert_shows_scene, damage, encode, scene


def read(path, frames=9, height=24, width=32, fps=8, **more):
    return mm.data.read_clip(path, frames=frames, height=height, width=width, fps=fps, **more)


def as_bytes(clip):
    return ((clip.permute(1, 2, 3, 0).numpy() + 1) * 127.5).round()


def untag(stream):
    stream.codec_context.colorspace = 2


def silence_first(path):
    with av.open(str(path), "w") as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        with av.open(str(encode(path.with_suffix(".mov")))) as source:
            stream = container.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    container.mux(packet)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 40000), "f4"), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux(audio.encode(frame) + audio.encode())
    return path


UNEVEN = [*np.arange(0, 0.5, 1 / 60), *np.arange(0.5, 2, 1 / 20)]
BT709 = ("ITU709", 1)
FORMS = {
    "plain.mp4": {},
    "60.mp4": {"rate": 60},
    "8.mp4": {"rate": 8},
    "ntsc.mp4": {"rate": Fraction(30000, 1001)},
    "variable.mp4": {"times": UNEVEN, "rate": 60},
    "late.mkv": {"offset": 10},
    "bt709.mp4": {"matrix": BT709},
    "untagged-hd.mp4": {
        "matrix": BT709,
        "prepare": untag,
        "draw": lambda t: scene(t, 720, 960),
        "rate": 8,
    },
    "untagged-sd.mp4": {"prepare": untag},
    "full.webm": {"codec": "libvpx-vp9", "full_range": True},
    "full.mp4": {"full_range": True, "matrix": BT709},
    "10-bit.mp4": {"codec": "libx265", "pixels": "yuv420p10le"},
    "odd.mp4": {"pixels": "yuv444p", "draw": lambda t: scene(t, 49, 67)},
    "b-frames.avi": {},
    "mjpeg.avi": {"codec": "mjpeg", "pixels": "yuvj420p", "full_range": True},
    "stream.ts": {},
    "rgb.mov": {"codec": "png", "pixels": "rgb24"},
    "http:海 2.final [50%d].MOV": {},
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_shows_the_same_two_seconds(tmp_path, name):
    path = encode(tmp_path / name, **FORMS[name])
    assert_shows_scene(read(path, frames=16))
    assert probe(Media(str(path))).seconds == pytest.approx(2, abs=0.06)


def test_a_longer_sound_track_that_comes_first_is_ignored(tmp_path):
    path = silence_first(tmp_path / "a.mp4")
    assert_shows_scene(read(path))
    assert probe(Media(str(path))).seconds == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(
    ("matrix", "store"),
    [
        ((0, 1, -1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda picture: np.rot90(picture, 2)),
        ((0, -1, 1, 0), lambda picture: np.rot90(picture, 3)),
        ((-1, 0, 0, 1), np.fliplr),
        ((0, 1, 1, 0), lambda picture: picture.swapaxes(0, 1)),
    ],
)
def test_the_display_matrix_is_applied(tmp_path, matrix, store):
    path = encode(tmp_path / "phone.mp4", draw=lambda t: store(scene(t)))
    data, (a, b, c, d) = bytearray(path.read_bytes()), (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    assert_shows_scene(read(path))
    assert probe(Media(str(path)))[:2] == (48, 64)


@pytest.mark.parametrize("pixel_aspect", [1, 2])
def test_a_square_stays_square_and_centred(tmp_path, pixel_aspect):
    picture = np.zeros((64, 128, 3), np.uint8)
    picture[16:48, 48:80] = 255

    def tag(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)

    path = encode(tmp_path / "a.mp4", draw=lambda t: picture[:, ::pixel_aspect], prepare=tag)
    lit = np.argwhere(read(path, 1, 32, 32)[0, 0].numpy() > 0)
    assert [lit.min(0).tolist(), lit.max(0).tolist()] == [[8, 8], [23, 23]]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_a_late_window_seeks_instead_of_decoding_everything(tmp_path, monkeypatch, suffix):
    path = encode(tmp_path / f"a.{suffix}", np.arange(0, 60, 1 / 24), options={"g": "24"})
    timed, decoded = video.Timed, []
    monkeypatch.setattr(video, "Timed", lambda *fields: decoded.append(1) or timed(*fields))
    assert_shows_scene(read(path, start=51.3), start=51.3)
    assert len(decoded) < 150
    assert probe(Media(str(path))).seconds == pytest.approx(60, abs=0.1)


def test_a_held_frame_lasts_until_the_next_one(tmp_path):
    path = encode(tmp_path / "screen.mkv", [0, 1, 1.5])
    greys = as_bytes(read(path, frames=10))[:, -2, -2, 0]
    assert greys == pytest.approx([20] * 8 + [100] * 2, abs=3)


def test_the_last_frame_counts_and_no_more(tmp_path):
    path = encode(tmp_path / "a.mp4", np.arange(9) / 8, rate=8)
    assert_shows_scene(read(path, frames=9))
    with pytest.raises(mm.UserError, match="9 of the 10 frames"):
        read(path, frames=10)


def test_grey_and_transparent_video(tmp_path):
    grey = encode(tmp_path / "g.mov", codec="png", pixels="gray", draw=lambda t: scene(0) * 0 + 90)
    assert as_bytes(read(grey)) == pytest.approx(90, abs=1)
    half = np.full((48, 64, 4), (200, 0, 0, 128), np.uint8)
    clear = encode(tmp_path / "a.mov", codec="png", pixels="rgba", draw=lambda t: half)
    assert as_bytes(read(clear))[0, 0, 0] == pytest.approx([227, 127, 127], abs=2)


@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_is_tone_mapped(tmp_path, transfer, grey, white):
    """The signal levels of a grey card (26 nits) and of diffuse white are from ITU-R BT.2408."""
    picture = np.zeros((48, 64, 3))
    picture[:24, :32], picture[:24, 32:], picture[24:, :32] = grey, white, 1

    def tag(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, 9

    signal = (picture * 65535).astype(np.uint16)
    settings = {"codec": "libx265", "pixels": "yuv420p10le", "matrix": ("BT2020", 9)}
    path = encode(tmp_path / "hdr.mp4", draw=lambda t: signal, prepare=tag, **settings)
    shown = as_bytes(read(path, 1))[0, [6, 6, 18, 18], [8, 24, 8, 24], 1]
    assert shown[0] == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=4)
    assert 215 < shown[1] < shown[2] and shown[3] < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"a.{suffix}"
    options = {} if suffix == "tiff" else {"quality": 98, "lossless": True}
    Image.fromarray(np.rot90(scene(0))).save(path, exif=exif, **options)
    assert_shows_scene(read(path, 1))
    assert probe(Media(str(path)))[:3] == (48, 64, 0)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), [100] * 3),
        (Image.new("L", (8, 8), 60), [60] * 3),
        (Image.new("RGBA", (8, 8), (9, 9, 9, 0)), [255] * 3),
        (Image.new("RGB", (8, 8), (255, 0, 0)).convert("P"), [255, 0, 0]),
    ],
)
def test_image_modes(tmp_path, image, expected):
    image.save(tmp_path / "a.png")
    assert as_bytes(read(tmp_path / "a.png", 1))[0, 0, 0].tolist() == expected


def sound_only(path):
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))


def playlist(path):
    encode(path.with_name("other.mp4"))
    path.write_text("ffconcat version 1.0\nfile other.mp4\n")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.mkdir(), "folder with no images"),
        (lambda path: encode(path, np.arange(6) / 24), "too short"),
        (lambda path: path.write_bytes(encode(path).read_bytes()[:900]), "cut off"),
        (lambda path: path.write_text("<html>403</html>"), "web page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: damage(encode(path)), "damaged|too short"),
        (sound_only, "no video stream"),
        (playlist, "not a video"),
    ],
)
def test_a_broken_file_is_refused_by_name_and_cause(tmp_path, make, cause):
    make(tmp_path / "bad.mp4")
    with pytest.raises(mm.UserError, match=f"bad.mp4: .*({cause})"):
        read(tmp_path / "bad.mp4")


def test_a_cut_off_file_is_as_long_as_what_is_left_of_it(tmp_path):
    path = encode(tmp_path / "a.mp4", np.arange(0, 20, 1 / 24), muxer={"movflags": "faststart"})
    with av.open(str(path)) as container:
        end = next(p.pos for p in container.demux() if p.pts * p.time_base >= 5)
    path.write_bytes(path.read_bytes()[:end])
    assert probe(Media(str(path))).seconds == pytest.approx(5, abs=0.3)


def test_absurd_sizes_are_refused(tmp_path):
    Image.new("1", (12000, 12000)).save(tmp_path / "huge.png")
    with pytest.raises(mm.UserError, match="huge.png: .*above the limit"):
        read(tmp_path / "huge.png", 1)
    with pytest.raises(mm.UserError, match="height=100000"):
        read(tmp_path / "huge.png", height=100_000)


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_what_we_write_reads_back(tmp_path, suffix):
    write_video(tmp_path / f"a.{suffix}", np.stack([scene(i / 8) for i in range(9)]), 8)
    assert_shows_scene(read(tmp_path / f"a.{suffix}"))


def test_the_same_frames_give_the_same_mp4(tmp_path):
    blocks = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    frames = np.stack([np.roll(blocks.repeat(8, 0).repeat(8, 1), 2 * t, 1) for t in range(12)])
    for index in range(20):
        write_video(tmp_path / f"{index}.mp4", frames, 8)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
