"""Which of a file's tracks make up its sound: one of several versions, or one for each channel."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

SILENCE = 2**-14  # above the dither that an editor adds to an empty 16-bit track
# By stream index, the speaker that each of a track's channels feeds, if any. In place of that, None
# stands for a track that is the whole sound as it is.
Speakers = dict[int, tuple[str | None, ...] | None]

_COMMENTARY = Disposition.comment | Disposition.visual_impaired | Disposition.descriptions
_SURROUND = ("FL", "FR", "FC", "LFE", "BL", "BR")
_TITLES = {
    "FL": "l|left|front left|left front",
    "FR": "r|right|front right|right front",
    "FC": "c|center|centre",
    "LFE": "lfe",
    "SL": "ls|left surround",
    "SR": "rs|right surround",
}


def default_track(container: InputContainer) -> av.AudioStream:
    tracks = container.streams.audio
    return next((track for track in tracks if track.disposition & Disposition.default), tracks[0])


def choose_tracks(container: InputContainer) -> Speakers:
    """Reads on until what it would choose has been heard, so an empty channel takes it all."""
    default = default_track(container)
    tracks = [track for track in container.streams.audio if track.codec_context is not None]
    if len(tracks) == 1 and not _has_numbered_channels(default):
        return {default.index: None}
    expected = _choose(tracks, default, [track.index for track in tracks])
    needed = {track.index: 3 if _has_numbered_channels(track) else 1 for track in tracks}
    heard: dict[int, set[int]] = {track.index: set() for track in tracks}
    to_floats = defaultdict[object, av.AudioResampler](lambda: av.AudioResampler("flt"))
    for packet in container.demux(tracks):
        index = packet.stream.index
        if len(heard[index]) < needed[index]:
            heard[index] |= _channels_heard(packet, to_floats)
        if all(len(heard[index]) >= needed[index] for index in expected):
            break
    names = _choose(tracks, default, [index for index, channels in heard.items() if channels])
    if len(names) > 1:
        return {index: (name,) for index, name in names.items()}
    [lead] = (track for track in tracks if track.index in names)
    if _has_numbered_channels(lead) and 1 <= len(heard[lead.index]) <= 2:
        sides = dict(zip(sorted(heard[lead.index]), ("FL", "FR"), strict=False))
        return {lead.index: tuple(map(sides.get, range(lead.layout.nb_channels)))}
    return {lead.index: None}


def _has_numbered_channels(track: av.AudioStream) -> bool:
    """Some cameras put their four or eight inputs in one track, and name no speakers."""
    names = [channel.name for channel in track.layout.channels]
    return len(names) % 4 == 0 and set(names) == {"NONE"}


def _channels_heard(packet: av.Packet, to_floats: Mapping[object, av.AudioResampler]) -> set[int]:
    """`to_floats` has a converter for each track and kind of frame."""
    heard: set[int] = set()
    with suppress(av.FFmpegError):  # Damage matters only where it is read.
        for frame in packet.decode():
            assert isinstance(frame, av.AudioFrame)
            kind = packet.stream.index, frame.format.name, frame.layout.name, frame.sample_rate
            frame.pts = None
            for floats in to_floats[kind].resample(frame):
                is_loud = np.abs(floats.to_ndarray().reshape(floats.samples, -1)) > SILENCE
                heard.update(np.flatnonzero(is_loud.any(axis=0)).tolist())
    return heard


def _choose(
    tracks: Sequence[av.AudioStream], default: av.AudioStream, heard: Collection[int]
) -> dict[int, str]:
    """The default track, or the first other one if that is empty; with its other channels."""
    others = (track for track in tracks if not track.disposition & _COMMENTARY)
    lead = next((track for track in (default, *others) if track.index in heard), default)
    alike = [track for track in tracks if _kind(track) == _kind(lead)]
    if lead.layout.nb_channels == 1 and len(alike) > 1:
        speakers = _labelled(alike, heard) or _in_order(alike, lead, heard)
        if len(speakers) > 1:
            return speakers
    return {lead.index: "FC"}


def _kind(track: av.AudioStream) -> tuple[object, ...]:
    """What the channels of one recording have in common."""
    language = (track.language or "und").lower()
    role = track.disposition & ~Disposition.default
    return track.codec_context.name, track.rate, track.layout.nb_channels, language, role


def _title(track: av.AudioStream) -> str:
    tags = {key.lower(): value for key, value in track.metadata.items()}
    return (tags.get("title") or tags.get("name") or tags.get("handler_name", "")).strip().lower()


def _label(track: av.AudioStream) -> str:
    titled = (name for name, titles in _TITLES.items() if re.fullmatch(titles, _title(track)))
    return next(titled, track.layout.channels[0].name)


def _labelled(tracks: Sequence[av.AudioStream], heard: Collection[int]) -> dict[int, str]:
    """The first track of each speaker, if the file says which they are."""
    first = {_label(track): track.index for track in reversed(tracks)}
    if not {"FL", "FR"} <= first.keys():
        return {}
    # Plain mono is called the centre too, so that counts only in surround. DL and DR are a downmix.
    is_surround = bool(first.keys() & {"LFE", "BL", "SL", "BC"})
    names = first.keys() - {"DL", "DR", "NONE"} if is_surround else {"FL", "FR"}
    speakers = {first[name]: name for name in sorted(names)}
    return speakers if any(index in heard for index in speakers) else {}


def _in_order(
    tracks: Sequence[av.AudioStream], lead: av.AudioStream, heard: Collection[int]
) -> dict[int, str]:
    """Left and right, from a camera's or an editor's numbered tracks.

    Those are lossless, or come four or more at a time. Tracks with titles of their own, or of
    which a later one is marked as the default, are versions to choose from.
    """
    tracks = [t for t in tracks if re.sub(r"\d", "", _title(t)) == re.sub(r"\d", "", _title(lead))]
    is_chosen = lead.disposition & ~tracks[0].disposition & Disposition.default
    is_lossless = lead.codec_context.name.startswith(("pcm_", "flac", "alac"))
    if is_chosen or not (is_lossless or len(tracks) >= 4):
        return {}
    indices = [track.index for track in tracks]
    if len(indices) == len(_SURROUND):
        surround = dict(zip(indices, _SURROUND, strict=True))
        if all(index in heard or name == "LFE" for index, name in surround.items()):
            return surround
    return dict(zip((index for index in indices if index in heard), ("FL", "FR"), strict=False))
