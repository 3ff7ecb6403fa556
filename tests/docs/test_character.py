"""The character walk-through, word for word, with a smaller config and made-up masks."""

import json
import re
import shlex
import shutil

import av
import numpy as np
import pytest
import yaml
from safetensors.torch import load_file

from mm.prepare.detector import Detector
from mm.prepare.segmenter import Segmenter
from tests.docs.test_tutorial import SMALLER, frames_of
from tests.support import runs, vision_models
from tests.support.checking import run

PAGE = (runs.ROOT / "docs/character.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.M | re.S)
(CAPTION,) = (text.strip() for language, text in BLOCKS if language == "text")


def shrunk(text):
    config = yaml.safe_load(text)
    for name in ("predictor", "text_encoder", "diffusion", "train", "checkpoint", "preview"):
        config[name] = config.get(name, {}) | SMALLER[name]
    config["train"]["steps"] = 2
    stills, clips = config["data"]["path"]
    stills |= {"height": 128, "width": 128}
    clips |= {"height": 48, "width": 64}
    return config


def left_half(self, picture, boxes):
    return np.indices(picture.shape[:2])[1] < picture.shape[1] // 2


@pytest.mark.slow
def test_stills_and_clips_become_one_lora(wan, footage, features, hub, tmp_path, monkeypatch):
    hub("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", wan)
    monkeypatch.chdir(tmp_path)
    for folder in ("photos", "footage"):
        (tmp_path / folder).mkdir()
    shutil.copy(footage / "carphone_pristine.mp4", "footage/car.mp4")
    with av.open(str(footage / "bikes.mp4")) as file:
        for number, frame in enumerate(file.decode(video=0)):
            if number in (150, 200):
                frame.to_image().save(f"photos/{number}.jpg")
    for path in [*tmp_path.glob("photos/*"), *tmp_path.glob("footage/*")]:
        path.with_suffix(".txt").write_text(CAPTION)
    monkeypatch.setattr(Detector, "__call__", lambda self, picture: [[0, 0, 0.5, 1, 0.99]])
    monkeypatch.setattr(Segmenter, "__call__", left_half)
    tiny = ["--detector", vision_models.detector(tmp_path / "detector")]
    tiny += ["--segmenter", vision_models.segmenter(tmp_path / "segmenter")]
    smaller = {"prepare": tiny, "eval": ["--features", features, "--max-prompts", "2"]}

    for language, text in BLOCKS:
        if language == "yaml":
            (tmp_path / "character.yaml").write_text(yaml.safe_dump(shrunk(text)))
        for line in text.splitlines() if language == "bash" else ():
            # Two steps on random weights give no checkpoint that beats the base.
            words = shlex.split(line.replace("@best", ""))[1:]
            status, _, said = run(*words, *smaller.get(words[0], ()))
            assert status == 0 and "data.path=" not in said, said

    report = json.loads(run("check", "character.yaml", "--json")[1])
    assert [(s["clips"], s["repeats"], s["share"]) for s in report["sources"]] == [
        (2, 4, 0.8),
        (2, 1, 0.2),
    ]
    assert all(clip["loss_mask_path"] for clip in report["clips"])
    assert {clip["captions"][0] for clip in report["clips"]} == {
        CAPTION.replace("[trigger]", "zxq")
    }
    previews = json.loads(
        (tmp_path / "runs/character/previews/step-000002-prompts.json").read_text()
    )
    assert previews["captions"][0] == "zxq walks along a beach"
    assert runs.metrics(tmp_path / "runs/character")[1]["motion_loss"] > 0
    verdict = json.loads((tmp_path / "runs/character/eval/report.json").read_text())["verdict"]
    assert {"likeness", "drift"} <= verdict["figures"].keys()
    assert len(frames_of("character.mp4")) > 1
    assert all(key.startswith("diffusion_model.") for key in load_file("character.safetensors"))
