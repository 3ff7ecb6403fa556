"""The names that other programs give HunyuanVideo 1.5's layers."""

from typing import ClassVar

from mm.families.hunyuan.files import HunyuanStateDict
from mm.families.state_dict import StateDictAdapter


class Hunyuan15StateDict(StateDictAdapter):
    original_names: ClassVar = {
        r"^context_embedder_2\.linear_": "byt5_in.fc",
        r"^context_embedder_2\.norm": "byt5_in.layernorm",
        r"^image_embedder\.norm_in": "vision_in.proj.0",
        r"^image_embedder\.linear_1": "vision_in.proj.1",
        r"^image_embedder\.linear_2": "vision_in.proj.3",
        r"^image_embedder\.norm_out": "vision_in.proj.4",
        r"^time_embed\.timestep_embedder": "time_in",
        r"^cond_type_embed": "cond_type_embedding",
        **HunyuanStateDict.original_names,
    }
    other_spellings: ClassVar = HunyuanStateDict.other_spellings
    swapped_halves: ClassVar = HunyuanStateDict.swapped_halves
