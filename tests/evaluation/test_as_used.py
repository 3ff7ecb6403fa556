"""`mm eval --all-checkpoints --config`: which models it compares, on which files and clips."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import mm
from mm.cli import main
from mm.common.errors import UserError
from mm.common.progress import silent
from mm.data.sources.sidecars import contents
from mm.distributed.world import World
from mm.evaluation.candidates import candidates
from mm.evaluation.clips import Scanner
from mm.evaluation.losses import validation_losses
from mm.evaluation.models import open_models
from mm.evaluation.options import Options
from mm.evaluation.report import notes_on_the_base
from mm.evaluation.workspace import Workspace
from tests.support import installations, media, models, pipelines, runs, single_files, turbo
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("as-used")]
exhaustive = pytest.mark.exhaustive
QUICK = ["--samples", 1, "--max-prompts", 2, "--train-clips", 0, "train.device=cpu"]
LAYER = "blocks.1.attn1.to_q"


def train(base, data, folder, *more):
    job = [f"from_pretrained={base}", f"data.path={data}", f"train.output_dir={folder}"]
    return mm.train(
        pipelines.SMALL_JOB, job, "train.steps=2", "checkpoint.every=1", "data.workers=0", more
    )


@pytest.fixture(scope="module")
def run(wan, clips, held_out, tmp_path_factory):
    """Its update is far below a step of bf16."""
    validation = [f"validation.path={held_out}", "validation.draws=1", "validation.every=1"]
    lora = ["lora.rank=2", "data.trigger=zxq", "train.lr=1e-4", "ema.decay=0.5"]
    return train(wan, clips, tmp_path_factory.mktemp("as-used") / "run", *lora, *validation)


@pytest.fixture(scope="module")
def bf16_file(wan, tmp_path_factory):
    tensors = {n: t.bfloat16() for n, t in single_files.state(wan / "transformer").items()}
    return single_files.save(tmp_path_factory.mktemp("bf16") / "wan.safetensors", tensors)


@pytest.fixture
def opened(tmp_path):
    def open_them(*names, config=None, overrides=(), **flags):
        if config is not None:
            flags["config"] = write(tmp_path / "mine.yaml", config)
        options = Options(None, tmp_path / "eval", ["train.device=cpu", *overrides], **flags)
        return open_models(candidates(list(map(str, names)), options), options)

    return open_them


def write(path, config):
    path.write_text(yaml.safe_dump(json.loads(json.dumps(config, default=str))))
    return path


def export(checkpoint, path, *flags):
    assert main(["export", str(checkpoint), "--output", str(path), *flags]) == 0
    return path


def weight(model, expert=0):
    return model.pipeline._predictors[expert].get_submodule(LAYER).weight.detach()


def update_in(path, layer="blocks.1.self_attn.q"):
    tensors = load_file(path)
    down, up, alpha = (
        tensors[f"diffusion_model.{layer}.{end}"]
        for end in ("lora_down.weight", "lora_up.weight", "alpha")
    )
    return up @ down * alpha / len(down)


def steps_of(model):
    return model.request({}, 0).settings.steps


def test_the_command_needs_neither_data_nor_output(run, wan, features, tmp_path):
    config = write(tmp_path / "mine.yaml", {"diffusion": {"sample_steps": 1}})
    words = ["eval", wan, run, "--all-checkpoints", "--config", config, "--features", features]
    assert main(list(map(str, (*words, *QUICK)))) == 0
    found = json.loads((run / "eval/report.json").read_text())["models"]
    checkpoints = [str(run / "checkpoints" / f"step-00000{step}") for step in (1, 2)]
    assert [model["name"] for model in found] == [str(wan), *checkpoints]
    assert [model["sampling"]["steps"] for model in found] == [1, 1, 1]
    assert [m["val_loss"] for m in found[1:]] == pytest.approx(runs.val_losses(run), rel=1e-5)
    assert "eval" not in contents(run)[0]


def test_no_report_goes_among_the_users_clips(run, held_out, features, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("eval"))
    own = shutil.copytree(held_out, copy / "eval")
    before = [sorted(folder.iterdir()) for folder in (own, held_out)]
    for words in (["--data", own], ["--data", copy], ["--output", held_out / "report"]):
        assert main(list(map(str, ["eval", copy, *words, "--features", features, *QUICK]))) == 2
        assert "is inside the dataset" in capsys.readouterr().err
    assert [sorted(folder.iterdir()) for folder in (own, held_out)] == before
    assert main(["eval", str(copy), "--all-checkpoints", "--data", str(copy)]) == 2
    assert "is inside the dataset" in capsys.readouterr().err and "eval" in contents(copy)[0]


def test_each_checkpoint_is_its_exported_file_on_the_runs_own_base(run, opened, tmp_path):
    base, first, last = opened(run, all_checkpoints=True)
    assert (base.checkpoint, base.has_adapter, base.survival()) == (None, False, None)
    assert [(model.step, model.strength) for model in (first, last)] == [(1, 1), (2, 1)]
    assert last.is_tuned_from(base) and not (last.is_tuned_from(first) or base.is_tuned_from(last))
    assert {model.config.data.trigger for model in (base, first, last)} == {"zxq"}
    assert last.survival() == pytest.approx(1, abs=1e-3) and last.as_trained() is None
    averaged = opened(f"{run}@ema", all_checkpoints=True)[2]
    for model, flags in ((first, ()), (last, ()), (averaged, ("--ema",))):
        (judged,) = (tmp_path / model.adapter).iterdir()
        own = export(model.checkpoint, tmp_path / "own.safetensors", *flags)
        assert judged.read_bytes() == own.read_bytes()
    assert len({model.identity() for model in (base, first, last, averaged)}) == 4


def test_a_bf16_file_rounds_the_update_away(run, wan, bf16_file, opened, tmp_path):
    config = {"predictor": {"from_pretrained": bf16_file}}
    base, tuned = opened(wan, run, config=config)
    before = load_file(bf16_file)[f"{LAYER}.weight"].float()
    update = update_in(export(run, tmp_path / "own.safetensors"))
    assert torch.equal(weight(base), before)
    assert notes_on_the_base([base, tuned])[0].startswith(f"The base is {bf16_file}")
    for model, strength in ((tuned, 1), (tuned.at_strength(300), 300)):
        expected = (before + strength * update).bfloat16().float()
        assert (weight(model) != expected).float().mean() < 0.002  # where a tie falls
    assert tuned.survival() < 0.5 and tuned.at_strength(300).survival() > 0.95

    exact = single_files.state(wan / "transformer")[f"{LAYER}.weight"]
    assert torch.equal(weight(base.as_trained(tuned)), exact)
    torch.testing.assert_close(weight(tuned.as_trained()), exact + update, rtol=0, atol=1e-7)
    _, beside = opened(wan, run, config=config, merge=False)
    torch.testing.assert_close(weight(beside), before + update, rtol=0, atol=1e-7)
    assert beside.survival() is None and beside.identity() != tuned.identity()
    _, half = opened(
        wan, run, all_checkpoints=False, merge=True, overrides=["train.precision=bf16"]
    )
    assert half.survival() == pytest.approx(tuned.survival(), abs=1e-3)


def test_a_turbo_adapter_is_merged_for_videos_alone(run, wan, opened, tmp_path):
    fast = turbo.write(wan, tmp_path / "turbo.safetensors")
    earlier = export(run / "checkpoints/step-000001", tmp_path / "earlier.safetensors")
    config = {"sampling": {"loras": [f"{fast}:0.5", f"{earlier}:0.8"]}}
    config["diffusion"] = {"sample_steps": 2, "sample_guidance": 1}
    base, tuned = opened(wan, run, config=config)
    by_hand = turbo.merged(wan, tmp_path / "by-hand", (fast, 0.5, "transformer"))
    size = {"frames": 5, "height": 32, "width": 48}
    own = export(run, tmp_path / "own.safetensors")
    for model, loras in ((base, []), (tuned, [own])):
        plain = mm.load(by_hand, "train.device=cpu", lora=loras)
        expected = plain.generate("zxq", steps=2, guidance=1, **size)
        torch.testing.assert_close(model.pipeline.generate("zxq"), expected, rtol=0, atol=1e-4)
    with base.pipeline.predicting(0):
        assert torch.equal(weight(base), single_files.state(wan / "transformer")[f"{LAYER}.weight"])
    plain = tuned.as_trained()
    assert (steps_of(tuned), steps_of(plain), plain.pipeline.stage_loras.loras) == (2, 50, [])


def test_a_training_config_gives_only_its_base_and_sampler(run, wan, opened):
    config = {"from_pretrained": wan, "lora": {"from_pretrained": run}, "data": {"path": "gone"}}
    config |= {"diffusion": {"sample_steps": 3}, "train": {"lr": 1, "global_batch_size": 7}}
    smaller = {key: value for key, value in config.items() if key != "from_pretrained"}
    for each in (config, smaller):
        base, tuned = opened(wan, run, config=each)
        assert (steps_of(base), steps_of(tuned)) == (3, 3)
        assert not (base.pipeline.stage_loras.loras or tuned.pipeline.stage_loras.loras)
    base, tuned = opened(wan, run, config=json.loads((run / "config.json").read_text()))
    assert tuned.is_tuned_from(base) and tuned.pipeline.config.data.shapes == [(5, 32, 48)]
    for typo in ({"difusion": {"sample_steps": 3}}, {"data": {"hight": 32}}):
        with pytest.raises(UserError, match=r"difusion|hight"):
            opened(wan, run, config=typo)
    with pytest.raises(UserError, match=r"missing: .*absent"):
        opened(wan, run, config={"missing_files": ["ae.from_pretrained=absent.safetensors"]})


def test_a_configs_size_is_for_videos_and_not_for_the_loss(run, wan, opened):
    for model in opened(wan, run, config={"data": {"frames": 9, "height": 64, "buckets": "auto"}}):
        assert model.pipeline.config.data.shapes == [(9, 64, 48)]
        assert model.config.data.shapes == [(5, 32, 48)]


def test_a_damaged_checkpoint_is_left_out(run, opened, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("eval"))
    runs.flip_a_bit(next((copy / "checkpoints/step-000002").glob("*.distcp")))
    assert [model.step for model in opened(f"{copy}:0.5", all_checkpoints=True)] == [None, 1]
    assert "step-000002 is damaged" in caplog.text


def test_without_a_run_data_and_output_are_needed(wan, held_out, tmp_path, capsys):
    assert main(["eval", str(wan), "--data", str(held_out)]) == 2
    assert main(["eval", str(wan), "--output", str(tmp_path)]) == 2
    said = capsys.readouterr().err
    assert "--output is missing" in said and "--data is missing" in said


def test_a_whole_run_is_judged_unless_it_is_a_base(run, wan, clips, bf16_file, opened, tmp_path):
    whole = train(wan, clips, tmp_path / "whole", "diffusion.sample_steps=7")
    base, *tuned = opened(whole, run, all_checkpoints=True)
    assert [(m.step, m.has_adapter) for m in tuned] == [(1, 0), (2, 0), (1, 1), (2, 1)]
    assert all(model.is_tuned_from(base) for model in tuned)
    assert torch.equal(weight(base), single_files.state(wan / "transformer")[f"{LAYER}.weight"])

    later = train(whole, clips, tmp_path / "later", "lora.rank=2", "data.trigger=zxq")
    base, *tuned = opened(
        whole, later, all_checkpoints=True, config={"diffusion": {"sample_steps": 4}}
    )
    assert [model.step for model in (base, *tuned)] == [2, 1, 2]
    assert all(model.is_tuned_from(base) and steps_of(model) == 4 for model in tuned)
    assert base.config.data.trigger == "zxq"
    assert steps_of(tuned[0].as_trained()) == steps_of(base.as_trained(tuned[0])) == 7
    config = {"from_pretrained": whole, "predictor": {"from_pretrained": bf16_file}}
    for model in opened(later, config=config):
        assert steps_of(model) == 7
        assert model.source.config.spec.predictor.from_pretrained == str(bf16_file)
    published, plain_base, plain = opened(wan, whole, later)
    assert plain.is_tuned_from(plain_base) and plain_base.is_tuned_from(published)
    assert not plain.is_tuned_from(published)
    assert torch.equal(weight(plain.at_strength(0)), weight(plain_base))


def test_a_runs_turbo_adapter_is_on_every_model_or_on_none(wan, clips, opened, tmp_path):
    fast = turbo.write(wan, tmp_path / "turbo.safetensors")
    few = [f"sampling.loras={fast}", "diffusion.sample_steps=4", "diffusion.sample_guidance=1"]
    whole = train(wan, clips, tmp_path / "whole", *few, "train.steps=1")

    def samplers(*names, **flags):
        options = Options(None, tmp_path / "eval", ["train.device=cpu"], **flags)
        found = open_models(candidates(list(map(str, names)), options), options)
        return [(steps_of(model), len(model.pipeline.stage_loras.loras)) for model in found]

    assert samplers(whole, all_checkpoints=True) == [(4, 1), (4, 1)]
    assert samplers(wan, whole, all_checkpoints=True) == [(50, 0), (50, 0)]
    assert samplers(whole, config=Path("wan2.1-t2v-1.3b")) == [(50, 0), (50, 0)]
    assert samplers(wan, whole) == [(50, 0), (4, 1)]
    assert "different steps" in notes_on_the_base(opened(wan, whole))[0]
    assert not notes_on_the_base(opened(wan, whole, merge=True))


def test_a_config_of_another_family_or_for_distilling_is_refused(run, wan, opened):
    with pytest.raises(UserError, match="sampler of a ltx2 model, and this is a wan model"):
        opened(wan, run, config={"preset": "ltx-2.3"})
    with pytest.raises(UserError, match="give its run as the base"):
        opened(wan, run, config={"preset": "distill", "from_pretrained": wan})


def test_a_student_brings_its_steps_to_every_model(run, wan, clips, opened, tmp_path):
    distill = ["recipe=distill", "distill.steps=2", "distill.teacher_steps=2", "lora.rank=2"]
    student = train(wan, clips, tmp_path / "student", *distill, "train.steps=1")
    configs = [{"from_pretrained": student}, {"sampling": {"loras": [student]}}]
    configs.append({"predictor": {"from_pretrained": student}})
    uses = [(names, config) for config in configs for names in ((wan, run), (run,))]
    own = update_in(export(run, tmp_path / "own.safetensors"))
    distilled = update_in(export(student, tmp_path / "student.safetensors"))
    start = single_files.state(wan / "transformer")[f"{LAYER}.weight"]
    for names, config in [*uses, ((student, run), {"train": {"tf32": False}})]:
        base, tuned = opened(*names, config=config)
        assert (steps_of(base), steps_of(tuned)) == (2, 2) and tuned.is_tuned_from(base)
        torch.testing.assert_close(weight(base), start + distilled, rtol=0, atol=1e-7)
        torch.testing.assert_close(weight(tuned), start + distilled + own, rtol=0, atol=1e-7)


def test_stills_are_judged_on_videos_and_without_the_class_images(wan, clips, tmp_path):
    for name in ("stills", "others"):
        (tmp_path / name).mkdir()
        media.write_stills(tmp_path / name, 8)
    datasets = [{"path": tmp_path / "others", "frames": 1}]
    datasets += [{"path": tmp_path / "stills", "frames": 1, "trigger": "zxq"}] * 2
    datasets += [{"path": clips, "trigger": "zxq"}]
    listed = json.dumps(datasets, default=str)
    run = train(wan, listed, tmp_path / "run", "lora.rank=2", "train.steps=1")
    options = Options(None, tmp_path / "eval", ["train.device=cpu"], all_checkpoints=True)
    for model in open_models(candidates([str(run)], options), options):
        assert model.pipeline.config.data.shapes == [(5, 32, 48)]
        found = [(item.path, item.trigger, item.frames) for item in model.config.data.datasets]
        assert found == [(str(tmp_path / "stills"), "zxq", 1), (str(clips), "zxq", None)]


@pytest.mark.parametrize("kind", ["lokr", pytest.param("dora", marks=exhaustive)])
def test_two_streamed_experts_sample_as_their_run(saved, clips, opened, tmp_path, kind):
    lora = [f"lora.type={kind}", "lora.rank=2", "train.lr=2e-2"]
    run = train(saved("a14b"), clips, tmp_path / "run", *lora)
    base, tuned = opened(run, config={"train": {"stream_blocks": 1}})
    expected = mm.load(run, "train.device=cpu").generate("a", steps=3)
    torch.testing.assert_close(tuned.pipeline.generate("a", steps=3), expected, rtol=0, atol=1e-4)
    assert abs(base.pipeline.generate("a", steps=3) - expected).max() > 1e-3
    export(run, tmp_path / "own.safetensors")
    for expert in ("high", "low"):
        judged = tmp_path / tuned.adapter / f"{expert}_noise_model.safetensors"
        assert judged.read_bytes() == (tmp_path / f"own_{expert}_noise.safetensors").read_bytes()


def test_sound_has_its_own_loss_over_the_clips_that_have_any(saved, conditioned, opened, tmp_path):
    job = models.every()["ltx2"].job(saved("ltx2"), conditioned)
    job += [f"validation.path={conditioned}", "data.on_overlap=keep", "validation.draws=1"]
    job += ["lora.rank=2", "train.steps=1", "diffusion.audio_weight=0.5"]
    run = mm.train(job, f"train.output_dir={tmp_path / 'run'}")
    (model,) = opened(run)
    space = Workspace(tmp_path / "eval", World(), silent)
    space.create()
    held = Scanner(tmp_path / "index", World(), silent).held_out(model)
    with torch.no_grad():
        streams = validation_losses(model, model.identity(), held, (), space).by_stream
    clips, with_sound = (len(streams[name].left_out) for name in ("video", "audio"))
    assert 0 < with_sound < clips
    total = streams["video"].value + 0.5 * streams["audio"].value * with_sound / clips
    assert total == pytest.approx(runs.val_losses(run)[-1], rel=1e-5)


@pytest.mark.parametrize("name", in_ci(installations.TEMPLATES, ["video_minimax_h3_t2v"]))
def test_an_imported_workflow_judges_on_its_own_files(
    name, templates, saved, clips, hub, opened, tmp_path
):
    """The hub is out of reach, so the preset that is given as the base has no weights."""
    smaller = installations.TEMPLATES[name](saved, tmp_path / "models")
    words = [templates / f"{name}.json", "--models", tmp_path / "models"]
    config = tmp_path / "mine.yaml"
    assert main(["import", *map(str, words), "--output", str(config)]) == 0
    smaller += ["data.height=32", "data.width=64"]
    job = [f"data.path={clips}", f"train.output_dir={tmp_path / 'run'}", "preview=null"]
    job += ["train.steps=2", "train.global_batch_size=1", "train.warmup_steps=0", "train.lr=3e-2"]
    run = mm.train(config, smaller, job, "train.device=cpu")
    settings = yaml.safe_load(config.read_text())
    names = (settings["preset"], run)
    base, tuned = opened(*names, config=settings, overrides=smaller)
    _, beside = opened(*names, config=settings, overrides=smaller, merge=False)
    before = mm.load(config, *smaller, "train.device=cpu").generate("a", steps=2)
    after = mm.load(config, *smaller, "train.device=cpu", lora=run).generate("a", steps=2)
    torch.testing.assert_close(beside.pipeline.generate("a", steps=2), after, rtol=0, atol=1e-4)
    learned = abs(after - before).mean()
    assert abs(base.pipeline.generate("a", steps=2) - before).mean() < learned / 2
    assert abs(tuned.pipeline.generate("a", steps=2) - after).mean() < learned / 2
    assert tuned.survival() == pytest.approx(1, abs=0.1) and tuned.is_tuned_from(base)


def test_two_ranks_judge_as_one_does(run, wan, features, tmp_path):
    config = {"diffusion": {"sample_steps": 2}, "predictor": {"quantize": "fp8"}}
    words = ["eval", wan, run, "--all-checkpoints", "--config", write(tmp_path / "c.yaml", config)]
    words += ["--features", features, *QUICK, "--output"]
    runs.succeed_on_ranks(2, [*words, tmp_path / "two"])
    assert main([*map(str, words), str(tmp_path / "one")]) == 0
    one, two = (
        json.loads((tmp_path / name / "report.json").read_text()) for name in ("one", "two")
    )
    for ours, theirs in zip(one["models"], two["models"], strict=True):
        for name in ("val_loss", "motion"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
    assert one["verdict"]["answer"] == two["verdict"]["answer"]
    assert len(two["verdict"]["judged"]) >= 3
    for ours, theirs in zip(one["verdict"]["judged"], two["verdict"]["judged"], strict=True):
        assert (ours["status"], ours["prompts"]) == (theirs["status"], theirs["prompts"])
        assert ours["figures"].keys() == theirs["figures"].keys()
        for name, figure in ours["figures"].items():
            assert theirs["figures"][name]["value"] == pytest.approx(figure["value"], abs=1e-3)
