import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler

import mm
from mm.cli import main
from mm.parallel.experts import Experts
from mm.parallel.network import Network
from mm.recipes.distill.dmd2 import Dmd2Recipe
from tests.support import families, pipelines, runs
from tests.support.pipelines import DMD2


@pytest.mark.slow
def test_a_step_is_the_papers_on_diffusers_models(job, saved, monkeypatch):
    """The second step, when student, critic and teacher all differ."""
    wan, calls, run_stage = saved("wan"), [], Network._run
    job = [*job, *DMD2, f"from_pretrained={wan}", "train.global_batch_size=4", "distill.steps=3"]
    job += ["distill.critic_steps=1", "train.lr=1e-2"]
    run = mm.train(job, "train.steps=1")
    monkeypatch.setattr(Network, "_run", lambda *a: calls.append(a[2]) or run_stage(*a))
    line = runs.metrics(mm.train(job, "train.steps=2", "train.lr=0"))[1]

    pipeline = families.open_pipeline(wan, "t2v")
    teacher, empty = pipeline.transformer, pipeline.encode_prompt("", max_sequence_length=512)[0]
    student, critic = (pipelines.trained_wan(wan, run, role, 1) for role in ("predictor", "critic"))

    def clips(first):
        """What each of the student's steps makes of its own trajectory."""
        scheduler, latents, found = FlowMatchEulerDiscreteScheduler(shift=3.0), first.latents, {}
        scheduler.set_timesteps(3)
        for time in scheduler.timesteps:
            velocity = pipelines.velocity(student, first, latents, time[None])
            found[round(time.item())] = latents - time / 1000 * velocity
            latents = scheduler.step(velocity.detach(), time, latents).prev_sample
        return found

    def clean(model, inputs, text=None):
        velocity = pipelines.velocity(model, inputs, text=text)
        return inputs.latents - inputs.timesteps / 1000 * velocity

    def noise_in(inputs, clip):
        return (inputs.latents - (1 - inputs.timesteps / 1000) * clip) / (inputs.timesteps / 1000)

    losses, steps = [], set()
    for sample in range(4):  # three steps, the teacher twice, the critic, and the pass that trains
        first, _, _, noised, _, _, trained = calls[16 + 7 * sample :][:7]
        steps.add(step := round(trained.timesteps.item()))
        clip = clips(first)[step]
        assert noise_in(noised, clip).std().item() == pytest.approx(1, abs=0.2)
        with torch.no_grad():
            positive, negative = clean(teacher, noised), clean(teacher, noised, empty)
            real = negative + 3 * (positive - negative)
            gradient = (clean(critic, noised) - real) / (clip - real).abs().mean()
        losses.append(0.5 * F.mse_loss(clip, (clip - gradient).detach()))
    (loss := torch.stack(losses).mean()).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in student.parameters()])
    assert [line["loss"], line["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-3)
    assert len(steps) > 1 and len(calls) == 4 * 11

    # The critic's loss is the flow-matching one, for one step of each of its own trajectories.
    totals = np.zeros(1)
    for first, noised in zip(calls[:12:3], calls[12:16], strict=True):
        targets = [noise_in(noised, clip) - clip for clip in clips(first).values()]
        errors = [F.mse_loss(pipelines.velocity(critic, noised), own).item() for own in targets]
        totals = np.add.outer(totals, errors).flatten()
    assert np.abs(totals / 4 - line["critic_loss"]).min() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_all_of_it_resumes_and_the_student_exports(job, saved, unbroken, tmp_path, more):
    own = [
        *DMD2,
        f"from_pretrained={saved('wan')}",
        "ema.decay=0.5",
        "distill.critic_lr=3e-3",
        *more,
    ]
    mm.train(job, own, "train.steps=2", "preview.batch=1")
    runs.assert_same_curve(run := mm.train(job, own), whole := unbroken(*own), 0)
    name = f"critic.blocks.1.ffn.net.2.{'lora_B.' * bool(more)}weight"
    for key in (name, f"optimizer.exp_avg_sq.{name}"):
        assert torch.equal(runs.stored(run, key), runs.stored(whole, key))
    assert (runs.stored(run, "optimizer.step"), runs.stored(run, "optimizer.step.critic")) == (4, 8)
    consistency = ["distill=null", "distill.method=consistency"]
    with pytest.raises(mm.UserError, match="distill.method was dmd2"):
        mm.train(job, own[2:3], own[6:-2], "recipe=distill", *consistency, more)

    assert main(["export", str(run), "--merge", "--output", f"{tmp_path}/out"]) == 0
    ours = families.our_frames(run, "t2v", tmp_path, "a")
    pipeline = families.open_pipeline(tmp_path / "out", "t2v")
    np.testing.assert_allclose(
        ours, families.their_frames(pipeline, "a", guidance_scale=1), atol=2e-4
    )
    if more:
        assert main(["export", str(run), "--output", f"{tmp_path}/lora"]) == 0
        base = families.open_pipeline(saved("wan"), "t2v")
        base.load_lora_weights(tmp_path / "lora")
        base.scheduler = pipeline.scheduler
        np.testing.assert_allclose(
            ours, families.their_frames(base, "a", guidance_scale=1), atol=2e-4
        )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_base_trains_as_three_copies_would(job, unbroken, tmp_path, monkeypatch):
    """Also when blocks are compiled and recomputed, which must both follow the adapter."""
    own, seen = [*DMD2, "lora.rank=2", "train.steps=2", "train.lr=1e-2", "distill.guidance=1"], []
    own += [f"from_pretrained={pipelines.save_wan(tmp_path / 'wan', num_layers=2)}"]
    own += ["train.global_batch_size=1"]
    with monkeypatch.context() as patch:
        setup, compile = Dmd2Recipe.setup, torch.compile
        patch.setattr(Dmd2Recipe, "setup", lambda self: seen.append(self) or setup(self))
        patch.setattr(torch, "compile", lambda f: compile(f, backend="aot_eager", fullgraph=True))
        shared = mm.train(job, own, "train.recompute=full", "train.compile=true")
    assert all(other.stages == seen[0].network.stages for other in seen[0].networks.values())
    monkeypatch.setattr(Experts, "for_role", Experts.copy)
    runs.assert_same_curve(shared, unbroken(*own))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ltx i2v", "wan-i2v i2v", "hunyuan t2v"])
def test_other_flow_models_distil_and_keep_their_given_frames(job, saved, case, monkeypatch):
    case, calls, run_stage = families.Case(*case.split()), [], Network._run
    monkeypatch.setattr(Network, "_run", lambda *a: calls.append(a[2]) or run_stage(*a))
    one = ["train.steps=1", "train.global_batch_size=1", "train.precision=bf16"]
    run = mm.train(job, DMD2, case.settings(saved(case.model)), one)
    assert 0 < runs.metrics(run)[0]["loss"] < np.inf
    for inputs in calls[1:4] if case.model == "ltx" else ():
        assert inputs.timesteps[0, 0] == 0 < inputs.timesteps[0, 1]
        assert torch.equal(inputs.latents[:, :, 0], calls[0].latents[:, :, 0])


def test_the_critics_keys_need_the_method(wan):
    with pytest.raises(mm.UserError, match="need distill.method=dmd2"):
        mm.load_config("distill", f"distill.teacher={wan}", "distill.critic_steps=2")
