"""On a resume, the keys that are left out keep the run's values."""

import logging
from collections.abc import Iterator
from pathlib import Path

from mm.common.errors import UserError, some
from mm.common.migrations import UNSTATED_IF_NULL
from mm.common.runs import recorded_config
from mm.config.keys import Resume, declared_keys, dotted_keys
from mm.config.moved import moved_to
from mm.config.origins import flatten
from mm.config.registry import is_plugin
from mm.config.schema import DEFAULT_RECIPE, Part, TrainConfig
from mm.config.sources import ConfigSource, Tree, merge_sources
from mm.config.validation import validate
from mm.loading.config import Config
from mm.loading.recipe import import_parts, schema_of
from mm.loading.resolve import load_config
from mm.loading.sections import KINDS
from mm.loading.stored import config_as_trained
from mm.weights.checkpoint import Manifest, latest_readable

log = logging.getLogger(__name__)

_PARTS = tuple(KINDS)
_MODEL = ("task", "from_pretrained", *_PARTS)
_CHOOSING_A_MODEL = ("from_pretrained", "predictor.model_id", "predictor.from_pretrained")
_SOURCE = ("model_id", "from_pretrained", "subfolder")
# A new job may be asked to state these, where its parts look mismatched. A run has settled them.
_SETTLED = {"ae.model_id", "text_encoder.model_id", "diffusion.from_pretrained"}
_SIZES = {"data.frames", "data.height", "data.width"}


def load_job(*sources: ConfigSource) -> Config:
    """`load_config`, with the values of the run in `train.output_dir`, if one is under way."""
    tree, stated = merge_sources(sources)
    run = _output_dir(tree)
    if not (found := latest_readable(run)):
        return load_config(*sources)
    folder, saved = found
    recipe = saved.config["recipe"]
    # Only the user may name code to import. Another recipe is refused when the job starts.
    if tree.get("recipe", DEFAULT_RECIPE if is_plugin(recipe) else recipe) != recipe:
        return load_config(*sources)
    import_parts(tree)
    before = config_as_trained(folder, saved.config)
    stored = _stored_settings(run, before)
    stated -= {key for key in UNSTATED_IF_NULL if flatten(tree).get(key) == [None]}
    first_stated = frozenset(saved.stated or ())
    kept = _left_out_settings(stored, tree, stated, first_stated)
    kept |= _left_out_model_keys(stored, (first_stated | _settled(tree, saved)) - stated)
    omitted = first_stated.intersection(flatten(kept))
    if omitted:
        log.info("Keys that are left out keep the run's values: %s.", some(sorted(omitted), 12))
    beneath = _beneath(stored, tree, "from_pretrained" in kept)
    try:
        config = load_config(beneath, *sources, kept)
    except UserError as error:
        raise UserError(
            f"{error}\nThe keys that are left out come from the run in {run}. A new run needs "
            "another train.output_dir."
        ) from None
    config = _keep_pinned(config, before, stated)
    config.record_stated(stated | omitted)
    return config


def _beneath(stored: Tree, tree: Tree, keeps_pipeline: bool) -> Tree:
    """What lies beneath any preset too, so that a preset of another model is refused."""
    given = flatten(tree)
    choosing = (*_CHOOSING_A_MODEL, *schema_of(stored, stored=True).model_keys)
    names_a_model = any(value for key in choosing for value in given.get(key, ()))
    beneath = Tree()
    if keeps_pipeline or not names_a_model:
        beneath = {key: stored[key] for key in _MODEL if stored[key]}
    if beneath.get("predictor", {}).get("boundary_ratio", 0) is None:
        del beneath["predictor"]["boundary_ratio"]  # so that a second expert is still noticed
    if stored["data"]["path"]:  # for a key such as data.path.1.weight
        beneath["data"] = {"path": stored["data"]["path"]}
    return beneath


def _output_dir(tree: Tree) -> Path:
    stated = flatten(tree).get("train.output_dir")
    given = {"output_dir": stated[0]} if stated else {}
    return Path(validate(TrainConfig, given, "train").output_dir)


def _settled(tree: Tree, saved: Manifest) -> set[str]:
    predictor = saved.config.get("predictor")
    if not predictor or flatten(tree).get("predictor.model_id") not in (
        None,
        [predictor["model_id"]],
    ):
        return set()
    if predictor.get("boundary_ratio"):
        return _SETTLED | {"predictor.boundary_ratio"}
    return _SETTLED


def _stored_settings(run: Path, before: Config) -> Tree:
    """The checkpoint's config, brought up to date with the run's last job and its folder."""
    stored = before.as_tree()
    # The last job may have ended before it saved. What it asked to keep must not be pruned.
    if last := recorded_config(run):
        stored["checkpoint"] |= last["checkpoint"]
        stored["logging"] |= last["logging"]
        stored["train"] |= {key: last["train"].get(key) for key in ("steps", "epochs")}
    if Path(stored["train"]["output_dir"]).resolve() == run.resolve():
        return stored
    stored = moved_to(stored, run.resolve())
    if stored["logging"]["mirror"]:  # the run, and so the bucket, may be somebody else's
        stored["logging"]["mirror"] = None
        log.info("A run that has moved is mirrored only if this command sets logging.mirror.")
    return stored


def _left_out_settings(
    stored: Tree, tree: Tree, stated: frozenset[str], first_stated: frozenset[str]
) -> Tree:
    """The run's values for all that is not its model, by dotted key."""
    skipped = {*_MODEL, *stated}
    for name, key in dotted_keys(Config).items():
        if key.resume is Resume.PER_JOB or (key.by_device and name not in first_stated):
            skipped.add(name)
    if "train.micro_batch_size" in flatten(tree) and "train.micro_batch_size" not in stated:
        skipped.remove("train.micro_batch_size")  # a preset's may not divide the run's batch
    if "train.epochs" in stated or stored["train"]["epochs"]:
        skipped.add("train.steps")
    if "train.steps" in stated:
        skipped.add("train.epochs")
    if stated & _SIZES and isinstance(stored["data"]["buckets"], list):
        skipped.add("data.buckets")  # they would hide the new size
    stated_sections = {key.partition(".")[0] for key in stated}
    kept = Tree()
    for name, value in stored.items():
        if name in skipped:
            continue
        if isinstance(value, dict):
            keys = {f"{name}.{key}": item for key, item in value.items()}
            kept |= {key: item for key, item in keys.items() if key not in skipped}
        elif name not in stated_sections:
            kept[name] = value
    return kept


def _left_out_model_keys(stored: Tree, omitted: frozenset[str]) -> Tree:
    """Of the model's keys, only the user's come from the run. The weights supply the others."""
    kept: Tree = {key: stored[key] for key in ("task", "from_pretrained") if key in omitted}
    for name in _PARTS:
        sections = stored[name] if isinstance(stored[name], list) else [stored[name] or {}]
        for index, section in enumerate(sections):
            prefix = f"{name}.{index}" if len(sections) > 1 else name
            for key, value in section.items():
                follows_pipeline = key == "from_pretrained" and value == stored[key]
                if f"{name}.{key}" in omitted and not follows_pipeline:
                    kept[f"{prefix}.{key}"] = value
    return kept


def _keep_pinned(config: Config, before: Config, stated: frozenset[str]) -> Config:
    """The parts keep the defaults that the run began with, whatever presets say now.

    What the user sets stays as it is, for `check_settings` to judge.
    """
    if not config.is_diffusion or type(before.predictor) is not type(config.predictor):
        return config
    config = config.model_copy(deep=True)
    experts = len(config.spec.predictor.experts())
    ae, former = config.spec.ae, before.spec.ae
    if ae.runs_in_bf16 and not ae.dtype:  # Left open, it would follow this job's device.
        ae.dtype = former.dtype = former.dtype or "fp32"
    kept = []
    for section, name, old, new in _pinned_keys(before, config):
        value = getattr(old, name)
        if f"{section}.{name}" not in stated and value != getattr(new, name):
            kept.append(f"{section}.{name}={value!r} (now {str(getattr(new, name))[:24]})")
            setattr(new, name, value)
    if len(config.spec.predictor.experts()) < experts:
        raise UserError(
            f"{config.train.output_dir} trained the high-noise expert alone, on all noise, and "
            "these weights have two. It can still be sampled and exported. Start it again in "
            "another train.output_dir."
        )
    if kept:
        log.info("This run keeps the defaults that it began with: %s.", some(kept, 12))
    return config


def _pinned_keys(before: Config, now: Config) -> Iterator[tuple[str, str, Part, Part]]:
    """Each pinned key's section and name, with its part as it was and as it is now."""
    for section in _PARTS:
        olds, news = getattr(before, section), getattr(now, section)
        for old, new in zip(olds, news, strict=False) if isinstance(news, list) else [(olds, news)]:
            if not new or type(old) is not type(new):
                continue
            all_pinned = declared_keys(Config)[section].pinned
            schema: type[Part] = type(new)
            for name, key in sorted(declared_keys(schema).items()):
                if key.pinned or (all_pinned and name not in _SOURCE):
                    yield section, name, old, new
