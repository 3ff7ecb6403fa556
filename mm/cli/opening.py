"""What each command says first. It needs only the arguments, so it comes before torch loads."""

from argparse import Namespace
from collections.abc import Iterable

from mm.common.errors import some


def opening(a: Namespace) -> str:
    match a.command:
        case "train":
            return f"Getting ready to train{_with(a.config)}."
        case "sample":
            return f"Loading {a.model} to make {a.output}."
        case "eval":
            clips = a.data or "a run's own clips"
            return f"Getting ready to evaluate {_names(a.models) or 'models'} on {clips}."
        case "import_":
            return f"Reading {_names(a.files) or 'a workflow'} to write {a.output}."
        case "prepare":
            return f"Looking through {a.source} to make the dataset {a.output}."
        case "check":
            return f"Checking the data{_with(a.config)}."
        case "encode":
            return f"Getting ready to fill the feature store{_with(a.config)}."
        case "export":
            return f"Exporting {a.run} to {a.output}."
        case "plan":
            return f"Planning for {a.devices} device(s){_with(a.config)}. No weights are loaded."
        case "search":
            return f"Searching for autoencoders with a compression of {a.compression:g}."
        case "doctor":
            return "Loading torch to check the device and its operators."
        case "demo":
            return f"Getting ready to train a small model on made-up clips, in {a.output}."
    raise NotImplementedError(a.command)


def _with(sources: Iterable[str]) -> str:
    return f", with {names}" if (names := _names(sources)) else ""


def _names(words: Iterable[object]) -> str:
    """Overrides are left out, since a value may hold a password."""
    return some([name for name in map(str, words) if "=" not in name])
