"""What a new run has to share with the runs that it starts from."""

import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from mm.common.errors import UserError
from mm.common.runs import is_checkpoint, names_checkpoint, split_ema
from mm.distributed.world import World
from mm.loading.config import Config
from mm.loading.exported import carried_by
from mm.loading.lora import locate
from mm.loading.lora.locate import split_expert
from mm.loading.single_files import LOW_NOISE, VACE_MODULE
from mm.loading.stored import config_of
from mm.loading.trained import Trained
from mm.weights import parents
from mm.weights.carried import FEW_STEP_ENTRY
from mm.weights.checkpoint import Manifest, latest_readable
from mm.weights.digests import is_digest_of

log = logging.getLogger(__name__)

_SOURCE_KEYS = (
    "from_pretrained",
    "subfolder",
    "tokenizer",
    "preprocessor",
    VACE_MODULE,
    "connectors",
    "vocoder",
)


def named_parts(config: Config, stated: Collection[str], moved: Collection[str]) -> set[str]:
    """The keys in `weighted_parts` of the parts whose weights the user's `stated` keys choose.

    A key that covers several parts, as `from_pretrained` does, chooses those that have `moved`.
    """
    named = set()
    for key, part in config.spec.weighted_parts.items():
        section = key.partition(".")[0]
        sections = {key}
        names: Collection[str] = _SOURCE_KEYS
        if key == "predictor_2":
            sections = {"predictor"}
            names = (LOW_NOISE,) if getattr(config.spec.predictor, LOW_NOISE, None) else names
        elif key in moved or not any(other.startswith(section) for other in moved):
            sections.add(section)  # without an index, it means the text encoder that has moved
        by_own_key = any(f"{where}.{name}" in stated for where in sections for name in names)
        in_pipeline = "from_pretrained" in stated and part.from_pretrained == config.from_pretrained
        if by_own_key or (in_pipeline and key in moved):
            named.add(key)
    return named


def _starting_points(config: Config) -> Iterator[tuple[Trained, bool]]:
    """Each checkpoint that the config starts from, and whether it only gives adapters."""
    teacher = config.distill.teacher if config.distill else None
    model = teacher or config.spec.predictor.from_pretrained
    adapters = split_expert(config.lora.from_pretrained or "")[0] if config.lora else None
    for name, only_adapters in ((model, False), (adapters, True)):
        if name and is_checkpoint(split_ema(name)[0]):
            yield Trained.open(name), only_adapters


def check_parts(config: Config, digests: Mapping[str, str]) -> None:
    """Refuse parts that the runs it starts from did not train with, unless the user chose them.

    `digests` are those that are known already. These parts need not be on this machine.
    """
    for run, only_adapters in _starting_points(config):
        before = config_of(run.folder, run.manifest.config)
        chosen = _chosen_parts(config, before, only_adapters)
        for key, part in config.spec.weighted_parts.items():
            if key not in chosen and digests.get(key) != run.manifest.weights.get(key):
                run.check_unchanged(key, part)


def _chosen_parts(config: Config, before: Config, only_adapters: bool) -> set[str]:
    """The keys of the parts that may differ from those of the earlier run, `before`."""
    parts = config.spec.weighted_parts
    earlier = before.spec.weighted_parts
    moved = {k for k in parts if k not in earlier or parts[k].location != earlier[k].location}
    stated = config.stated_keys()
    chosen = named_parts(config, stated - {"from_pretrained"}, moved)
    # Adapters are meant to go from one base to another, so a preset is enough to choose theirs.
    if only_adapters or "from_pretrained" in stated:
        were_in_pipeline = {
            key for key, part in earlier.items() if part.from_pretrained == before.from_pretrained
        }
        chosen |= named_parts(config, ["from_pretrained"], moved & were_in_pipeline)
    # Unless the predictor is the adapters' base, it is that run itself.
    predictors = {key for key in parts if key.startswith("predictor")}
    return chosen | (predictors & moved if only_adapters else predictors)


def check_student(config: Config) -> None:
    """Refuse to begin ordinary training on a distilled student, unless the user has said how."""
    stated = "diffusion.distilled_guidance" in config.stated_keys()
    settled = stated and config.spec.diffusion.distilled_guidance
    if config.distill or settled or latest_readable(Path(config.train.output_dir)):
        return
    for student, guidance in _students(config):
        value = "to the distill.guidance that it was made with"
        if guidance is not None:
            value = f"to {max(1.0, config.spec.predictor.cfg_scale(guidance)):g}"
        raise UserError(
            f"{student} is a distilled student, and recipe={config.recipe} would undo that. Train "
            f"its teacher and distil again, or set diffusion.distilled_guidance {value}, which "
            "keeps the student's guidance but wears down its few steps."
        )


def _students(config: Config) -> Iterator[tuple[object, float | None]]:
    """The distilled runs and exports that the config starts from, and their built-in guidance."""
    for run, _ in _starting_points(config):
        if distill := run.manifest.config.get("distill"):
            yield run.folder, distill["guidance"]
    predictor = config.spec.predictor
    if (guidance := carried_by(predictor).student_guidance) is not None:
        yield predictor.location, guidance
    name, label = split_expert(config.lora.from_pretrained or "") if config.lora else ("", "")
    if name and not names_checkpoint(name):
        for path in locate.find(name, label, "lora.from_pretrained", log.debug).values():
            if FEW_STEP_ENTRY in locate.metadata_of(path):
                yield path, None


def keep_vae(config: Config, saved: Manifest | None, world: World) -> Config:
    """Collective. If the VAE is another run's, keep it in this one, and read it from there.

    `saved` is the checkpoint that the job goes on from.
    """
    if not (config.is_diffusion and (ae := config.spec.ae).location):
        return config
    run, folder = Path(config.train.output_dir), Path(str(ae.location))

    def keep() -> str | None:
        if not parents.is_trained_vae(folder) or not ae.is_cached():
            return None
        # A run that kept none may find another VAE there by now. It is about to be refused.
        if saved and "ae" in saved.weights and not is_digest_of(saved.weights["ae"], ae):
            return None
        return parents.keep_vae(run, folder, ae.fetch("ae")).as_posix()

    if place := world.on_main(keep):
        return config.with_values({"ae.from_pretrained": place, "ae.subfolder": None})
    return config
