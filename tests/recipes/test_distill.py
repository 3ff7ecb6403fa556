import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mm
from mm.cli import main
from mm.recipes.sora import SoraRecipe
from tests.support import families, pipelines, runs

DISTILL = ["recipe=distill", "distill.teacher_steps=8", "distill.steps=2", "distill.guidance=3"]


def test_the_target_is_a_teacher_step_and_then_the_students_own(job, saved, monkeypatch):
    """Before its first update the student is the teacher, so diffusers can play both."""
    seen, loss = [], SoraRecipe.loss
    monkeypatch.setattr(SoraRecipe, "loss", lambda s, p, b: seen.append(b) or loss(s, p, b))
    wan = saved("wan")
    mm.train(job, DISTILL, f"from_pretrained={wan}", "train.steps=1", "train.global_batch_size=12")
    pipeline = families.open_pipeline(wan, "t2v")
    scheduler = type(families.open_pipeline(saved("hunyuan"), "t2v").scheduler)(shift=3.0)
    scheduler.set_timesteps(2)
    edges, empty = scheduler.sigmas.tolist(), pipeline.encode_prompt("", max_sequence_length=512)[0]
    assert len({noised.inputs.timesteps.item() for noised in seen}) > 4
    for inputs, target, *_ in seen:
        start, states = inputs.timesteps.item() / 1000, inputs.text[0].states
        text = F.pad(states, (0, 0, 0, 512 - states.shape[1]))
        high, end = edges[:2] if start > edges[1] + 1e-5 else edges[1:]
        stop = start - (high - end) / 4

        def velocity(latents, level, text):
            return pipeline.transformer(latents, torch.tensor([1000 * level]), text).sample

        positive, negative = (velocity(inputs.latents, start, t) for t in (text, empty))
        later = inputs.latents + (stop - start) * (negative + 3 * (positive - negative))
        arrival = later + (end - stop) * velocity(later, stop, text)
        reached = inputs.latents + (end - start) * target.values
        torch.testing.assert_close(reached, arrival, atol=1e-4, rtol=0)


@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "lora"])
@pytest.mark.slow
def test_a_student_of_a_run_starts_as_it_resumes_and_exports(job, tmp_path, caplog, more):
    teacher = mm.train(job, "train.lr=1e-2", "lora.rank=2", f"train.output_dir={tmp_path}/teacher")

    def student(name, *settings):
        own = [s for s in pipelines.SMALL_JOB if not s.startswith("data.")]  # the data carries over
        place = f"train.output_dir={tmp_path}/{name}"
        return mm.train(own, DISTILL, f"distill.teacher={teacher}", more, place, settings)

    untrained = mm.load(student("still", "train.steps=1", "train.lr=0")).generate("a")
    expected = mm.load(teacher, "diffusion.sampler=euler").generate("a", steps=2, guidance=1)
    np.testing.assert_allclose(untrained, expected, atol=1e-5)

    student("run", "train.steps=2", "preview.batch=1")
    runs.assert_same_curve(run := student("run"), student("whole"), 0)
    notes = json.loads((run / "previews/step-000002-batch.json").read_text())
    assert notes["student_teacher_mse"] > 0

    assert main(["export", str(run), "--merge", "--output", f"{tmp_path}/out"]) == 0
    pipeline = families.open_pipeline(tmp_path / "out", "t2v")
    theirs = families.their_frames(pipeline, "a", guidance_scale=1)
    np.testing.assert_allclose(families.our_frames(run, "t2v", tmp_path, "a"), theirs, atol=2e-4)

    whole = student("whole", "train.steps=5")
    mm.train(
        job, "lora.rank=2", "train.steps=5", "checkpoint.keep=1", f"train.output_dir={teacher}"
    )
    assert not (teacher / "checkpoints/step-000004").exists()
    runs.assert_same_curve(student("run", "train.steps=5"), whole, 0)  # from the same teacher
    assert "keeps the defaults" not in caplog.text


@pytest.mark.parametrize("case", ["ltx i2v", "wan-i2v i2v", "hunyuan t2v"])
def test_other_flow_models_distil(job, saved, case):
    case = families.Case(*case.split())
    run = mm.train(job, DISTILL, case.settings(saved(case.model)), "train.steps=1")
    assert 0 < runs.metrics(run)[0]["loss"] < np.inf


@pytest.mark.parametrize("name", ["cogvideox-2b", "a14b"])
def test_other_objectives_and_two_experts_are_refused(saved, name):
    with pytest.raises(mm.UserError, match="flow-matching model with a single expert"):
        mm.load_config("distill", f"distill.teacher={saved(name)}")
