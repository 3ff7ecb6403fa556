"""The LTX trainers' configs. The expected values follow from their `config.py` and `trainer.py`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from mm.optim.schedule import learning_rate
from tests.support import checking, runs
from tests.support.trainer_jobs import import_tree, load_tree, ltx_config

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_dataset(folder, name="dataset.json", rows=({"video": "a.mp4", "caption": "a"},)):
    (folder / ".precomputed" / "conditions").mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(rows))
    return folder / name


@pytest.mark.slow
def test_a_config_as_the_trainer_saves_it_carries_over_with_its_defaults(here):
    dataset = write_dataset(here / "set")
    tree = ltx_config(validation={"video_dims": (640, 384, 49), "video_stg_scale": 0.5})
    text = yaml.dump(tree).replace("set/.precomputed", '"set\\.precomputed"  # copied')
    assert "!!python/tuple" in text
    saved = text.replace("0.0003", "3e-4").replace("\n", "\r\n").encode("utf-8-sig")
    config, left_out = load_tree(saved, here, "training_config.yaml")
    assert "2.3" in config.from_pretrained
    assert [item.partition("=")[0] for item in config.missing_files] == [
        f"{part}.from_pretrained" for part in ("predictor", "ae", "audio_ae")
    ]
    assert Path(config.data.path[0].path) == dataset
    assert (config.data.frames, config.data.height, config.data.width) == (49, 384, 640)
    assert config.data.caption_dropout == 0
    assert (config.lora.rank, config.lora.alpha) == (8, 4)
    assert set(config.lora.target_modules) == {"to_q", "to_k", "to_v", "to_out.0"}
    assert (config.checkpoint.every, config.checkpoint.keep, config.train.seed) == (20, 0, 5)
    assert (config.preview.prompts, config.preview.every) == (["a heron calls"], 100)
    assert (config.spec.diffusion.stg_scale, config.spec.diffusion.audio_weight) == (0.5, None)
    assert len(left_out.splitlines()) == 2  # the absent text encoder, and the buckets

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=40)
    for step in range(1, 41):
        assert learning_rate(config.train, step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    assert "mm import training_config.yaml" in checking.run("train", "training_config.yaml")[2]


@pytest.mark.slow
def test_conditions_keep_their_chances(here):
    conditions = [
        {"type": "first_frame", "probability": 0.5},
        {"type": "prefix", "temporal_boundary": 3, "probability": 0.2},
        {"type": "reference", "latents_dir": "reference_latents"},
        {"type": "mask", "mask_dir": "video_masks", "probability": 0.25},
        {"type": "suffix", "temporal_boundary": 2},
    ]
    given = [{"type": "reference", "video": "a.mp4", "downscale_factor": 2}]
    tree = ltx_config(
        training_strategy={"video": {"conditions": conditions}, "audio": None},
        validation={"samples": [{"prompt": "a", "conditions": given}], "interval": None},
    )
    config, left_out = load_tree(tree, here)
    probs = config.conditions
    # The first frame alone is given when it is drawn and the prefix is not.
    assert (probs.first_frame, probs.extend, probs.extend_frames) == (0.5 * 0.8, 0.2, 17)
    assert (probs.reference, probs.mask) == (1, 0.25)
    assert config.spec.predictor.reference_downscale == 2
    assert config.spec.diffusion.audio_weight == 0
    assert not config.preview
    assert "conditions.4: this suffix" in left_out


@pytest.mark.parametrize(
    ("names", "root", "found", "said"),
    [
        (["clips.json"], "set", "clips.json", None),
        (["clips.json", "dataset.json"], "set/.precomputed/", "dataset.json", None),
        (["a.json", "b.json"], "set/.precomputed", None, "any of a.json, b.json"),
        ([], "elsewhere/.precomputed", None, "no dataset file was found"),
    ],
)
def test_the_dataset_file_is_found_or_asked_for(here, names, root, found, said):
    for name in names:
        write_dataset(here / "set", name)
        (here / "set" / "settings.json").write_text('{"fps": 24}')
    tree = {"model": {"model_source": "LTXV_2B_0.9.5"}, "data": {"preprocessed_data_root": root}}
    imported, _ = import_tree(tree, here)
    paths = [Path(source["path"]) for source in imported.settings.get("data.path", [])]
    assert paths == ([here / "set" / found] if found else [])
    assert found or any(said in line and "Set data.path" in line for line in imported.left_out)


def test_the_latest_checkpoint_of_a_folder_starts_the_lora(here):
    (folder := here / "earlier" / "checkpoints").mkdir(parents=True)
    for step in (900, 1000):
        (folder / f"lora_weights_step_{step}.safetensors").touch()
    imported, _ = import_tree(ltx_config(model={"load_checkpoint": "earlier"}), here)
    assert imported.settings["lora.from_pretrained"].endswith("step_1000.safetensors")


@pytest.mark.parametrize(
    ("source", "weights"),
    [
        ("LTXV_2B_0.9.0", "Lightricks/LTX-Video"),
        ("LTXV_2B_0.9.6_DEV", "Lightricks/LTX-Video/ltxv-2b-0.9.6-dev-04-25.safetensors"),
        ("LTXV_13B_097_DEV", "Lightricks/LTX-Video-0.9.7-dev"),
    ],
)
def test_the_earlier_trainers_versions(here, source, weights):
    tree = {
        "model": {"model_source": source, "training_mode": "full"},
        "conditioning": {"mode": "reference_video"},
        "acceleration": {"quantization": "no_change", "load_text_encoder_in_8bit": True},
    }
    config, left_out = load_tree(tree, here)
    assert config.spec.predictor.from_pretrained == weights
    assert bool(config.spec.predictor.causal_stride) == (source != "LTXV_2B_0.9.0")
    assert not config.lora
    assert (config.train.lr, config.train.global_batch_size) == (5e-4, 2)
    assert config.conditions.first_frame == 0.1
    assert config.spec.text_encoders[0].quantize == "int8"
    assert "trains no IC-LoRA" in left_out


def trains_two_steps(tree, here):
    imported, output = import_tree(tree, here)
    assert imported.problem is None
    status, _, said = checking.run("train", output, "logging.tensorboard=false")
    assert status == 0, said
    assert len(runs.curve(here / "runs" / "heron")) == 2
    return runs.metrics(here / "runs" / "heron")


SMALL = {
    "optimization": {"steps": 2, "batch_size": 2},
    "validation": {"video_dims": [64, 32, 9], "inference_steps": 2},
}


@pytest.mark.slow
def test_an_imported_ic_lora_trains_with_sound(here, saved, conditioned):
    shutil.copytree(conditioned.parent, here / "set")
    clips = sorted(path.name for path in (here / "set").glob("[0-4].mp4"))
    rows = [{"video": name, "caption": "a", "reference_video": clips[0]} for name in clips]
    write_dataset(here / "set", rows=rows)
    conditions = [{"type": "reference", "latents_dir": "reference_latents"}]
    tree = ltx_config(
        model={"model_path": str(saved("ltx2.3")), "text_encoder_path": None},
        training_strategy={"video": {"conditions": conditions}},
        **SMALL,
    )
    tree["validation"] |= {"stg_blocks": [0], "frame_rate": 8}
    assert any("audio_loss" in row for row in trains_two_steps(tree, here))
    trained = json.loads((here / "runs" / "heron" / "config.json").read_text())
    assert trained["data"]["path"][0]["path"].endswith("dataset.json")
    assert trained["conditions"]["reference"] == 1


@pytest.mark.slow
def test_an_imported_config_of_the_earlier_trainer_trains(here, saved, clips):
    rows = [{"media_path": str(path), "caption": "a"} for path in clips.glob("*.mp4")]
    write_dataset(here / "set", rows=rows)
    tree = ltx_config(**SMALL) | {"model": {"model_source": str(saved("ltx"))}}
    del tree["training_strategy"]
    trains_two_steps(tree, here)
