"""T5, UMT5, Llama and CLIP, from transformers: which of its states each one gives."""

from typing import Any, ClassVar, Literal

from packaging.version import Version
from torch import Tensor

from mm.common.errors import UserError
from mm.config.values import Count, Rate, Size
from mm.encoders.text.base import TextEncoderConfig


class T5Config(TextEncoderConfig):
    published_as: ClassVar[tuple[str, ...]] = ("t5",)
    architecture: ClassVar[str] = "T5EncoderModel"
    unused_weights: ClassVar = ("decoder.", "lm_head.")

    scale: Rate = 1.0  # T5's states are small; a predictor trained from scratch likes them near 1
    # Wan masks padding, which is the same as having none. LTX lets the encoder see it and then
    # hides it from the predictor. CogVideoX shows it to both.
    padding: Literal["none", "encoded", "kept"] = "none"

    @property
    def pads(self) -> bool:
        return self.padding != "none"

    def states(self, model: Any, ids: Tensor, length: int) -> Tensor:
        states = model(ids).last_hidden_state[0] * self.scale
        return states if self.padding == "kept" else states[:length]


class Umt5Config(T5Config):
    published_as: ClassVar = ("umt5",)
    architecture: ClassVar = "UMT5EncoderModel"


class LlamaConfig(TextEncoderConfig):
    """As HunyuanVideo uses it: the caption inside an instruction, whose states are cut off."""

    published_as: ClassVar = ("llama",)
    architecture: ClassVar = "LlamaModel"
    unused_weights: ClassVar = ("lm_head.",)
    weights_per_squared_width: ClassVar = 447

    max_length: Size = 256
    skip_layers: Count = 2

    def check_library(self) -> None:
        import transformers

        if Version(transformers.__version__).release < (5, 22):
            raise UserError(
                f"HunyuanVideo needs transformers 5.22 or newer, and this is "
                f"{transformers.__version__}, whose Llama tokenizer drops the spaces from prompts. "
                "Upgrade it, and encode any stored captions again."
            )

    @staticmethod
    def _template() -> dict[str, Any]:
        from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

        return DEFAULT_PROMPT_TEMPLATE

    def prepare(self, caption: str) -> str:
        return self._template()["template"].format(super().prepare(caption))

    @property
    def lead_in(self) -> int:
        return self._template()["crop_start"]

    def states(self, model: Any, ids: Tensor, length: int) -> Tensor:
        layers = model(ids, output_hidden_states=True, use_cache=False).hidden_states
        return layers[-1 - self.skip_layers][0, self.lead_in :]


class ClipConfig(TextEncoderConfig):
    published_as: ClassVar = ("clip_text_model",)
    architecture: ClassVar = "CLIPTextModel"
    unused_weights: ClassVar = ("text_projection.",)
    weights_per_squared_width: ClassVar = 209

    max_length: Size = 77
    output: Literal["pooled", "tokens"] = "pooled"

    @property
    def pads(self) -> bool:
        return True

    def states(self, model: Any, ids: Tensor, length: int) -> Tensor:
        encoded = model(ids)
        return encoded.pooler_output if self.output == "pooled" else encoded.last_hidden_state[0]
