"""The time that a run with `data.stages` spends at each of its sizes."""

from dataclasses import replace

from mm.data.stages import Stage
from mm.planning.cluster import Cluster
from mm.planning.fit import Estimate
from mm.planning.memory import TrainingMemory
from mm.planning.timing import step_seconds


def seconds_by_stage(
    job: TrainingMemory, estimate: Estimate, cluster: Cluster
) -> list[tuple[Stage, float]]:
    """Of a step. Every stage runs with the settings that were chosen for the largest size."""
    found = []
    for stage in job.workload.stages:
        seconds = estimate.seconds
        if job.workload.largest not in stage.shapes:
            workload = replace(job.workload, clips=dict.fromkeys(stage.shapes, 0), in_stages={})
            smaller = TrainingMemory(job.config, workload, job.on_host)
            seconds = step_seconds(smaller, estimate.layout, estimate.settings, cluster)
        found.append((stage, seconds))
    return found
