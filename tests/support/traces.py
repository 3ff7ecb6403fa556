"""The planner traces a model for seconds, and its tests plan the same few models many times."""

from functools import wraps

from mm.config.origins import flatten
from mm.planning.predictor import PredictorMemory

# A trace either does not read these keys, or gets what follows from them as its arguments.
_IGNORED = {
    *("data.path", "encode_once", "train.output_dir", "train.steps", "train.memory_gb"),
    *("train.activation_budget_gb", "train.recompute", "train.offload_activations"),
    *("train.stream_blocks", "train.global_batch_size", "train.micro_batch_size"),
    *("predictor.quantize", "predictor.expert", "text_encoder.quantize", "train.optimizer"),
    "ae.tiling",
}
_results = {}


def _remembered(method):
    @wraps(method)
    def remembered(model, *args, **kwargs):
        tree = flatten(model.config.as_tree())
        settings = sorted(item for item in tree.items() if item[0] not in _IGNORED)
        key = repr((method.__name__, settings, model.precision, args, kwargs))
        if key not in _results:
            _results[key] = method(model, *args, **kwargs)
        return _results[key]

    return remembered


def share(patch):
    """Let plans of the same model reuse each other's traces, for as long as the patch lasts."""
    for name in ("_train", "_forward"):
        patch.setattr(PredictorMemory, name, _remembered(getattr(PredictorMemory, name)))
