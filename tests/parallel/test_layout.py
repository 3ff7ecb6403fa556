import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.distributed.layout import Layout
from mm.distributed.packing import pack, unpack
from mm.parallel.layouts import layout_for
from mm.transforms.context_parallel import shares


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (1, "parallel.pp=2", "Launch 2 with torchrun"),
        (8, "parallel.tp=8", "must divide 12 heads"),
        (8, "train.global_batch_size=12", "Use 8 or 16"),
        (2, "parallel.pp=2 parallel.vpp=16", "more than the 30 blocks"),
        (2, "parallel.pp=2 parallel.layers_per_stage=[10,10]", "add up to 30"),
    ],
)
def test_an_impossible_layout_is_refused_with_valid_ones(ranks, settings, message):
    with pytest.raises(mm.UserError, match=message) as refusal:
        layout_for(mm.load_config("wan2.1-t2v-1.3b", settings.split()), ranks)
    suggestion = str(refusal.value).split("\n")[2].split()
    batch = [word for word in settings.split() if word.startswith("train.")]
    assert layout_for(mm.load_config("wan2.1-t2v-1.3b", batch, suggestion), ranks).ranks == ranks


@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 30))
def test_stages_partition_the_blocks_evenly(pp, vpp, spare):
    stages = Layout(pp_size=pp, vpp_size=vpp).stages(pp * vpp + spare)
    assert [block for stage in stages for block in stage] == list(range(pp * vpp + spare))
    assert max(map(len, stages)) - min(map(len, stages)) <= 1


@given(st.integers(1, 500), st.integers(1, 9))
def test_token_shares_add_up(tokens, ranks):
    sizes = shares(tokens, ranks)
    assert sum(sizes) == tokens and max(sizes) - min(sizes) <= 1


def test_stages_own_each_parameter_once():
    config = mm.load_config("wan2.1-t2v-1.3b").predictor
    owned = []
    for blocks in Layout(pp_size=4).stages(30):
        stage = config.build()
        stage.keep_stage(blocks)
        owned += stage.state_dict()
    assert sorted(owned) == sorted(config.build().state_dict())


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from([torch.float32, torch.bfloat16]))))
def test_packing_is_exact_in_both_directions(specs):
    torch.manual_seed(0)
    tensors = [torch.randn(2, size).to(dtype).T.requires_grad_() for size, dtype in specs]
    flags, scale = torch.tensor([True, False, True]), torch.randn((), requires_grad=True)
    got, other = unpack(pack([tensors, (flags, None, 2**62, (1, 2), scale)]))
    assert torch.equal(other[0], flags) and other[1:4] == (None, 2**62, (1, 2))
    slopes = [torch.randn_like(tensor) for tensor in tensors]
    torch.autograd.backward([*got, other[4]], [*slopes, None])
    for tensor, arrived, slope in zip(tensors, got, slopes, strict=True):
        assert torch.equal(arrived, tensor) and torch.equal(tensor.grad, slope)
