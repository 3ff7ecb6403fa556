"""Where the sound that a row names begins in its clip's file."""

from mm.data.sound import sound_start
from mm.media.audio import sound_seconds
from mm.media.base import Media
from mm.media.probing import probe, probe_whole
from mm.media.span import Span


def start_of(sound: Media, clip: Media) -> float:
    """As training finds it for a row that does not say."""
    facts = probe(clip)
    seconds = sound_seconds(sound) or probe_whole(sound).seconds
    return sound_start(Span(facts.start, facts.start + facts.seconds), seconds)
