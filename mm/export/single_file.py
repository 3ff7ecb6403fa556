"""A whole predictor as ComfyUI reads it: one bf16 file for each expert, in the authors' names."""

from collections.abc import Mapping
from pathlib import Path

from mm.common.errors import UserError
from mm.export.weights import write_file
from mm.loading.source import ModelSource
from mm.parts.naming import Naming, Shapes
from mm.storage.shards import Shard
from mm.storage.source import WeightSource


def write_single_files(source: ModelSource, folder: Path) -> None:
    spec = source.config.spec
    if not (file_spec := spec.predictor.file_spec):
        lacks = "exports only as a LoRA to" if spec.predictor.published_as else "does not exist in"
        raise UserError(f"predictor.model_id={spec.predictor.model_id} {lacks} ComfyUI.")
    if spec.plugin_conditioners:
        raise UserError("ComfyUI has no place for this run's conditioner.")
    spec.predictor.to_pipeline(spec.frame_conditioned)  # refuses what only mm can compute
    for expert in spec.predictor.experts():
        if expert.config.absence:  # the run has one expert alone
            continue
        shapes, settings = expert.config.tensor_shapes(), expert.config.model_dump()
        naming = (*file_spec.namings(settings, shapes), Naming())[0]
        renamed = _Renamed(source.weights(expert), naming, shapes)
        stem = f"{expert.name}_noise_model" if expert.name else "diffusion_model"
        path = folder / f"{stem}.safetensors"
        metadata = file_spec.metadata(settings) | expert.config.sparse_metadata()
        write_file(path, renamed.shapes, renamed, "BF16", metadata)


class _Renamed(WeightSource):
    """It reads whole tensors only."""

    def __init__(self, source: WeightSource, naming: Naming, shapes: Shapes) -> None:
        self._source, self._naming, self._ours = source, naming, shapes
        self._groups = naming.groups(shapes)
        self.shapes = {
            theirs: (sum(shapes[name][0] for name in names), *shapes[names[0]][1:])
            for theirs, names in self._groups.items()
        }

    def read(self, shards: Mapping[str, Shard]) -> None:
        pieces: dict[str, Shard] = {}
        for theirs, shard in shards.items():
            names = self._groups[theirs]
            rows = shard.local.split([self._ours[name][0] for name in names])
            pieces |= dict(zip(names, map(Shard.of, rows), strict=True))
        self._source.read(pieces)
        for name, piece in pieces.items():
            if (order := self._naming.row_order(name, len(piece.local))) is not None:
                piece.local[order] = piece.local.clone()
