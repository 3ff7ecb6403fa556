"""The trainers' dropouts, choices of blocks and frozen adapters become our keys."""

import json

import pytest

import mm
from mm.importing.run import import_files
from tests.support.trainer_jobs import import_tree, toolkit_job

pytestmark = [pytest.mark.usefixtures("hub"), pytest.mark.slow]
MUSUBI = "task = 't2v-1.3B'\nnetwork_module = 'networks.lora_wan'\nnetwork_dim = 8\n"
PIPE = "dataset = 'none.toml'\n[model]\ntype = 'wan'\nckpt_path = 'Wan2.1-T2V-1.3B'\n"


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.safetensors").touch()

    def imported(text):
        (tmp_path / "train.toml").write_text(text, "utf-8")
        report = import_files([tmp_path / "train.toml"], tmp_path / "mine.yaml", None)
        return report, mm.load_config("mine.yaml").lora

    return imported


def test_musubis_arguments(convert, tmp_path):
    arguments = ["rank_dropout=0.5", "module_dropout=0.1"]
    arguments += [r"exclude_patterns=[r'blocks\.\d\..*', r'.*ffn.*', '.*\.[kvo]']"]
    arguments += [r"include_patterns=[r'blocks\.3\.\w+_attn\.q']"]
    text = f"network_args = {json.dumps(arguments)}\nnetwork_dropout = 0.2\n"
    text += "base_weights = ['a.safetensors', 'b.safetensors']\nbase_weights_multiplier = [-0.5]"
    report, lora = convert(MUSUBI + text)
    assert (lora.dropout, lora.blocks) == (0.6, "3,10-29")
    assert lora.target_modules == ["attn1.to_q", "attn2.to_q"]
    folder = tmp_path.as_posix()
    assert lora.training_adapters == [f"{folder}/a.safetensors:-0.5", f"{folder}/b.safetensors"]
    assert report.missing == [tmp_path / "b.safetensors"]
    assert "argument(s) module_dropout." in str(report.left_out)
    with pytest.raises(mm.UserError, match="exclude_patterns as a list of regular expressions"):
        convert(MUSUBI + "network_args = ['exclude_patterns=[blocks']")


def test_diffusion_pipes_merged_adapters_need_a_lora(convert, tmp_path):
    merged = PIPE + "merge_adapters = ['a.safetensors']\n"
    _, lora = convert(merged + "[adapter]\ntype = 'lora'\nrank = 8\ndropout = 0.1")
    assert (lora.dropout, lora.training_adapters) == (0.1, [f"{tmp_path.as_posix()}/a.safetensors"])
    report, lora = convert(merged)
    assert lora is None and "merge_adapters" in str(report.left_out)


def test_ai_toolkits_assistant_takes_the_place_of_the_guidance_target(convert, tmp_path):
    assistant = "ostris/minimax_h3_training_adapter/adapter_v1.safetensors"
    model = {"arch": "minimax_h3", "name_or_path": "Comfy-Org/MiniMax-H3"}
    job = toolkit_job(model=model | {"assistant_lora_path": assistant}, network={"dropout": 0.05})
    imported, _ = import_tree(job, tmp_path)
    assert imported.settings["lora.training_adapters"] == [assistant]
    assert imported.settings["lora.dropout"] == 0.05
    assert imported.settings["diffusion.distilled_guidance"] == 1
    assert "assistant_lora_path" not in str(imported.left_out)


def test_ai_toolkits_whole_blocks_become_a_range(convert, tmp_path):
    model = {"arch": "wan21:1b", "name_or_path": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"}
    layers = {"only_if_contains": [f"blocks.{index}." for index in (7, 8, 9, 20)]}
    imported, _ = import_tree(
        toolkit_job(model=model, network={"network_kwargs": layers}), tmp_path
    )
    assert imported.settings["lora.blocks"] == "7-9,20"
    assert "lora.target_modules" not in imported.settings
