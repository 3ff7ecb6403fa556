"""A pack gives what its batches give alone, and routing what diffusers' blocks give on a subset."""

from itertools import product

import pytest
import torch

import mm
from mm.nn.routing import Routing, routed_blocks
from mm.nn.states import Pack
from tests.support import families
from tests.support.subsets import in_ci, in_turns

pytestmark = pytest.mark.slow

SKIPPING = [
    "predictor.sparsity=0.5",
    "predictor.sparse_tile=[1,2,2]",
    "train.token_routing=0.4",
]
METHODS = {"skipping": SKIPPING, "dense": []}
IN_CI = [*in_turns(families.CASES, METHODS), "ltx-t2v-skipping"]
CAPTIONS = ["a dog runs far", "a cat", "no"]


def build(case, saved, *more):
    config = mm.load_config(case.settings(saved(case.model)), "data.fps=8", more)
    return mm.SoRAModel(config), config.data.height, config.data.width


def inputs_of(model, shape, seeds):
    clips = (torch.rand(3, *shape, generator=torch.manual_seed(seed)) * 2 - 1 for seed in seeds)
    samples = [model.encode(c, CAPTIONS[s % 3], s) for c, s in zip(clips, seeds, strict=True)]
    return model.add_noise(samples).inputs


def with_gradients(module, outputs):
    loss = sum((own * torch.linspace(-1, 1, own.numel()).view(own.shape)).sum() for own in outputs)
    weights = dict(module.named_parameters())
    grads = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return torch.cat([own.flatten() for own in outputs]), dict(zip(weights, grads, strict=True))


def assert_alike(got, expected):
    torch.testing.assert_close(got[0], expected[0], atol=2e-5, rtol=1e-4)
    largest = max(grad.norm() for grad in expected[1].values())
    for name, grad in got[1].items():
        right = expected[1][name]
        assert (grad - right).norm() <= 1e-4 * max(right.norm(), 1e-2 * largest), name


@pytest.mark.parametrize(("case", "method"), in_ci(product(families.CASES, METHODS), IN_CI))
def test_a_pack_is_its_samples_one_by_one(case, method, saved):
    model, height, width = build(case, saved, *METHODS[method])
    batches = {(9, height, width): [0, 1], (1, height, width): [2], (5, height, width): [3, 5]}
    if "cogvideox" in case.model:  # which takes no clip of 5 frames
        batches[17, height, width] = batches.pop((5, height, width))
    predictor = model.predictor
    packed = predictor(Pack(inputs_of(model, shape, seeds) for shape, seeds in batches.items()))
    alone = [
        torch.cat([predictor(inputs_of(model, shape, [seed])) for seed in seeds])
        for shape, seeds in batches.items()
    ]
    assert_alike(with_gradients(predictor, packed), with_gradients(predictor, alone))


def test_routing_is_diffusers_with_tokens_taken_out_of_the_middle_blocks(wan):
    model, *area = build(families.Case("wan", "t2v"), lambda _: wan, "train.token_routing=0.4")
    inputs = inputs_of(model, (9, *area), [7])
    (kept,) = inputs.routing.choose(torch.arange(27))
    assert len(kept) == 16
    pipeline, whole = families.open_pipeline(wan, "t2v"), []
    _, first, last, _ = pipeline.transformer.blocks

    def subset(block, arguments):
        states, text, time, rotary = arguments
        if block is first:
            whole.append(states)
            states = states[:, kept]
        return states, text, time, [table[:, kept] for table in rotary]

    first.register_forward_pre_hook(subset)
    last.register_forward_pre_hook(subset)
    last.register_forward_hook(lambda _, __, states: whole[0].index_copy(1, kept, states))
    expected = with_gradients(pipeline.transformer, [families.run_theirs(pipeline, inputs)])
    assert_alike(with_gradients(model.predictor, [model.predictor(inputs)]), expected)

    plain = model.predictor(inputs._replace(routing=None))
    assert not torch.allclose(plain.flatten(), expected[0], atol=1e-3)
    with torch.no_grad():  # validation, previews and sampling see every token
        torch.testing.assert_close(model.predictor(inputs), plain)


def test_each_sample_routes_other_tokens_and_every_token_has_the_same_chance():
    kept = Routing(0.75, tuple(range(2000))).choose(torch.arange(40))
    assert kept.shape == (2000, 10) and len(kept.unique(dim=0)) > 1990
    assert (kept.flatten().bincount() - 500).abs().max() < 4 * (2000 * 0.25 * 0.75) ** 0.5
    backwards = Routing(0.75, (3,)).choose(torch.arange(40).flip(0))
    assert backwards.flip(1).equal(kept[3:4])


def test_the_route_spares_both_ends_of_a_model_that_has_a_middle():
    routes = [routed_blocks(blocks) for blocks in (1, 2, 3, 12, 30)]
    assert routes == [range(0), range(1), range(1, 2), range(2, 9), range(2, 26)]
