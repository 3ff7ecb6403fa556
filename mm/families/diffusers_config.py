"""The base of a family whose predictor is written over diffusers' own modules."""

import json
from abc import ABC
from inspect import signature
from typing import Any, ClassVar

import torch
from pydantic import Field

from mm.common.errors import UserError, first_line
from mm.conditioning.base import Conditioner
from mm.families.base import TransformerConfig
from mm.families.capabilities import BLOCK_ARGUMENTS, Limit
from mm.nn.predictor import Predictor


class DiffusersConfig(TransformerConfig, ABC):
    """The settings of a transformer that diffusers has. `published_as` names its class.

    Declare as fields only the settings that the family reads or that a preset states, and pass
    `diffusers_model()` to a `DiffusersTransformer` in `create`. The others go through `settings`.
    """

    non_diffusers_keys: ClassVar[frozenset[str]] = frozenset({"settings"})
    limits: ClassVar[tuple[Limit, ...]] = (BLOCK_ARGUMENTS,)

    settings: dict[str, Any] = Field(
        default_factory=dict, description="diffusers' other settings, unless at their defaults."
    )

    def conditioners(self) -> list[Conditioner]:
        """None by default: few of diffusers' blocks take the timesteps that clean frames need."""
        return []

    @classmethod
    def _class(cls) -> Any:
        import diffusers

        return getattr(diffusers, cls.published_as[0])

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        known = signature(cls._class().__init__).parameters
        others = (published.keys() & known.keys()) - cls._architecture() - set(cls.fixed)
        changed = {
            key: published[key]
            for key in sorted(others)
            if published[key] != json.loads(json.dumps(known[key].default))
        }
        return super().read_published(published) | {"settings": changed}

    def to_published(self) -> dict[str, Any]:
        return self.settings | super().to_published()

    def diffusers_model(self) -> Any:
        """The diffusers model of these settings, with its parameters on the meta device."""
        from accelerate import init_empty_weights

        settings = {key: value for key, value in self.to_published().items() if key[0] != "_"}
        try:
            with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
                return self._class()(**settings)
        except (ValueError, TypeError, LookupError, RuntimeError, ArithmeticError) as error:
            raise UserError(f"predictor: {first_line(error)}") from None

    def build(self) -> Predictor:
        """Unlike parameters, the buffers are real: they are tables that the model computes."""
        predictor: Any = self.create()
        predictor.sparsity = self.sparse
        return predictor
