"""What our adapter files say of their run."""

from typing import Any

from mm.loading.exported import lora_carries, run_id
from mm.loading.exported import read_lora_metadata as read_metadata
from mm.weights.carried import Carried as Metadata

__all__ = ["Metadata", "export_metadata", "read_metadata", "run_id"]


def export_metadata(source: Any) -> dict[str, str]:
    return lora_carries(source.config, source.run).to_lora_metadata()
