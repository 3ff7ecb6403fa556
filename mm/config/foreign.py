"""Other programs' configs: parsing them as people save them, and telling whose they are."""

import re
import tomllib
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, first_line
from mm.common.terminal import command_line
from mm.config.parsing import check_limits, parse_json, parse_yaml

Tree = dict[str, Any]


class Format(StrEnum):
    COMFYUI = "a ComfyUI workflow"
    MUSUBI_DATASET = "a dataset config of musubi-tuner"
    MUSUBI = "a training config of musubi-tuner"
    KOHYA_DATASET = "a dataset config of kohya's sd-scripts"
    KOHYA = "a training config of kohya's sd-scripts"
    PIPE_DATASET = "a dataset config of diffusion-pipe"
    PIPE = "a training config of diffusion-pipe"
    AI_TOOLKIT = "a config of ai-toolkit"
    LTX = "a config of the LTX trainer"


_MUSUBI_KEYS = {"dit", "dit_high_noise", "fp8_scaled", "t5", "text_encoder1"}
_KOHYA_KEYS = {"train_data_dir", "pretrained_model_name_or_path", "train_batch_size", "in_json"}
_SHARED_KEYS = {"dataset_config", "network_module", "network_dim", "optimizer_type"}
_OUR_SECTIONS = {"preset", "from_pretrained", "predictor", "data", "train", "lora", "options"}
_MUSUBI_NETWORKS = re.compile(r"musubi|lora_(wan|hv|framepack|qwen)")

_TOML_LINE = re.compile(r"^[ \t]*(\[\[?[\w. ]+\]\]?[ \t]*(#.*)?$|[\w.]+[ \t]*=)", re.MULTILINE)
_QUOTED = re.compile(r'"([^"\n]*)"')
_WINDOWS_START = re.compile(r"[a-z]:[\\/]|[.~]{1,2}\\|\\\\", re.IGNORECASE)
_TEXT_FILE = re.compile(r"\.(txt|toml|json)$", re.IGNORECASE)
_PATH_KEY = re.compile(
    r"(dir|directory|folder|root|paths?|file|dataset|config|weights|dit|noise|vae|t5|clip|"
    r"encoder\d?|model|path_\d|checkpoint|source)\"?\s*[=:]\s*\[?\s*$"
)
_CHARACTER_CODE = re.compile(r"\\\\|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\/")


def _with_literal_paths(line: str) -> str:
    """In "C:\\new" with one backslash, the user means a folder, and not a line break."""

    def literal(match: re.Match[str]) -> str:
        text = match[1]
        before = line[max(0, match.start() - 64) : match.start()]
        is_path = _WINDOWS_START.match(text) or _PATH_KEY.search(before) or _TEXT_FILE.search(text)
        if is_path and "\\" in _CHARACTER_CODE.sub("", text):
            return match[0].replace("\\", "\\\\")
        return match[0]

    return _QUOTED.sub(literal, line)


def _parse_toml(text: str, path: Path) -> Tree:
    try:
        tree = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = first_line(error)
        hint = ""
        if re.search("escape|hex value|Unicode", cause):
            hint = " Put a path in single quotes, where a backslash is itself."
        raise UserError(f"{path} is not valid TOML: {cause}.{hint}") from None
    check_limits(tree, path)
    return tree


def parse_foreign(text: str, path: Path) -> Any:
    """TOML, YAML or JSON. The suffix tells which, or else the content does."""
    text = "\n".join(map(_with_literal_paths, text.split("\n")))
    suffix = path.suffix.lower()
    if suffix == ".json" or text.lstrip().startswith("{"):
        return parse_json(text, path)
    if suffix == ".toml" or (suffix not in (".yaml", ".yml") and _TOML_LINE.search(text)):
        return _parse_toml(text, path)
    # The LTX trainer saves its config with this tag, which only marks a list.
    return parse_yaml(text.replace(": !!python/tuple", ":"), path)


def flat_arguments(tree: Tree) -> Tree:
    """The sections of a `--config_file` are only headings to kohya and musubi-tuner."""
    flat = Tree()
    for key, value in tree.items():
        flat |= value if isinstance(value, dict) else {key: value}
    return flat


def format_of(tree: Any) -> Format | None:
    """None for anything else, and so for each of our own configs."""
    if not isinstance(tree, dict):
        return None
    sections = {key: value for key, value in tree.items() if isinstance(value, dict)}
    if "nodes" in tree or any("class_type" in section for section in sections.values()):
        return Format.COMFYUI
    if "process" in sections.get("config", ()):
        return Format.AI_TOOLKIT
    model = sections.get("model", {})
    if {"model_path", "model_source", "training_mode"} & set(model) or (
        "preprocessed_data_root" in sections.get("data", ())
    ):
        return Format.LTX
    if "type" in model or (isinstance(tree.get("dataset"), str) and "optimizer" in sections):
        return Format.PIPE
    if isinstance(tree.get("directory"), list | dict):
        return Format.PIPE_DATASET
    if isinstance(datasets := tree.get("datasets"), list | dict):
        listed = datasets if isinstance(datasets, list) else [datasets]
        if any(isinstance(dataset, dict) and "subsets" in dataset for dataset in listed):
            return Format.KOHYA_DATASET
        keys = {key for dataset in listed if isinstance(dataset, dict) for key in dataset}
        if any(re.fullmatch(r"(image|video)_(directory|jsonl_file)", key) for key in keys):
            return Format.MUSUBI_DATASET
    arguments = flat_arguments(tree)
    if _KOHYA_KEYS & set(arguments):
        return Format.KOHYA
    if _MUSUBI_NETWORKS.search(str(arguments.get("network_module"))):
        return Format.MUSUBI
    if _SHARED_KEYS & set(arguments) or len(_MUSUBI_KEYS & set(arguments)) > 1 or "dit" in tree:
        return Format.MUSUBI
    return None


def refuse_foreign(text: str, path: Path) -> None:
    """Name the command that converts the file, if it is another program's."""
    found: str | None = None
    with suppress(UserError):
        tree = parse_foreign(text, path)
        found = format_of(tree)
        # One of kohya's names in a config of ours is a wrong key, which gets its own message.
        if found in (Format.KOHYA, Format.MUSUBI) and _OUR_SECTIONS & set(tree):
            found = None
    if not found and path.suffix.lower() == ".toml":
        found = "TOML, as other trainers' configs are"
    if found:
        output = path.with_name(f"{path.stem}-mm.yaml")
        command = command_line(["mm", "import", str(path), "--output", str(output)])
        raise UserError(f"{path} is {found}, and not a config of mm. Convert it with: {command}")
