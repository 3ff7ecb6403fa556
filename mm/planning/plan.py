"""`mm plan`: every valid layout of a cluster, each with the settings that `mm train` would take."""

import logging
from functools import partial
from typing import NamedTuple

from mm.common.errors import UserError, first_line
from mm.data.base import with_steps
from mm.data.scanning import scan
from mm.data.splits import held_out_of, with_validation
from mm.data.store import with_ae_dtype
from mm.device import planned_kind
from mm.families.capabilities import require
from mm.loading.conditions import with_named_files
from mm.loading.config import Config
from mm.loading.skipping import check_recipe
from mm.parallel.layouts import valid_layouts
from mm.planning.advice import advice, shortage
from mm.planning.cluster import Cluster
from mm.planning.fit import Estimate, fit_each
from mm.planning.memory import TrainingMemory
from mm.planning.workload import Workload

log = logging.getLogger(__name__)

MAX_DEVICES = 1024


class Plan(NamedTuple):
    job: TrainingMemory
    cluster: Cluster
    estimates: list[Estimate]  # those that fit, fastest first; then the others, smallest first

    def why_none_fits(self) -> str:
        job, cluster, (closest, *others) = self
        return f"{shortage(closest, cluster)}\n{advice(job, closest, cluster, others)}"


def plan(config: Config, cluster: Cluster) -> Plan:
    if cluster.devices > MAX_DEVICES:
        raise UserError(f"--devices {cluster.devices} is above the limit of {MAX_DEVICES}.")
    require(config.spec.predictor, "plan")
    check_recipe(config)
    if not (layouts := list(valid_layouts(config, cluster.devices, vpps=(1, 2, 4)))):
        even = cluster.devices * config.train.micro_batch_size
        raise UserError(
            f"No layout is valid on {cluster.devices} devices with "
            f"train.global_batch_size={config.train.global_batch_size}. Try {even}."
        )
    kind = planned_kind(config.train.device)
    unset = (key for key in ("precision", "compile") if getattr(config.train, key) is None)
    config = config.with_values({f"train.{key}": kind.defaults[key] for key in unset})
    config = with_ae_dtype(config, kind)
    job = TrainingMemory(*_with_data(config), on_host=not kind.accelerator)
    return Plan(job, cluster, fit_each(job, layouts, cluster))


def _with_data(config: Config) -> tuple[Config, Workload]:
    """A cluster is often planned on a machine that does not have the data."""
    if config.data.path:
        try:
            read = partial(scan, condition_kinds=config.file_kinds)
            train = read(config.data)
            train.require_usable({})
            config = with_named_files(config, train.condition_counts())
            config = with_validation(with_steps(config, train.epoch_samples), train)
            held_out = [held_out_of(config, train, read)] if config.validation else []
            return config, Workload.of(config, [train, *held_out])
        except UserError as error:
            log.warning("Planning without the data. %s", first_line(error))
    return config, Workload.assumed(config)
