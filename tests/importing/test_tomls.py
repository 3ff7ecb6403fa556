"""TOML configs as people save them, and the training settings in them."""

import json
import random
import shlex
from pathlib import Path

import pytest

import mm
from mm.common.errors import UserError
from mm.config.foreign import parse_foreign
from mm.importing.run import import_files
from tests.support import checking, media, single_files
from tests.support.workflows import wan

pytestmark = pytest.mark.usefixtures("hub")
DATASET = "[[datasets]]\nimage_directory = 'stills'\nresolution = 32\nnum_repeats = 4\n"


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stills").mkdir()
    media.write_stills(tmp_path / "stills", 3)


def write(name, text, encoding="utf-8"):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def convert(*files, models=None):
    report = import_files(files, Path("mine.yaml"), models)
    assert not report.problem
    return report, mm.load_config("mine.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "written", [r"'new\très bien'", r'"new\très bien"', r'"new\\très bien"', r'".\new\très bien\"']
)
def test_a_file_from_windows(written, encoding):
    Path("lora/new/très bien").mkdir(parents=True)
    text = f"# Mes données\r\n[[datasets]]  # one\r\nimage_directory = {written}  # here\r\n"
    report, config = convert(write("lora/My Set.TOML", text, encoding))
    assert Path(config.data.datasets[0].path) == Path("lora/new/très bien").absolute()
    assert not report.missing


def test_any_windows_path_is_read_as_it_is_written():
    names = ["new", "temp", "Users", "bin", "my files", "r", "x1", "user", "données", "10_a"]
    draw = random.Random(0)
    for _ in range(200):
        path = "\\".join(["D:", *draw.choices(names, k=draw.randint(1, 4))])
        for written in (f'"{path}"', f"'{path}'", json.dumps(path)):
            tree = parse_foreign(f'a = [{written}]\nprompt = "one\\ntwo"', Path("a.toml"))
            assert tree == {"a": [path], "prompt": "one\ntwo"}


def test_a_folder_of_another_machine_is_listed_or_found_beside_the_config():
    text = DATASET.replace("'stills'", r'"Q:\Users\me\new"')
    report, config = convert(write("a.toml", text))
    assert [path.as_posix() for path in report.missing] == ["Q:/Users/me/new"]
    assert config.data.datasets[0].path == "Q:/Users/me/new"
    report, config = convert(write("a.toml", text.replace("new", "stills")))
    assert Path(config.data.datasets[0].path) == Path("stills").absolute()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DATASET.replace("4", "'many'"), r"datasets\.0\.num_repeats should be a valid integer"),
        (DATASET.replace("32", "[1, 2, 3]"), r"datasets\.0\.resolution should be"),
        (DATASET + "[[datasets]]\nnum_repeats = 1", r"datasets\.1 needs one of image_directory"),
        (DATASET + "num_repeats = 1\n", r"not valid TOML.*line 5"),
        (DATASET + "deep = " + "[" * 20 + "]" * 20, "nested deeper than the limit of 16"),
        (DATASET + "#" * (1 << 20), "larger than the limit of 1 MiB"),
        ("[project]\nname = 'a'", "names no dataset or model"),
        (DATASET.replace("image_directory", "image_dir"), "names no folder.*image_directory"),
    ],
    ids=["number", "size", "folder", "twice", "depth", "length", "other", "misspelt"],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UserError, match=f"a.toml.*{message}"):
        import_files([write("a.toml", text)], Path("mine.yaml"))
    assert not Path("mine.yaml").exists()


@pytest.mark.parametrize(
    ("name", "text", "whose"),
    [
        ("my set.toml", "\ufeff" + DATASET, "musubi-tuner"),
        ("a.toml.txt", DATASET, "musubi-tuner"),
        ("a.toml", "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'stills'", "kohya"),
        ("a.toml", "resolutions = [32]\n[[directory]]\npath = 'stills'", "diffusion-pipe"),
        ("a.json", json.dumps(wan()), "ComfyUI"),
    ],
    ids=["musubi", "notepad", "kohya", "diffusion-pipe", "workflow"],
)
def test_training_on_one_names_a_command_that_works(name, text, whose):
    status, _, said = checking.run("train", "wan2.1-t2v-1.3b", write(name, text))
    assert status == 2 and whose in said
    words = shlex.split(said.partition("Convert it with: mm ")[2])
    assert checking.run(*words)[0] == 0 and Path(words[-1]).is_file()


def test_one_of_their_keys_in_our_config_is_only_a_wrong_key():
    with pytest.raises(UserError, match=r"Unknown key lora\.network_dim"):
        mm.load_config(write("a.yaml", "lora:\n  network_dim: 4"))


def test_a_dataset_alone_says_what_to_type():
    status, printed, _ = checking.run("import", write("a.toml", DATASET), "--output", "mine.yaml")
    assert status == 0 and "names no model" in printed
    assert "mm train wan2.1-t2v-1.3b mine.yaml lora.rank=16" in printed


MUSUBI = r"""
task = "t2v-A14B"
dit = "C:\models\wan2.2_t2v_low_noise_14B_fp16.safetensors"
t5 = "models/models_t5_umt5-xxl-enc-bf16.pth"
dataset_config = "configs/dataset.toml"
fp8_base = true
[network]
network_module = "networks.lora_wan"
network_dim = 32
[optimizer]
optimizer_type = "adamw8bit"
optimizer_args = ["weight_decay=0.1", "betas=(0.9, 0.99)"]
learning_rate = 2e-4
lr_scheduler = "cosine"
lr_warmup_steps = 0.25
[training]
timestep_sampling = "shift"
discrete_flow_shift = 3.0
max_timestep = 875
max_train_epochs = 8
gradient_accumulation_steps = 2
save_every_n_epochs = 2
sample_prompts = "new\prompts.txt"
sample_every_n_steps = 50
output_name = "my hero"
scale_weight_norms = 1.0
wandb_api_key = "SECRET-1"
huggingface_token = "SECRET-2"
"""


@pytest.mark.slow
def test_musubis_training_config():
    write("configs/dataset.toml", DATASET + "batch_size = 3")
    write("new/prompts.txt", "# tests\r\na fox --w 640 --s 12 --n blurry\r\n\r\na hen\r\n")
    report, config = convert(write("configs/train.toml", MUSUBI))
    assert report.preset == "wan2.2-t2v-a14b"
    assert (config.predictor.expert, config.predictor.quantize) == ("low", "fp8")
    assert config.missing_files == [
        "predictor.low_noise_from_pretrained=C:/models/wan2.2_t2v_low_noise_14B_fp16.safetensors"
    ]
    assert config.lora.sizes == (32, 1)  # musubi-tuner's alpha is 1 by default.
    train, noise, preview = config.train, config.diffusion, config.preview
    assert (train.optimizer, train.lr, train.schedule) == ("adamw8bit", 2e-4, "cosine")
    assert (train.weight_decay, train.betas, train.global_batch_size) == (0.1, (0.9, 0.99), 6)
    # 3 stills x 4 repeats in batches of 6 are 2 steps an epoch.
    assert (train.epochs, train.warmup_steps, config.checkpoint.every) == (8, 4, 4)
    assert (noise.timesteps, noise.shift, noise.noise_range) == ("logit_normal", 3, (0, 0.875))
    assert (preview.prompts, preview.every) == (["a fox", "a hen"], 50)
    assert (preview.steps, preview.negative_prompt) == (12, "blurry")
    assert config.data.caption_dropout == 0 and Path(train.output_dir).name == "my-hero"
    assert "scale_weight_norms" in str(report.left_out) and "pickle" in str(report.left_out)
    assert "SECRET" not in str(report) + Path("mine.yaml").read_text()


def test_kohyas_training_config_with_numbered_folders():
    Path("img").mkdir()
    Path("stills").rename("img/7_hero")
    text = """
        pretrained_model_name_or_path = "sd_xl_base_1.0.safetensors"
        train_data_dir = "img"
        resolution = "64,32"
        train_batch_size = 2
        network_module = "networks.lora"
        network_dim = 8
        network_alpha = 4
        optimizer_type = "Prodigy"
        learning_rate = 1.0
        max_train_steps = 300
    """
    report, config = convert(write("a.toml", text))
    (source,) = config.data.datasets
    assert (source.repeats, source.default_caption) == (7, "hero")
    assert (source.height, source.width, config.lora.sizes) == (32, 64, (8, 4))
    assert (config.train.steps, config.train.global_batch_size, config.train.lr) == (300, 2, 1e-4)
    assert not report.preset and "sd_xl_base" in str(report.left_out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "arguments", "rank", "expected", "listed"),
    [
        ("networks.lokr", ["factor=4"], 8, ("lokr", 4, None), "LoKr's rank"),
        ("lycoris.kohya", ["algo=lokr", "factor=-1"], 100000, ("lokr", None, None), ""),
        ("lycoris.kohya", ["algo=locon", "dora_wd=True"], 8, ("dora", None, 8), ""),
        ("lycoris.kohya", ["algo=loha"], 8, ("lora", None, 8), "loha"),
    ],
)
def test_the_networks_type(module, arguments, rank, expected, listed):
    write("dataset.toml", DATASET)
    text = "task = 't2v-1.3B'\ndataset_config = 'dataset.toml'\nnetwork_alpha = 2\n"
    text += f"network_module = '{module}'\nnetwork_args = {arguments}\nnetwork_dim = {rank}"
    report, config = convert(write("train.toml", text))
    assert (config.lora.type, config.lora.lokr_factor, config.lora.rank) == expected
    lines = [line for line in report.left_out if "network" in line or "LoKr" in line]
    assert [listed in line for line in lines] == ([True] if listed else [])


GUI = """
train_data_dir = "gone"
network_module = "networks.lora"
network_args = ["loraplus_lr_ratio=4"]
dynamo_backend = "no"
epoch = 10
max_train_steps = 1600
huber_c = 0.1
loss_type = "l2"
lr_scheduler_power = 1
noise_offset = 0.05
noise_offset_type = "Original"
text_encoder_lr = 5e-5
save_every_n_steps = 10
save_last_n_steps = 30
"""


def test_only_what_matters_in_a_config_of_kohyas_gui_is_listed():
    report, config = convert(write("a.toml", GUI))
    network, encoder, data, rest = report.left_out
    assert "loraplus_lr_ratio" in network and "frozen" in encoder and "train_data_dir" in data
    assert rest == "From a.toml: noise_offset."
    assert "no learning_rate" in str(report.advice)
    assert config.checkpoint.keep == 4  # At step 50, kohya has those of 20, 30, 40 and 50.


@pytest.mark.parametrize(("keys", "kept"), [("", 0), ("save_last_n_epochs = 2", 2)])
def test_a_config_without_a_lora_says_so_and_keeps_its_checkpoints(keys, kept):
    write("data.toml", DATASET)
    text = f"dataset_config = 'data.toml'\nsave_every_n_epochs = 1\n{keys}"
    report, config = convert(write("a.toml", text))
    assert not config.lora and "all weights train" in str(report.advice)
    assert "lora" not in str(report.commands)
    assert (config.checkpoint.every, config.checkpoint.keep) == (12, kept)


def test_steps_on_the_command_line_shorten_a_run_that_is_given_in_epochs():
    convert(write("a.toml", "train_data_dir = 'img'\nmax_train_epochs = 1000"))
    train = mm.load_config("mine.yaml", "train.steps=2").train
    assert (train.steps, train.epochs) == (2, None)
    assert mm.load_config("mine.yaml", "train.epochs=3", "train.steps=2").train.epochs == 3
    assert mm.load_config("mine.yaml", "train.lr=0.1").train.epochs == 1000


def test_the_json_that_kohyas_gui_saves():
    fields = {
        "train_data_dir": "img",
        "max_train_steps": 200,
        "lr_warmup": 10,
        "seed": "",
        "sample_prompts": "a fox --w 512 --s 12\na hen",
        "sample_every_n_steps": 50,
    }
    _, config = convert(write("a.json", json.dumps(fields)))
    assert (config.preview.prompts, config.preview.steps) == (["a fox", "a hen"], 12)
    assert config.train.warmup_steps == 20


@pytest.mark.parametrize(("stored", "typed"), [("e\u0301", "\xe9"), ("\xe9", "e\u0301")])
def test_accents_may_be_stored_another_way(stored, typed):
    folder = Path("stills").rename(f"caf{stored}")
    text = DATASET.replace("stills", f"caf{typed}")
    report, config = convert(write("a.toml", text))
    assert not report.missing and folder.samefile(config.data.datasets[0].path)


def test_single_quotes_are_advised_only_for_a_backslash_that_is_the_mistake():
    with pytest.raises(UserError, match="single quotes"):
        parse_foreign(r'name = "my\dog"', Path("a.toml"))
    with pytest.raises(UserError, match=r"line 2, column \d+\)\.$"):
        parse_foreign("path = 'my\\dog'\nrepeats = ten", Path("a.toml"))


PIPE = """
dataset = 'examples/dataset.toml'
eval_datasets = [{name = 'held', config = 'examples/dataset.toml'}]
eval_every_n_steps = 7
epochs = 5
micro_batch_size_per_gpu = 2
gradient_accumulation_steps = 2
warmup_steps = 10
save_every_n_examples = 40
[model]
type = 'hunyuan_video_15'
diffusion_model = '/models/hunyuanvideo1.5_720p_t2v_fp16.safetensors'
text_encoders = [{paths = ['/models/qwen.safetensors', '/models/byt5.safetensors'], type = 'a'}]
[adapter]
type = 'lora'
rank = 64
[optimizer]
type = 'AdamW8bitKahan'
lr = 2e-5
[monitoring]
enable_wandb = true
wandb_api_key = 'SECRET'
wandb_tracker_name = 'mine'
"""


@pytest.mark.slow
def test_diffusion_pipes_main_config(monkeypatch):
    write("examples/dataset.toml", "resolutions = [64]\n[[directory]]\npath = 'stills'")
    main = write("examples/main.toml", PIPE).absolute()
    monkeypatch.chdir("stills")  # Its paths start from the trainer's folder, and not from here.
    report, config = convert(main)
    assert report.preset == "hunyuan-video-1.5-720p"
    assert Path(config.data.datasets[0].path) == Path(config.validation.path[0].path) == Path.cwd()
    assert [item.partition("=")[0] for item in config.missing_files] == [
        f"{part}.from_pretrained" for part in ("predictor", "text_encoder.0", "text_encoder.1")
    ]
    train = config.train
    assert (train.global_batch_size, train.optimizer, train.lr) == (4, "adamw8bit", 2e-5)
    assert (config.checkpoint.every, config.validation.every, train.epochs) == (10, 7, 5)
    assert (config.diffusion.timesteps, config.diffusion.shift) == ("logit_normal", 1)
    assert config.lora.sizes == (64, 64) and config.logging.wandb_project == "mine"
    assert "SECRET" not in str(report) + Path("mine.yaml").read_text()


def test_a_given_dataset_replaces_the_named_one_and_models_holds_the_files():
    file = write("models/text_encoders/byt5.safetensors", "")
    files = write("a.toml", DATASET), write("main.toml", PIPE)
    report = import_files(files, Path("mine.yaml"), Path("models"))
    assert Path(report.settings["text_encoder.1.from_pretrained"]) == file.resolve()
    assert [source["repeats"] for source in report.settings["data.path"]] == [4]
    assert report.settings["train.global_batch_size"] == 4


@pytest.mark.slow
def test_a_workflow_gives_the_model_to_a_dataset():
    workflow = write("workflow.json", json.dumps(wan()))
    alone = import_files([workflow], Path("alone.yaml"))
    report, config = convert(write("a.toml", DATASET), workflow)
    assert (report.preset, report.awaited) == (alone.preset, alone.awaited)
    assert config.data.datasets[0].repeats == 4 and config.lora


@pytest.mark.slow
def test_a_files_shapes_tell_the_preset_where_its_name_does_not():
    shapes = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
    tensors = single_files.outline("WanTransformer3DModel", **shapes)
    single_files.hollow(Path("merge.safetensors"), single_files.wan(tensors))
    text = "dit = 'merge.safetensors'\nnetwork_module = 'networks.lora_wan'"
    report, config = convert(write("a.toml", text))
    assert report.preset == "wan2.1-t2v-1.3b"
    assert Path(config.predictor.from_pretrained) == Path("merge.safetensors").absolute()
