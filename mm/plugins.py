"""The public names for a recipe, objective, conditioner or family outside the package."""

from mm.conditioning.base import Conditioner, GivenImage, NoisedSample
from mm.config.values import Section
from mm.families.base import Family, TransformerConfig
from mm.loading.recipe import Passes, Roles
from mm.nn.attention import SELF_AND_CROSS_PLAN, CrossAttention, SelfAttention, visible_keys
from mm.nn.features import Features
from mm.nn.layers import FeedForward, patchify, position_table, timestep_embedding
from mm.nn.predictor import Block, Context, Hidden, Inputs, Transformer
from mm.objectives.base import Noised, Objective, Sampler
from mm.objectives.flow import FlowMatching
from mm.recipes.noising import NoisedBatch
from mm.recipes.sora import SoraRecipe

__all__ = [
    "SELF_AND_CROSS_PLAN",
    "Block",
    "Conditioner",
    "Context",
    "CrossAttention",
    "Family",
    "Features",
    "FeedForward",
    "FlowMatching",
    "GivenImage",
    "Hidden",
    "Inputs",
    "Noised",
    "NoisedBatch",
    "NoisedSample",
    "Objective",
    "Passes",
    "Roles",
    "Sampler",
    "Section",
    "SelfAttention",
    "SoraRecipe",
    "Transformer",
    "TransformerConfig",
    "patchify",
    "position_table",
    "timestep_embedding",
    "visible_keys",
]
