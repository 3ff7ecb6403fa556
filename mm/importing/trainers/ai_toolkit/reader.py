"""A job as a whole: its training process, where it saves, and its samples."""

import re

from mm.importing.trainers import training
from mm.importing.trainers.ai_toolkit import placeholders
from mm.importing.trainers.ai_toolkit.datasets import read_datasets
from mm.importing.trainers.ai_toolkit.model import read_model
from mm.importing.trainers.ai_toolkit.network import read_network
from mm.importing.trainers.ai_toolkit.preservation import read_preservation
from mm.importing.trainers.ai_toolkit.training import in_steps, read_training
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation

_TRAINERS = ("sd_trainer", "ui_trainer", "diffusion_trainer")
_PROMPT_OPTIONS = re.compile(r"--(?=[a-z])")


def read(translation: Translation, job: Table) -> None:
    job.ignore("job", "meta", "config")
    config = Table(job.get("config", dict, {}), job.file, "config")
    name = config.get("name", str, job.file.stem)
    if len(name) > placeholders.MAX_NAME:
        raise config.error("name", f"is longer than {placeholders.MAX_NAME} characters")
    trainers = [each for each in config.tables("process") if each.get("type", str) in _TRAINERS]
    if not trainers:
        raise config.error(
            "process",
            f"has no process of the type {', '.join(_TRAINERS[:-1])} or {_TRAINERS[-1]}. mm "
            "imports jobs that train on pictures or videos",
        )
    if len(config.tables("process")) > 1:
        translation.leave_out("The job's other processes. This is the first that trains.")
    shared = {"training_seed": config.values.get("training_seed")}
    values = placeholders.filled_in(shared | dict(trainers[0].values), name)
    _read_process(translation, translation.track(Table(values, job.file)), name)
    placeholders.list_remaining_variables(translation)


def _read_process(translation: Translation, process: Table, name: str) -> None:
    process.ignore("type", "device", "sqlite_db_path", "performance_log_every", "log_dir")
    process.ignore("trigger_word", "datasets", "training_folder")
    model = process.table("model")
    train = process.table("train")
    arch = read_model(translation, model)
    read_network(translation, process.table("network"), model, arch)
    if not translation.has_dataset_file:
        read_datasets(translation, process, arch)
    training.set_run_name(translation, name, None)
    translation.set("train.seed", process.get("training_seed", int))
    read_training(translation, train, model, arch)
    read_preservation(translation, train)

    save = process.table("save")
    save.ignore("dtype", "save_format", "hf_repo_id", "hf_private")
    translation.set("checkpoint.every", in_steps(save.get("save_every", int, 1000), train))
    translation.set("checkpoint.keep", max(0, save.get("max_step_saves_to_keep", int, 5)))

    logs = process.table("logging")
    logs.ignore("log_every", "verbose", "use_ui_logger", "run_name")
    project = logs.get("project_name", str, "ai-toolkit")
    if logs.get("use_wandb", bool):
        translation.set("logging.wandb_project", project)

    process.ignore("sample")
    if not train.get("disable_sampling", bool):
        _read_samples(translation, process, arch)


def _read_samples(translation: Translation, process: Table, arch: str | None) -> None:
    sample = process.table("sample")
    sample.ignore("sampler", "format", "fps", "sample_steps", "guidance_scale")
    sample.ignore_default("network_multiplier", 1.0)
    prompts = sample.get("prompts", list[str], [])
    items = sample.get("samples", list[dict[str, object]], [])
    if items:
        prompts = [str(item["prompt"]) for item in items if item.get("prompt")]
    every = sample.get("sample_every", int, 100)
    if not (prompts and every):
        sample.ignore_all()
        return
    plain = [_PROMPT_OPTIONS.split(prompt, maxsplit=1)[0].strip() for prompt in prompts]
    has_options = any(value for item in items for key, value in item.items() if key != "prompt")
    if has_options or any(map(_PROMPT_OPTIONS.search, prompts)):
        translation.leave_out(
            "Each sample's own settings and pictures. All previews share theirs, and take any "
            "first frame or reference from a training clip."
        )
    if trigger := process.get("trigger_word", str):
        plain = [prompt.replace("[trigger]", trigger) for prompt in plain]
        if not all(trigger in prompt for prompt in plain):
            translation.leave_out("Samples without the trigger word: mm puts it before them.")
    elif not any("trigger" in source for source in translation.sources()):
        plain = [prompt.replace("[trigger]", "").strip() for prompt in plain]
    training.set_prompts(translation, plain)
    translation.set("preview.every", in_steps(every, process.table("train")))
    translation.set("preview.seed", max(0, sample.get("seed", int, 0)))
    if not sample.get("walk_seed", bool) and len(prompts) > 1:
        translation.leave_out("One seed for all samples. mm adds each prompt's number to it.")
    if "ema.decay" in translation.imported.settings:
        translation.set("preview.ema", True)
    negative = sample.get("neg", str | bool, "")
    if arch:
        translation.set("preview.steps", sample.get("sample_steps", int, 20))
        translation.set("preview.guidance", sample.get("guidance_scale", float, 7.0))
        translation.set("preview.negative_prompt", negative if isinstance(negative, str) else "")
    size = f"{sample.get('width', int, 512)}x{sample.get('height', int, 512)}"
    translation.leave_out(
        f"The samples' size of {size} and {sample.get('num_frames', int, 1)} frame(s). Previews "
        "have the commonest size that trains, and mm sample takes any."
    )
