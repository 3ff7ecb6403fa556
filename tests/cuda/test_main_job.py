"""The README's commands for Wan 1.3B at full size, on real footage, with nothing patched.

The model's files have the published shapes. Their weights are zeros, which take no room on disk.
"""

import av
import diffusers
import pytest
import torch
import transformers
from safetensors import safe_open

import mm
from tests.cuda.probe import CUDA
from tests.support import pipelines, runs
from tests.support.single_files import hollow

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

PRESET = "wan2.1-t2v-1.3b"
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


def write_hollow_wan(folder):
    with torch.device("meta"):
        text = transformers.UMT5EncoderModel(transformers.UMT5Config(**UMT5_XXL))
        predictor = mm.load_config(PRESET).predictor.to_published()
        transformer = diffusers.WanTransformer3DModel.from_config(predictor)
        vae = diffusers.AutoencoderKLWan()
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    tokenizer = pipelines.letter_tokenizer()
    diffusers.WanPipeline(tokenizer, text, vae, scheduler, transformer).save_config(folder)
    tokenizer.save_pretrained(folder / "tokenizer")
    scheduler.save_pretrained(folder / "scheduler")
    text.config.save_pretrained(folder / "text_encoder")
    hollow(folder / "text_encoder/model.safetensors", text.state_dict(), {"format": "pt"})
    for name, part in (("transformer", transformer), ("vae", vae)):
        part.save_config(folder / name)
        hollow(folder / name / "diffusion_pytorch_model.safetensors", part.state_dict())
    return folder


def test_wan_trains_resumes_samples_and_exports(footage, tmp_path):
    model, run = write_hollow_wan(tmp_path / "model"), tmp_path / "run"

    def command(*words):
        # A card of 24 GB, if this is the null driver.
        said = runs.finish([*runs.MM, *words, CUDA], env={"NULL_MIB": "24080"})
        print(said)
        return said

    train = ["train", PRESET, f"from_pretrained={model}", f"data.path={footage}", "lora.rank=32"]
    train += [f"train.output_dir={run}"]
    assert "ran out of memory" not in command(*train, "train.steps=2")
    assert "Resuming from" in command(*train, "train.steps=3")
    assert [line["step"] for line in runs.metrics(run)] == [1, 2, 3]

    command("sample", run, "--prompt", "a fox", "--steps", 2, "--output", tmp_path / "fox.mp4")
    with av.open(str(tmp_path / "fox.mp4")) as container:
        sizes = [(frame.height, frame.width) for frame in container.decode(video=0)]
    assert sizes == [(480, 832)] * 81

    command("export", run, "--output", tmp_path / "exported")
    with safe_open(tmp_path / "exported/pytorch_lora_weights.safetensors", "pt") as file:
        assert len(file.keys()) == 30 * 10 * 2  # blocks, layers and factors
