"""What the verdict measures on one clip, against closed forms."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mm.demo import balls
from mm.evaluation.features import thumbnails
from mm.evaluation.likeness import PIXELS, Subject, patch_colours, within_mask
from mm.evaluation.sound import sound_measures
from mm.evaluation.speed import speed
from mm.evaluation.verdict.copies import TrainingClips
from mm.media.audio import Sound
from mm.media.base import Framing, Media
from mm.media.writing import write_video

RANDOM = np.random.default_rng(0)


def ball(colour="red", way="left", variant=0):
    return balls.draw(colour, way, (6, 64, 64), variant)


def as_bytes(frames):
    return (frames.clip(0, 1) * 255).round().astype(np.uint8)


@pytest.mark.parametrize("contrast", [1, 0.3])
def test_speed_is_the_distance_covered_at_any_contrast(contrast):
    # The ball crosses 0.55 of the picture in five steps, which take half a second.
    assert speed(as_bytes(contrast * ball()), 10) == pytest.approx(1.1, rel=0.05)


def test_noise_and_flicker_are_no_speed():
    frozen = ball()[2:3].repeat(6, 0)
    flickering = frozen * np.resize([1, 0.6], 6)[:, None, None, None]
    assert speed(as_bytes(flickering + RANDOM.normal(0, 0.03, frozen.shape)), 10) < 0.05


def test_a_tone_is_clear_noise_is_not_and_silence_has_no_figures(tmp_path):
    def measures(wave):
        sound = Sound(np.stack([wave, wave]).astype(np.float32), 16_000)
        write_video(tmp_path / "clip.mp4", ball(), 6, sound=sound)
        return sound_measures(Media(str(tmp_path / "clip.mp4")), Framing(6, 64, 64, 6))

    tone = measures(0.4 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000))
    assert tone["loudness"] == pytest.approx(0.4 / 2**0.5, rel=0.05) and tone["clarity"] > 0.95
    assert measures(RANDOM.normal(0, 0.1, 16_000))["clarity"] < 0.1
    assert measures(np.zeros(16_000)) == {}


def test_within_a_mask_neither_the_background_nor_the_place_counts():
    def features(subject, ground, place):
        """Each kind of thing has a colour of its own, and a direction among the features."""
        kinds = torch.full((1, 4, 4), ground)
        kinds[:, place, place] = subject
        patches = F.one_hot(kinds, 3).float()
        pixels = F.interpolate(patches.permute(0, 3, 1, 2), scale_factor=PIXELS)
        looks = F.normalize(patches.mean((0, 1, 2)), dim=0)
        return {"patches": patches, "looks": looks, "colours": patch_colours(pixels)}

    real = features(0, 1, 0)
    mask = torch.zeros(1, 32, 32, dtype=torch.uint8)
    mask[:, :8, :8] = 255
    elsewhere, impostor = features(0, 2, 3), features(2, 1, 0)
    masked, whole = Subject([real | within_mask(real, mask)], 1), Subject([real], 2)
    assert [value.item() for value in masked.likeness(elsewhere).values()] == [1, 1]
    assert [value.item() for value in masked.likeness(impostor).values()] == [0, 0]
    assert whole.likeness(impostor)["likeness_of_colours"] == pytest.approx(15 / 16)
    assert whole.likeness(elsewhere)["likeness_of_colours"] == pytest.approx(1 / 16)


@pytest.mark.parametrize("frames", [slice(None), slice(1, 2)], ids=["clips", "stills"])
@pytest.mark.parametrize("has_held_out", [True, False])
def test_a_noisy_copy_is_found_and_a_new_clip_is_not(frames, has_held_out):
    trained = [thumbnails(as_bytes(ball("red", way)[frames])) for way in ("left", "up")]
    held_out = [thumbnails(as_bytes(ball("green", "right")))] if has_held_out else []
    clips = TrainingClips(trained, held_out)
    assert clips.is_copied_by(thumbnails(as_bytes(ball() + RANDOM.normal(0, 0.03, (6, 64, 64, 3)))))
    assert not clips.is_copied_by(thumbnails(as_bytes(ball("blue", "down"))))
