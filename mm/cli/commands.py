"""From parsed arguments to the functions that do the work. Each imports only what it needs."""

import gc
from argparse import Namespace
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mm.cli.display import show
from mm.common.errors import UserError
from mm.common.files import GIB
from mm.common.outputs import check_named
from mm.common.progress import Progress

if TYPE_CHECKING:
    from mm.loading.config import Config


def train(arguments: Namespace, progress: Progress) -> None:
    from mm.training.run import train

    train(arguments.config, progress=progress)


def sample(arguments: Namespace, progress: Progress) -> None:
    from mm.sampling import files
    from mm.sampling.conditions import KIND_OF
    from mm.sampling.pipeline import load

    a = arguments
    if a.fps is not None and not 0.01 <= a.fps <= 1000:
        raise UserError(f"--fps {a.fps} must be between 0.01 and 1000.")
    jobs, ledger = [(a.prompt, a.output)], None
    given = {name: getattr(a, name) for name in KIND_OF} | dict(a.input)
    if len(dict(a.input)) < len(a.input):
        raise UserError("--input gives one name twice.")
    single = (value for name, value in given.items() if name != "reference")
    check_named(a.output, (*single, *(a.reference or ()), a.prompts, a.latents), "--output")
    if a.prompts:
        prompts = files.read_prompts(a.prompts, a.overrides)
        paths, ledger = files.numbered_outputs(a.output, len(prompts))
        jobs = list(zip(prompts, paths, strict=True))
    overrides = [*a.overrides, "sampling.sage_attention=true"] if a.sage_attention else a.overrides
    pipeline = load(a.model, *overrides, lora=a.lora, ema=a.ema, offload=a.offload)
    if a.latents:
        files.decode_file(pipeline, a.latents, a.output, a.fps or pipeline.fps)
        return
    request = pipeline.request(
        a.negative_prompt,
        given,
        (a.frames, a.height, a.width),
        a.fps,
        a.steps,
        a.guidance,
        a.seed,
        a.step_cache,
        a.strength,
    )
    files.sample_files(pipeline, jobs, request, progress, ledger)


def eval(arguments: Namespace, progress: Progress) -> None:
    from mm.cli import reports
    from mm.config.sources import is_override
    from mm.evaluation.candidates import candidates, default_output
    from mm.evaluation.options import Options
    from mm.evaluation.run import evaluate

    a = arguments
    a.overrides = [word for word in a.models if is_override(word) and not Path(word).exists()]
    names = [word for word in a.models if word not in a.overrides]
    a.output = a.output or default_output(names)
    options = Options(**{field.name: getattr(a, field.name) for field in fields(Options)})
    if report := evaluate(candidates(names, options), options, progress):
        show(reports.evaluation(report))


def import_(arguments: Namespace, progress: Progress) -> None:
    from mm.cli import reports
    from mm.importing.run import import_files

    imported = import_files(arguments.files, arguments.output, arguments.models, progress)
    show(reports.imported(imported, arguments.output))


def prepare(arguments: Namespace, progress: Progress) -> None:
    from mm.prepare.options import Options

    a = arguments
    options = Options(**{field.name: getattr(a, field.name) for field in fields(Options)})
    if not find_spec("num2words"):
        raise UserError("mm prepare needs its extra. In mm's folder, run: pip install '.[prepare]'")
    gc.disable()  # collecting takes a third of the imports' time, which a short job notices
    try:
        from mm.loading.resolve import load_config
        from mm.prepare.run import prepare
    finally:
        gc.freeze()
        gc.enable()

    prepare(a.source, load_config(a.config), a.output, options, progress)


def _as_it_would_train(sources: list[str]) -> "Config":
    """With the values of the run that the sources name. The default folder may hold any other."""
    from mm.checkpoint.settings import load_job
    from mm.config.origins import flatten
    from mm.config.sources import combine
    from mm.loading.resolve import load_config

    names_a_run = "train.output_dir" in flatten(combine(sources))
    return load_job(sources) if names_a_run else load_config(sources)


def check(arguments: Namespace, progress: Progress) -> None:
    from mm.cli import reports
    from mm.data.check import check

    config = _as_it_would_train(arguments.config)
    report = check(config, arguments.sheet, arguments.decode_all, progress)
    show(reports.check(report, as_json=arguments.json))
    try:
        report.require_usable()
    except UserError as error:
        raise UserError(f"Training would stop. {error}") from None


def encode(arguments: Namespace, progress: Progress) -> None:
    from mm.training.encode import encode

    encode(arguments.config, progress=progress)


def export(arguments: Namespace, progress: Progress) -> None:
    from mm.export.run import export

    a = arguments
    comfyui = a.format == "comfyui" if a.format else None
    if usage := export(a.run, a.output, a.overrides, comfyui=comfyui, merge=a.merge, ema=a.ema):
        show(usage)


def search(arguments: Namespace, progress: Progress) -> None:
    from mm.cli import reports
    from mm.loading.resolve import load_config
    from mm.recipes.vae.search import search

    a = arguments
    found = search(load_config(a.config), a.compression, a.max_parameters, a.memory_gb * GIB)
    show(reports.search(found))


def plan(arguments: Namespace, progress: Progress) -> None:
    from mm.cli import reports
    from mm.planning.cluster import Cluster
    from mm.planning.plan import plan

    a, config = arguments, _as_it_would_train(arguments.config)
    if not (limits := [gb for gb in (a.memory_gb, config.train.memory_gb) if gb is not None]):
        raise UserError("--memory-gb is missing: the memory of one device, in GiB.")
    links = (a.node_size, a.node_bandwidth, a.network_bandwidth)
    cluster = Cluster(a.devices, min(limits), a.host_gb, a.tflops, *links)
    show(reports.plan(plan(config, cluster), as_json=a.json))


def doctor(arguments: Namespace, progress: Progress) -> int:
    from mm import device
    from mm.cli import reports
    from mm.cli.doctor import examine
    from mm.loading.resolve import load_config

    here = device.select(load_config(arguments.overrides).train.device)
    findings = examine(here)
    show(reports.doctor(here, findings))
    return 0 if all(finding.passed for finding in findings) else 1


def demo(arguments: Namespace, progress: Progress) -> None:
    from mm.demo.run import demo

    demo(arguments.output, arguments.overrides, progress)
