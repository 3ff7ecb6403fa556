"""The settings that an exported model carries, for which diffusers' files have no place.

They are in the predictor's config.json, or in a single file's metadata, so that they follow its
weights. They overrule a preset, but not the user.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from mm.common.errors import UserError
from mm.common.runs import names_checkpoint
from mm.config.keys import Resume, names_with
from mm.config.parsing import parse_json
from mm.config.schema import Part
from mm.config.sources import Tree
from mm.config.validation import validate
from mm.families.base import PredictorConfig
from mm.loading.config import Config
from mm.loading.published import PublishedConfigs
from mm.loading.trained import Trained
from mm.objectives.base import Objective
from mm.weights.hub import MissingFile
from mm.weights.stored import open_stored

FEW_STEP_ENTRY = "few_step_sampling"  # in the metadata of a student's adapter file
_IN_CONFIG = "_mm_settings"  # diffusers passes over keys with an underscore
_IN_METADATA = "mm_settings"
_STUDENT = "student_guidance"  # the teacher's, which a distilled student has built in
AnyPart = TypeVar("AnyPart", bound=Part)


def config_entry(config: Config, run: Trained | None = None) -> Tree:
    """For a pipeline, which also holds the text encoders."""
    lengths = [encoder.max_length for encoder in config.spec.text_encoders]
    return {_IN_CONFIG: _carried(config, run) | {"max_lengths": lengths}}


def file_metadata(config: Config, run: Trained | None = None) -> dict[str, str]:
    return {_IN_METADATA: json.dumps(_carried(config, run))}


def _carried(config: Config, run: Trained | None) -> Tree:
    objective = config.spec.diffusion
    keys = _sampling_keys(objective)
    settings = objective.model_dump(mode="json", include=keys, exclude_none=True)
    carried: Tree = {"diffusion": settings}
    if run and (distill := run.manifest.config.get("distill")):
        carried[_STUDENT] = distill["guidance"]
    if run and run.triggers:
        carried["triggers"] = list(run.triggers)
    return carried


def _sampling_keys(objective: Objective) -> set[str]:
    free = names_with(type(objective), Resume.FREE) | objective.ignored_on_resume
    return {*free, "distilled_guidance"} - {"from_pretrained", "subfolder"}


def student_guidance(predictor: PredictorConfig) -> float | None:
    """None unless these weights are the export of a distilled student."""
    guidance = _carried_by(predictor).get(_STUDENT)
    if not isinstance(guidance, int | float | None):
        raise _damaged(predictor)
    return guidance


def exported_triggers(predictor: PredictorConfig) -> tuple[str, ...]:
    """Those of the run that these weights were exported from."""
    triggers = _carried_by(predictor).get("triggers", [])
    if not (isinstance(triggers, list) and all(isinstance(word, str) for word in triggers)):
        raise _damaged(predictor)
    return tuple(triggers)


def _carried_by(predictor: PredictorConfig) -> Tree:
    files = PublishedConfigs(predictor.location, frozenset())  # so that the hub is not asked
    return _read(predictor, files, _metadata(predictor))


def apply_exported(config: Config, files: PublishedConfigs) -> None:
    """Give the config's parts what the predictor's weights carry."""
    spec = config.spec
    metadata = _metadata(spec.predictor)
    spec.predictor.adopt_sparse_metadata(metadata, files.stated)
    carried = _read(spec.predictor, files, metadata)
    diffusion, lengths = carried.get("diffusion", {}), carried.get("max_lengths", [])
    if not (isinstance(diffusion, dict) and isinstance(lengths, list)):
        raise _damaged(spec.predictor)
    known = {key: diffusion[key] for key in diffusion.keys() & _sampling_keys(spec.diffusion)}
    config.diffusion = _updated(spec.diffusion, "diffusion", known, files.stated)
    for index, (encoder, length) in enumerate(zip(spec.text_encoders, lengths, strict=False)):
        own = {"max_length": length}
        config.text_encoder[index] = _updated(encoder, "text_encoder", own, files.stated)


def _metadata(predictor: PredictorConfig) -> Mapping[str, Any]:
    """Of a single file that is on this machine. Loading a config downloads no weights."""
    location = predictor.location
    if location and location.is_file and predictor.is_cached():
        return open_stored(location.weight_files()).metadata
    return {}


def _read(predictor: PredictorConfig, files: PublishedConfigs, metadata: Mapping[str, Any]) -> Tree:
    name, location = predictor.from_pretrained, predictor.location
    if not location or names_checkpoint(name):  # a run hands on its settings as a parent
        return {}
    carried = parse_json(str(metadata.get(_IN_METADATA, "{}")), f"{_IN_METADATA} in {location}")
    if not location.is_file:
        with suppress(MissingFile):  # the authors' own folder need not have one
            carried = files.read(location, "config.json").get(_IN_CONFIG, {})
    if not isinstance(carried, dict):
        raise _damaged(predictor)
    return carried


def _damaged(predictor: PredictorConfig) -> UserError:
    return UserError(
        f"predictor.from_pretrained: the {_IN_METADATA} of {predictor.location} are damaged. "
        "Export it again."
    )


def _updated(
    part: AnyPart, section: str, values: Mapping[str, Any], stated: frozenset[str]
) -> AnyPart:
    changes = {
        key: value
        for key, value in values.items()
        if key in type(part).model_fields and f"{section}.{key}" not in stated
    }
    if not changes:
        return part
    return validate(type(part), part.model_dump(exclude_unset=True) | changes, section)
