"""Videos with a flash and a click at one instant, written and read with plain PyAV."""

from fractions import Fraction

import av
import numpy as np

HUM = 0.02  # under the click, so that no part of the track is digital silence
_CODECS = {".mp4": "aac", ".ts": "aac", ".mkv": "flac", ".mov": "pcm_s16le", ".avi": "pcm_s16le"}
_CODECS |= {".mxf": "pcm_s16le", ".wav": "pcm_s16le"}
_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}


def click(seconds, at, rate, channels=2):
    """[channels, N]: a hum, and a pulse of about a millisecond that peaks at `at`."""
    times = np.arange(round(seconds * rate)) / rate
    wave = HUM * np.sin(2 * np.pi * 220 * times) + 0.8 * np.exp(-(((times - at) / 4e-4) ** 2))
    return np.tile(wave.astype(np.float32), (channels, 1))


def write_tracks(path, frames, fps, tracks, video_start=0.0):
    """Each track has `rate` and `pieces` of (start, samples).

    It may have `codec`, `layout`, `default`, `disposition`, `tags`, the samples in a `packet`, and
    `stamps`, which turns its packets' times into those that the file gets. With no frames, the file
    is of sound alone.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    fps = Fraction(fps).limit_denominator(1001)
    with av.open(f"file:{path}", "w") as container:
        if len(frames):
            options = {"crf": "12", "g": "12", "x264-params": "cpu-independent=1"}
            if path.suffix == ".mxf":
                video = container.add_stream("mpeg2video", fps)
            else:
                video = container.add_stream("libx264", fps, options)
            video.height, video.width, video.pix_fmt = *frames.shape[1:3], "yuv420p"
        streams = []
        for track in tracks:
            layout = track.get("layout") or _LAYOUTS[len(track["pieces"][0][1])]
            codec = track.get("codec") or _CODECS[path.suffix]
            streams.append(container.add_stream(codec, track["rate"], layout=layout))
            if track.get("default"):
                streams[-1].disposition = av.stream.Disposition.default
            if "disposition" in track:
                streams[-1].disposition = av.stream.Disposition[track["disposition"]]
            streams[-1].metadata.update(track.get("tags", {}))
        packets = []
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = round(video_start * fps) + index, 1 / fps
            packets += video.encode(frame)
        if len(frames):
            packets += video.encode()
        for track, stream in zip(tracks, streams, strict=True):
            rate, size, encoded = track["rate"], track.get("packet", 1024), []
            for start, samples in track["pieces"]:
                for first in range(0, samples.shape[1], size):
                    packed = np.ascontiguousarray(samples[:, first : first + size].T).reshape(1, -1)
                    frame = av.AudioFrame.from_ndarray(packed, "flt", stream.layout.name)
                    frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
                    frame.pts = round(start * rate) + first
                    encoded += stream.encode(frame)
            encoded += stream.encode()
            if "stamps" in track:
                _restamp(encoded, track["stamps"])
            packets += encoded
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def _restamp(packets, stamps):
    """The order of decoding stays, also where the new times repeat or go back."""
    tick = packets[0].time_base
    times = stamps(np.array([float(packet.pts * tick) for packet in packets]))
    ticks = np.round(times / float(tick)).astype(int)
    ranks = np.arange(len(ticks))
    rising = np.minimum.accumulate((ticks - ranks)[::-1])[::-1] + ranks
    for packet, pts, dts in zip(packets, ticks.tolist(), rising.tolist(), strict=True):
        packet.pts, packet.dts = pts, dts


def tone(hertz, seconds, rate=48000):
    """[1, N], at half of full scale."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * hertz * times)).astype(np.float32)[None]


def level_of(hertz, samples, rate):
    """The amplitude of that tone in each of [channels, N]."""
    samples = np.asarray(samples)
    wave = np.exp(2j * np.pi * hertz * np.arange(samples.shape[1]) / rate)
    return 2 * np.abs(samples @ wave) / samples.shape[1]


def flash(seconds, at, fps, height, width):
    """[T, H, W, 3] bytes: dark, but for the frame at `at`."""
    frames = np.full((round(seconds * fps), height, width, 3), 16, np.uint8)
    frames[round(at * fps)] = 240
    return frames


def write_flash_and_click(
    path, seconds, at, fps, height, width, rate=48000, channels=2, *, codec=None, starts=(0.0, 0.0)
):
    """Both are `at` seconds after the first frame, which should be a frame's time.

    `starts` are the times of the first frame and the first sample on the file's clock.
    """
    lead = starts[0] - starts[1]
    samples = click(seconds + lead, at + lead, rate, channels)
    track = {"rate": rate, "codec": codec, "pieces": [(starts[1], samples)]}
    return write_tracks(path, flash(seconds, at, fps, height, width), fps, [track], starts[0])


def flash_time(frames, fps):
    """Of the first of the brightest of [T, H, W, 3]."""
    light = np.asarray(frames, np.float32).reshape(len(frames), -1).mean(1)
    return int(np.argmax(light >= light.max() - 0.05 * np.ptp(light))) / fps


def click_time(samples, rate):
    """Of the loudest of [channels, N]."""
    return int(np.abs(np.asarray(samples)).sum(0).argmax()) / rate


def read_mp4(path):
    """(frames, fps, samples, rate), with samples from the first frame's time on, or None twice."""
    with av.open(f"file:{path}") as container:
        fps = float(container.streams.video[0].average_rate)
        decoded = list(container.decode(*container.streams))
    pictures = [frame for frame in decoded if isinstance(frame, av.VideoFrame)]
    frames = np.stack([frame.to_ndarray(format="rgb24") for frame in pictures])
    if not (heard := [frame for frame in decoded if isinstance(frame, av.AudioFrame)]):
        return frames, fps, None, None
    samples, rate = np.concatenate([frame.to_ndarray() for frame in heard], 1), heard[0].sample_rate
    late = round((heard[0].time - pictures[0].time) * rate)
    return frames, fps, np.pad(samples, ((0, 0), (max(0, late), 0)))[:, max(0, -late) :], rate
