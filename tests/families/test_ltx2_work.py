"""Work that LTX-2 is spared outside a block, counted, with the results of diffusers' pipeline."""

import pytest
import torch

import mm
from mm.families.ltx2.block import Ltx2Block
from tests.families.test_ltx2 import SHORT, assert_matches, ours, pipeline_of, theirs
from tests.support.models import ltx2


@pytest.mark.slow
@pytest.mark.parametrize(("version", "registers"), [("2", 4), ("2.3", 4), ("2.3", None)])
def test_padding_is_not_projected_where_registers_replace_it(tmp_path, version, registers):
    ltx2.save(tmp_path, version)
    pipeline = pipeline_of(tmp_path)
    counts = {f"{name}_connector_num_learnable_registers": registers for name in ("video", "audio")}
    connectors = type(pipeline.connectors).from_config(pipeline.connectors.config, **counts)
    connectors.save_pretrained(tmp_path / "connectors")
    states, mask, *_ = pipeline.encode_prompt("a cat", None, False, max_sequence_length=16)
    expected = torch.cat(connectors(states, mask)[:2], dim=2)[0]

    config = mm.load_config(f"from_pretrained={tmp_path}", SHORT)
    encoder = config.spec.text_encoders[0].build(torch.float32)
    rows = set()
    for name, layer in encoder.connectors.named_children():
        if name.endswith("text_proj_in"):
            layer.register_forward_pre_hook(lambda _, inputs: rows.add(inputs[0].shape[1]))
    torch.testing.assert_close(encoder.encode("a cat"), expected)
    assert rows == {len("a cat") + 1 if registers else 16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "unperturbed_rows"),
    [("sampling.batch_guidance=true", [2]), ("sampling.batch_guidance=false", [1, 1])],
)
def test_the_perturbed_pass_starts_at_its_block(tmp_path, monkeypatch, words, unperturbed_rows):
    ltx2.save(folder := tmp_path / "model", "2.3", num_layers=4)
    calls, forward = [], Ltx2Block.forward

    def counted(block, video, text, time, context, audio):
        if not context.isolated:
            calls.append((block.index, len(video)))
        return forward(block, video, text, time, context, audio)

    monkeypatch.setattr(Ltx2Block, "forward", counted)
    got = ours(folder, tmp_path, [], "diffusion.stg_blocks=[3,2]", words, SHORT)
    pipeline = pipeline_of(folder)
    expected, other = (
        theirs(pipeline, spatio_temporal_guidance_blocks=blocks) for blocks in ([2, 3], [3])
    )
    assert_matches(got, expected, other)
    last_step = [(block, rows) for rows in unperturbed_rows for block in range(4)]
    last_step += [(2, 1), (3, 1)]
    assert calls[-len(last_step) :] == last_step
