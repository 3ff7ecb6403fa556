"""`train.cuda_graph` gives the eager curve. A double does the recording here."""

import pytest
import torch

import mm
from mm.device.cpu import Cpu
from mm.transforms.graphs import Graphs
from tests.support import families, runs

GRAPHS = "train.cuda_graph=true"


class Recorder:
    """Like a CUDA graph, what it records does nothing until it is replayed."""

    def __init__(self, recorded):
        self._recorded = recorded

    def warm_up(self, work):
        work()

    def record(self, work):
        self._recorded.append(work)
        mixed = torch.is_autocast_enabled("cpu")

        def replay():
            with torch.enable_grad(), torch.autocast("cpu", enabled=mixed):
                work()

        return replay


@pytest.fixture
def recorded(monkeypatch):
    works = []
    monkeypatch.setattr(Cpu, "recorder", lambda self: Recorder(works))
    return works


def test_graphs_need_a_cuda_device(job):
    with pytest.raises(mm.UserError, match="needs a CUDA device"):
        mm.train(job, GRAPHS)


@pytest.mark.parametrize("name", ["wan", "cogvideox-5b", "hunyuan", "ltx"])
def test_graphs_are_recorded_once_and_accumulate_rightly(job, saved, unbroken, recorded, name):
    job += [*families.Case(name, "t2v").settings(saved(name)), "train.steps=2"]
    runs.assert_same_curve(mm.train(job, GRAPHS), unbroken())
    assert len(recorded) == 2  # the forward pass and the backward one


@pytest.mark.slow
def test_each_stage_gets_its_own_graphs(job, unbroken, recorded):
    job += ["data.stages=[{until: 2, scale: 0.5}]"]
    runs.assert_same_curve(mm.train(job, GRAPHS), unbroken())
    assert len(recorded) == 4


@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "lora"])
@pytest.mark.slow
def test_the_unet_is_recorded_whole(job, saved, unbroken, recorded, more):
    job += [f"from_pretrained={saved('sd')}", "data.frames=1", "train.steps=3", *more]
    runs.assert_same_curve(mm.train(job, GRAPHS, "train.recompute=selective"), unbroken())
    assert len(recorded) == 2


def test_a_new_shape_within_a_step_leaves_the_gradients_so_far(recorded):
    layer = torch.nn.Linear(3, 2)
    graphs = Graphs(layer.parameters)
    batches = [torch.randn(rows, 3, requires_grad=True) for rows in (4, 5, 4, 6, 5)]
    leaves = [*layer.parameters(), *batches]
    expected = torch.autograd.grad(sum(layer(x).square().sum() for x in batches), leaves)
    for _ in range(2):
        addresses = set()
        for leaf in leaves:
            leaf.grad = None
        for x in batches:
            graphs(layer, x).square().sum().backward()
            addresses.add(layer.weight.grad.data_ptr())
        torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))
        assert len(addresses) == 1


def test_a_second_pass_before_the_first_ones_backward_is_refused(recorded):
    layer = torch.nn.Linear(3, 2)
    graphs = Graphs(layer.parameters)
    graphs(layer, torch.ones(1, 3))  # Nothing can back-propagate this one, so it is no obstacle.
    first = graphs(layer, torch.ones(1, 3))
    with pytest.raises(mm.UserError, match="one pass with gradients at a time"):
        graphs(layer, torch.zeros(1, 3))
    first.sum().backward()
    torch.testing.assert_close(layer.weight.grad, torch.ones(2, 3))
