"""A sample's result does not depend on the batch that it is in."""

import numpy as np
import pytest
import torch
from PIL import Image

import mm
from tests.support import models, pipelines

PROMPTS = ("a cat", "a dog that runs along a beach", "snow")


def batch_sizes(pipeline):
    sizes = []
    pipeline._predictors[0].register_forward_pre_hook(
        lambda _, arguments: sizes.append(len(arguments[0].latents))
    )
    return sizes


def picture(seed, height, width):
    return Image.fromarray(models.pixels(seed, 1, height, width)[0])


def test_each_video_of_a_batch_is_the_one_that_diffusers_makes(wan):
    """UniPC keeps a history for each sample."""
    pipeline = mm.load(wan, "train.device=cpu")
    sizes = batch_sizes(pipeline)
    negatives = ("blur", "", "a long negative prompt")
    jobs = [
        (prompt, pipeline.request(negative, {}, (5, 32, 48), None, 4, 3.0, seed, 1))
        for seed, (prompt, negative) in enumerate(zip(PROMPTS, negatives, strict=True))
    ]
    results = pipeline.batch_latents(jobs)
    assert sizes == [6] * 4
    settings = {"num_frames": 5, "height": 32, "width": 48, "num_inference_steps": 4}
    for seed, (latents, generator) in enumerate(results):
        expected = pipelines.reference_frames(
            wan, PROMPTS[seed], seed, negative_prompt=negatives[seed], guidance_scale=3, **settings
        )
        frames = pipeline.decode(latents["video"], generator)
        np.testing.assert_allclose(frames, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "images", "rows"),
    [
        ("cogvideox-5b", (False, False, False), {6}),  # its sampler adds noise at every step
        ("a14b-i2v", (True, True, True), {6}),  # two networks, and a condition for each sample
        ("ltx", (True, False, True), {4, 2}),  # the sample without an image runs apart
        ("ltx2", (False, False, False), {6, 3}),  # sound, perturbed passes and rescaling
        ("hunyuan15_t2v", (False, False, False), {1}),  # one sample a pass
    ],
)
def test_a_batch_gives_what_its_samples_give_alone(saved, name, images, rows):
    pipeline = mm.load(saved(name), "train.device=cpu")
    size = models.every()[name].shape if name in models.every() else (9, 32, 64)
    sizes = batch_sizes(pipeline)
    jobs = []
    for seed, (prompt, has_image) in enumerate(zip(PROMPTS, images, strict=True)):
        given = {"image": picture(seed, *size[1:])} if has_image else {}
        jobs.append((prompt, pipeline.request("blur", given, size, 8, 5, 3.0, seed, 2)))
    together = pipeline.batch_latents(jobs)
    assert set(sizes) == rows
    for job, (latents, generator) in zip(jobs, together, strict=True):
        alone, its_generator = pipeline.latents(*job)
        torch.testing.assert_close(latents, alone, atol=1e-4, rtol=0)
        assert torch.equal(generator.get_state(), its_generator.get_state())
