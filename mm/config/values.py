"""The kinds of value that config keys take, with their limits."""

import codecs
import os
from typing import Annotated, Any, Literal

from charset_normalizer.utils import iana_name
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from mm.common.paths import expanded, full_path

MAX_SIDE = 8192
MAX_FRAMES = 10_000
MAX_FRAME_PIXELS = 1 << 25  # 8K
MAX_CLIP_PIXELS = 1 << 31
MAX_BATCH = 1 << 16
MAX_COUNT = 10**12
MAX_AMOUNT = 1e38  # what fp32 holds


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _possible(path: str) -> str:
    """A hub id stays as it is, and so does a path until it is known to be one."""
    if path:
        expanded(path)
    return path


def _code_page(name: str) -> str:
    try:
        "".encode(name)  # refuses codecs that are not for text
        return iana_name(codecs.lookup(name).name.removesuffix("-sig"))
    except (LookupError, ValueError):
        raise ValueError("should be a code page, such as gbk, cp932 or cp1250") from None


def threshold_or_interval(value: float) -> float:
    if not (0 < value < 1 or (value >= 1 and value % 1 == 0)):
        raise ValueError(
            "should be a threshold between 0 and 1, or a whole number of steps (1 turns it off)"
        )
    return value


Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(ge=0, le=MAX_COUNT), Number]
Positive = Annotated[int, Field(gt=0, le=MAX_COUNT), Number]
Size = Annotated[int, Field(gt=0, le=1 << 20), Number]  # of a model: a width, or a length
UpTo64 = Annotated[int, Field(gt=0, le=64), Number]
UpTo1000 = Annotated[int, Field(gt=0, le=1000), Number]
Depth = Annotated[int, Field(gt=0, le=1024), Number]
Amount = Annotated[float, Field(ge=0, le=MAX_AMOUNT), Number]
Rate = Annotated[float, Field(gt=0, le=MAX_AMOUNT), Number]
Shift = Annotated[Rate, Field(ge=1e-6, le=1e6)]
Seconds = Annotated[float, Field(ge=0, le=1e9), Number]
Share = Annotated[float, Field(ge=0, le=1), Number]
StepCacheSetting = Annotated[float, AfterValidator(threshold_or_interval), Number]
Beta = Annotated[float, Field(ge=0, lt=1), Number]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE), Number]
Frames = Annotated[int, Field(gt=0, le=MAX_FRAMES), Number]
Fps = Annotated[float, Field(ge=0.01, le=1000), Number]
_AsText = BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
LocalPath = Annotated[str, _AsText, AfterValidator(full_path)]
PathOrHubId = Annotated[str, _AsText, AfterValidator(_possible)]
CodePage = Annotated[str, AfterValidator(_code_page)]
Caption = Annotated[str, Field(max_length=1 << 16, pattern=r"^[^\x00]*$")]
Shape = tuple[int, int, int]  # frames, height, width

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_ShortName = BeforeValidator(lambda name: _DTYPES.get(str(name).lower(), str(name).lower()))
Dtype = Annotated[Literal["fp32", "bf16", "fp16"], _ShortName]
Quantize = Literal["int8", "fp8", "nf4"]
Recompute = Literal["none", "selective", "full"]


class Section(BaseModel):
    """A group of config keys, as a pydantic model. Subclass it for a plug-in recipe's `Options`.

    Each field is a key. Text from a file or an override is converted to the field's type, and an
    unknown key, NaN or infinity is refused. A resume refuses another value for a plain field.
    Declare a key with `free` or `tunable` to allow that, and to describe it:

        class Options(Section):
            delta: float = 1.0
            weight: float = tunable(0.1, "The weight of the second loss.")
    """

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )
