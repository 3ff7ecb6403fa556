"""The side of a contender that the driver talks to. It needs only torch and safetensors."""

import gc
import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

Trial = SimpleNamespace  # see `Trial.write` in trials.py
Work = Callable[[], Tensor]  # one step; gives the loss and gradient norm, or denoised latents
Predict = Callable[[], Sequence[Tensor]]  # a forward pass; gives the video, and any sound
_KINDS = {"attention": "flash|fmha|sdpa|attention", "matmuls": "gemm|nvjet|mm_?$"}
# The compiler names these kernels after their neighbours, which may be attention or a product.
_FUSED = ("triton_poi", "triton_red", "triton_per")


def peer_loss(trial: Trial, predict: Predict) -> Tensor:
    first = 1 if "clean_frames" in trial.stored else 0  # A given frame has no loss.
    with autocast(trial):
        video, *sound = predict()
    loss = F.mse_loss(video[:, :, first:].float(), trial.target[:, :, first:])
    if sound:
        loss = loss + trial.audio_weight * F.mse_loss(sound[0].float(), trial.audio_target)
    return loss


def adamw_step(trial: Trial, weights: Iterable[nn.Parameter], predict: Predict) -> Work:
    """A peer's training step. Unlike ours, it gets its noise ready-made."""
    trained = [weight for weight in weights if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, trial.lr, fused=True)

    def step() -> Tensor:
        loss = peer_loss(trial, predict)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack([loss.detach(), norm])

    return step


@torch.no_grad()
def draw_weights(model: nn.Module) -> None:
    """For a hollow trial. A card runs faster on zeros than it does on real values."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.normal_(std=0.02)


def autocast(trial: Trial) -> torch.autocast:
    return torch.autocast(trial.device, torch.bfloat16, enabled=trial.precision == "bf16")


def _timed(work: Work, device: str) -> dict[str, object]:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    seconds, values = time.perf_counter() - start, result.flatten()
    return {"seconds": seconds, "values": values[:: max(1, len(values) // 256)].tolist()}


def _memory(work: Work, device: str) -> dict[str, float]:
    """The most in tensors during a step above those at rest, and the most in all."""
    if device != "cpu":
        runtime = torch.get_device_module(device)
        runtime.reset_peak_memory_stats()
        resting = runtime.memory_allocated()
        work()
        peak = runtime.max_memory_allocated()
        return {"added_mib": (peak - resting) / 2**20, "peak_mib": peak / 2**20}
    Path("/proc/self/clear_refs").write_text("5")
    work()
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    resident = int(status["VmHWM"]) - int(status["RssFile"])  # mapped files can be dropped
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    added = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    return {"added_mib": added / 2**20, "peak_mib": resident / 2**10}


def _kind(kernel: str) -> str:
    if kernel.startswith(_FUSED):
        return "other"
    return next((kind for kind, names in _KINDS.items() if re.search(names, kernel)), "other")


def _profile(work: Work, device: str) -> dict[str, object]:
    """Seconds in each kind of kernel, and in the costliest kernels."""
    with torch.profiler.profile() as profiler:
        work()
        torch.get_device_module(device).synchronize()
    on_host, kernels, kinds = device == "cpu", Counter[str](), Counter[str]()
    for event in profiler.events():
        if on_host or (event.device_type.name != "CPU" and not event.is_user_annotation):
            spent = event.self_cpu_time_total if on_host else event.self_device_time_total
            kernels[event.name[:160]] += spent / 1e6
            kinds[_kind(event.name)] += spent / 1e6
    return {"kinds": kinds, "kernels": dict(kernels.most_common(40))}


def read_trial(folder: Path) -> Trial:
    settings = json.loads((folder / "trial.json").read_text())
    tensors = load_file(folder / "inputs.safetensors", settings["device"])
    torch.set_float32_matmul_precision("highest" if settings["precision"] == "fp32" else "high")
    return Trial(folder=folder, **settings, **tensors)


def serve(build: Callable[..., Work]) -> None:
    """Answer one JSON line with another, until the driver closes the pipe."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler would announce itself
    os.dup2(2, 1)  # libraries print too
    work, device = None, "cpu"
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        answer: object = None
        if command in ("load", "reload"):  # Only a reload keeps the compiled graphs.
            work = None
            if command == "load":
                torch.compiler.reset()
            gc.collect()
            trial = read_trial(Path(arguments[0]))
            device = trial.device
            work = build(trial, *arguments[1:])
        elif command == "time":
            answer = _timed(work, device)
        elif command == "series":
            work()  # This step takes back the memory that was freed for the other contenders.
            answer = [_timed(work, device)["seconds"] for _ in range(arguments[0])]
        elif command == "profile":
            answer = _profile(work, device)
        else:
            answer = _memory(work, device)
        if device != "cpu":  # the other contenders share the card
            torch.get_device_module(device).empty_cache()
        print(json.dumps(answer), file=answers)
