"""A manifest's several references for MiniMax H3: in training, stores, plans and evaluations."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import (
    MiniMaxH3AudioReference,
    MiniMaxH3ImageReference,
    MiniMaxH3VideoReference,
)

import mm
from mm.cli import main
from mm.conditioning.references import references_in
from mm.config.conditions import Kinds
from mm.data.loader import SampleReader, read_sample, with_latents, with_text
from mm.data.order import fixed_samples
from mm.data.scanning import scan
from mm.media.base import Framing
from mm.planning.memory import TrainingMemory
from mm.planning.workload import Workload
from mm.sampling.pipeline import Pipeline
from tests.support import checking, models, preparing, references, runs
from tests.support.models.minimax_h3 import their_pipeline
from tests.support.references import MODEL, ROWS, tones, write
from tests.support.subsets import in_ci

slow = pytest.mark.slow
pytestmark = pytest.mark.xdist_group("several-references")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return references.write_dataset(tmp_path_factory.mktemp("references"))


@pytest.fixture(scope="module")
def job(saved, manifest):
    return [*MODEL.job(saved("minimax_h3"), manifest), "lora.rank=2", "train.lr=1e-2"]


@pytest.fixture(scope="module")
def alone(job, manifest, tmp_path_factory):
    watched = ["preview.prompts=a", "preview.batch=1", "preview.steps=1", "validation.draws=1"]
    watched += [f"validation.path={manifest}", "validation.max_clips=2", "data.on_overlap=keep"]
    return mm.train(job, watched, f"train.output_dir={tmp_path_factory.mktemp('alone')}")


def with_rows(manifest, folder, *rows):
    """A copy of the files, with another manifest."""
    shutil.copytree(manifest.parent, folder)
    (path := folder / manifest.name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def row(video, named, **more):
    return {"video": video, "caption": "a cat", "reference_path": named, **more}


def scanned(*keys):
    config = mm.load_config(*keys)
    return config, scan(config.data, condition_kinds=config.file_kinds)


@slow
def test_a_row_is_encoded_as_the_pipeline_encodes_a_request(saved, job, manifest, tmp_path):
    path = with_rows(manifest, tmp_path / "data", row("long.mov", ROWS[0]))
    write(path.parent / "long.mov", models.pixels(0, 124, 32, 48))
    config, dataset = scanned(job, f"data.path={path}", "data.frames=124", "data.caption_dropout=0")
    encoders = config.spec.build_encoders(torch.float32, video=True, text=True)
    loaded = SampleReader(dataset, 0, None, config.spec)(fixed_samples(dataset, 1)[0])
    features = with_text(with_latents(loaded, config.spec, encoders), encoders)

    theirs = their_pipeline(saved("minimax_h3"))
    theirs.update_components(canvas_short_edge=32, canvas_max_pixels=2048)
    kinds = (MiniMaxH3VideoReference, MiniMaxH3ImageReference, MiniMaxH3AudioReference)
    given = [kind.from_file(path.parent / name) for kind, name in zip(kinds, ROWS[0], strict=True)]
    size = {"num_frames": 124, "height": 32, "width": 48, "num_inference_steps": 2}
    state = theirs(prompt="a cat", references=given, **size)

    video, picture, voice = references_in(features.video)
    assert picture.sound is voice.frames is None
    torch.testing.assert_close([video.frames[None], picture.frames[None]], state.condition_latents)
    sounds = [reference.sound.flatten(0, 1) for reference in (video, voice)]
    torch.testing.assert_close(sounds, state.audio_condition_latents)
    torch.testing.assert_close(features.text[0][None, :, :-1], state.prompt_embeds)
    assert features.text[0][:, -1].tolist() == (state.text_token_tags == 0).tolist()


@slow
def test_a_store_gives_the_same_run_until_any_reference_changes(job, alone, manifest, tmp_path):
    folder = shutil.copytree(manifest.parent, tmp_path / "data")
    stored = [*job, f"data.path={folder / manifest.name}", f"data.cache_dir={tmp_path}/store"]
    assert main(["encode", *stored]) == 0
    stored += ["load_video_features=true", "load_text_features=true"]
    runs.assert_same_curve(mm.train(stored, f"train.output_dir={tmp_path}/run"), alone, 1e-6)
    write(folder / "voice.wav", samples=tones(2.5, 500))  # the third reference of one row
    with pytest.raises(mm.UserError, match=r"latents of 1 clip\(s\): \S*0\.mov"):
        mm.train(stored, f"train.output_dir={tmp_path}/other")


@slow
@pytest.mark.parametrize("layout", in_ci(["shard", "pp", "tp", "cp"], ["cp"]))
def test_two_ranks_give_the_run_of_one(job, alone, tmp_path, layout):
    split = [] if layout == "shard" else [f"parallel.{layout}=2"]
    runs.succeed_on_ranks(2, ["train", *job, *split, f"train.output_dir={tmp_path}"])
    runs.assert_same_curve(tmp_path, alone)


@slow
def test_an_evaluation_gives_each_clip_its_references(
    alone, manifest, features, tmp_path, monkeypatch
):
    path = with_rows(manifest, tmp_path / "data", row("0.mov", ROWS[0]), row("1.mov", ROWS[1]))
    made, latents = [], Pipeline.latents

    def recorded(pipeline, prompt, request):
        made.append(sorted(request.sources.media))
        return latents(pipeline, prompt, request)

    def evaluate():
        words = [alone, "--data", path, "--features", features, "--output", tmp_path / "eval"]
        models.run("eval", *words, "--steps", 1, "--samples", 1, "--train-clips", 0)

    monkeypatch.setattr(Pipeline, "latents", recorded)
    evaluate()
    several = ["reference", "reference.1", "reference.2.sound", "reference.sound"]
    assert sorted(made) == [["reference"], several]
    made.clear()
    write(path.parent / "voice.wav", samples=tones(2.5, 500))
    evaluate()
    assert made == [several]


def test_a_check_lists_the_references_and_names_the_limit_that_a_row_breaks(manifest, tmp_path):
    rows = [row("0.mov", ROWS[0]), row("1.mov", ["silent.mov", "silent2.mov", "silent3.mov"])]
    rows += [row("2.mov", [f"{n}.png" for n in range(13)]), row("3.mov", "voice.wav")]
    rows += [row("4.mov", ["tall.png", "absent.wav"])]
    path = with_rows(manifest, tmp_path / "data", *rows)
    for name in ("silent2.mov", "silent3.mov"):
        shutil.copy(path.parent / "silent.mov", path.parent / name)
    size = ["data.frames=22", "data.height=32", "data.width=32", "data.max_skipped=1"]
    output = f"train.output_dir={tmp_path}/run"
    small = ["predictor.reference_video_side=32", f"data.path={path}", *size, output]
    _, printed, _ = checking.run("check", "minimax-h3-ref", *small, "--json")
    report = json.loads(printed)
    assert report["clips"][0]["reference_path"] == [str(path.parent / name) for name in ROWS[0]]
    reasons = " ".join(clip["reason"] for clip in report["skipped"])
    assert "silent3.mov: it brings the reference videos to 18.00 s" in reasons
    assert "also names 12.png. Give at most 12 reference files" in reasons
    assert "voice.wav: MiniMax H3 takes a sound only with" in reasons
    assert "absent.wav" in reasons


def test_a_reference_of_the_clips_length_follows_its_span(job, manifest, tmp_path):
    """Any other is read from its start."""
    span = {"start": 1, "end": 2.5}
    rows = [row("edited.mov", ["original.mov", "longer.mov"], **span)]
    path = with_rows(manifest, tmp_path / "data", *rows)
    frames = np.arange(96, dtype=np.uint8)[:, None, None, None].repeat(32, 1).repeat(48, 2)
    for name, count in (("edited", 72), ("original", 72), ("longer", 96)):
        write(path.parent / f"{name}.mov", frames[:count].repeat(3, 3))
    config, dataset = scanned(job, f"data.path={path}")
    framing = Framing(22, 32, 48, 24, start=0.25)
    clip, files = read_sample(dataset, 0, framing, Kinds({"reference"}), config.spec)
    original, longer = (reference.frames[0, :, 0, 0].tolist() for reference in references_in(files))
    assert original == clip[0, :, 0, 0].tolist() == list(range(30, 52))
    assert longer == list(range(22))


@slow
def test_a_plan_counts_the_heaviest_row(job):
    config, dataset = scanned(job, "train.precision=fp32")
    spec = TrainingMemory(config, Workload.of(config, [dataset]), on_host=True).spec
    encoders = config.spec.build_encoders(torch.float32, video=True, text=True)
    reader = SampleReader(dataset, 0, None, config.spec)
    tokens, states = [], []
    for sample in fixed_samples(dataset, len(ROWS)):
        features = with_text(with_latents(reader(sample), config.spec, encoders), encoders)
        parts = references_in(features.video)
        seen = sum(frames[0].numel() // 4 for frames, _ in parts if frames is not None)
        tokens.append(seen + sum(sound[..., 0].numel() for _, sound in parts if sound is not None))
        states.append(len(features.text[0]))
    assert spec.sequence_length(MODEL.shape) - spec.tokens(MODEL.shape) == max(tokens)
    assert max(states) <= spec.shown_tokens(MODEL.shape) + len("clip 0")


@slow
def test_a_prepared_dataset_keeps_the_references_in_order(job, manifest, tmp_path):
    path = with_rows(manifest, tmp_path / "data", row("shots.mp4", ROWS[0]))
    preparing.write_shots(path.parent / "shots.mp4", [60, 60])
    prepared = preparing.prepare(path, tmp_path / "prepared")
    _, dataset = scanned(job, f"data.path={prepared}")
    assert len(dataset) >= 2
    for clip in range(len(dataset)):
        names = [media.file.rpartition("/")[2] for media in dataset.condition_files(clip).values()]
        assert names == ROWS[0]


def test_another_model_skips_a_row_with_several_or_with_a_sound(saved, manifest, tmp_path):
    rows = [row("0.mov", ["tall.png", "wide.png"]), row("1.mov", "voice.wav")]
    path = with_rows(manifest, tmp_path / "data", *rows, row("2.mov", "tall.png"))
    report = checking.check(path, f"from_pretrained={saved('vace')}", "data.max_skipped=1")
    several, sound = (clip["reason"] for clip in report["skipped"])
    assert "also names wide.png. Give one reference file" in several
    assert "voice.wav: it has no video stream" in sound and len(report["clips"]) == 1
