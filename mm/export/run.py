"""`mm export`: a run as a model or a LoRA for diffusers or ComfyUI, or as a VAE."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from mm.common.errors import UserError
from mm.common.files import write_json
from mm.common.outputs import filling, preparing
from mm.common.progress import working
from mm.common.runs import names_checkpoint
from mm.config.sources import combine
from mm.encoders.image import PROCESSOR_CONFIG
from mm.export.named_file import check_file, names_a_file, place_files
from mm.export.privacy import remove_local_paths
from mm.export.single_file import check_autoencoder, write_single_files
from mm.export.usage import usage
from mm.export.vae import write_vae
from mm.export.weights import Joined, write_weights
from mm.families.base import Expert
from mm.families.spec import ModelSpec
from mm.loading.config import Config
from mm.loading.exported import lora_carries, model_carries, needed_sparsity
from mm.loading.lora import locate, writing
from mm.loading.sampling import FEW_STEP_KEYS
from mm.loading.source import ModelSource, find_checkpoint
from mm.loading.stored import config_of, load_stored
from mm.loading.trained import Trained
from mm.loading.weights import RunWeights
from mm.weights.carried import as_overrides
from mm.weights.location import MODULAR_INDEX, PIPELINE_INDEX, Location
from mm.weights.parents import base_of
from mm.weights.part import WeightedConfig
from mm.weights.verdict import resolve_best

log = logging.getLogger(__name__)

# Of a text encoder's settings.
_APPLIED_BY_LOADING = ("model_id", "width", "quantize", "config", "connectors_config")


def export(
    run: str | Path,
    output: Path,
    overrides: Sequence[str] = (),
    *,
    comfyui: bool | None = None,
    merge: bool = False,
    ema: bool = False,
) -> str | None:
    """Nothing appears until all of it is written. By default, only one file is for ComfyUI.

    Returns how to use it, if the run is of a LoRA.
    """
    run, expert = locate.split_expert(str(run))
    run, ema = resolve_best(run, "RUN", ema)
    if not (found := find_checkpoint(run, ema)):
        raise UserError("RUN must be a run or a checkpoint. That is a diffusers pipeline already.")
    checkpoint, manifest = found
    as_file = names_a_file(output)
    if manifest.config.get("vae") and as_file:
        raise UserError("--output: a VAE is exported as a folder, and not as one file.")
    if manifest.config.get("vae") and comfyui:
        raise UserError("--format comfyui is for a diffusion model or its LoRA, and not a VAE.")
    if expert and not as_file:
        raise UserError(f"--output: @{expert} is exported as one file. Give NAME.safetensors.")
    comfyui = as_file if comfyui is None else comfyui
    adapters_only = bool(manifest.config.get("lora")) and not merge
    output = output.resolve()
    if as_file:
        if not (comfyui or adapters_only):
            raise UserError(
                "--output: a whole model for diffusers is a folder. Name one, or drop --format."
            )
        source = ModelSource.of(*found, overrides, ema)
        check_file(output, source, expert)
        with preparing(output, "--output") as scratch:
            files = _write_model(source, scratch, comfyui, adapters_only)
            outputs = place_files({expert: files[expert]} if expert else files, output)
        log.info("Exported %s to %s.", checkpoint, " and ".join(map(str, outputs)))
        return usage(source, merge)
    advice = None
    with filling(output, "--output") as scratch:
        if manifest.config.get("vae"):
            config_of(checkpoint, manifest.config)  # This refuses a newer release's.
            config = load_stored(combine([manifest.config, *overrides]))
            write_vae(config, checkpoint, scratch, ema)
        else:
            source = ModelSource.of(*found, overrides, ema)
            _write_model(source, scratch, comfyui, adapters_only)
            advice = usage(source, merge)
        remove_local_paths(scratch)
    log.info("Exported %s to %s.", checkpoint, output)
    return advice


@working("Writing the model")
def _write_model(
    source: ModelSource, folder: Path, comfyui: bool, adapters_only: bool
) -> dict[str, Path]:
    """Returns each expert's file by its name, or nothing for a pipeline."""
    assert source.run
    if comfyui:
        _check_dense(source)
    files = {}
    if adapters_only:
        files = write_adapters(source, folder, comfyui, source.run.manifest.step)
    elif comfyui:
        files = write_single_files(without_few_steps(source), folder)
    else:
        _write_pipeline(without_few_steps(source), folder)
    _announce_sampling(source.config.spec, source.run.manifest.config)
    _announce_sampling_loras(source.config)
    return files


def without_few_steps(source: ModelSource) -> ModelSource:
    """A run's steps and guidance are for its `sampling.loras`, and the export has none of them."""
    assert source.run
    config = source.config
    if not config.sampling.loras or source.run.manifest.config.get("distill"):
        return source
    keys = FEW_STEP_KEYS & type(config.spec.diffusion).model_fields.keys()
    return replace(source, config=config.with_values({f"diffusion.{key}": None for key in keys}))


def _check_dense(source: ModelSource) -> None:
    if sparsity := source.config.spec.predictor.sparsity:
        raise UserError(
            f"This run has predictor.sparsity={sparsity:g}, and ComfyUI cannot attend sparsely, so "
            "it would give other videos. Resume the run for some steps with predictor.sparsity=0, "
            "and export that. To export it as it is, add predictor.sparsity=0 here."
        )


def _announce_sampling(spec: ModelSpec, saved: Mapping[str, Any]) -> None:
    """What mm reads from the export, and other programs have to be told."""
    if saved.get("distill"):
        steps, guidance = spec.sampling_defaults()
        log.info("Outside mm, sample it in %d Euler steps at a guidance of %s.", steps, guidance)
    if spec.predictor.sparsity:
        log.warning(
            "This export needs sparse sampling: %s. mm applies that, but diffusers attends densely "
            "and gives other videos. For it, end the run with some steps at predictor.sparsity=0.",
            as_overrides("predictor", needed_sparsity(spec.predictor)),
        )
    else:
        log.info("It samples with ordinary dense attention.")


def _announce_sampling_loras(config: Config) -> None:
    if sources := [*config.sampling.loras, *(config.sampling.refine_loras or ())]:
        log.warning(
            "The run samples with adapters that are not in this export: %s. Add them wherever you "
            "sample it in the run's %d steps.",
            *(", ".join(sources), config.spec.sampling_defaults()[0]),
        )


def _base_name(expert: Expert, run: Trained) -> str | None:
    """A folder goes by its name: the file will be shared, and its path is private."""
    if names_checkpoint(parent := base_of(run.manifest.config, training=False)):
        return Path(*Path(str(parent)).parts[-3:]).as_posix()
    base = expert.config.location
    return (Path(base.root).name if base.is_local else base.root) if base else None


def write_adapters(source: ModelSource, folder: Path, comfyui: bool, step: int) -> dict[str, Path]:
    assert source.config.lora and source.run
    lora = source.config.lora
    rank, alpha = lora.sizes
    paths = {}
    for expert in source.config.spec.predictor.experts():
        if not (adapter := source.run.adapter(expert)):
            continue
        facts = {
            "base_model": _base_name(expert, source.run),
            **({} if lora.type == "lokr" else {"rank": rank, "alpha": alpha if comfyui else rank}),
            "step": step,
            "expert": expert.name,
            **expert.config.file_spec.lora_metadata(dict(expert.config)),
            **lora_carries(source.config, source.run).to_lora_metadata(),
        }
        path = paths[expert.name] = folder / locate.file_name(expert)
        write = writing.write_comfyui if comfyui else writing.write_diffusers
        if not comfyui:
            writing.check_lokr_for_diffusers(adapter, lora.lokr_factor)
        # Only a DoRA's file depends on the base's weights, so no other needs them at hand.
        base = cast(RunWeights, source.weights(expert)).base if lora.type == "dora" else None
        write(path, adapter, expert.config, {k: str(v) for k, v in facts.items() if v}, base)
        if expert.name and not comfyui:
            usual = folder / locate.DIFFUSERS_PAIR[expert.name]
            usual.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, usual)
    return paths


def _write_pipeline(source: ModelSource, folder: Path) -> None:
    import diffusers

    spec = source.config.spec
    _check_portable(spec)
    source.check_parts()
    index: dict[str, Any] = {
        "_class_name": spec.predictor.family.pipelines[source.config.task or "t2v"],
        "_diffusers_version": diffusers.__version__,
        **spec.predictor.to_pipeline(spec.frame_conditioned),
    }

    def add(name: str, library: str, kind: str) -> Path:
        index[name] = [library, kind]
        (folder / name).mkdir()
        return folder / name

    _copy(spec.ae, "ae", add("vae", "diffusers", spec.ae.published_as[0]))
    if audio := spec.audio_ae:
        _copy(audio, "audio_ae", add("audio_vae", "diffusers", audio.published_as[0]))
    for part in spec.weighted_parts.values():
        for name, component in part.components().items():
            kind = component.file_settings()["_class_name"]
            _copy(component, name, add(name, _library_of(kind), kind))
    others = [name for encoder in spec.text_encoders for name in encoder.other_components]
    for name in (*spec.predictor.family.other_components, *others):
        if name == "guider":  # like the scheduler, it follows the run's settings
            guider = diffusers.ClassifierFreeGuidance(max(1.0, spec.sampling_defaults()[1]))
            guider.save_pretrained(add(name, "diffusers", type(guider).__name__))
            continue
        parts = (spec.ae, *spec.text_encoders)
        in_folder = next((part for part in parts if not part.is_single_file), spec.ae)
        home = Location(in_folder.from_pretrained or "")
        if not any(kind := (home.json(PIPELINE_INDEX).get(name) or ())[:2]):
            raise UserError(f"The export needs a {name}, and {home} has none.")
        files = Location(home.root, name).folder(("*.json", "*.safetensors", "*.txt", "*.jinja"))
        shutil.copytree(files, add(name, *kind), dirs_exist_ok=True)
    for number, encoder in enumerate(spec.text_encoders, 1):
        suffix = f"_{number}" if number > 1 else ""
        tokenizer = encoder.load_tokenizer()
        _copy(
            encoder,
            "text_encoder",
            add(f"text_encoder{suffix}", "transformers", encoder.architecture),
        )
        tokenizer.save_pretrained(
            add(f"tokenizer{suffix}", "transformers", type(tokenizer).__name__)
        )
    if image := spec.image_encoder:
        _copy(image, "image_encoder", add("image_encoder", "transformers", image.architecture))
        processor = add(image.processor_folder, "transformers", image.processor)
        write_json(processor / PROCESSOR_CONFIG, image.processor_settings())
    for name, scheduler in spec.diffusion.schedulers().items():
        scheduler.save_pretrained(add(name, "diffusers", type(scheduler).__name__))
    carried = model_carries(source.config, source.run).to_config_json()
    for expert in spec.predictor.experts():
        name = spec.predictor.family.component + expert.suffix
        target = add(name, "diffusers", expert.config.published_as[0])
        write_json(target / "config.json", expert.config.to_published() | carried)
        write_weights(target, expert.config.tensor_shapes(), source.weights(expert))
    if "_blocks_class_name" in index:
        write_json(folder / MODULAR_INDEX, _modular(index))
    else:
        write_json(folder / PIPELINE_INDEX, index)


def _library_of(kind: str) -> str:
    """What an index calls the home of a component's class. Some are in LTX-2's pipeline alone."""
    import diffusers

    return "diffusers" if hasattr(diffusers, kind) else "ltx2"


def _modular(index: dict[str, Any]) -> dict[str, Any]:
    """A modular index may name another home for each part. diffusers looks beside it first."""
    home = {"pretrained_model_name_or_path": None}
    return index | {
        name: [*kind, home | {"subfolder": name, "type_hint": kind}]
        for name, kind in index.items()
        if isinstance(kind, list)
    }


def _check_portable(spec: ModelSpec) -> None:
    """diffusers would load such a pipeline, and then compute something else."""
    for key, part in spec.parts.items():
        if not part.published_as and key != "diffusion":  # an objective brings its scheduler
            raise UserError(f"{key}.model_id={part.model_id} does not exist in diffusers.")
        if isinstance(part, WeightedConfig):
            part.check_diffusers()
    check_autoencoder(spec, "diffusers")
    usual = spec.predictor.text_defaults()
    if len(spec.text_encoders) != len(usual):
        raise UserError(
            f"diffusers' pipeline has {len(usual)} text encoder(s), not as many as this run."
        )
    for encoder, defaults in zip(spec.text_encoders, usual, strict=True):
        expected = type(encoder).model_validate(defaults).identity()
        for key, value in encoder.identity().items():
            if key == "max_length" and value != expected[key]:
                log.warning("In diffusers, pass max_sequence_length=%d, as in training.", value)
            elif key not in _APPLIED_BY_LOADING and value != expected.get(key):
                raise UserError(f"diffusers' pipeline cannot apply text_encoder.{key}={value}.")


def _copy(part: WeightedConfig, key: str, target: Path) -> None:
    weights = part.fetch(key)
    if part.is_single_file:
        source = part.file_weights()
        write_json(target / "config.json", part.file_settings())
        stem = "model" if key.endswith("_encoder") else "diffusion_pytorch_model"
        kind = source.largest_kind() if source.largest_kind() in ("F32", "F16") else "BF16"
        saved = Joined([(source, source.shapes)], lambda name: part.saved_prefix + name)
        write_weights(target, saved.shapes, saved, stem, kind)
        return
    home = weights[0].parent
    for path in (*weights, home / "config.json", *home.glob("*.safetensors.index.json")):
        shutil.copyfile(path, target / path.name)
