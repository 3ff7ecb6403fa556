"""The public names for a recipe, objective, conditioner or family outside the package."""

from mm.conditioning.base import Conditioner, NoisedSample
from mm.conditioning.clean_frames import CleanFrames
from mm.conditioning.given import Given, GivenImage
from mm.config.keys import fixed, free, tunable
from mm.config.values import Section
from mm.encoders.frozen import Encoders
from mm.families.base import Family, TransformerConfig
from mm.families.capabilities import Limit
from mm.families.diffusers_config import DiffusersConfig
from mm.families.state_dict import StateDictAdapter
from mm.families.wan.config import WanConfig
from mm.families.wan.predictor import Wan
from mm.loading.recipe import Passes, Roles
from mm.nn.attention import (
    SELF_AND_CROSS_PLAN,
    CrossAttention,
    SelfAttention,
    VideoAttention,
    visible_keys,
)
from mm.nn.block import Block
from mm.nn.diffusers_transformer import DiffusersBlock, DiffusersTransformer, split_heads
from mm.nn.features import Features
from mm.nn.layers import FeedForward, patchify, position_table, timestep_embedding
from mm.nn.states import Context, Hidden, Inputs, Perturbation, Stream
from mm.nn.transformer import Transformer
from mm.objectives.base import Noised, Objective, Sampler, Step, StreamObjective
from mm.objectives.flow import FlowMatching
from mm.recipes.noising import NoisedBatch, Target
from mm.recipes.sora import SoraRecipe

__all__ = [
    "SELF_AND_CROSS_PLAN",
    "Block",
    "CleanFrames",
    "Conditioner",
    "Context",
    "CrossAttention",
    "DiffusersBlock",
    "DiffusersConfig",
    "DiffusersTransformer",
    "Encoders",
    "Family",
    "Features",
    "FeedForward",
    "FlowMatching",
    "Given",
    "GivenImage",
    "Hidden",
    "Inputs",
    "Limit",
    "Noised",
    "NoisedBatch",
    "NoisedSample",
    "Objective",
    "Passes",
    "Perturbation",
    "Roles",
    "Sampler",
    "Section",
    "SelfAttention",
    "SoraRecipe",
    "StateDictAdapter",
    "Step",
    "Stream",
    "StreamObjective",
    "Target",
    "Transformer",
    "TransformerConfig",
    "VideoAttention",
    "Wan",
    "WanConfig",
    "fixed",
    "free",
    "patchify",
    "position_table",
    "split_heads",
    "timestep_embedding",
    "tunable",
    "visible_keys",
]
