"""ai-toolkit's jobs. The expected values follow from its source: `toolkit/config_modules.py`, its
data loader and its schedulers."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import mm
from mm.common.errors import UserError
from mm.data.scanning import scan
from mm.data.sources import read_entries
from mm.optim.schedule import learning_rate
from tests.support import checking, families, media, runs
from tests.support.trainer_jobs import import_tree, load_tree, toolkit_dataset, toolkit_job

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def stills(folder, count, side=96, suffix=".txt", caption="a heron"):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.fromarray(media.scene(index, side, side)).save(folder / f"{index}.png")
        (folder / f"{index}{suffix}").write_text(caption)
    return folder


def test_a_job_of_the_web_ui_carries_over_and_lists_only_what_differs(here):
    stills(here / "stills", 1)
    config, left_out = load_tree(toolkit_job(trigger_word="h3ron"), here, ".job_config.json")
    train = config.train
    assert config.from_pretrained == "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    assert (config.lora.rank, config.lora.alpha) == (8, 8)
    assert (train.steps, train.global_batch_size, train.warmup_steps) == (1200, 6, 0)
    assert (train.optimizer, train.lr, train.weight_decay) == ("adamw8bit", 2e-4, 1e-4)
    assert train.eps == 1e-6
    assert Path(train.output_dir).name == "heron"
    assert (config.spec.diffusion.timesteps, config.spec.diffusion.shift) == ("logit_normal", 1)
    assert (config.data.trigger, config.data.caption_dropout) == ("h3ron", 0.05)
    assert (config.checkpoint.every, config.checkpoint.keep) == (200, 3)
    assert config.preview.prompts == ["a heron in the reeds", "a heron flies"]
    assert (config.preview.every, config.preview.steps, config.preview.seed) == (300, 25, 7)
    assert not config.ema
    assert not config.spec.predictor.quantize
    first, second = left_out.splitlines()
    assert "without the trigger word" in first
    assert "640x384 and 41 frame(s)" in second


@pytest.mark.slow
def test_each_file_trains_at_each_resolution_as_often_as_its_folder_repeats(here):
    stills(here / "faces", 2, suffix=".tags", caption="[trigger] smiles")
    (here / "faces" / "0.txt").write_text("notes, and no caption")
    media.write_clip(here / "faces" / "passed over.mp4", 0)
    (stills(here / "bare", 1) / "0.txt").unlink()
    media.write_clip(here / "bare" / "walk.mp4", 1, size=(64, 64), caption="h3ron walks")
    datasets = [
        toolkit_dataset("faces", resolution=[32, 64], num_repeats=3, caption_ext="tags"),
        toolkit_dataset("bare", resolution=50, num_frames=10, fps=8, loss_multiplier=0.5),
    ]
    config, _ = load_tree(toolkit_job(datasets=datasets, trigger_word="h3ron"), here)
    status, printed, said = checking.run("check", here / "imported.yaml", "--json")
    assert status == 0, said
    clips = yaml.safe_load(printed)["clips"]
    assert Counter((*clip["captions"], *clip["bucket"]) for clip in clips) == {
        ("h3ron smiles", 1, 32, 32): 2,
        ("h3ron smiles", 1, 64, 64): 2,
        ("h3ron", 1, 48, 48): 1,
        ("h3ron walks", 9, 48, 48): 1,
    }
    assert scan(config.data).epoch_samples == 2 * 2 * 3 + 2
    assert [source.loss_weight for source in config.data.path] == [None, None, 0.5]


def test_regularisation_sets_get_half_of_the_samples_and_no_trigger(here):
    datasets = [
        toolkit_dataset(stills(here / "a", 1, caption="a tall h3ron"), num_repeats=6),
        toolkit_dataset(stills(here / "b", 2), resolution=[256, 512], num_repeats=1),
        toolkit_dataset(stills(here / "class", 3), is_reg=True),
    ]
    job = toolkit_job(datasets=datasets, trigger_word="h3ron", train={"reg_weight": 0.25})
    (stills(here / "a" / "_controls", 1) / "0.txt").unlink()  # ai-toolkit's own depth maps
    config, _ = load_tree(job, here)
    data = config.data
    total = sum(source.weight for source in data.path)
    assert [source.weight / total for source in data.path] == pytest.approx([0.3, 0.1, 0.1, 0.5])
    assert [source.trigger for source in data.datasets] == ["h3ron", "h3ron", "h3ron", None]
    assert data.path[-1].loss_weight == 0.25
    captions = {
        text
        for entry in read_entries(data.datasets[0])
        for text in entry.for_training(data.datasets[0])[0]
    }
    assert captions == {"a tall h3ron"}  # ai-toolkit adds no trigger to a caption that has it.


def test_masks_carry_over_unless_they_would_be_the_wrong_way_round(here):
    datasets = [
        toolkit_dataset("a", mask_path="masks"),
        toolkit_dataset("b", mask_path="inverse", invert_mask=True),
    ]
    config, left_out = load_tree(toolkit_job(datasets=datasets), here)
    assert [source.loss_mask_dir for source in config.data.path] == [f"{here}/masks", None]
    assert "invert_mask" in left_out
    assert "not 0.1" in left_out


@pytest.mark.parametrize(
    ("train", "trigger", "expected", "listed"),
    [
        ({"diff_output_preservation": True}, "zxq", (1, "person"), "Separate settings"),
        ({"inverted_mask_prior": True}, None, (0.5, None), None),
        ({"inverted_mask_prior": True, "inverted_mask_prior_multiplier": 2}, None, (2, None), None),
        ({"blank_prompt_preservation": True}, None, (0, None), "blank_prompt_preservation"),
    ],
)
def test_preservation_is_carried_over(here, train, trigger, expected, listed):
    datasets = [toolkit_dataset("a", mask_path="masks")]
    job = toolkit_job(datasets=datasets, trigger_word=trigger, train=train)
    config, left_out = load_tree(job, here)
    assert (config.preserve.weight, config.preserve.class_word) == expected
    if listed:
        assert listed in left_out
    else:
        assert "inverted_mask_prior" not in left_out


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ({"type": "lokr", "lokr_factor": 8, "linear": 32}, ("lokr", 8, None)),
        ({"type": "LoKr", "lokr_factor": -1}, ("lokr", None, None)),
        ({"type": "dora", "linear": 32}, ("dora", None, 32)),
    ],
)
def test_lokr_and_dora_are_carried_over(here, network, expected):
    config, left_out = load_tree(toolkit_job(network=network), here)
    assert (config.lora.type, config.lora.lokr_factor, config.lora.rank) == expected
    assert "network" not in left_out and "LoKr" not in left_out


def test_what_is_switched_on_and_has_no_counterpart_is_listed(here):
    job = toolkit_job(
        datasets=[toolkit_dataset("a", flip_x=True, network_weight=0.5, num_frames=33)],
        network={"type": "lorm", "network_kwargs": {"module_dropout": 0.1}},
        train={"diff_output_preservation": True, "loss_type": "mae", "lr_scheduler": "linear"},
    )
    config, left_out = load_tree(job, here)
    for word in ("flip_x", "network_weight", "shrink_video", "lorm", "module_dropout", "rises"):
        assert word in left_out
    assert "train.diff_output_preservation," in left_out
    assert "train.loss_type" in left_out
    assert config.train.schedule == "constant"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "name", "preset", "weights"),
    [
        ("wan21:14b", "Wan-AI/Wan2.1-T2V-14B-Diffusers", "wan2.1-t2v-14b", "T2V-14B"),
        ("wan21_i2v:14b", "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers", "wan2.1-i2v-14b", "720P"),
        ("wan22_14b:t2v", "ai-toolkit/Wan2.2-T2V-A14B-Diffusers-bf16", "wan2.2-t2v-a14b", "Wan-AI"),
        ("wan22_14b_i2v", "ai-toolkit/Wan2.2-I2V-A14B-Diffusers-bf16", "wan2.2-i2v-a14b", "Wan-AI"),
        ("wan22_5b", "Wan-AI/Wan2.2-TI2V-5B-Diffusers", "wan2.2-ti2v-5b", "TI2V"),
        ("ltx2", "Lightricks/LTX-2", "ltx-2", "Lightricks/LTX-2"),
        ("ltx2.3", "Lightricks/LTX-2.3/ltx-2.3-22b-dev.safetensors", "ltx-2.3", "22b-dev"),
        ("ltx2.5", "Lightricks/LTX-2.5", "ltx-2.5", "int8-convrot"),
        ("minimax_h3", "Comfy-Org/MiniMax-H3", "minimax-h3", "fl2va_pruned"),
        ("minimax_h3_ref2va", "Comfy-Org/MiniMax-H3", "minimax-h3-ref", "ref2va_pruned"),
        ("sd15", "stable-diffusion-v1-5/stable-diffusion-v1-5", "stable-diffusion-1.5", "v1-5"),
    ],
)
def test_each_model_of_the_web_ui_gets_its_preset(here, arch, name, preset, weights):
    model = {"arch": arch, "name_or_path": name, "quantize": True, "quantize_te": True}
    videos = toolkit_dataset("clips", num_frames=39, fps=24, do_i2v=True, do_audio=True)
    job = toolkit_job(model=model, datasets=[toolkit_dataset("stills"), videos])
    imported, output = import_tree(job, here)
    assert (imported.preset, imported.problem) == (preset, None)
    config = mm.load_config(output)
    assert weights in config.spec.predictor.from_pretrained
    takes_either = arch in ("wan22_5b", "ltx2", "ltx2.3", "ltx2.5", "minimax_h3")
    assert config.condition_probs.first_frame == (1 if takes_either else 0)


@pytest.mark.slow
def test_one_expert_and_a_choice_of_layers(here):
    model = {
        "arch": "wan22_14b",
        "name_or_path": "ai-toolkit/Wan2.2-T2V-A14B-Diffusers-bf16",
        "model_kwargs": {"train_high_noise": False, "train_low_noise": True},
        "quantize": True,
    }
    layers = {"only_if_contains": ["attn2", "blocks.3.ffn"], "ignore_if_contains": ["to_k"]}
    job = toolkit_job(model=model, network={"linear_alpha": 1, "network_kwargs": layers})
    config, _ = load_tree(job, here)
    assert (config.spec.predictor.expert, config.spec.predictor.quantize) == ("low", "fp8")
    assert config.lora.alpha == 8  # ai-toolkit scales a transformer's LoRA by 1.
    assert set(config.lora.target_modules) == {
        *("attn2.to_q", "attn2.to_v", "attn2.to_out.0"),
        *("blocks.3.ffn.net.0.proj", "blocks.3.ffn.net.2"),
    }


@pytest.mark.slow
def test_a_folder_of_the_two_experts_alone_takes_the_presets_encoders(here, saved):
    for expert in ("transformer", "transformer_2"):
        shutil.copytree(saved("a14b") / expert, here / "experts" / expert)
    job = toolkit_job(model={"arch": "wan22_14b", "name_or_path": "experts"})
    _, output = import_tree(job, here)
    config = mm.load_config(output, families.tiny_preset("wan2.2-t2v-a14b", saved("a14b")))
    predictor = config.spec.predictor
    assert (
        Path(predictor.from_pretrained, predictor.subfolder or "") == here / "experts/transformer"
    )
    assert Path(predictor.low_noise_from_pretrained) == here / "experts/transformer_2"
    assert predictor.boundary_ratio == 0.875


def test_h3s_files_are_taken_from_ai_toolkits_models_folder(here):
    (here / "models" / "vae").mkdir(parents=True)
    (vae := here / "models" / "vae" / "minimax_h3_video_vae_fp16.safetensors").touch()
    model = {"arch": "minimax_h3", "name_or_path": "Comfy-Org/MiniMax-H3", "quantize": True}
    train = {"do_guidance_loss": True, "guidance_loss_target": 3.5, "timestep_type": "shift"}
    job = toolkit_job(model=model | {"qtype": "convrot8"}, train=train)
    settings = import_tree(job, here)[0].settings
    assert Path(settings["ae.from_pretrained"]) == vae
    assert settings["predictor.from_pretrained"].startswith("Comfy-Org/MiniMax-H3/diffusion_models")
    assert "predictor.quantize" not in settings  # The file is stored in that format.
    assert (settings["diffusion.distilled_guidance"], settings["diffusion.shift"]) == (3.5, 12)


def test_a_model_that_mm_lacks_keeps_its_data_and_training(here):
    job = toolkit_job(model={"arch": None, "is_flux": True, "name_or_path": "some/flux"})
    imported, output = import_tree(job, here)
    assert (imported.preset, imported.problem) == ("", None)
    assert imported.left_out[0].startswith("The model flux, which mm does not have")
    config = mm.load_config("wan2.1-t2v-14b", output)
    assert (config.train.steps, config.lora.rank, config.data.path[0].height) == (1200, 8, 512)
    assert (config.spec.diffusion.shift, config.preview.guidance) == (3, None)


def test_the_rate_follows_torchs_scheduler_and_passes_become_steps(here):
    train = {
        "steps": 40,
        "gradient_accumulation": 1,
        "lr_scheduler": "cosine",
        "lr_scheduler_params": {"eta_min": "1e-5"},
    }
    config, _ = load_tree(toolkit_job(train=train), here)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=40, eta_min=1e-5)
    for step in range(1, 41):
        assert learning_rate(config.train, step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    config, _ = load_tree(toolkit_job(train=train | {"gradient_accumulation_steps": 4}), here)
    assert (config.train.steps, config.train.global_batch_size) == (10, 8)
    assert config.checkpoint.every == 50


def test_the_denoising_steps_count_from_the_highest_noise(here):
    job = toolkit_job(train={"timestep_type": "linear", "max_denoising_steps": 300})
    levels = torch.linspace(1000, 1, 1000)[:300] / 1000
    noise_range = load_tree(job, here)[0].spec.diffusion.noise_range
    assert noise_range == pytest.approx((levels[-1].item(), levels[0].item()), abs=2e-3)


WRITTEN = r"""---
# My first LoRA, from "D:\old"
job: extension
config:
  name: "héron"
  process:
    - type: 'sd_trainer'  # as in the examples
      trigger_word: 007
      network: {type: "lora", linear: 16}
      datasets:
        - &first
          folder_path: "C:\Users\me\new\[name]"
          resolution: [ 256 ]
        - <<: *first
          folder_path: "new\tests\"
        - folder_path: C:\Users\me\new\tests
        - folder_path: "new\\tests"
      train:
        lr: 1e-4
      model: {name_or_path: "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", arch: wan21}
      sample:
        prompts:
          - "[trigger] holds a sign:\n[name] --w 640"
"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_reads_as_saved_on_windows(here, encoding):
    folders = [stills(here / "new" / name, 1) for name in ("héron", "tests")]
    config, _ = load_tree(WRITTEN.replace("\n", "\r\n").encode(encoding), here, "job.YML")
    assert [Path(source.path) for source in config.data.path] == [folders[0], *[folders[1]] * 3]
    assert [source.height for source in config.data.path] == [256, 256, 512, 512]
    assert (config.train.lr, config.data.trigger) == (1e-4, "007")
    assert config.preview.prompts == ["007 holds a sign:\nhéron"]
    status, _, said = checking.run("train", "job.YML")
    assert status == 2
    assert "ai-toolkit" in said
    assert "mm import job.YML --output" in said


def test_only_paths_and_numbers_come_from_the_environment(here, monkeypatch):
    stills(here / "sets" / "herons", 1)
    values = {"SETS": str(here / "sets"), "BIRD": "herons", "STEPS": "77", "PIN_KEY": "4711"}
    for name, value in (values | {"HF_TOKEN": "hf_hush", "LOGIN": "me:hush"}).items():
        monkeypatch.setenv(name, value)
    folders = ["${SETS}/${BIRD}", "${SETS}/${LOGIN}", "${HF_TOKEN}"]
    job = toolkit_job(
        datasets=[toolkit_dataset(folder) for folder in folders],
        train={"steps": "${STEPS}"},
        sample={"samples": [{"prompt": "${LOGIN}"}, {"prompt": "${PIN_KEY}"}]},
        save={"hf_token": "hf_hush"},
    )
    imported, output = import_tree(job, here)
    assert imported.settings["data.path"][0]["path"] == (here / "sets" / "herons").as_posix()
    assert imported.settings["train.steps"] == 77
    assert imported.settings["preview.prompts"] == ["${LOGIN}", "${PIN_KEY}"]
    assert "hush" not in output.read_text("utf-8") + str(imported)
    assert "${HF_TOKEN}, ${LOGIN}, ${PIN_KEY}" in imported.left_out[-2]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (toolkit_job(type="to_folder"), "has no process of the type"),
        (toolkit_job(train={"steps": "many"}), "train.steps should be a valid integer"),
        (toolkit_job(datasets=[{"resolution": 512}]), "datasets.0.folder_path is missing"),
        (toolkit_job(model={"name_or_path": "https://me:hush@127.0.0.1/a"}), "is a URL"),
        (b"config: {process: !!python/object/apply:os.mkdir [ran]}", "is not allowed"),
        (BOMB.encode(), "limit of 50000 values"),
    ],
    ids=["process", "number", "folder", "url", "tag", "aliases"],
)
def test_a_bad_job_is_refused_with_its_cause(here, job, cause):
    with pytest.raises(UserError, match=cause) as caught:
        import_tree(job, here)
    assert "hush" not in str(caught.value)
    assert not (here / "imported.yaml").exists()
    assert not (here / "ran").exists()


@pytest.mark.slow
def test_an_imported_job_trains_and_its_lora_starts_another(here, wan, clips):
    datasets = [
        toolkit_dataset(stills(here / "stills", 2), resolution=[32, 48], num_repeats=2),
        toolkit_dataset(clips, resolution=32, num_frames=5, fps=8),
    ]
    changes = {
        "datasets": datasets,
        "trigger_word": "h3ron",
        "model": {"name_or_path": str(wan), "quantize": True},
        "train": {"steps": 2, "gradient_accumulation": 1, "ema_config": {"use_ema": True}},
        "sample": {"sample_steps": 1},
    }
    _, output = import_tree(toolkit_job(**changes), here)
    status, _, said = checking.run("train", output, "logging.tensorboard=false")
    assert status == 0, said
    run = here / "runs" / "heron"
    assert len(runs.curve(run)) == 2
    assert list(run.glob("previews/step-000002-prompts.*"))
    assert checking.run("export", run, "--output", here / "first.safetensors")[0] == 0
    network = {"pretrained_lora_path": "first.safetensors"}
    config, _ = load_tree(toolkit_job(**changes, network=network), here)
    assert Path(config.lora.from_pretrained) == here / "first.safetensors"
