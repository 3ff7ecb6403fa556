import json
import shutil
import signal

import pytest
from safetensors.torch import load_file

import mm
from mm.cli import main
from mm.encoders.text.published import T5Config
from mm.families.wan.vae import WanVaeConfig
from tests.support import media, pipelines, runs

VIDEO, TEXT = "load_video_features=true", "load_text_features=true"


@pytest.fixture
def job(job, wan, clips, tmp_path):
    """With its own copies of the clips and the pipeline, to change."""
    return [
        *job,
        f"data.path={shutil.copytree(clips, tmp_path / 'clips')}",
        f"from_pretrained={shutil.copytree(wan, tmp_path / 'wan')}",
        f"data.cache_dir={tmp_path}/store",
        "data.caption_dropout=0.3",
    ]


@pytest.fixture
def encode(job, capsys):
    """Runs mm encode, and returns how many latents and texts it reports."""

    def encode(*more):
        assert main(["encode", *job, *more]) == 0
        words = capsys.readouterr().err.rpartition("Encoded ")[2].split()
        return int(words[0]), int(words[3])

    return encode


@pytest.mark.parametrize("flags", [[VIDEO], [TEXT], [VIDEO, TEXT]], ids=["video", "text", "both"])
@pytest.mark.slow
def test_stored_features_give_the_online_losses(job, encode, tmp_path, monkeypatch, flags):
    rows = [{"path": f"clip{i}.mp4", "cap": [f"one {i}", f"another {i}"]} for i in range(6)]
    (tmp_path / "clips/data.json").write_text(json.dumps(rows))
    media.damage(tmp_path / "clips/clip4.mp4")
    online = mm.train(job, f"train.output_dir={tmp_path}/online")
    assert encode(*flags) == (5 * (VIDEO in flags), 13 * (TEXT in flags))
    with monkeypatch.context() as patch:
        for flag, encoder in ((VIDEO, WanVaeConfig), (TEXT, T5Config)):
            if flag in flags:
                patch.setattr(encoder, "build", None)
        run = mm.train(job, flags)
    runs.assert_same_curve(run, online, 1e-5)
    assert mm.load(run).generate("a", steps=1).shape == (5, 32, 48, 3)


@pytest.mark.slow
def test_only_what_changed_is_encoded_again(job, encode, tmp_path):
    assert encode() == (6, 7)
    assert encode() == (0, 0)
    media.write_clip(tmp_path / "clips/clip0.mp4", 99, caption="clip 0")
    with pytest.raises(mm.UserError, match="latents of 1 clip.*clip0.mp4.*mm encode"):
        mm.train(job, VIDEO, TEXT)
    assert encode() == (1, 0)
    (tmp_path / "clips/clip1.txt").write_text("edited")
    with pytest.raises(mm.UserError, match="text states of 1 caption.*edited"):
        mm.train(job, VIDEO, TEXT)
    assert encode() == (0, 1)
    pipelines.wan_vae(seed=1).save_pretrained(tmp_path / "wan/vae")
    assert encode() == (6, 0)
    assert encode("data.fps=4") == encode("data.width=32") == encode("ae.tiling=true") == (6, 0)
    assert encode("text_encoder.max_length=9") == encode("train.precision=bf16") == (0, 7)


def test_everything_can_move_and_the_encoders_weights_can_go(job, encode, tmp_path):
    encode()
    (tmp_path / "clips").rename(tmp_path / "elsewhere")
    (tmp_path / "store").rename(tmp_path / "depot")
    job += [f"data.path={tmp_path}/elsewhere", f"data.cache_dir={tmp_path}/depot"]
    assert encode() == (0, 0)
    for part in ("vae", "text_encoder"):
        for file in (tmp_path / "wan" / part).glob("*.safetensors"):
            file.unlink()
    assert len(runs.metrics(mm.train(job, VIDEO, TEXT))) == 4


def test_same_named_clips_in_two_folders_stay_apart(job, encode, tmp_path):
    for seed, folder in enumerate("ab"):
        media.write_clip(tmp_path / folder / "clip.mp4", seed, caption="same")
    job.append(f"data.path=[{tmp_path}/a, {tmp_path}/b]")
    assert encode() == (2, 2)
    online = mm.train(job, f"train.output_dir={tmp_path}/online")
    runs.assert_same_curve(mm.train(job, VIDEO, TEXT), online, 1e-5)


def test_entries_hold_the_posterior_and_unpadded_text(encode, tmp_path):
    encode()
    video = load_file(next((tmp_path / "store/video").rglob("*.safetensors")))
    assert {name: t.shape for name, t in video.items()} == dict.fromkeys(
        ("mean", "logvar"), (4, 2, 4, 6)
    )
    texts = [load_file(path)["0"] for path in (tmp_path / "store/text").rglob("*.safetensors")]
    assert sorted(map(len, texts)) == [1, 8, 8, 15, 15, 22, 29]


def test_a_damaged_entry_is_never_used(job, encode, tmp_path):
    encode()
    entry = next((tmp_path / "store/video").rglob("*.safetensors"))
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(mm.UserError, match=f"{entry.name} are damaged"):
        mm.train(job, VIDEO)
    entry.write_bytes(whole[:-8])
    assert encode() == (1, 0)


def test_random_windows_and_newer_formats_are_refused(job, encode, tmp_path):
    with pytest.raises(mm.UserError, match="data.window=random cannot work with stored latents"):
        mm.load_config(job, VIDEO, "data.window=random")
    assert encode(TEXT, "data.window=random") == (0, 7)
    (tmp_path / "store/store.json").write_text('{"format_version": 99}')
    with pytest.raises(mm.UserError, match="format version 99"):
        mm.train(job, TEXT)


@pytest.mark.slow
def test_encoding_resumes_after_a_kill(job, encode, tmp_path):
    media.write_dataset(tmp_path / "clips", 40)

    def finished():
        return len(list((tmp_path / "store/video").glob("*/*.safetensors")))

    process = runs.start([*runs.MM, "encode", *job], tmp_path / "log")
    try:
        runs.wait_until(lambda: finished() >= 3, process)
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL
    left = 40 - finished()
    assert left and encode() == (left, 0)
