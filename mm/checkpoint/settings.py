"""On a resume, the keys that are left out keep the run's values."""

import logging
from pathlib import Path

from mm.checkpoint.defaults import keep_defaults, stored_config
from mm.common.errors import UserError, some
from mm.common.runs import recorded_config
from mm.config.moved import moved_to
from mm.config.origins import flatten
from mm.config.registry import is_plugin
from mm.config.schema import TrainConfig
from mm.config.sources import Tree, merge_sources
from mm.config.validation import validate
from mm.loading.config import Config
from mm.loading.recipe import import_parts
from mm.loading.resolve import ConfigSource, flat_sources, load_config
from mm.loading.sections import KINDS
from mm.weights.checkpoint import Manifest, latest_readable

log = logging.getLogger(__name__)

_PARTS = tuple(KINDS)
_MODEL = ("task", "from_pretrained", *_PARTS)
_CHOOSING_A_MODEL = (
    *("from_pretrained", "predictor.model_id", "predictor.from_pretrained", "distill.teacher"),
)
# These describe one machine or one job, so that a run can go on anywhere.
_NOT_KEPT = {
    *("parallel", "sampling", "enable_encoder_dp", "encode_once", "encoder_offload_interval"),
    *("train.output_dir", "train.device", "train.compile", "train.cuda_graph", "train.memory_gb"),
    *("train.recompute", "train.activation_budget_gb", "train.offload_activations"),
    *("train.stream_blocks", "train.feed_forward_chunks", "train.pack_tokens"),
    *("train.micro_batch_size", "checkpoint.background", "data.workers", "data.on_change"),
}
# The device chooses these again, unless the user chose them when the run began.
_KEPT_IF_STATED = {"train.precision", "train.tf32"}
# A new job may be asked to state these, where its parts look mismatched. A run has settled them.
_SETTLED = {"ae.model_id", "text_encoder.model_id", "diffusion.from_pretrained"}
_SIZES = {"data.frames", "data.height", "data.width"}


def load_job(*sources: ConfigSource) -> Config:
    """`load_config`, with the values of the run in `train.output_dir`, if one is under way."""
    flat = flat_sources(sources)
    tree, stated = merge_sources(flat)
    run = _output_dir(tree)
    if not (found := latest_readable(run)):
        return load_config(*flat)
    saved = found[1]
    recipe = saved.config["recipe"]
    # Only the user may name code to import. Another recipe is refused when the job starts.
    if tree.get("recipe", "sora" if is_plugin(recipe) else recipe) != recipe:
        return load_config(*flat)
    import_parts(tree)
    stored = _stored_settings(run, saved)
    if flatten(tree).get("data.encoding") == [None]:  # as an older run's config.json has it
        stated -= {"data.encoding"}
    first_stated = frozenset(saved.stated or ())
    kept = _left_out_settings(stored, tree, stated, first_stated)
    kept |= _left_out_model_keys(stored, (first_stated | _settled(tree, saved)) - stated)
    omitted = first_stated.intersection(flatten(kept))
    if omitted:
        log.info("Keys that are left out keep the run's values: %s.", some(sorted(omitted), 12))
    beneath = _beneath(stored, tree, "from_pretrained" in kept)
    try:
        config = load_config(beneath, *flat, kept)
    except UserError as error:
        raise UserError(
            f"{error}\nThe keys that are left out come from the run in {run}. A new run needs "
            "another train.output_dir."
        ) from None
    config = keep_defaults(config, saved, stated)
    config.record_stated(stated | omitted)
    return config


def _beneath(stored: Tree, tree: Tree, own_pipeline: bool) -> Tree:
    """What lies beneath any preset too, so that a preset of another model is refused."""
    given = flatten(tree)
    names_a_model = any(value for key in _CHOOSING_A_MODEL for value in given.get(key, ()))
    beneath = Tree()
    if own_pipeline or not names_a_model:
        beneath = {key: stored[key] for key in _MODEL if stored[key]}
    if beneath.get("predictor", {}).get("boundary_ratio", 0) is None:
        del beneath["predictor"]["boundary_ratio"]  # so that a second expert is still noticed
    if isinstance(stored["data"]["path"], list):  # for a key such as data.path.1.weight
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


def _stored_settings(run: Path, saved: Manifest) -> Tree:
    """The checkpoint's config, with the keys that have been added since at their defaults."""
    stored = stored_config(saved).as_tree()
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
    skipped = {*_MODEL, *_NOT_KEPT, *(_KEPT_IF_STATED - first_stated), *stated}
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
