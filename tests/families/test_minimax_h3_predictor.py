"""MiniMax H3's predictor against diffusers' model, on the sequence that its pipeline lays out."""

from functools import partial
from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import before_denoise as steps
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from mm.families.minimax_h3.kernels import by_token, rotate, whole_head_tables
from mm.nn.features import Text, by_name
from mm.nn.states import Inputs, Stream
from mm.transforms.compile import compile_block
from tests.support.oracles import assert_same_outputs_and_gradients, predictor_like

PATCH = (1, 2, 2)
CLIP = (7, 4, 6)
PICTURES = {"first_frame": (4, 6), "last_frame": (4, 6), "reference": (6, 2)}


def models(saved):
    folder = saved("minimax_h3")
    theirs = diffusers.MiniMaxH3Transformer3DModel.from_pretrained(folder / "transformer")
    return predictor_like(theirs, f"from_pretrained={folder}"), theirs


def random_inputs(kinds, sounds, batch=1, clip=CLIP):
    torch.manual_seed(0)
    shows_picture = torch.tensor([0.0, 1, 1, 0, 0]).expand(batch, -1)
    states = torch.cat([torch.randn(batch, 5, 16), shows_picture[..., None]], dim=2)
    sound = Stream(torch.randn(batch, 2, sounds, 8), 1000 * torch.rand(batch))
    return Inputs(
        torch.randn(batch, 4, *clip),
        1000 * torch.rand(batch),
        (Text(states, (5,) * batch, 2048),),
        {kind: torch.randn(batch, 4, 1, *PICTURES[kind]) for kind in kinds},
        latent_stride=(4 / 24, 8.0),
        streams={"audio": sound} if sounds else {},
    )


def their_rows(theirs, inputs, index):
    """One sample's patches of video, and its rows of sound."""
    states = inputs.text[0].states[index]
    silence = Stream(torch.zeros(len(inputs.latents), 2, 0, 8), inputs.timesteps)
    sound, sound_timestep = (tensor[index] for tensor in inputs.streams.get("audio", silence))
    pictures = [picture[index, None] for picture in inputs.conditions.values()]
    tags = 1 - states[:, -1].long()
    sizes = (*inputs.latents.shape[2:], sound.shape[1], PATCH, 2, 2, 0)
    if "reference" in inputs.conditions:
        build = steps.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence
        layout = build(tags, [SimpleNamespace(kind="image")], pictures, [], *sizes)
    else:
        anchors = tuple(kind.removesuffix("_frame") for kind in inputs.conditions)
        layout = steps.MiniMaxH3PrepareLayoutStep.build_packed_sequence(tags, *sizes, anchors)
    positions, tags, video_rows, audio_rows, text_rows, given, _ = layout
    time, sound_time = 1 - inputs.timesteps[index] / 1000, 1 - sound_timestep / 1000
    times = steps.MiniMaxH3SetTimestepsStep.build_row_timesteps(
        video_rows, audio_rows, given, 0, len(states), time, sound_time, max(time, 0.999), 1.0
    )
    clips = (*pictures, inputs.latents[index, None])
    patches = torch.cat([steps.patchify_video_latents(clip, PATCH) for clip in clips])
    video, audio = theirs(
        *(patches[None], sound.flatten(0, 1)[None], states[None, :, :-1]),
        *(*times, tags, positions, video_rows, audio_rows, text_rows),
        return_dict=False,
    )
    return video[0, given:], audio[0]


def our_rows(prediction):
    """As `their_rows`, for all samples. diffusers' velocity has the opposite sign."""
    audio = by_name(prediction).get("audio", torch.zeros(1, 2, 0, 8))
    return [
        -steps.patchify_video_latents(by_name(prediction)["video"], PATCH),
        -audio.flatten(0, 2),
    ]


@pytest.mark.parametrize(
    ("kinds", "sounds", "batch"),
    [
        ((), 0, 1),
        ((), 9, 1),
        (("last_frame",), 0, 1),
        (("first_frame", "last_frame"), 9, 2),
        (("reference",), 9, 1),
    ],
)
def test_outputs_and_gradients_are_those_of_diffusers(saved, kinds, sounds, batch):
    ours, theirs = models(saved)
    inputs = random_inputs(kinds, sounds, batch)
    prediction = ours(inputs)
    assert ("audio" in by_name(prediction)) == bool(sounds)
    samples = [their_rows(theirs, inputs, index) for index in range(batch)]
    expected = [torch.cat(rows) for rows in zip(*samples, strict=True)]
    with torch.no_grad():
        torch.testing.assert_close(our_rows(ours(inputs)), expected, atol=2e-5, rtol=0)
    assert_same_outputs_and_gradients(ours, our_rows(prediction), theirs, expected)


def test_the_modulations_gradients_add_up_over_many_tokens_in_bf16(saved):
    ours, theirs = models(saved)
    inputs = random_inputs((), 9, clip=(7, 32, 48))
    with torch.autocast("cpu", torch.bfloat16):
        video, _ = our_rows(ours(inputs))
    video.mean().backward()
    their_rows(theirs, inputs, 0)[0].mean().backward()
    name = "transformer_blocks.1.adaln_proj.linear.weight"
    got, expected = ours.get_parameter(name).grad, theirs.get_parameter(name).grad
    assert (got - expected).norm() < 0.03 * expected.norm()


@pytest.mark.slow
def test_one_compiled_graph_serves_clips_with_and_without_sound_and_pictures(saved, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    ours, theirs = models(saved)
    for block in ours.row_blocks().values():
        compile_block(block)
    for kinds, sounds in [((), 9), ((), 0), (("first_frame",), 4), (("reference",), 0)]:
        inputs = random_inputs(kinds, sounds)
        expected = list(their_rows(theirs, inputs, 0))
        assert_same_outputs_and_gradients(ours, our_rows(ours(inputs)), theirs, expected)
        assert counter.frame_count == 1


class LargeOutputs(TorchDispatchMode):
    """The names of the operators that return a tensor of this many values or more."""

    def __init__(self, least):
        super().__init__()
        self.least, self.names = least, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        if not operator.is_view and output.numel() >= self.least:
            self.names.add(operator.overloadpacket.__name__)
        return output


def test_rotary_and_modulation_have_only_operators_that_the_compiler_fuses():
    """Those are lookups and arithmetic. A join, a scatter or a product is a kernel by itself."""
    heads, table = torch.randn(1, 50, 4, 16, requires_grad=True), torch.randn(9, 64)
    tables = whole_head_tables(*torch.randn(2, 50, 1, 6), 16)
    rows, grad = torch.randint(9, (1, 50)), torch.randn(1, 50, 64)
    with LargeOutputs(heads.numel() // 2) as seen:
        output = rotate(heads, tables, 6).flatten(2) * by_token(table.requires_grad_(), rows)
        torch.autograd.grad(output, (heads, table), grad)
    assert seen.names == {"mul", "addcmul", "index_select", "embedding"}
