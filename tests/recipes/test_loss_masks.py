"""What a loss mask does to the loss, for every family and on every layout."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import mm
from mm.data.loader import SampleReader, with_latents, with_text
from mm.data.order import fixed_samples
from mm.data.scanning import scan
from mm.media.audio import Sound
from mm.media.writing import write_video
from mm.recipes.losses import stream_losses, total_loss
from mm.recipes.sora import SoraRecipe
from tests.support import families, loss_masks, media, models, pipelines, plugins, runs
from tests.support.subsets import in_ci

CASES = {str(case): case for case in families.CASES}
NAMES = list(dict.fromkeys([*CASES, "sd", *models.every()]))
H3_STARTS = [0, 1, 5, 9, 13, 17, 18]  # the first frame of each latent frame, of 22


def settings_of(name, saved):
    if name in models.every():
        return [*models.every()[name].job(saved(name), "clips"), "conditions.mask=0"]
    if name == "sd":
        return [*pipelines.SMALL_JOB, f"from_pretrained={saved('sd')}", "data.frames=1"]
    return [*pipelines.SMALL_JOB, *CASES[name].settings(saved(CASES[name].model))]


def soft_mask(frames, height, width):
    """Black on the right, and elsewhere blocks that change in every frame."""
    levels = np.array([0, 51, 128, 255], np.uint8)
    blocks = np.random.default_rng(0).choice(levels, (frames, height // 4, width // 4))
    mask = blocks.repeat(4, 1).repeat(4, 2)
    mask[:, :, -16:] = 0
    return mask


def sample_with(model, folder, mask):
    """One clip with sound, a reference and that mask, as training reads it."""
    data = model.config.data
    loss_masks.write_frames(folder / "mask", mask)
    tones = np.sin(np.arange(32_000, dtype=np.float32) * np.float32([[0.05], [0.11]])) / 2
    clip = models.pixels(0, max(2, data.frames), data.height, data.width)
    write_video(folder / "a.mp4", clip, data.fps, sound=Sound(tones, 16_000))
    Image.fromarray(clip[0]).save(folder / "a.png")
    row = {"video": "a.mp4", "caption": "a", "reference_path": "a.png", "loss_mask_path": "mask"}
    if data.frames == 1:
        row |= {"video": "a.png", "loss_mask_path": "mask/0.png"}
    manifest = loss_masks.write_manifest(folder / "data.jsonl", [row])
    data = data.model_copy(update={"path": str(manifest)})
    dataset = scan(data, condition_kinds=model.config.file_kinds)
    loaded = SampleReader(dataset, 0, None, model.spec)(fixed_samples(dataset, 1)[0])
    assert not loaded.failures
    return with_text(with_latents(loaded, model.spec, model.encoders), model.encoders)


def plain_weights(mask, starts, height, width):
    """The definition: each latent's share of white."""
    side = mask.shape[1] // height
    weights = np.zeros((len(starts), height, width), np.float32)
    for t, y, x in np.ndindex(weights.shape):
        frames = np.split(mask, starts[1:])[t]
        weights[t, y, x] = frames[:, y * side : (y + 1) * side, x * side : (x + 1) * side].mean()
    return torch.from_numpy(weights) / 255


def loss_and_gradients(model, batch):
    generator = torch.manual_seed(0)
    predictions = {
        name: torch.randn(target.values.shape, generator=generator).requires_grad_()
        for name, target in batch.targets.items()
    }
    loss = total_loss(stream_losses(predictions, batch.targets), model.diffusion).sum()
    loss.backward()
    return loss.detach(), predictions


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", in_ci(NAMES, ["wan-t2v", "cogvideox-1.5-t2v", "minimax_h3", "vace"])
)
def test_the_loss_is_the_mean_over_the_mask(saved, tmp_path, name):
    model = mm.SoRAModel(mm.load_config(settings_of(name, saved)))
    mask = soft_mask(*model.config.data.shapes[0])
    sample = sample_with(model, tmp_path / "soft", mask)
    batch, plain = model.add_noise([sample]), model.add_noise([replace(sample, mask=None)])
    assert batch.inputs.latents.equal(plain.inputs.latents)
    assert ("audio" in batch.targets) == name.startswith(("ltx2", "minimax"))

    _, frames, height, width = sample.video["mean"].shape
    stride = (len(mask) - 1) // max(1, frames - 1)
    starts = H3_STARTS if name == "minimax_h3" else [0, *range(1, len(mask), stride or 1)]
    weights = plain_weights(mask, starts, height, width)
    # VACE's reference comes first, and CogVideoX 1.5 repeats its first frame to fill a patch.
    front = weights.mean().expand(1, height, width) if name == "vace" else weights[:1]
    extra = batch.target.values.shape[2] - frames
    weights = torch.cat([*[front] * extra, weights]).expand_as(batch.target.values)
    if plain.target.mask is not None:  # Frames that are given clean add no loss either.
        weights = weights * plain.target.mask

    loss, predictions = loss_and_gradients(model, batch)
    video = predictions.pop("video")
    expected = 2 * (video - plain.target.values) * weights / weights.sum() * plain.target.weight
    torch.testing.assert_close(video.grad, expected, rtol=1e-4, atol=1e-9)
    outside = weights == 0
    assert outside.any() and not video.grad[outside].any() and video.grad[~outside].all()
    changed = batch.target._replace(values=batch.target.values + 100 * outside)
    assert loss_and_gradients(model, batch._replace(target=changed))[0] == loss

    unmasked, plain_predictions = loss_and_gradients(model, plain)
    assert all(sound.grad.equal(plain_predictions[n].grad) for n, sound in predictions.items())
    white = sample_with(model, tmp_path / "white", np.full_like(mask, 255))
    torch.testing.assert_close(loss_and_gradients(model, model.add_noise([white]))[0], unmasked)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["wan-t2v", "ltx2", "minimax_h3"], ["minimax_h3"]))
def test_a_frame_belongs_to_the_first_latent_that_it_changes(saved, name):
    config = mm.load_config(settings_of(name, saved))
    ae, frames = config.spec.ae.build(), config.data.frames
    clip = torch.rand(3, frames, 32, 32, generator=torch.manual_seed(0)) * 2 - 1
    before, firsts = ae.encode(clip)["mean"], []
    for frame in range(frames):
        after = ae.encode(clip.index_fill(1, torch.tensor(frame), 1))["mean"]
        firsts.append(int((after != before).any(0).flatten(1).any(1).nonzero()[0]))
    assert config.spec.ae.frames_of_latents(frames) == np.bincount(firsts).tolist()


@pytest.mark.slow
def test_a_black_mask_leaves_the_sound_to_learn(saved, tmp_path):
    model = mm.SoRAModel(mm.load_config(settings_of("minimax_h3", saved)))
    sample = sample_with(model, tmp_path, np.zeros(model.config.data.shapes[0], np.uint8))
    loss, predictions = loss_and_gradients(model, model.add_noise([sample]))
    assert loss > 0 and not predictions["video"].grad.any() and predictions["audio"].grad.all()


@pytest.mark.slow
def test_a_loss_on_tokens_follows_the_mask(saved, tmp_path):
    model = mm.SoRAModel(mm.load_config(settings_of("wan-t2v", saved)))
    mask = soft_mask(9, 48, 48)
    batch = model.add_noise([sample_with(model, tmp_path, mask)])
    error = torch.rand(1, 27, generator=torch.manual_seed(0))
    weights = plain_weights(mask, [0, 1, 5], 3, 3).flatten()
    found = SoraRecipe.reduce_tokens(model, error, batch)
    torch.testing.assert_close(found, error @ weights / weights.sum())


@pytest.fixture
def masked(job, tmp_path):
    """Every step has each form of mask, and a clip without one."""
    manifest = loss_masks.write_dataset(tmp_path / "data")
    validated = [f"validation.path={manifest}", "data.on_overlap=keep", "validation.draws=1"]
    return [*job, f"data.path={manifest}", *validated, "train.steps=2", "train.global_batch_size=4"]


@pytest.mark.slow
def test_a_store_batches_and_packs_give_one_curve_and_a_new_mask_counts(masked, tmp_path):
    def trained(name, *more):
        return mm.train(masked, f"train.output_dir={tmp_path}/{name}", more)

    online, plain = trained("online"), trained("plain", "data.use_loss_masks=false")
    assert runs.curve(online)[0, 1] != pytest.approx(runs.curve(plain)[0, 1], 1e-3)
    assert runs.val_losses(online) != pytest.approx(runs.val_losses(plain), 1e-3)
    store = [f"data.cache_dir={tmp_path}/store", "load_video_features=true"]
    models.run("encode", *masked, *store, "data.use_loss_masks=false")
    for name, more in {"stored": "micro_batch_size=4", "packed": "pack_tokens=64"}.items():
        runs.assert_same_curve(run := trained(name, *store, f"train.{more}"), online)
        assert runs.val_losses(run) == pytest.approx(runs.val_losses(online), 1e-4)

    Image.fromarray(models.moving_mask(1, 48, 72)[0]).save(tmp_path / "data/mask.png")
    with pytest.raises(mm.UserError, match=r"1 with other conditions or loss masks \(3\.mp4\)"):
        trained("online", "train.steps=3")
    runs.assert_same_curve(again := trained("stored-again", *store), trained("online-again"))
    assert runs.curve(again)[0, 1] != pytest.approx(runs.curve(online)[0, 1], 1e-4)


@pytest.mark.slow
def test_a_plug_in_that_would_ignore_the_masks_is_refused(masked, monkeypatch):
    """The term on hidden states is the one that ignores them, until it is mended."""
    masked += ["recipe=tests.support.plugins:Repa", "validation=null", "train.steps=1"]
    with pytest.raises(mm.UserError, match=r"neither .* set data\.use_loss_masks=false"):
        mm.train(masked)

    def loss(recipe, prediction, batch):
        decay = sum(weight.square().sum() for weight in recipe.projector.parameters())
        error = recipe.projector(batch.hidden_states[1]).square().mean(-1)
        return batch.target.squared_error(prediction) + recipe.reduce_tokens(error, batch) + decay

    monkeypatch.setattr(plugins.Repa, "loss", loss)
    assert len(runs.metrics(mm.train(masked))) == 1

    def add_noise(recipe, samples):
        batch = SoraRecipe.add_noise(recipe, samples)
        return batch._replace(target=batch.target._replace(mask=None))

    monkeypatch.setattr(plugins.Repa, "add_noise", add_noise)
    with pytest.raises(mm.UserError, match="gave the target no mask"):
        mm.train(masked, "train.steps=2")


LAYOUTS = {
    "dp": ["train.micro_batch_size=2", "data.window=random", "data.crop=random"],
    "pp": ["parallel.pp=2", "enable_encoder_dp=true"],
    "cp": ["parallel.cp=2", "data.stages=[{until: 1, frames: 1, scale: 0.5}]"],
    "tp": ["parallel.tp=2", "train.token_routing=0.4", *models.DEEPER],
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", in_ci(LAYOUTS, ["pp"]))
def test_two_ranks_give_one_curve(masked, tmp_path, layout):
    runs.succeed_on_ranks(2, ["train", *masked, *LAYOUTS[layout]])
    alone = [word for word in LAYOUTS[layout] if not word.startswith(("parallel", "enable"))]
    expected = mm.train(masked, alone, f"train.output_dir={tmp_path}/alone")
    runs.assert_same_curve(tmp_path / "run", expected)
    assert runs.val_losses(tmp_path / "run") == pytest.approx(runs.val_losses(expected), 1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_pipeline_takes_a_plug_in_that_follows_the_masks(masked, tmp_path):
    masked += ["recipe=tests.support.plugins:Anchored"]
    runs.succeed_on_ranks(2, ["train", *masked, "parallel.pp=2"])
    runs.assert_same_curve(tmp_path / "run", mm.train(masked, f"train.output_dir={tmp_path}/alone"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_eval_measures_the_masked_loss_and_sees_a_new_mask(masked, features, tmp_path):
    held_out = loss_masks.write_dataset(tmp_path / "held", first_seed=4)
    run = mm.train(masked, f"validation.path={held_out}")

    def evaluated():
        words = ["--data", held_out, "--output", tmp_path / "eval"]
        models.run("eval", run, *words, "--features", features, "--steps", 1, "--samples", 1)
        return json.loads((tmp_path / "eval/report.json").read_text())["models"][0]["val_loss"]

    assert evaluated() == pytest.approx(runs.val_losses(run)[-1], 1e-5)
    Image.fromarray(models.moving_mask(1, 48, 72)[0]).save(tmp_path / "held/mask.png")
    assert evaluated() != pytest.approx(runs.val_losses(run)[-1], 1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_preferences_are_compared_within_the_mask(job, clips, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    pairs = media.write_pairs(tmp_path / "pairs.csv", clips)
    job = [*job, *pipelines.DPO, f"data.path={pairs}", "train.steps=1"]

    def chosen_loss(name, *more):
        return runs.metrics(mm.train(job, f"train.output_dir={tmp_path}/{name}", more))[0]

    plain = chosen_loss("plain")["chosen_loss"]
    for name, columns in (("white", 0), ("half", 32)):
        for clip in clips.glob("*.mp4"):
            mask = np.full(media.scene(0).shape[:2], 255, np.uint8)
            mask[:, :columns] = 0
            Image.fromarray(mask).save(masks / f"{clip.stem}.png")
        found = chosen_loss(name, f"data.loss_mask_dir={masks}")["chosen_loss"]
        assert (found == pytest.approx(plain, 1e-4)) == (name == "white")
