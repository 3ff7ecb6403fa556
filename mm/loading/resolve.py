"""From what the user wrote to a complete, checked config. No weights are read here."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, some
from mm.common.runs import is_checkpoint, is_run, names_checkpoint, split_ema
from mm.config.origins import flatten
from mm.config.schema import OPTIONAL_KEYS, LoraConfig
from mm.config.sources import Source, Tree, merge, merge_sources
from mm.config.validation import validate
from mm.families.base import Expert, PredictorConfig
from mm.families.spec import ModelSpec
from mm.loading import parent
from mm.loading.conditions import complete_conditions
from mm.loading.config import Config
from mm.loading.data_defaults import complete_buckets, complete_data, shape_keys
from mm.loading.exported import apply_exported
from mm.loading.lora import locate, start
from mm.loading.own_encoders import check_own_encoders
from mm.loading.published import PublishedConfigs
from mm.loading.recipe import import_parts, refuse_unused, schema_of
from mm.loading.sections import KINDS, PART_KEYS, PartReader, conditioner
from mm.loading.single_files import check_files
from mm.loading.skipping import check_model, choose_sparsity, without_auto_sparsity
from mm.loading.training_defaults import complete_training
from mm.nn.lora import targets
from mm.weights.location import Location

log = logging.getLogger(__name__)

ConfigSource = Source | Config | Sequence[Source]
_ROUNDING = 0.00501  # of a noise level that is written with two decimals


def flat_sources(sources: Sequence[ConfigSource]) -> list[Source | Config]:
    """The sources in order, with each list of them unpacked."""
    flat: list[Source | Config] = []
    for source in sources:
        if isinstance(source, Sequence) and not isinstance(source, str):
            flat.extend(source)
        else:
            flat.append(source)
    return flat


def load_config(*sources: ConfigSource) -> Config:
    """Merge files, presets, mappings and configs left to right, then `key=value` overrides.

    Raises `mm.UserError`, naming the key, if the result could not train.
    """
    tree, stated = merge_sources(flat_sources(sources))
    import_parts(tree)
    config = resolve(tree, stated=stated)
    # A run that is under way may have best checkpoints to keep from when it did validate.
    if config.checkpoint.keep_best and not (
        config.validation or is_run(Path(config.train.output_dir))
    ):
        raise UserError(
            "checkpoint.keep_best needs validation.path, which may be a prepared data.path."
        )
    complete_training(config, stated)
    config.record_stated(stated)
    return config


def resolve(
    tree: Tree, *, read_published: bool = True, stated: frozenset[str] | None = None
) -> Config:
    """Without `read_published`, the tree must be complete: nothing is looked up on disk.

    `stated` are the keys that the user set, if some came from a preset.
    """
    stated = frozenset(flatten(tree)) if stated is None else stated
    recipe = schema_of(tree, stored=not read_published)
    tree, auto_sparsity = without_auto_sparsity(tree)
    if read_published:
        stored = partial(resolve, read_published=False)
        tree = parent.inherit(recipe.with_defaults(tree), stated, stored)
    tree = _without_nulls(tree)
    plain = {key: value for key, value in tree.items() if key not in KINDS}
    config = validate(Config, plain, other_keys=PART_KEYS)
    refuse_unused(recipe, config, tree)
    if recipe.Options:
        config.options = validate(recipe.Options, config.options, "options").model_dump(mode="json")
    if "predictor" in recipe.sections:
        _complete_model(config, tree, stated, read_published)
    recipe.complete(config, read_published)
    if auto_sparsity:
        choose_sparsity(config)
    return config


def _complete_model(
    config: Config, tree: Tree, stated: frozenset[str], read_published: bool
) -> None:
    pipeline = None
    if config.from_pretrained and read_published:
        pipeline = Location.parse(config.from_pretrained, "from_pretrained")
        config.from_pretrained = pipeline.root
    files = PublishedConfigs(pipeline, stated)
    files.check_index()
    predictor = _read_parts(config, tree, PartReader(files, read_published))
    if predictor and read_published:
        apply_exported(config, files)
    files.warn_of_unread()
    complete_data(config, predictor)
    if predictor:
        spec = config.spec
        predictor.check_parts(spec.ae.latent_channels, [t.width for t in spec.text_encoders])
        predictor.check_text_encoders([encoder.model_id for encoder in spec.text_encoders])
        predictor.check_autoencoder(spec.ae.latent_channels, spec.ae.spatial_factor)
        config.data.set_multiples(spec.multiples, spec.ae.groups[0].frames)
        for shape in config.data.shapes:
            spec.check_shape(shape, shape_keys(config, shape))
        if read_published:
            parent.check_architecture(predictor)
            check_own_encoders(config, tree, files)
            _complete_expert(spec, stated)
            check_files(config, predictor, stated)
        complete_conditions(config)
        check_model(config)
        _check_ranges(spec)
        _complete_decoding(config, spec)
        if config.lora:
            _complete_lora(config.lora, predictor, read_published)
    if read_published:
        complete_buckets(config, stated)


def _without_nulls(tree: Tree, prefix: str = "") -> Tree:
    return {
        key: _without_nulls(value, f"{key}.") if isinstance(value, dict) and not prefix else value
        for key, value in tree.items()
        if value is not None or f"{prefix}{key}" not in OPTIONAL_KEYS
    }


def _read_parts(config: Config, tree: Tree, reader: PartReader) -> PredictorConfig | None:
    """The predictor comes first, since its family has defaults for the others."""
    config.predictor = found = reader.part("predictor", tree.get("predictor"))
    predictor = found if isinstance(found, PredictorConfig) else None
    family = predictor and predictor.family
    config.ae = reader.part("ae", tree.get("ae"), {"model_id": family.ae} if family else {})
    objective = family.diffusion if family else {}
    if predictor and reader.read_published:  # a stored config that lacks a key predates it
        objective = predictor.diffusion_defaults(reader.files.stated)
    diffusion = tree.get("diffusion")
    if predictor and reader.read_published and predictor.is_single_file:
        diffusion = _without_the_hub(diffusion or {}, predictor, reader.files)
    config.diffusion = reader.part("diffusion", diffusion, objective)
    usual = predictor.text_defaults() if predictor else [{}]
    sections = _as_list(tree.get("text_encoder"), len(usual))
    text = [
        reader.part("text_encoder", section, usual[min(index, len(usual) - 1)], index)
        for index, section in enumerate(sections)
    ]
    config.text_encoder = [part for part in text if part]
    if predictor and predictor.image_width:
        section, default = tree.get("image_encoder"), {"model_id": predictor.family.image_encoder}
        config.image_encoder = reader.part("image_encoder", section, default)
    elif tree.get("image_encoder"):
        raise UserError("image_encoder is set, but the predictor takes no image states.")
    if family and family.audio_ae:
        default = {"model_id": family.audio_ae}
        config.audio_ae = reader.part("audio_ae", tree.get("audio_ae"), default)
    elif tree.get("audio_ae"):
        raise UserError("audio_ae is set, but the predictor has no sound.")
    sections = _as_list(tree["conditioner"], 1) if tree.get("conditioner") else []
    config.conditioner = [conditioner(section, index) for index, section in enumerate(sections)]
    return predictor


def _without_the_hub(section: Any, predictor: PredictorConfig, files: PublishedConfigs) -> Any:
    """With single files, a preset should not need its pipeline for the scheduler alone."""
    own = isinstance(section, dict) and "from_pretrained" not in section
    if not own or (files.pipeline and "from_pretrained" in files.stated):
        return section
    if (settings := predictor.scheduler_settings()) is None:
        if not files.pipeline:
            raise UserError(
                f"{predictor.location} does not tell its noise schedule. Start from its preset, or "
                "set diffusion.from_pretrained to its pipeline."
            )
        return section
    usual = predictor.family.diffusion["model_id"]
    follows = "diffusion.shift" in files.stated and "sample_shift" not in {**settings, **section}
    if section.get("model_id", usual) != usual or (follows and files.pipeline):
        return section
    return {"model_id": usual, "from_pretrained": None, **settings, **section}


def _complete_expert(spec: ModelSpec, stated: frozenset[str]) -> None:
    """A noise range that lies within one expert's, up to rounding, means that expert."""
    experts, (low, high) = spec.predictor.experts(), spec.diffusion.noise_range

    def share(expert: Expert) -> float:
        return min(high, expert.noise[1]) - max(low, expert.noise[0])

    main, rest = max(experts, key=share), min(experts, key=share)
    if main is rest or share(rest) > _ROUNDING or share(main) <= 0:
        return
    asked = f"diffusion.noise_range=[{low:.4g}, {high:.4g}] is the {main.name}-noise expert's"
    if not main.chosen:
        raise UserError(f"{asked}, but predictor.expert={rest.name}. Remove one of the two.")
    if rest.chosen and not ("predictor.expert" in stated and share(rest) > 0):
        spec.predictor.choose_expert(main.name)
        log.info("%s, so only that one trains.", asked)


def _complete_decoding(config: Config, spec: ModelSpec) -> None:
    if spec.ae.decodes_in_tiles and config.given("ae.tiling") is not False:
        config.sampling.tiled_decoding = config.sampling.tiled_decoding is not False


def _check_ranges(spec: ModelSpec) -> None:
    predictor, diffusion = spec.predictor, spec.diffusion
    if spec.image_encoder and spec.image_encoder.width not in (None, predictor.image_width):
        raise UserError(
            f"image_encoder gives states {spec.image_encoder.width} wide, but the predictor takes "
            f"{predictor.image_width}."
        )
    for expert in predictor.experts():
        low, high = diffusion.within(expert.noise)
        if expert.chosen and low >= high:
            raise UserError(
                "diffusion.noise_range leaves an expert no noise. Set predictor.expert."
            )


def _complete_lora(lora: LoraConfig, predictor: PredictorConfig, read_published: bool) -> None:
    layers, needed, rank = predictor.build(), set[str](), 0
    name, expert = locate.split_expert(lora.from_pretrained or "")
    # A run under way does without the checkpoint that it started from.
    gone = names_checkpoint(name) and not is_checkpoint(split_ema(name)[0])
    if lora.from_pretrained and read_published and not gone:
        if (local := Path(name).expanduser()).exists():
            lora.from_pretrained = f"{local.absolute()}{expert and '@'}{expert}"
        for adapter in start.adapters(lora.from_pretrained, predictor, log.warning).values():
            needed |= set(adapter)
            rank = max(rank, *(len(factors.down) for factors in adapter.values()))
        lora.rank = lora.rank or rank
        if lora.target_modules is None and needed != set(targets(layers, None)):
            lora.target_modules = sorted(needed)
    lora.rank, lora.alpha = lora.sizes
    if lora.rank < rank:
        raise UserError(
            f"lora.rank={lora.rank} is below the rank of {lora.from_pretrained}, {rank}."
        )
    if left_out := sorted(needed - set(targets(layers, lora.target_modules))):
        raise UserError(
            f"lora.target_modules leaves out {some(left_out, 3)} of {lora.from_pretrained}."
        )


def _as_list(section: Any, count: int) -> list[Any]:
    """At least `count` sections. Keys without an index apply to each."""
    if isinstance(section, dict) and section:
        section = merge([{} for _ in range(count)], section)
    items = section if isinstance(section, list) else [section or None]
    return items + [None] * (count - len(items))
