"""`mm.train`: every check that can fail quickly, then the weights, then the loop."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mm import device
from mm.checkpoint import resume
from mm.checkpoint.retention import tidy
from mm.checkpoint.saver import Saver
from mm.checkpoint.settings import load_job
from mm.common.errors import UserError, first_line
from mm.common.files import write_json
from mm.common.migrations import ADDED_TENSORS
from mm.common.outputs import Ledger
from mm.common.progress import Progress, silent
from mm.common.runs import CONFIG, names_checkpoint, split_ema
from mm.common.urls import redact_config
from mm.config.origins import flatten
from mm.config.sources import ConfigSource, Tree
from mm.data.base import Data
from mm.data.splits import Clips
from mm.data.store import with_ae_dtype
from mm.device.base import is_out_of_memory
from mm.device.launch import launched_size
from mm.distributed.layout import Layout
from mm.distributed.mesh import Mesh
from mm.distributed.world import World, connect
from mm.families.capabilities import require, supports
from mm.job import Job
from mm.loading import training_adapters
from mm.loading.config import Config
from mm.loading.recipe import recipe_of
from mm.loading.skipping import check_recipe
from mm.loading.stages import check_parts, keep_vae
from mm.optim.adamw import LOSS_SCALE
from mm.optim.ema import Ema
from mm.parallel.layouts import layout_for
from mm.recipes.base import Recipe
from mm.recipes.custom import CustomRecipe
from mm.sampling.adapters import ReadLoras
from mm.sampling.sage import check_sage
from mm.sampling.stage_loras import check_loras
from mm.training.divergence import LossLimit
from mm.training.fitting import Fitter
from mm.training.folder import check_folder, claim
from mm.training.logs.boards import require_wandb
from mm.training.logs.metrics import Metrics
from mm.training.logs.mirror import Mirror, check_url
from mm.training.loop import Loop
from mm.training.monitor import Monitor
from mm.weights import parents, tensors
from mm.weights.checkpoint import EMA, Manifest, latest_intact, verify
from mm.weights.shards import Shard

log = logging.getLogger(__name__)

_PLANNED_KEYS = ("activation_budget_gb", "memory_gb", "stream_blocks", "feed_forward_chunks")


def train(*sources: ConfigSource, progress: Progress = silent) -> Path:
    """Train a config to its last step, or resume the run that is in `train.output_dir`.

    Under `torchrun`, every rank calls this with the same sources.

    Args:
        *sources: Presets, files, mappings, configs and overrides, as for `load_config`. On a
            resume, the keys that they leave out keep the run's values.
        progress: Called on the main rank with a task's name, how much of it is done, its total
            and a note. The task "train" counts steps. By default nothing is shown.

    Returns:
        The run folder, which `mm.load` and `from_pretrained` take.

    Raises:
        UserError: If the config, the data or the folder cannot be used, or if the run diverges.
        SystemExit: If a signal such as SIGTERM stopped the run. Its last step is saved first.
    """
    return run_job(load_job(*sources), progress)


def run_job(
    config: Config, progress: Progress, make_data: Callable[[], None] | None = None
) -> Path:
    """For a config from `load_job`. `make_data` is called once the folder is this job's."""
    config.data.require_path()
    config.require_files()
    require_wandb(config)
    schema = recipe_of(config)
    kind = schema if issubclass(schema, Recipe) else CustomRecipe
    kind.check(config)
    check_recipe(config)
    if config.logging.mirror:
        check_url(config.logging.mirror)
    for key in _PLANNED_KEYS:
        if not getattr(config.train, key):
            continue
        if not config.is_diffusion:
            raise UserError(f"train.{key} is for the video transformers only. Remove it.")
        require(config.spec.predictor, "plan", f"train.{key}")
    if config.train.cuda_graph and not config.is_diffusion:
        raise UserError(f"train.cuda_graph does not work with recipe={config.recipe}. Remove it.")
    layout = layout_for(config, launched_size())
    target = device.select(config.train.device)
    stated = config.stated_keys()
    config = config.with_values(
        {key: value for key, value in kind.device_defaults.items() if config.given(key) is None}
    )
    # Recompute stays open until it is fitted to the device.
    config = config.for_device(target).with_values({"train.recompute": config.train.recompute})
    config = with_ae_dtype(config, type(target))
    config.record_stated(stated)  # what the device chose is not the user's choice
    if config.preview and config.is_diffusion:
        check_sage(config, layout.tp_size, layout.cp_size)

    run = Path(config.train.output_dir)
    logs = config.logging
    with ExitStack() as stack:
        world = stack.enter_context(connect(target, config.parallel.timeout_seconds))
        world.on_main(lambda: check_folder(config))
        world.on_main(lambda: kind.check_outputs(run))
        stack.enter_context(claim(run, world))
        if last := latest_intact(run, world):
            resume.check_settings(*last, config)
        tidy(run, last[1] if last else None, config.checkpoint, world)
        if logs.mirror and world.is_main:
            stack.enter_context(Mirror(run, logs.mirror, logs.mirror_wait_seconds))
        if last and _is_finished(config, last[1]) and _data_was_deleted(config, last[1]):
            _say_finished(config, last[1])
        else:
            if make_data:
                world.on_main(make_data)
            _start(kind, config, layout, world, progress if world.is_main else silent, last)
        world.on_main(lambda: kind.publish(config))
    return run


def _is_finished(config: Config, saved: Manifest) -> bool:
    """As far as that can be told without the data, which turns epochs into steps."""
    return not config.train.epochs and saved.step >= config.train.steps


def _data_was_deleted(config: Config, saved: Manifest) -> bool:
    same_place = config.as_tree()["data"]["path"] == saved.config["data"]["path"]
    return same_place and not any(Path(dataset.path).exists() for dataset in config.data.datasets)


def _length_key(config: Config) -> str:
    return "train.epochs" if config.train.epochs else "train.steps"


def _say_finished(config: Config, saved: Manifest) -> None:
    run = config.train.output_dir
    key = _length_key(config)
    log.info("%s is already at step %d. Raise %s to go on.", run, saved.step, key)


def _check_finished_weights(
    kind: type[Recipe], config: Config, folder: Path, saved: Manifest
) -> None:
    """A job that names other weights is a new one, which must not pass for done."""
    now = flatten(config.as_tree())
    sources = {k: v for k, v in flatten(saved.config).items() if k.endswith(".from_pretrained")}
    if any(now.get(key) != value for key, value in sources.items()):
        resume.check_weights(folder, saved, config, kind.digests(config, resuming=True))


def _is_planned(config: Config) -> bool:
    """Whether the job has a memory estimate. Only transformers do."""
    return config.is_diffusion and supports(config.spec.predictor, "plan")


class _Record(NamedTuple):
    """What goes into the run folder beside the state."""

    settings: Tree  # the user's, without those chosen for this machine
    last_finite: int
    notes: Tree  # for the first line of metrics


def _start(
    kind: type[Recipe],
    config: Config,
    layout: Layout,
    world: World,
    progress: Progress,
    last: tuple[Path, Manifest] | None,
) -> None:
    run = Path(config.train.output_dir)
    folder, saved = last or (None, None)
    stated = saved.stated if saved else sorted(config.stated_keys())
    read_loras = ReadLoras()
    if not (saved and _is_finished(config, saved)):
        world.on_main(lambda: check_loras(config, read_loras))
        world.on_main(lambda: _check_training_adapters(config, last))
    data = kind.data_type(config, world, progress)
    notes = Tree()
    config = data.completed(config)
    if folder and saved and saved.data != data.fingerprint:
        changes = data.changes_since(saved.data)
        if saved.data != data.fingerprint:
            notes["data_change"] = resume.accept_new_data(folder, config, changes)
    if folder and saved and saved.step >= config.train.steps:
        if notes:
            raise UserError(
                f"{run} is already at step {saved.step}, so the new data would not train. "
                f"Raise {_length_key(config)}."
            )
        world.on_main(lambda: _check_finished_weights(kind, config, folder, saved))
        _say_finished(config, saved)
        return
    done = saved.step if saved else 0
    record = _Record(redact_config(config.as_tree()), saved.last_finite if saved else 0, notes)
    used = keep_vae(_with_parents(config, world, not saved), saved, world)
    # The groups' buffers take the device's memory, so they come before the plan.
    mesh = Mesh(layout, config.parallel.timeout_seconds)
    if config.enable_encoder_dp:
        mesh.sample_group()
    fitter = None
    if isinstance(data, Clips) and config.is_diffusion:
        fitter = Fitter(used, layout, world, data, done)  # before any weights are downloaded
    digests = world.on_main(lambda: kind.digests(used, resuming=bool(saved)))
    if folder and saved:
        world.on_main(lambda: resume.check_weights(folder, saved, config, digests))
        digests = saved.weights | digests
    else:
        if config.is_diffusion:
            world.on_main(lambda: check_parts(config, digests))
        if key := kind.missing_weights(config):
            log.warning("This run starts from random weights. To fine-tune a model, set %s.", key)
    log.info("Training on %s: %s.", device.current().describe(), layout.describe())
    job = Job(used, world, mesh, progress, digests, done, stated=stated, read_loras=read_loras)
    while error := _attempt(kind, job, record, data, fitter, folder):
        device.free_unused()
        if not (fitter and fitter.step_down()):
            raise UserError(
                f"The first step ran out of memory, and there are no leaner settings left to "
                f"choose: {error}\nUse smaller clips, train.micro_batch_size=1 or more devices."
            )
    log.info("Trained to step %d in %s%s.", config.train.steps, run, data.summary())


def _check_training_adapters(config: Config, last: tuple[Path, Manifest] | None) -> None:
    """Refuse those that are missing, do not fit, or are not the ones that the run began with."""
    training_adapters.read_training_adapters(config, log.warning)
    if last:
        resume.check_training_adapters(*last, training_adapters.digests(config))


def _with_parents(config: Config, world: World, fresh: bool) -> Config:
    """Reading from the run's own links to the checkpoint that it needs, where it has those."""
    run = Path(config.train.output_dir)
    key = recipe_of(config).parent_key(config)
    (name,) = flatten(config.as_tree()).get(key, [None])
    world.on_main(lambda: parents.keep(run, config.as_tree(), fresh))
    needed = parents.base_of(config.as_tree(), training=True)
    found = parents.kept(run, name) if needed else name
    if not names_checkpoint(found):
        return config
    if fresh or needed:
        world.on_main(lambda: parents.read_parent(str(found)))
        verify(split_ema(found)[0], world)
    if fresh:
        log.info("Starting from the weights of %s.", name)
    return config.with_values({key: found})


def _attempt(
    kind: type[Recipe],
    job: Job,
    record: _Record,
    data: Data,
    fitter: Fitter | None,
    folder: Path | None,
) -> str | None:
    """Train to the end. If one process runs out of memory before its first update, nothing has
    changed yet: return the error's words, and let go of all that it held."""
    config = job.config
    reached = job.done

    def progress(task: str, done: int, total: int, note: str = "") -> None:
        nonlocal reached
        if task == "train":
            reached = done
        job.progress(task, done, total, note)

    try:
        fitted = replace(fitter.prepare(job) if fitter else job, progress=progress)
        with closing((recipe := kind(fitted, data)).feed):
            ema = Ema(recipe.weights(), config.ema.decay) if config.ema else None
            # The first loss may come from a dataset with a smaller factor than later ones.
            factor = max(1.0, *(dataset.loss_weight or 0 for dataset in config.data.datasets))
            limit = LossLimit(config.train.max_loss_growth * factor)
            if folder:
                job.world.everywhere(lambda: _restore(folder, recipe, ema, limit))
                log.info("Resuming from %s.", folder)
            _run(fitted, record, data, recipe, ema, limit)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or job.world.size > 1:
            raise
        if reached > job.done:
            leaner = "a lower train.memory_gb" if _is_planned(config) else "train.recompute=full"
            raise UserError(
                f"Ran out of memory after step {reached}: {first_line(error)}\nThe checkpoints "
                f"are intact. Resume with leaner settings, such as {leaner}."
            ) from None
        return first_line(error)
    return None


def _state(recipe: Recipe, ema: Ema | None, limit: LossLimit) -> dict[str, Shard]:
    return recipe.state() | (ema.state if ema else {}) | limit.state


def _restore(folder: Path, recipe: Recipe, ema: Ema | None, limit: LossLimit) -> None:
    """Read a checkpoint. It may lack the state of what was switched on since."""
    state = _state(recipe, ema, limit)
    missing = state.keys() - set(tensors.names(folder))
    new = {name for name in missing if name.startswith((EMA, LOSS_SCALE, *ADDED_TENSORS))}
    tensors.read(folder, {name: shard for name, shard in state.items() if name not in new})
    if ema and any(name.startswith(EMA) for name in new):
        ema.restart()
    else:
        for name in new & ADDED_TENSORS.keys():
            state[name].local.fill_(ADDED_TENSORS[name])


def _run(
    job: Job, record: _Record, data: Data, recipe: Recipe, ema: Ema | None, limit: LossLimit
) -> None:
    config = job.config
    world = job.world
    run = Path(config.train.output_dir)
    held_out = data.held_out_fingerprint
    opened = []  # the metrics, on the main rank alone

    def open_folder() -> None:
        write_json(run / CONFIG, record.settings)
        Ledger(run).adopt(run / CONFIG)  # so that a mirror of it is known as ours
        data.record()
        opened.append(stack.enter_context(closing(Metrics(run, job.done, config))))
        opened[0].notes = record.notes

    def save(step: int, last_finite: int, val_loss: float | None, final: bool) -> None:
        manifest = Manifest(
            step=step,
            config=record.settings,
            shape=data.shape,
            buckets=list(data.buckets),
            data=data.fingerprint,
            weights=dict(job.digests),
            val_loss=val_loss if val_loss is not None and math.isfinite(val_loss) else None,
            held_out=held_out,
            stated=job.stated,
            last_finite=last_finite,
        )
        saver.save(_state(recipe, ema, limit), manifest, final=final)

    with ExitStack() as stack:
        world.on_main(open_folder)
        metrics = next(iter(opened), None)
        saver = Saver(run, config.checkpoint, world)
        stack.callback(saver.wait)
        monitor = Monitor(config, world, recipe, ema, metrics, held_out)
        Loop(job, recipe, ema, limit, monitor, saver, save, metrics, record.last_finite).run()
