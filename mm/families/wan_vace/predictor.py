"""Wan VACE's predictor: Wan, with further blocks that read a video and a mask.

Those blocks pass on states of their own, and each adds a hint to the output of one of Wan's blocks.
It runs right after that block, so no hint waits in memory.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.families.wan.predictor import Wan, WanBlock, WanSettings
from mm.nn.block import Block, TextKeys
from mm.nn.layers import PatchEmbedding, patchify
from mm.nn.states import Context, Hidden, Inputs

# The first stream starts as the embedded video. The first VACE block adds the second to it.
_CONTROL, _GIVEN = "control", "given"


class VaceBlock(WanBlock):
    streams = (_CONTROL, _GIVEN)

    def __init__(self, config: WanSettings, first: bool, last: bool) -> None:
        super().__init__(config)
        self.proj_in = nn.Linear(config.width, config.width) if first else None
        self.proj_out = nn.Linear(config.width, config.width)
        self.last = last

    def forward(  # type: ignore[override]
        self,
        video: Tensor,
        text: Tensor | TextKeys,
        time: Tensor,
        context: Context,
        control: Tensor,
        given: Tensor | None,
    ) -> tuple[Tensor, None, Tensor | None, None]:
        if self.proj_in is not None:
            control = control + self.proj_in(given)
        control, _ = super().forward(control, text, time, context)
        return video + self.proj_out(control), None, None if self.last else control, None


class WanVace(Wan):
    block_lists: ClassVar = ("blocks", "vace_blocks")
    aligned_streams: ClassVar = VaceBlock.streams

    def __init__(self, config: WanSettings, hinted: Sequence[int], given_channels: int) -> None:
        """`hinted` are the indices of Wan's blocks that get a hint."""
        super().__init__(config)
        self.hinted = sorted(hinted)
        self.vace_patch_embedding = PatchEmbedding(given_channels, config.width, config.patch)
        self.vace_blocks = nn.ModuleList(
            VaceBlock(config, first=index == min(hinted), last=index == max(hinted))
            for index in self.hinted
        )

    def row_blocks(self) -> dict[str, Block]:
        names = [f"blocks.{index}" for index in range(self.config.num_layers)]
        for number, index in enumerate(self.hinted):
            names.insert(index + number + 1, f"vace_blocks.{number}")
        on_this_stage = super().row_blocks()
        return {name: on_this_stage[name] for name in names if name in on_this_stage}

    def block_numbers(self) -> dict[str, int]:
        """Wan's blocks keep their numbers, and a VACE block has that of the one that it hints."""
        numbers = {f"blocks.{index}": index for index in range(self.config.num_layers)}
        return numbers | {f"vace_blocks.{place}": index for place, index in enumerate(self.hinted)}

    def embed(self, inputs: Inputs) -> Hidden:
        given = inputs.conditions["context"]
        if (reference := inputs.conditions.get("reference")) is not None:
            # A reference is a frame in front. It is all kept, so its guide and its mask are zero.
            blank = given.shape[1] - reference.shape[1]
            given = torch.cat([F.pad(reference, (0, 0, 0, 0, 0, 0, 0, blank)), given], dim=2)
        patches, _ = patchify(given, self.patch)
        hidden = super().embed(inputs)
        streams = {_CONTROL: hidden.video, _GIVEN: self.vace_patch_embedding(patches)}
        return hidden._replace(streams=streams)
