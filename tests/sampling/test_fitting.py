"""Settings that spare a video copies of weights, and loads of them."""

import pytest
import torch
from torch import nn

import mm
from mm.distributed.world import World
from mm.encoders.streaming import host_weights_kept
from mm.planning.sampling import SamplingMemory, Video
from mm.sampling.fitting import Fitter


def test_weights_that_visit_the_device_are_not_copied_back():
    """The meta device has no values that could be."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).requires_grad_(False)
    model[1].weight = model[0].weight
    address = model[0].weight.data_ptr()
    with host_weights_kept([model]):
        assert model.to("meta")[0].weight.is_meta
    assert model[0].weight.data_ptr() == address and model[1].weight is model[0].weight


@pytest.mark.slow
@pytest.mark.usefixtures("shared_traces")
def test_streamed_blocks_make_few_trips_and_stay_loaded(monkeypatch):
    monkeypatch.setattr("mm.sampling.fitting.free_host_memory", lambda: 64 * 2**30)

    def fitter(*more):
        settings = ["from_pretrained=null", "ae.tiling=true", "train.memory_gb=24", *more]
        config = mm.load_config("wan2.1-t2v-14b", *settings)
        made = Fitter(config, torch.bfloat16, None, True, [])
        made._memory = SamplingMemory(config, torch.bfloat16, on_host=False)
        return made

    def chosen(fitter, video):
        fitter.fit(video, World())
        return fitter.settings

    guided, free = Video((81, 480, 832), 2), fitter()
    apart = chosen(fitter("sampling.batch_guidance=false"), guided)
    together = chosen(free, guided)
    assert together.batch_guidance and not apart.batch_guidance
    assert apart.stream_blocks < together.stream_blocks < 2 * apart.stream_blocks
    assert chosen(free, guided._replace(prompts=1)) == together
    assert chosen(free, Video((1, 480, 832), 1)).stream_blocks < apart.stream_blocks
