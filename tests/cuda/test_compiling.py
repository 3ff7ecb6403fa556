"""Compiled blocks on CUDA, through Inductor and Triton: how many graphs a job needs."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import mm
from mm import device
from mm.nn import layers
from mm.nn.features import Features, Latents
from mm.parallel.network import Network
from mm.recipes.noising import add_noise
from mm.transforms.compile import compile_block
from tests.cuda import probe
from tests.support import jobs
from tests.support.subsets import in_ci

pytestmark = pytest.mark.slow

ONE_BLOCK = ["predictor.from_pretrained=null", "predictor.num_layers=1", "train.recompute=none"]
MODELS = {
    "wan": ["predictor.attention_head_dim=16"],
    "cogvideox-5b": [],
    "hunyuan": ["predictor.num_single_layers=0"],
    "ltx": [],
}
# Latent shapes, whose first has a token count that 8 divides, each with two captions' lengths.
# None leaves half a tile of keys, for which cuDNN needs a graph of its own.
BATCHES = [((4, 8, 12), (8, 3)), ((3, 6, 10), (21, 5)), ((5, 6, 6), (9, 43)), ((2, 8, 10), (2, 40))]


def graphs_after_each(batches, *settings):
    probe.start_afresh()
    job = jobs.alone(mm.load_config(*settings, probe.CUDA, "train.compile=true"))
    config, first, counts = job.config, probe.Counts.so_far(), []
    network = Network(job, config.predictor.build, lambda _: None, weights=config.spec.predictor)
    for shape, captions in batches:
        texts = ([(rows, 16), (1, 8)][: len(config.text_encoder)] for rows in captions)
        samples = [
            Features(Latents(mean=torch.randn(4, *shape)), tuple(map(torch.randn, text)), 0)
            for text in texts
        ]
        uploaded = [sample.each(device.current().upload) for sample in samples]
        batch = add_noise(uploaded, config, config.spec, (0, 1))
        network.forward_backward([batch], lambda output, batch: batch.target.squared_error(output))
        counts.append(probe.Counts.so_far().since(first).compiled)
    return counts


@pytest.mark.parametrize("name", in_ci(MODELS, ["wan"]))
def test_one_graph_serves_every_token_count_and_caption(saved, name):
    counts = graphs_after_each(BATCHES, f"from_pretrained={saved(name)}", *ONE_BLOCK, *MODELS[name])
    assert counts == [1] * len(BATCHES)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_one_sparse_graph_serves_every_bucket(saved, name):
    """The buckets keep different numbers of tiles, and only the first fills its last one."""
    shapes = [(6, 32, 32), (7, 30, 36), (9, 34, 38)]
    settings = [
        *ONE_BLOCK,
        *MODELS[name],
        "predictor.sparsity=0.5",
        "predictor.sparse_tile=[2,8,8]",
    ]
    batches = [(shape, (20, 5)) for shape in shapes]
    assert graphs_after_each(batches, f"from_pretrained={saved(name)}", *settings) == [1, 1, 1]


def test_the_compiler_writes_every_row_of_a_modulation_tables_gradient():
    """Its mix-order reductions put some rows' sums into tensors of their own, and then drop them.
    Only large inputs get them. tests/device/test_real_width.py checks the values on a card."""

    class Modulated(torch.nn.Module):
        def forward(self, x, table):
            shift, scale, gate = table.unbind(2)
            return layers.modulate(x, shift, scale, 1e-6, None) * gate

    probe.start_afresh()
    compile_block(block := Modulated())
    x = torch.zeros(1, 8192, 1536, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    table = torch.zeros(1, 1, 3, 1536, device="cuda", requires_grad=True)
    _, sources = run_and_get_code(lambda: block(x, table).backward(torch.zeros_like(x)))
    _, backward = sources
    rows = re.findall(r"(buf\d+) = reinterpret_tensor\(.*# alias", backward)
    given_to_kernels = [row for row in rows if re.search(rf"\.run\(.*\b{row}\b", backward)]
    assert len(given_to_kernels) == 3
