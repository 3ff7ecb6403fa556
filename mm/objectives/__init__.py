"""Diffusion objectives, by `model_id`."""

from mm.objectives.base import Diffusion
from mm.objectives.discrete import Discrete
from mm.objectives.flow import FlowMatching

OBJECTIVES: dict[str, type[Diffusion]] = {"flow_matching": FlowMatching, "discrete": Discrete}
