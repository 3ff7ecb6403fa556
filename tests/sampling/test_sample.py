import shutil

import av
import numpy as np
import pytest
from PIL import Image

import mm
from mm.cli import main
from mm.encoders.autoencoders.published import Vae
from tests.support import pipelines, runs

SIZE = ["--frames", "5", "--height", "32", "--width", "48", "--steps", "4", "train.device=cpu"]
THEIR_SIZE = {"num_frames": 5, "height": 32, "width": 48, "num_inference_steps": 4}


def sample(model, output, *arguments, expect=0):
    assert (
        main(["sample", str(model), "--output", str(output), *SIZE, *map(str, arguments)]) == expect
    )
    return np.load(output) if output.suffix == ".npy" and not expect else None


@pytest.mark.parametrize(("scheduler", "text"), [("unipc", "umt5"), ("euler", "t5")])
@pytest.mark.parametrize(
    ("prompt", "negative", "guidance"),
    [
        ("a cat", None, None),
        ("  Tom &amp;amp; Jerry,\n run " * 5, "blur", 3.0),
        ("far too long " * 60, "a negative prompt", 7.5),
        ("unguided", "ignored", 1.0),
    ],
    ids=["defaults", "unclean", "truncated", "unguided"],
)
def test_frames_match_the_diffusers_pipeline(tmp_path, scheduler, text, prompt, negative, guidance):
    folder = pipelines.save_wan(tmp_path / "wan", scheduler, text, num_layers=2)
    flags, settings = ["--prompt", prompt, "--seed", 7], THEIR_SIZE
    if guidance:
        flags += ["--negative-prompt", negative, "--guidance", guidance]
        settings = settings | {"negative_prompt": negative, "guidance_scale": guidance}
    got = sample(folder, tmp_path / "out.npy", *flags)
    assert got.dtype == np.float32 and got.std() > 0.01
    expected = pipelines.reference_frames(folder, prompt, seed=7, **settings)
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


def test_the_sampler_can_be_switched(tmp_path, wan):
    euler = pipelines.save_wan(tmp_path / "euler", "euler")
    switch = ["diffusion.sampler=euler", "diffusion.sample_shift=7"]
    got = sample(wan, tmp_path / "out.npy", "--prompt", "a", *switch)
    np.testing.assert_allclose(got, pipelines.reference_frames(euler, "a", **THEIR_SIZE), atol=2e-4)


def test_a_run_samples_at_its_own_size_with_its_own_weights(job, wan, tmp_path):
    run = mm.train(job)
    trained = mm.load(run).generate("a", steps=4)
    assert trained.shape == (5, 32, 48, 3) and mm.load(run).fps == 8
    checkpoint = shutil.move(run / "checkpoints/step-000004", tmp_path / "moved")
    np.testing.assert_array_equal(mm.load(checkpoint).generate("a", steps=4), trained)
    assert np.abs(trained - sample(wan, tmp_path / "base.npy", "--prompt", "a")).max() > 1e-3


def test_a_run_follows_its_base_model_to_a_new_place(job, wan, tmp_path):
    base = shutil.copytree(wan, tmp_path / "base")
    run = mm.train(job, f"from_pretrained={base}")
    expected = mm.load(run).generate("a", steps=2)
    base.rename(tmp_path / "elsewhere")
    with pytest.raises(mm.UserError, match="base"):
        mm.load(run).generate("a", steps=2)
    moved = mm.load(run, f"from_pretrained={tmp_path}/elsewhere")
    np.testing.assert_array_equal(moved.generate("a", steps=2), expected)


def test_the_mp4_is_tagged_h264_with_the_right_colours(tmp_path, wan):
    sample(wan, tmp_path / "new/out.mp4", "--prompt", "a", "--fps", 12)
    with av.open(str(tmp_path / "new/out.mp4")) as container:
        stream, frames = container.streams.video[0], list(container.decode(video=0))
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12)
        assert [codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range] == [
            1
        ] * 4
    assert len(frames) == 5
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out.mp4"]


@pytest.mark.parametrize("suffix", [".gif", ".png"])
def test_animated_pictures_hold_every_frame(tmp_path, wan, suffix):
    sample(wan, tmp_path / f"out{suffix}", "--prompt", "a")
    with Image.open(tmp_path / f"out{suffix}") as image:
        assert (image.n_frames, image.size) == (5, (48, 32))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prompt_file_gives_numbered_videos_with_rising_seeds(tmp_path, wan, encoding):
    (tmp_path / "p.txt").write_bytes("one\r\n\r\ntwo café\r\n".encode(encoding))
    words = ["--prompts", tmp_path / "p.txt", "--seed", 3]
    if encoding == "cp1252":
        sample(wan, tmp_path / "out", *words, expect=2)
        words.append("data.encoding=cp1252")
    sample(wan, tmp_path / "out", *words)
    sample(wan, tmp_path / "two.mp4", "--prompt", "two café", "--seed", 4)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0000.mp4", "0001.mp4"]
    assert (tmp_path / "out/0001.mp4").read_bytes() == (tmp_path / "two.mp4").read_bytes()


def test_latents_survive_a_failed_decode(tmp_path, wan, monkeypatch, capsys):
    expected = sample(wan, tmp_path / "first.npy", "--prompt", "a")

    def out_of_memory(self, latents):
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(Vae, "decode", out_of_memory)
        sample(wan, tmp_path / "out.npy", "--prompt", "a", expect=2)
    kept = tmp_path / "out.latents.safetensors"
    assert f"--latents {kept}" in capsys.readouterr().err
    np.testing.assert_array_equal(sample(wan, tmp_path / "out.npy", "--latents", kept), expected)


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("a.avi", [], ".mp4, .gif"),
        ("a.mp4", ["--frames", 6], "5 or 9"),
        ("a.mp4", ["--width", 40], "32 or 48"),
        ("a.mp4", ["--steps", 0], "steps=0"),
        ("a.mp4", ["--fps", 0], "--fps"),
    ],
)
def test_mistakes_fail_before_any_weights_load(tmp_path, wan, capsys, output, flags, message):
    hollow = shutil.copytree(wan, tmp_path / "wan", ignore=shutil.ignore_patterns("*.safetensors"))
    sample(hollow, tmp_path / output, "--prompt", "a", *flags, expect=2)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_hub_id_loads_like_a_folder(tmp_path, wan):
    """A hub cache laid out by hand, read with the hub switched off."""
    repository, commit = tmp_path / "hub/models--someone--tiny", "0" * 40
    shutil.copytree(wan, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    command = [
        *runs.MM,
        "sample",
        "someone/tiny",
        "--prompt",
        "a",
        "--output",
        tmp_path / "hub.npy",
    ]
    runs.finish([*command, *SIZE], env={"HF_HUB_CACHE": f"{tmp_path}/hub", "HF_HUB_OFFLINE": "1"})
    expected = sample(wan, tmp_path / "folder.npy", "--prompt", "a")
    np.testing.assert_allclose(np.load(tmp_path / "hub.npy"), expected, atol=1e-5)
