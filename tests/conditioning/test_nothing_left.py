"""No sample trains with all of it given."""

import pytest
import torch

import mm
from mm.data.scanning import scan
from mm.nn.features import Features
from tests.support import media, models


@pytest.mark.parametrize("name", ["hunyuan-i2v", "wan-last-frame"])
def test_an_image_to_video_model_skips_stills(saved, conditioned, name):
    job = models.every()[name].job(saved(name), conditioned)
    ((file, reason),) = scan(mm.load_config(job).data).skipped
    assert file.endswith("still.png") and "nothing to learn" in reason
    assert not scan(mm.load_config(job, "data.skip_stills=false").data).skipped


def test_hunyuan_image_to_video_refuses_a_set_of_stills(saved, tmp_path):
    (stills := tmp_path / "stills").mkdir()
    media.write_stills(stills, 2)
    job = models.every()["hunyuan-i2v"].job(saved("hunyuan-i2v"), stills)
    with pytest.raises(mm.UserError, match=r"data\.skip_stills=false"):
        mm.train(job, f"train.output_dir={tmp_path}/run")


@pytest.mark.parametrize(
    ("name", "frames", "kinds", "white_frames", "learned"),
    [
        ("wan", 5, {"first_frame", "last_frame"}, 0, [0, 1]),
        ("wan", 9, {"first_frame", "last_frame"}, 0, [0, 1, 0]),
        ("ltx2", 9, {"mask"}, 0, [1, 1, 1]),
        ("ltx2", 9, {"mask"}, 1, [1, 0, 0]),
        ("ltx2", 9, {"mask", "first_frame"}, 1, [0, 1, 1]),
    ],
)
def test_a_condition_that_would_cover_the_rest_is_dropped(
    saved, name, frames, kinds, white_frames, learned
):
    model = mm.SoRAModel(mm.load_config(f"from_pretrained={saved(name)}"))
    clip, mask = torch.zeros(3, frames, 16, 16), -torch.ones(3, frames, 16, 16)
    mask[:, :white_frames] = 1
    kinds, spec = frozenset(kinds), model.spec
    latents = spec.conditioning.select(
        spec.encode(clip, model.encoders, [kinds], {"mask": mask}), kinds
    )
    text = tuple(torch.zeros(1, width) for width in spec.text_widths)
    batch = model.add_noise([Features(latents, text, 0, 1.0)])
    assert batch.target.mask.mean((0, 1, 3, 4)).tolist() == learned


def test_end_frames_that_cover_the_video_are_refused(saved):
    model = mm.load(saved("wan"), "conditions.first_and_last=1", "train.device=cpu")
    (picture,) = models.pixels(0, 1, 16, 16)
    with pytest.raises(mm.UserError, match=r"nothing to generate in 5 frames\. Raise --frames"):
        model.generate("a", image=picture, last_image=picture, frames=5, height=16, width=16)
