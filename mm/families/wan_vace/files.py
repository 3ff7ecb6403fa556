"""The names that other programs give VACE's layers."""

from typing import ClassVar

from mm.families.state_dict import StateDictAdapter
from mm.families.wan.files import WanStateDict


class WanVaceStateDict(StateDictAdapter):
    original_names: ClassVar = {
        **WanStateDict.original_names,
        r"\.proj_in$": ".before_proj",
        r"\.proj_out$": ".after_proj",
    }
    image_layers: ClassVar = WanStateDict.image_layers
