"""Every gradient of a job's first `forward_backward`, with no update and no checkpoint."""

import zlib
from pathlib import Path

import pytest
import torch

import mm
from mm.optim.adamw import AdamW, Update
from mm.training.loop import Loop


def _fill_adapters(weights):
    """A new adapter's second matrices are zero, which would make the first ones' gradients zero."""
    for name, shard in weights.items():
        if any(part in name for part in (".lora_B.", ".lokr_w2.", ".lora_growth.")):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            shard.local.copy_(0.1 * torch.randn(shard.shape, generator=generator)[shard.index])


def record(folder, *settings):
    """Write this rank's losses, gradient norms and pieces of the gradients into the folder."""
    found = {"losses": [], "norms": [], "pieces": {}}

    def keep(optimizer, lr, totals):
        (network,) = optimizer.networks
        grads, square = network.gradients()
        for (name, shard), grad in zip(optimizer.shards.items(), grads, strict=True):
            found["pieces"][name] = (shard.shape, shard.offset, grad.clone())
        found["losses"].append((totals.value / totals.weight).item())
        found["norms"].append(square.sqrt().item())
        return Update(found["losses"][-1], found["norms"][-1], False)

    def run(loop):
        _fill_adapters(loop.recipe.weights())
        for turn in range(len(loop.recipe.optimizers)):  # two experts take a step each
            loop.recipe.train_step(turn + 1, 0.0)
        torch.save(found, Path(folder) / f"gradients{loop.job.world.rank}.pt")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AdamW, "step", keep)
        patch.setattr(Loop, "run", run)
        mm.train(settings, f"train.output_dir={folder}")
    return 0


def assert_same(folder, reference, tolerance=1e-4):
    """Each rank's piece of each gradient is the reference's, and the pieces leave nothing out."""
    expected = torch.load(reference / "gradients0.pt")
    wholes = {name: grad for name, (_, _, grad) in expected["pieces"].items()}
    # Some weights are not reached, such as an image embedder's without an image.
    assert len([grad for grad in wholes.values() if grad.any()]) > len(wholes) / 2
    covered = {name: torch.zeros_like(grad, dtype=torch.bool) for name, grad in wholes.items()}
    for path in folder.glob("gradients*.pt"):
        got = torch.load(path)
        for key in ("losses", "norms"):
            assert got[key] == pytest.approx(expected[key], rel=tolerance, abs=0), key
        for name, (shape, offset, piece) in got["pieces"].items():
            whole = wholes[name]
            assert shape == whole.shape, name
            index = tuple(slice(at, at + n) for at, n in zip(offset, piece.shape, strict=True))
            # The floor is for gradients that are zero but for rounding, such as a key's bias.
            allowed = tolerance * whole.abs().max().item() + 1e-8
            assert torch.allclose(piece, whole[index], atol=allowed, rtol=0), name
            covered[name][index] = True
    assert [name for name, mask in covered.items() if not mask.all()] == []
