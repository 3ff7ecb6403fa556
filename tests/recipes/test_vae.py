import json
import shlex
import shutil
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend

import mm
from mm.cli import main
from mm.common.seeding import derive
from mm.data.order import order_of
from mm.data.scanning import scan
from mm.device.cpu import Cpu
from mm.encoders.autoencoders.trainable import TrainedVae
from mm.parallel.network import Network
from mm.recipes.vae.losses import PatchGan, Perceptual
from mm.recipes.vae.networks import Reconstructor
from mm.recipes.vae.quality import psnr, ssim
from mm.transforms import offload
from tests.support import jobs, pipelines, runs
from tests.support.subsets import exhaustive

IMAGE = [
    "vae.model_id=kl_vae",
    'vae.architecture={"block_out_channels":[8,8],"layers_per_block":1,"norm_num_groups":2}',
    "data.frames=1",
]


@pytest.fixture
def vae_job(clips, tmp_path):
    def settings(*architecture):
        place = [f"data.path={clips}", f"train.output_dir={tmp_path}/run"]
        return [
            *pipelines.SMALL_JOB,
            *pipelines.VAE_JOB,
            *place,
            *(architecture or pipelines.TINY_VAE),
        ]

    return settings


def test_a_step_equals_the_textbook_losses(vae_job):
    """With one sample a step, the adaptive weight is exactly the published one."""
    job = [*vae_job(), "vae.gan_start=1", "vae.kl_weight=0.1", "train.global_batch_size=1"]
    config, (line, *_) = mm.load_config(job), runs.metrics(run := mm.train(job, "train.steps=1"))
    torch.manual_seed(derive(0, "vae"))
    vae, critic = TrainedVae("wan_vae", config.vae.architecture).vae, PatchGan(4, 2)
    dataset = scan(config.data)
    path = dataset[order_of(dataset, 1, 0).samples(1)[0].clip].media.path
    clip = mm.data.read_clip(path, frames=5, height=16, width=16, fps=8)[None]

    posterior = vae.encode(clip).latent_dist
    output = vae.decode(posterior.sample(torch.Generator().manual_seed(derive(0, 1, 0)))).sample
    l1, fool = (output - clip).abs().mean(), -critic(output).mean()
    norms = [
        torch.autograd.grad(term, vae.decoder.conv_out.weight, retain_graph=True)[0].norm()
        for term in (l1, fool)
    ]
    loss = (
        l1 + 0.1 * posterior.kl().sum() / clip.numel() + 0.5 * norms[0] / (norms[1] + 1e-4) * fool
    )
    grads = torch.autograd.grad(loss, list(vae.parameters()), allow_unused=True)
    norm = torch.nn.utils.get_total_norm([grad for grad in grads if grad is not None])
    assert [line["loss"], line["grad_norm"]] == pytest.approx([loss.item(), norm.item()], 1e-4)

    hinge = ((1 - critic(clip)).relu().mean() + (1 + critic(output.detach())).relu().mean()) / 2
    hinge.backward()
    torch.nn.utils.clip_grad_norm_(critic.parameters(), 1)
    moment = runs.stored(run, "optimizer.exp_avg.discriminator.layers.0.weight")
    torch.testing.assert_close(moment, 0.1 * critic.layers[0].weight.grad, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("architecture", [[], IMAGE], ids=["video", "image"])
@pytest.mark.slow
def test_it_resumes_exactly_across_the_discriminators_start(
    vae_job, held_out, tmp_path, architecture
):
    job = [
        *vae_job(*architecture),
        "ema.decay=0.9",
        f"validation.path={held_out}",
        "preview.every=9",
    ]
    for steps in (2, 3, 5):
        run = mm.train(job, f"train.steps={steps}")
    whole = mm.train(vae_job(*architecture), "train.steps=5", f"train.output_dir={tmp_path}/whole")
    runs.assert_same_curve(run, whole, 0)
    assert ["discriminator" in line for line in runs.metrics(run)] == [False] * 2 + [True] * 3
    assert runs.stored(run, "optimizer.step_gan") == 3
    assert {"psnr", "ssim", "val_psnr", "val_ssim", "val_loss"} <= set(runs.metrics(run)[-1])
    assert (run / "previews/step-000005-held-out.png").exists()
    micro = mm.train(
        job, "train.steps=5", "train.micro_batch_size=2", f"train.output_dir={tmp_path}/m"
    )
    runs.assert_same_curve(micro, whole)


@pytest.mark.parametrize("architecture", [[], IMAGE], ids=["video", "image"])
@pytest.mark.slow
def test_the_result_serves_a_model_with_normalised_latents(
    vae_job, job, clips, tmp_path, architecture
):
    vae = mm.train(vae_job(*architecture), "train.steps=1", f"train.output_dir={tmp_path}/vae")
    frames = 1 if architecture else 5
    job += [f"ae.from_pretrained={vae}", f"data.frames={frames}"]
    job += ["ae.model_id=kl_vae"] if architecture else []
    model = mm.SoRAModel(mm.load_config(job))
    read = [
        mm.data.read_clip(p, frames=frames, height=16, width=16, fps=8) for p in clips.glob("*.mp4")
    ]
    visuals, generator = [model.ae.encode(clip) for clip in read], torch.manual_seed(0)
    latents = torch.cat([v.sample(generator).flatten(1) for v in visuals * 50], dim=1)
    assert latents.square().mean() == pytest.approx(1, abs=0.03)
    assert architecture or latents.mean(1).abs().max() < 0.05
    assert mm.load(mm.train(job, "train.steps=1")).generate("a", steps=1).shape == (
        frames,
        32,
        48,
        3,
    )
    with pytest.raises(mm.UserError, match="ae.from_pretrained"):
        mm.load(vae)


def test_a_warm_start_takes_what_fits_and_says_so(vae_job, wan, caplog):
    settings = [f"vae.from_pretrained={wan}", "vae.architecture.z_dim=6"]
    with caplog.at_level("INFO", "mm"):
        run = mm.train(vae_job(*settings), "train.steps=1", "train.lr=0")
    ours = diffusers.AutoencoderKLWan.from_pretrained(run / "vae").state_dict()
    theirs = pipelines.wan_vae().state_dict()
    same = [name for name in ours if ours[name].shape == theirs[name].shape]
    assert all(torch.equal(ours[name], theirs[name]) for name in same)
    assert f"Took {len(same)} of {len(ours)} tensors" in caplog.text and len(same) < len(ours)
    assert "post_quant_conv.weight" in caplog.text and "no perceptual loss" in caplog.text


def test_clips_need_no_captions(vae_job, clips, tmp_path):
    bare = shutil.copytree(clips, tmp_path / "bare", ignore=shutil.ignore_patterns("*.txt"))
    assert len(runs.metrics(mm.train(vae_job(), f"data.path={bare}", "train.steps=1"))) == 1


@pytest.mark.parametrize("kind", ["ResNet", "ViT"])
@pytest.mark.slow
def test_a_vision_models_features_give_a_perceptual_loss(vae_job, tmp_path, kind):
    sizes = {
        "ResNet": {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]},
        "ViT": {
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 32,
        },
    }
    config = getattr(transformers, f"{kind}Config")(**sizes[kind])
    getattr(transformers, f"{kind}ForImageClassification")(config).save_pretrained(tmp_path / "net")
    (tmp_path / "net/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3}))
    clip, noise = torch.randn(2, 1, 3, 2, 16, 16)
    distances = [Perceptual(f"{tmp_path}/net")(clip + s * noise, clip).item() for s in (0, 0.1, 1)]
    assert 0 == distances[0] < distances[1] < distances[2]
    line = runs.metrics(mm.train(vae_job(), f"vae.perceptual={tmp_path}/net", "train.steps=1"))[0]
    assert line["loss"] == pytest.approx(line["l1"] + line["perceptual"], abs=1e-5)


def test_psnr_and_ssim_follow_their_closed_forms():
    flat = torch.zeros(1, 3, 2, 16, 16)
    assert psnr(flat + 0.2, flat) == pytest.approx(20)
    assert ssim(flat + 0.2, flat) == pytest.approx((0.6 + 1e-4) / (0.61 + 1e-4), 1e-3)
    stripes = flat + 0.5 * (-1) ** torch.arange(16)  # a variance of 1/16 in 0..1
    assert ssim(stripes, -stripes) == pytest.approx((9e-4 - 1 / 8) / (9e-4 + 1 / 8), 1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_search_respects_the_ratio_and_both_budgets(capsys):
    size = ["vae", "data.frames=17", "data.height=32", "data.width=32"]
    command = ["search", *size, "--compression", "96", "--max-parameters", "1e6"]
    assert main([*command, "--memory-gb", "0.04"]) == 0
    *rows, advice = capsys.readouterr().out.splitlines()[1:]
    assert all(float(row.split()[3]) <= 0.04 for row in rows)
    config = mm.load_config(size, shlex.split(advice)[1:])
    model, clip = TrainedVae("wan_vae", config.vae.architecture), torch.zeros(1, 3, 17, 32, 32)
    count = sum(weight.numel() for weight in model.parameters())
    assert count <= 1e6 and f"{count:,}" in rows[0]
    assert clip[:, :, 1:].numel() / model.encode(clip)[0][:, :, 1:].numel() == 96
    assert main([*command, "--memory-gb", "0.0001"]) == main([*command, "--compression", "50"]) == 2
    assert "Try " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.frames=6", "5 or 9"),
        ("vae.architecture.base_dims=4", "base_dim"),
        ("lora.rank=4", "no effect"),
        ("parallel.tp=2", "data-parallel only"),
        ("train.precision=fp16", "fp16"),
    ],
)
def test_mistakes_are_named(vae_job, setting, message):
    with pytest.raises(mm.UserError, match=message):
        mm.train(vae_job(), setting)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_small_vae_learns_real_footage(footage, tmp_path):
    short = ["train.steps=60", "train.decay_steps=60", "data.width=32", "data.workers=0"]
    folder = shutil.copytree(footage, tmp_path / "clips", ignore=shutil.ignore_patterns("bi*"))
    run = mm.train("vae-small", short, f"data.path={folder}", f"train.output_dir={tmp_path}/run")
    quality = [line["psnr"] for line in runs.metrics(run)]
    assert np.mean(quality[-10:]) > quality[0] + 4


LEAN = ["train.recompute=full", "train.recompute=selective", "train.offload_activations=true"]
COMPILED = "train.compile=true train.recompute=full"


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ((), LEAN[0]),
        exhaustive((), LEAN[1]),
        ((), LEAN[2]),
        exhaustive((), COMPILED),
        exhaustive(IMAGE, LEAN[0]),
        (IMAGE, LEAN[1]),
        exhaustive(IMAGE, LEAN[2]),
        (IMAGE, COMPILED),
    ],
    ids=lambda value: value if isinstance(value, str) else "kl" if value else "wan",
)
@pytest.mark.slow
def test_transforms_leave_the_curve_and_the_names(
    vae_job, tmp_path, monkeypatch, architecture, settings
):
    """Nine frames are three chunks, so Wan's blocks pass their cached frames on twice."""
    job = [*vae_job(*architecture), "train.steps=3", "vae.gan_start=2", "train.global_batch_size=1"]
    job += [] if architecture or "compile" in settings else ["data.frames=9"]
    torch.compiler.reset()
    counter, stashed = CompileCounterWithBackend("aot_eager"), []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    monkeypatch.setattr(offload, "_SMALLEST", 0)
    monkeypatch.setattr(Cpu, "pinned_like", lambda _, tensor: stashed.append(1) or tensor.clone())
    plain = mm.train(job, f"train.output_dir={tmp_path}/plain")
    runs.assert_same_curve(run := mm.train(job, settings.split()), plain)
    assert (bool(counter.frame_count), bool(stashed)) == (
        "compile" in settings,
        "offload" in settings,
    )
    got, expected = (load_file(r / "vae/diffusion_pytorch_model.safetensors") for r in (run, plain))
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", [(), IMAGE], ids=["wan", "kl"])
def test_recompute_keeps_fewer_activations(vae_job, architecture):
    def kept(mode):
        config = mm.load_config(vae_job(*architecture), f"train.recompute={mode}")
        model = TrainedVae(config.vae.model_id, config.vae.architecture)
        network = Network(jobs.alone(config), lambda: Reconstructor(model), sharded=False)
        with torch.profiler.profile(profile_memory=True) as profiler:
            outputs = network((torch.zeros(1, 3, 9, 32, 32), [0]))
        assert outputs[0].requires_grad
        events = profiler.profiler.kineto_results.events()
        return sum(event.nbytes() for event in events if event.name() == "[memory]")

    assert kept("full") < 0.7 * kept("none")
