import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFilter

from mm.demo import balls
from mm.evaluation.features import FeatureModel, TextModel, pixel_changes
from mm.evaluation.metrics import Measured, figures_of
from mm.evaluation.options import FEATURES
from mm.media.writing import as_bytes
from tests.support import pipelines

pytestmark = pytest.mark.slow
CLIP = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)


@pytest.mark.exhaustive
def test_each_fault_makes_its_own_metric_worse():
    model, random, cases = FeatureModel(FEATURES), np.random.default_rng(0), balls.CASES[::3] * 2

    def drawn(first):
        return [as_bytes(balls.draw(*c, (6, 64, 64), first + n)) for n, c in enumerate(cases)]

    def measured(clips):
        return Measured([model(clip) | pixel_changes(clip) for clip in clips], np.arange(12) % 6)

    def blurred(clip):
        return np.stack([Image.fromarray(f).filter(ImageFilter.GaussianBlur(2)) for f in clip])

    clips = drawn(0)
    own, real, train = measured(clips), measured(drawn(100)), measured(drawn(200))
    sets = {
        "blurred": measured(map(blurred, clips)),
        "frozen": measured(clip[[2] * 6] for clip in clips),
        "shuffled": measured(clip[random.permutation(6)] for clip in clips),
        "recoloured": measured(np.concatenate([c[:3], np.roll(c[3:], 1, -1)]) for c in clips),
        "repeated": own._replace(clips=own.clips[:6] * 2),
        "copied": train,
    }
    sound = figures_of(own, real, train)
    faulty = {name: figures_of(clips, real, train) for name, clips in sets.items()}

    def change(fault, metric):
        difference = faulty[fault][metric].minus(sound[metric])
        return 0 if difference.within_noise else np.sign(difference.value)

    assert [change(fault, "distance") for fault in ("blurred", "frozen", "shuffled")] == [1] * 3
    assert abs(sound["distance"].value) < faulty["blurred"]["distance"].value / 10
    assert change("blurred", "distance_looks") == 1
    assert (change("frozen", "distance_movement"), change("frozen", "motion")) == (1, -1)
    assert (change("shuffled", "distance_movement"), change("shuffled", "flicker")) == (1, 1)
    assert faulty["shuffled"]["distance_looks"].value == pytest.approx(
        sound["distance_looks"].value, abs=1e-5
    )
    assert change("repeated", "diversity") == change("copied", "nearest_distance") == -1

    assert change("recoloured", "subject_consistency") == -1
    backwards = (model(clips[0][::-1])["movement"] - own.clips[0]["movement"]).norm()
    assert backwards > 2 * (own.clips[6]["movement"] - own.clips[0]["movement"]).norm()


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("ViT", pipelines.VISION),
        ("ResNet", {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}),
        ("VideoMAE", pipelines.VISION | {"num_frames": 4}),
    ],
)
def test_other_feature_models_give_their_own_features(tmp_path, kind, sizes):
    found = FeatureModel(pipelines.save_vision_model(tmp_path, kind, **sizes))(CLIP)
    theirs = transformers.AutoModel.from_pretrained(tmp_path)
    pixels = (torch.from_numpy(CLIP).permute(0, 3, 1, 2) / 255 - 0.4) / 0.3
    output = theirs(pixels[None] if kind == "VideoMAE" else pixels)
    frames = {
        "ViT": lambda: output.last_hidden_state[:, 0],
        "ResNet": lambda: output.pooler_output.flatten(1),
        "VideoMAE": lambda: output.last_hidden_state.view(2, 16, -1).mean(1),
    }[kind]()
    torch.testing.assert_close(found["looks"], torch.nn.functional.normalize(frames).mean(0))
    assert found["movement"].norm() > 0


def test_text_alignment_is_clips_own_score(tmp_path):
    text = pipelines.LAYERS | {"vocab_size": 80, "eos_token_id": 1, "max_position_embeddings": 12}
    folder = pipelines.save_vision_model(
        tmp_path, "CLIP", text_config=text, vision_config=pipelines.VISION
    )
    (tokenizer := pipelines.letter_tokenizer()).save_pretrained(folder)
    theirs = transformers.CLIPModel.from_pretrained(folder)
    pixels = (torch.from_numpy(CLIP).permute(0, 3, 1, 2) / 255 - 0.4) / 0.3
    logits = theirs(**tokenizer("a cat", return_tensors="pt"), pixel_values=pixels).logits_per_text
    score = TextModel(folder)(CLIP, "a cat")["text_alignment"]
    torch.testing.assert_close(score, logits.mean() / theirs.logit_scale.exp())
    assert TextModel(folder)(CLIP, "a long prompt " * 50)["text_alignment"].isfinite()
    assert len(FeatureModel(folder)(CLIP)["looks"]) == 16
