"""Every command's arguments."""

import argparse
import keyword
import math
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import NoReturn

from mm import __version__
from mm.common.paths import expanded
from mm.common.terminal import printable
from mm.evaluation import options as evaluation
from mm.prepare.options import CONTROLS, DEPTH_MODEL, DETECTOR, SEGMENTER, Options, flag

_CONFIG_HELP = (
    "JSON or YAML files and presets, merged left to right; then dotted.key=value overrides"
)
_COMMON_KEYS = (
    *("from_pretrained", "data.path", "data.frames", "data.height", "data.width", "data.trigger"),
    *("lora.rank", "train.output_dir", "train.steps", "train.lr", "train.global_batch_size"),
    *("train.memory_gb", "checkpoint.every", "validation.path", "preview.prompts"),
)


def _presets_and_keys() -> str:
    """The end of `mm train --help`. No other help waits for the schema's imports."""
    from mm.config.keys import declared_keys, default_as_text, sections_in
    from mm.config.schema import RawConfig
    from mm.config.sources import presets

    def entry(name: str, text: str) -> str:
        first = f"  {name}".ljust(27 if name else 2)
        wrapper = textwrap.TextWrapper(80, first, " " * len(first), break_on_hyphens=False)
        return wrapper.fill(text)

    lines = ["presets:", entry("", ", ".join(presets())), "", "common keys (all: docs/keys.md):"]
    for key in _COMMON_KEYS:
        section, _, name = key.rpartition(".")
        holder = RawConfig.model_fields[section].annotation if section else RawConfig
        schema = next(sections_in(holder))
        text = declared_keys(schema)[name].description.replace("`", "")
        default = default_as_text(schema, name)
        lines.append(entry(key, f"{text} (default: {default})" if default else text))
    return "\n".join(lines)


def _configs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="*", metavar="CONFIG|KEY=VALUE", help=_CONFIG_HELP)


def _override(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not KEY=VALUE. Is a prompt missing its quotes?"
        )
    return text


def _path(text: str) -> Path:
    try:
        return expanded(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text[:60]!r} {error}") from None


def _overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", type=_override, metavar="KEY=VALUE", help="config overrides"
    )


_GIVEN = {
    "--image": "the first frame, for image-to-video",
    "--last-image": "the last frame",
    "--extend": "a video whose last frames the new one starts with",
    "--control": "a video to follow, such as of depth, edges or poses",
    "--mask": "white where --video is to be generated anew",
    "--reference": "a picture, video or sound of the subject; MiniMax H3 takes several, in order",
    "--video": "a video to start from, or to keep outside --mask",
}


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        text = super().format_help()
        return f"{text}\n{_presets_and_keys()}\n" if self.prog == "mm train" else text

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # a shell's wildcard can pass any file name


def _named_value(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text!r} should be NAME=VALUE, such as actions=a.json")
    if (flag := f"--{name.replace('_', '-')}") in _GIVEN:
        raise argparse.ArgumentTypeError(f"give {name} with {flag}")
    return name, value


def _generating(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--negative-prompt", metavar="TEXT", help="default: the preset's, or none")
    add(
        "--lora",
        action="append",
        default=[],
        metavar="PATH[:STRENGTH][@high|@low]",
        help="a file, a folder, a run, a hub id or owner/repo/file.safetensors; may be repeated",
    )
    add("--steps", type=int, help="default: the model's")
    add("--guidance", type=float, help="default: the model's; up to 1 turns it off")
    add(
        "--step-cache",
        type=float,
        default=1,
        metavar="X",
        help="faster and approximate: skip steps while the first block changes by less than X, "
        "such as 0.1; a whole number runs all blocks every Xth step (default: 1, which is off)",
    )
    add("--ema", action="store_true", help="use a run's averaged weights")
    add("--seed", type=int, default=0, help="default: 0")


def _sample(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a run, RUN@best, a checkpoint, a preset, a config, a diffusers folder or a hub id",
    )
    _overrides(parser)
    what = parser.add_mutually_exclusive_group(required=True).add_argument
    what("--prompt", metavar="TEXT")
    what("--prompts", type=_path, metavar="FILE", help="one a line; line i uses seed + i")
    what("--latents", type=_path, metavar="FILE", help="decode the latents of a failed video")
    add(
        "--output",
        type=_path,
        required=True,
        metavar="PATH",
        help="a .mp4, .gif, .png, .npy or .wav file; with --prompts, a folder",
    )
    for name, meaning in _GIVEN.items():
        action = "append" if name == "--reference" else "store"
        add(name, type=_path, action=action, metavar="FILE", help=meaning)
    add(
        "--input",
        type=_named_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a plug-in conditioner's own input, such as actions=FILE; may be repeated",
    )
    add("--strength", type=float, metavar="S", help="how far --video changes, to 1 (default: 0.8)")
    _generating(parser)
    for name in ("frames", "height", "width"):
        add(f"--{name}", type=int, help="default: what the run trained on")
    add("--fps", type=float, help="default: what the run trained on")
    add(
        "--offload",
        action=argparse.BooleanOptionalAction,
        help="keep each part on the host except while it works (default: if it does not fit)",
    )
    add("--sage-attention", action="store_true", help="use SageAttention, which is approximate")


def _eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    usual = evaluation.Options
    add(
        "models",
        nargs="+",
        metavar="MODEL|KEY=VALUE",
        help="as for mm sample; a LoRA goes on the last whole model before it",
    )
    add("--all-checkpoints", action="store_true", help="a run stands for all of its checkpoints")
    add(
        "--config",
        type=_path,
        metavar="FILE",
        help="sample with this config's files, adapters and schedule, as from mm import",
    )
    add(
        "--merge",
        action=argparse.BooleanOptionalAction,
        help="merge adapters into the weights as ComfyUI does (default: with either flag above)",
    )
    add(
        "--data",
        type=_path,
        metavar="PATH",
        help="its held-out rows, or all of it (default: the run's own)",
    )
    add("--output", type=_path, metavar="DIR", help="for the report (default: eval in the run)")
    add("--prompts", type=_path, metavar="FILE", help="one a line (default: the held-out captions)")
    add(
        "--other-prompts",
        type=_path,
        metavar="FILE",
        help="of other subjects, which should stay as the base makes them",
    )
    add("--max-prompts", type=int, metavar="N", help="default: 32 captions, or the whole file")
    add("--samples", type=int, default=usual.samples, metavar="N", help="of a prompt (default: 2)")
    _generating(parser)
    add("--features", default=usual.features, metavar="MODEL", help=f"default: {usual.features}")
    add("--text-model", metavar="MODEL", help="a CLIP or SigLIP model, for text alignment")
    add(
        "--train-data", type=_path, metavar="PATH", help="to search for copies (default: the runs')"
    )
    add(
        "--train-clips",
        type=int,
        default=usual.train_clips,
        metavar="N",
        help=f"the most that are searched (default: {usual.train_clips})",
    )


def _demo(parser: argparse.ArgumentParser) -> None:
    _overrides(parser)
    parser.add_argument("--output", type=_path, default=Path("runs/demo"), metavar="DIR")


def _check(parser: argparse.ArgumentParser) -> None:
    _configs(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print every usable and skipped clip as JSON")
    add(
        "--sheet", type=_path, metavar="PATH", help="default: contact-sheet.png in train.output_dir"
    )
    add("--decode-all", action="store_true", help="decode every clip, not 200 of them")


def _prepare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=_path, metavar="SOURCE", help="a folder of footage, one file or a manifest")
    _configs(parser)
    add("--output", type=_path, required=True, metavar="DIR", help="for clips.csv and index.html")
    add("--captioner", metavar="MODEL", help="a vision-language model: a folder or a hub id")
    add("--instruction", metavar="TEXT", help="what to ask the captioner about each clip")
    add("--control", choices=CONTROLS, help="also write each clip's control video")
    add("--depth-model", metavar="MODEL", help=f"for --control depth (default: {DEPTH_MODEL})")
    add("--mask", metavar="LABEL", help="also write a loss mask of this subject, such as person")
    add("--detector", metavar="MODEL", help=f"finds the subject (default: {DETECTOR})")
    add("--segmenter", metavar="MODEL", help=f"a SAM 2 that outlines it (default: {SEGMENTER})")
    add("--transcriber", metavar="MODEL", help="a Whisper that adds what is said to the captions")
    add("--language", metavar="NAME", help="of the speech (default: detected in each clip)")
    for option in filter(lambda field: field.metadata, fields(Options)):
        default = "" if option.default is None else f" (default: {option.default:g})"
        add(
            flag(option.name),
            type=int if option.type is int else float,
            default=option.default,
            metavar="SHARE" if option.name == "held_out" else "N",
            help=option.metadata["help"] + default,
        )


def _export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run, RUN@best or a checkpoint")
    _overrides(parser)
    add(
        "--output",
        type=_path,
        required=True,
        metavar="PATH",
        help="a new or empty folder, or NAME.safetensors for one file",
    )
    add(
        "--format",
        choices=("diffusers", "comfyui"),
        help="default: diffusers for a folder, and comfyui for one file",
    )
    add("--merge", action="store_true", help="merge a LoRA into the whole model")
    add("--ema", action="store_true", help="export the averaged weights")


def _import(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        type=_path,
        metavar="FILE",
        help="a ComfyUI workflow, or a video or picture that ComfyUI saved; a config of "
        "musubi-tuner, kohya, diffusion-pipe, ai-toolkit or the LTX trainer; or a folder of "
        "kohya's 10_name folders",
    )
    add("--models", type=_path, metavar="DIR", help="ComfyUI's models folder (default: models)")
    add("--output", type=_path, required=True, metavar="CONFIG.yaml", help="the config to write")


def _search(parser: argparse.ArgumentParser) -> None:
    _configs(parser)
    add = parser.add_argument
    add("--compression", type=float, required=True, metavar="R", help="pixel values a latent value")
    add("--max-parameters", type=float, default=math.inf, metavar="N", help="such as 50e6")
    add(
        "--memory-gb",
        type=float,
        default=math.inf,
        metavar="G",
        help="of one training step, in GiB",
    )


def _plan(parser: argparse.ArgumentParser) -> None:
    _configs(parser)
    add = parser.add_argument
    add("--devices", type=int, required=True, metavar="N", help="up to 1024")
    add("--memory-gb", type=float, metavar="G", help="of a device, in GiB; or train.memory_gb")
    add("--host-gb", type=float, metavar="G", help="of a machine, in GiB (default: no limit)")
    add("--tflops", type=float, default=400, help="a device's sustained rate (default: 400)")
    add("--node-size", type=int, default=8, help="devices in a machine (default: 8)")
    add("--node-bandwidth", type=float, default=200, help="GB/s in a machine (default: 200)")
    add("--network-bandwidth", type=float, default=25, help="GB/s between them (default: 25)")
    add("--json", action="store_true", help="print every valid layout as JSON")


_COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "train": ("train, or resume from train.output_dir", _configs),
    "sample": ("make videos from prompts", _sample),
    "eval": ("compare models and checkpoints on the same prompts and held-out clips", _eval),
    "import": ("convert a ComfyUI workflow or another trainer's config", _import),
    "prepare": ("cut, filter and caption raw footage into a dataset", _prepare),
    "check": ("show what would train; needs no model", _check),
    "encode": ("fill the feature store at data.cache_dir", _configs),
    "export": ("write a model or a LoRA for diffusers or ComfyUI, or a VAE", _export),
    "plan": ("rank the parallel layouts that fit a cluster", _plan),
    "search": ("find VAE architectures of one compression ratio within budgets", _search),
    "doctor": ("report the device, and check its fused operators", _overrides),
    "demo": ("make data, train a small model from scratch, and show its samples", _demo),
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("mm", description="Train and sample video diffusion models.")
    parser.add_argument("--version", action="version", version=f"mm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_arguments) in _COMMANDS.items():
        # An abbreviation that works today could become ambiguous when a flag is added.
        add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    if not argv:
        parser.print_help(sys.stderr)
        parser.exit(2)
    if argv[0] not in _COMMANDS:
        return parser.parse_args(argv)
    # Only a parser without subcommands lets overrides stand on both sides of a flag.
    command = commands.choices[argv[0]]
    arguments, unknown = command.parse_known_intermixed_args(argv[1:])
    if unknown:
        command.error(
            f"unknown arguments: {' '.join(unknown)}. Config keys take no dashes: train.steps=100."
        )
    arguments.command = f"{argv[0]}_" if keyword.iskeyword(argv[0]) else argv[0]
    return arguments
