"""A small Wan that follows actions, trained from scratch. From this folder:

mm train demo data.path=moves.csv predictor.model_id=actions:Config train.output_dir=run

The column `actions` names a JSON list: the [down, right] move after each frame, at data.fps.
`mm sample` takes such a file as `--input actions=FILE`, as docs/plugins.md shows.
"""

import json

import torch

from mm import plugins


class Actions(plugins.Conditioner):
    model_id: str = "actions"
    kinds: tuple[str, ...] = ("actions",)
    required: tuple[str, ...] = kinds
    files: tuple[str, ...] = kinds

    def shapes(self, latent_shape: tuple[int, ...]) -> dict:
        return {"moves": (latent_shape[1] - 1, 2)}  # The demo has a latent for each frame.

    def encode_given(self, given: plugins.Given, encoders: object) -> dict:
        actions = given.row["actions"]  # It is a path, or the list that generate was given.
        moves = actions if isinstance(actions, list) else json.loads(actions.read_text())
        first = round(given.start * given.fps)
        return {"moves": torch.tensor(moves[first : first + given.frames - 1]).float()}


class Config(plugins.WanConfig):
    num_layers: int = 3
    num_attention_heads: int = 4
    attention_head_dim: int = 32
    ffn_dim: int = 384
    in_channels: int = 3
    out_channels: int = 3
    patch_size: tuple[int, int, int] = (1, 4, 4)
    text_dim: int = 512
    absolute_positions: bool = True

    def conditioners(self) -> list[plugins.Conditioner]:
        return [Actions()]

    def create(self) -> "ActionWan":
        return ActionWan(self)


class ActionWan(plugins.Wan):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.action_in = torch.nn.Linear(2, config.width)

    def embed(self, inputs: plugins.Inputs) -> plugins.Hidden:
        hidden = super().embed(inputs)
        so_far = torch.nn.functional.pad(inputs.conditions["moves"], (0, 0, 1, 0)).cumsum(1)
        by_token = self.action_in(so_far).repeat_interleave(hidden.grid[1] * hidden.grid[2], 1)
        return hidden._replace(video=hidden.video + by_token)
