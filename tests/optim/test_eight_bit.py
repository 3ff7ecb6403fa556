"""`train.optimizer=adamw8bit`, against torch's AdamW."""

import pytest
import torch

import mm
from mm.config.schema import TrainConfig
from mm.optim.adamw import create
from mm.weights.shards import Shard
from tests.support import runs

SMALL = ["train.optimizer=adamw8bit", "predictor.from_pretrained=null", "predictor.ffn_dim=128"]


def follow(gradients, shape):
    """Our weights and torch's after these gradients, and our state."""
    shard, theirs = Shard.of(torch.ones(shape)), torch.ones(shape)
    ours, steps = create([[shard]], TrainConfig(optimizer="adamw8bit", lr=1e-3))
    reference = torch.optim.AdamW([theirs], 1e-3, weight_decay=0.01)
    for done, grad in enumerate(gradients):
        theirs.grad = grad
        reference.step()
        for skip in (1.0, 0.0):
            shard.local.grad = grad * (torch.nan if skip else 4)
            ours.grad_scale, ours.found_inf = torch.tensor(4.0), torch.tensor(skip)
            steps.fill_(done)
            ours.step()
    return shard.local, theirs, ours.state[shard.local], reference.state[theirs]


@pytest.mark.parametrize("shape", [(16, 512), (200, 32), (8, 9, 8, 8), (50,)])
def test_updates_follow_adamw_where_gradients_differ_a_hundredfold(shape):
    torch.manual_seed(0)
    sizes, drift = 10 ** (-2 * torch.rand(shape)), torch.randn(shape)
    got, expected, state, _ = follow(
        (sizes * (drift + torch.randn(shape)) for _ in range(200)), shape
    )
    assert (got - expected).norm() < 0.05 * (expected - 1).norm()  # torchao's is off by 0.07
    size = sum(tensor.nbytes for tensor in state.values())
    assert size < (2.3 if len(shape) > 1 else 8.1) * got.numel()


def test_a_second_moment_keeps_decaying_beside_a_large_one():
    """By a thousandth a step, which is far less than one code."""
    later = torch.zeros(16, 256).index_fill(1, torch.tensor(0), 1.0)
    gradients = [torch.ones(16, 256)] * 100 + [later] * 700
    *_, ours, theirs = follow(gradients, (16, 256))
    got = (ours["exp_avg_sq"] / 255) ** 4 * ours["exp_avg_sq_scale"]
    torch.testing.assert_close(got, theirs["exp_avg_sq"], rtol=0.25, atol=0)


def test_a_run_resumes_exactly_and_keeps_its_optimizer(job, unbroken):
    mm.train(job, SMALL, "train.steps=2")
    with pytest.raises(mm.UserError, match="train.optimizer was adamw8bit and is now adamw"):
        mm.train(job, SMALL, "train.optimizer=adamw")
    run, reference = mm.train(job, SMALL), unbroken(*SMALL)
    runs.assert_same_curve(run, reference, 0)
    name = "optimizer.exp_avg.predictor.blocks.0.ffn.net.2.weight"
    assert torch.equal(codes := runs.stored(run, name), runs.stored(reference, name))
    assert codes.dtype == torch.int8 and codes.any()
