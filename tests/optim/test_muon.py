"""Muon against torch's own, and against the singular value decomposition."""

import pytest
import torch

import mm
from mm.optim.muon import orthogonalize
from tests.support import runs


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_singular_values_follow_the_quintic_and_the_vectors_stay(shape):
    matrices = torch.randn(3, *shape, generator=torch.manual_seed(0), dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert 0.6 < values.min() < values.max() < 1.25
    torch.testing.assert_close(orthogonalize(matrices), left * values[:, None] @ right)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]])
def test_a_run_is_torchs_muon_on_the_blocks_matrices_and_adamw_on_the_rest(job, lora, monkeypatch):
    config, seen = mm.load_config(job, lora, "train.optimizer=muon", "train.weight_decay=0.5"), []
    gradients = mm.parallel.network.Network.gradients

    def recorded(network):
        grads, squares = gradients(network)
        named = zip(network.parameters.items(), grads, strict=True)
        seen.append({name: (w.detach().clone(), g.clone()) for (name, w), g in named})
        return grads, squares

    monkeypatch.setattr(mm.parallel.network.Network, "gradients", recorded)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # torch's iterates in bf16
    run = mm.train(config)
    weights = {name: torch.nn.Parameter(first.clone()) for name, (first, _) in seen[0].items()}
    matrices = [n for n, w in weights.items() if n.startswith("predictor.blocks") and w.ndim == 2]
    assert len(matrices) == 4 * 10 * (1 + len(lora))
    settings = {"lr": 1e-3, "weight_decay": 0.5}
    optimizers = [
        torch.optim.Muon(
            [weights[n] for n in matrices], adjust_lr_fn="match_rms_adamw", **settings
        ),
        torch.optim.AdamW(
            [{"params": [w for n, w in weights.items() if n not in matrices]}], **settings
        ),
    ]
    for step in seen:
        for name, weight in weights.items():
            weight.grad = step[name][1]
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    for name, stored in runs.stored_many(run, weights).items():
        moved = (weights[name] - seen[0][name][0]).norm()
        assert (stored - weights[name]).norm() <= 1e-3 * moved, name
