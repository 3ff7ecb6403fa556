"""A config that starts from a run: which checkpoint that means, and what comes with it."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UserError, some
from mm.common.migrations import reading_config_of
from mm.common.paths import expanded, is_rooted
from mm.common.runs import (
    BEST,
    BEST_MARK,
    EMA_MARK,
    followed,
    is_checkpoint,
    names_checkpoint,
    names_run,
    refuse_pruned,
    split_best,
    split_ema,
)
from mm.config.conditions import FILE_KINDS
from mm.config.schema import LoraConfig, TrainConfig
from mm.config.sources import Tree, merge
from mm.config.validation import validate
from mm.families.base import PredictorConfig
from mm.loading.config import Config
from mm.loading.lora.locate import split_expert
from mm.loading.sampling_loras import KEYS, split_source
from mm.loading.single_files import LOW_NOISE
from mm.loading.stored import config_of
from mm.loading.trained import Trained
from mm.weights import parents
from mm.weights.checkpoint import Manifest, latest_readable, read_manifest
from mm.weights.verdict import resolve_best

log = logging.getLogger(__name__)

PARTS = (
    *("ae", "audio_ae", "text_encoder", "image_encoder", "predictor", "diffusion"),
    *("conditioner", "conditions"),
)
# What weights with built-in guidance need of the objective that they were trained with.
_DISTILLED = ("distilled_guidance", "sampler", "sample_steps", "sample_guidance")

_OWN_TO_A_RUN = ("dropout", "training_adapters")


class Parent(NamedTuple):
    name: str  # one checkpoint, so that it stays the same when its own run goes on
    manifest: Manifest  # its own, or that of the run which has started from it
    under_way: bool = False  # the manifest is the latter

    def config(self) -> Config:
        return config_of(split_ema(self.name)[0], self.manifest.config)

    def handed_on(self, saved: Tree, same_data: bool = False) -> Tree:
        """The manifest's config, `saved`, as a run that starts from this one takes it."""
        if self.under_way:
            return saved
        run = parents.run_of(split_ema(self.name)[0])
        saved = saved | {"ae": parents.with_kept_vae(run, saved["ae"])}
        if not same_data and (condition_probs := saved.get("conditions")):
            # A chance of 0 leaves one dataset's files unread, and says nothing about the model.
            unread = [kind for kind in FILE_KINDS if condition_probs.get(kind) == 0]
            saved["conditions"] = condition_probs | dict.fromkeys(unread)
        return saved


def _section(tree: Tree, name: str) -> Tree:
    return section if isinstance(section := tree.get(name), dict) else {}


def _run_folder(tree: Tree) -> Path:
    """Raises `ValueError` if no folder could have that name."""
    usual = TrainConfig.model_fields["output_dir"].default
    return expanded(str(_section(tree, "train").get("output_dir", usual))).absolute()


def find(tree: Tree, value: object, key: str, recorded_as: str) -> Parent | None:
    """None if `value` is not a run or a checkpoint. A run that is under way keeps its parent."""
    if not isinstance(value, str | os.PathLike):
        return None
    folder, ema = split_ema(value, follow=False)
    with suppress(ValueError):
        folder = expanded(str(folder))
        run = _run_folder(tree)
        if last := latest_readable(run):
            for before in _recorded(last[1], recorded_as):
                if names_checkpoint(parents.kept(run, before)) and _means(folder, ema, before):
                    if split_best(folder)[1]:
                        log.info("%s stays %s, which this run began with.", value, before)
                    return Parent(before, last[1], under_way=True)
    if not names_run(value):
        return None
    name, ema = resolve_best(folder, key, ema)
    folder = followed(Path(name)).resolve()
    if names_checkpoint(folder) and not is_checkpoint(folder):
        refuse_pruned(folder, key)
        raise UserError(f"{key}: the checkpoint {folder} is gone. Give another one, or its run.")
    found = (folder, read_manifest(folder)) if is_checkpoint(folder) else latest_readable(folder)
    if not (found and found[1].config.get("predictor")):
        hint = " For a VAE, set ae.from_pretrained." if found and found[1].config.get("vae") else ""
        raise UserError(f"{key}: {folder} holds no trained diffusion model.{hint}")
    name = found[0].as_posix() + (EMA_MARK if ema else "")
    return Parent(name, Trained.open(name).manifest)


def _recorded(manifest: Manifest, key: str) -> list[str]:
    """The names that a run has under this key, without strengths and experts."""
    section, name = key.split(".")
    value = _section(manifest.config, section).get(name) or ""
    if isinstance(value, list):
        return [split_source(source, key)[0] for source in value]
    return [split_expert(value)[0]]


def _means(folder: Path, ema: bool, recorded: str) -> bool:
    checkpoint, was_ema = split_ema(recorded)
    folder, by_verdict = split_best(folder)
    if by_verdict:  # The verdict may have chosen the EMA.
        ema = ema or was_ema
    best = folder.name == BEST and folder.parent.resolve() == checkpoint.parent
    # A path of another system is compared as it is written, since it would resolve to one here.
    same = {folder, folder.resolve()} & {checkpoint, parents.run_of(checkpoint)}
    return ema == was_ema and (best or bool(same))


def inherit(tree: Tree, stated: frozenset[str]) -> Tree:
    """Put what comes from runs beneath the user's keys, and name their checkpoints."""
    weights = "predictor.from_pretrained"
    if parent := find(tree, tree.get("from_pretrained"), "from_pretrained", weights):
        saved = parent.handed_on(parent.config().as_tree())
        tree = _with_model(tree, parent, stated, saved)
    with suppress(ValueError):
        if _section(tree, "ae") and latest_readable(run := _run_folder(tree)):
            tree = tree | {"ae": parents.with_kept_vae(run, tree["ae"])}
    predictor = _section(tree, "predictor")
    if parent := find(tree, predictor.get("from_pretrained"), weights, weights):
        before = parent.config()
        if not (parent.under_way or _section(tree, "distill").get("teacher")):
            tree = _with_distillation(tree, before, stated)
        saved = before.as_tree()["predictor"]
        for key in ("expert", "quantize"):  # these are each run's own choice
            saved.pop(key, None)
        saved.pop(LOW_NOISE, None)  # the parent has both experts
        source = {"from_pretrained": parent.name, "subfolder": None}
        tree = tree | {"predictor": merge(saved, predictor) | source}
    for key in (*KEYS, "lora.training_adapters"):
        tree = _with_best_named(tree, key)
    return _with_adapters(tree, parent)


def _with_best_named(tree: Tree, key: str) -> Tree:
    """Each `RUN@best` in a list of adapters becomes the checkpoint that it means now."""

    def named(source: object) -> object:
        if not isinstance(source, str | os.PathLike) or BEST_MARK not in str(source).lower():
            return source
        name, expert, strength = split_source(str(source), key)
        if not (found := find(tree, name, key, key)):
            return source
        return found.name + (f":{strength}" if strength != 1 else "") + (expert and f"@{expert}")

    section, name = key.split(".")
    if not (given := _section(tree, section).get(name)):
        return tree
    sources = list(map(named, given)) if isinstance(given, list | tuple) else named(given)
    return tree | {section: tree[section] | {name: sources}}


def _with_adapters(tree: Tree, parent: Parent | None) -> Tree:
    """A LoRA that starts from a run takes its rank and targets."""
    lora = _section(tree, "lora")
    name, expert = split_expert(str(lora.get("from_pretrained") or ""))
    if name and (start := find(tree, name, "lora.from_pretrained", "lora.from_pretrained")):
        if parent and split_ema(parent.name)[0] == split_ema(start.name)[0]:
            raise UserError(
                f"lora.from_pretrained={name} is merged into the base already, since that comes "
                "from the same run. Give from_pretrained the base that it was trained on."
            )
        if not (adapters := start.manifest.config.get("lora")):
            raise UserError(f"lora.from_pretrained: {name} is not a LoRA run. Use from_pretrained.")
        with reading_config_of(split_ema(start.name)[0]):
            validate(LoraConfig, adapters, "lora")
        if not start.under_way:  # These say how that run trained, and not what its adapter is.
            adapters = {k: v for k, v in adapters.items() if k not in _OWN_TO_A_RUN}
        given = {key: value for key, value in lora.items() if value is not None}
        source = {"from_pretrained": f"{start.name}{expert and '@'}{expert}"}
        tree = tree | {
            "lora": adapters | ({"alpha": None} if "rank" in given else {}) | given | source
        }
    return tree


def _with_distillation(tree: Tree, before: Config, stated: frozenset[str]) -> Tree:
    """A distilled predictor brings its sampling and its built-in guidance to any pipeline."""
    diffusion = before.spec.diffusion
    if not (before.distill or diffusion.keeps_guidance):
        return tree
    left_out = {key for key in _DISTILLED if f"diffusion.{key}" not in stated}
    carried = diffusion.model_dump(mode="json", include=left_out, exclude_none=True)
    return tree | {"diffusion": _section(tree, "diffusion") | carried}


def _with_model(tree: Tree, parent: Parent, stated: frozenset[str], saved: Tree) -> Tree:
    """The run overrules a preset's parts, but for the predictor, which is checked instead."""
    base: dict[str, Any] = {key: saved[key] for key in ("task", *PARTS) if key != "predictor"}
    base["diffusion"].pop("noise_range")
    base["sampling"] = parent.config().sampling.handed_on()
    sides = ("frames", "height", "width")
    base["data"] = dict(zip(sides, parent.manifest.shape, strict=True))
    # Its bounds, and not what its own clips filled; unless all of its datasets had their own.
    if isinstance(saved["data"]["buckets"], str) and "data" in parent.config().data.sizings:
        base["data"] = {side: saved["data"][side] for side in sides}
    base["data"]["fps"] = saved["data"]["fps"]
    given = {key: value for key, value in tree.items() if key != "from_pretrained"}
    for name in base.keys() & given.keys() & {*PARTS, "sampling"}:
        if isinstance(section := given[name], dict):
            given[name] = {
                k: v for k, v in section.items() if f"{name}.{k}" in stated or k.isdecimal()
            }
        if not given[name] or not any(key.partition(".")[0] == name for key in stated):
            del given[name]
    given["predictor"] = {"from_pretrained": parent.name} | _section(given, "predictor")
    pipeline = saved["from_pretrained"]  # the user may be naming each part, since it has moved
    gone = pipeline and is_rooted(pipeline) and not Path(pipeline).exists()
    return {**merge(base, given), "from_pretrained": None if gone else pipeline}


def check_architecture(predictor: PredictorConfig) -> None:
    name = predictor.from_pretrained or ""
    if not (names_checkpoint(name) and is_checkpoint(split_ema(name)[0])):
        return
    wanted, stored = (
        config.to_published() | {"experts": len(config.experts())}
        for config in (predictor, Trained.open(name).predictor)
    )
    if other := [
        f"{k}={v} (it has {stored.get(k)})" for k, v in wanted.items() if stored.get(k) != v
    ]:
        raise UserError(
            f"predictor: {some(other, 3)} cannot start from {name}. Remove the setting, or the "
            "preset that makes it."
        )
