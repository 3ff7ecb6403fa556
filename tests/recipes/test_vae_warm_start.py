"""A KL autoencoder that starts from one of another shape computes what that one did."""

import diffusers
import pytest
import torch
import torch.nn.functional as F

import mm
from tests.support import pipelines

WIDTHS = [4, 8, 12]


@pytest.fixture
def source(tmp_path):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(WIDTHS),
        up_block_types=["UpDecoderBlock2D"] * len(WIDTHS),
        block_out_channels=WIDTHS,
        latent_channels=3,
        norm_num_groups=2,
    )
    vae.save_pretrained(tmp_path / "source")
    return vae


@pytest.fixture
def start(source, clips, tmp_path):
    """The VAE that the preset exports after one step, which by default changes nothing."""

    def train(widths, channels, lr=0):
        job = [*pipelines.SMALL_JOB, "data.frames=1", "data.workers=0", "preview=null"]
        job += [f"data.path={clips}", f"train.output_dir={tmp_path}/run"]
        job += [f"vae.from_pretrained={tmp_path}/source"]
        job += [f"vae.architecture.block_out_channels={widths}"]
        job += [f"vae.architecture.latent_channels={channels}"]
        run = mm.train("vae-16x", job, "train.steps=1", "train.warmup_steps=0", f"train.lr={lr}")
        return diffusers.AutoencoderKL.from_pretrained(run / "vae")

    return train


def doubled(states):
    """Bilinear, with zeros beyond the edges."""
    return F.interpolate(F.pad(states, [1] * 4), scale_factor=2, mode="bilinear")[..., 2:-2, 2:-2]


@pytest.mark.parametrize(("added", "channels"), [(0, 7), (1, 3), (2, 7)])
def test_it_starts_as_the_source_with_pooling_around_its_middle(source, start, added, channels):
    ours = start(WIDTHS + WIDTHS[-1:] * added, channels)
    for _ in range(added):
        source.encoder.mid_block.register_forward_pre_hook(lambda _, x: F.avg_pool2d(x[0], 2))
        source.decoder.mid_block.register_forward_hook(lambda _, x, output: doubled(output))
    pictures = torch.rand(2, 3, 32, 48) * 2 - 1
    got, expected = (vae.encode(pictures).latent_dist for vae in (ours, source))
    assert got.mean.shape == (2, channels, 8 >> added, 12 >> added)
    torch.testing.assert_close(got.mean[:, :3], expected.mean)
    torch.testing.assert_close(got.logvar[:, :3], expected.logvar)
    torch.testing.assert_close(ours(pictures).sample, source(pictures).sample, atol=1e-4, rtol=0)


def test_what_starts_at_zero_learns_at_once(start):
    decoder = start([*WIDTHS, 12], 7, lr=1e-3).decoder
    assert decoder.conv_in.weight[:, 3:].all()
    assert all(resnet.conv2.weight.all() for resnet in decoder.up_blocks[0].resnets)


def test_with_fewer_levels_those_nearest_the_pixels_are_kept(source, start):
    ours = start(WIDTHS[:2], 5)
    for part, level in (("encoder.down_blocks", 0), ("decoder.up_blocks", -1)):
        got, expected = (vae.get_submodule(part)[level].state_dict() for vae in (ours, source))
        torch.testing.assert_close(got, expected, atol=0, rtol=0)
