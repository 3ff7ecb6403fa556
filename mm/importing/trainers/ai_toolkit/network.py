"""The `network` section: the adapter, and the layers that get one."""

from mm.config.values import Beta
from mm.importing.trainers import adapters
from mm.importing.trainers.ai_toolkit.model import UNETS, architecture
from mm.importing.trainers.model import set_part
from mm.importing.trainers.table import Table
from mm.importing.trainers.training import set_lokr, set_lora, set_no_lora
from mm.importing.trainers.translation import Translation


def read_network(translation: Translation, network: Table, model: Table, arch: str | None) -> None:
    """`arch` is None for a model that is not ours."""
    if not network.values:
        set_no_lora(translation)
        return
    kind = network.get("type", str, "lora").lower()
    if kind == "dora":
        translation.set("lora.type", "dora")
    elif kind not in ("lora", "locon", "lokr"):
        translation.leave_out(f"The network type {kind[:20]}. mm trains a plain LoRA.")
    rank = network.get("rank", int, network.get("linear", int, 4))
    alpha = network.get("linear_alpha", float, network.get("alpha", float))
    if kind == "lokr":
        is_whole = network.get("lokr_full_rank", bool, True)
        set_lokr(translation, network.get("lokr_factor", int), is_whole)
    elif architecture(model) in UNETS:
        set_lora(translation, rank, alpha or 1)
    else:
        set_lora(translation, rank)
        if alpha not in (None, rank):
            translation.advise(
                f"ai-toolkit ignores the alpha of {alpha:g} for a transformer and uses the rank. "
                "So does this config."
            )
    if architecture(model) in UNETS and network.get("conv", int):
        translation.leave_out("network.conv: mm adapts linear layers only.")
    network.ignore("conv", "conv_alpha", "lokr_full_rank", "lokr_factor", "layer_offloading")
    network.ignore("split_multistage_loras", "old_lokr_format")
    if not network.get("transformer_only", bool, True):
        translation.leave_out("network.transformer_only: mm adapts the layers in the blocks only.")
    options = network.table("network_kwargs")
    by_rank = options.get("rank_dropout", Beta)
    adapters.set_dropout(translation, network.get("dropout", Beta), by_rank)
    only = options.get("only_if_contains", list[str], [])
    ignored = options.get("ignore_if_contains", list[str], [])
    if arch:
        _read_targets(translation, arch, only, ignored)
        set_part(translation, "lora.from_pretrained", network, "pretrained_lora_path")
        _note_other_expert(translation, arch)
        adapters.set_training_adapters(translation, model, "assistant_lora_path", on_hub=True)


def _note_other_expert(translation: Translation, arch: str) -> None:
    settings = translation.imported.settings
    both = arch.startswith("wan22_14b") and "predictor.expert" not in settings
    if both and "lora.from_pretrained" in settings:
        translation.leave_out(
            "The other expert's half of network.pretrained_lora_path. To start both experts from "
            "theirs, set lora.from_pretrained to a folder that holds the two files alone."
        )


def _read_targets(translation: Translation, arch: str, only: list[str], ignored: list[str]) -> None:
    """ai-toolkit picks layers by any part of their names, and mm by the endings."""
    if arch.startswith("minimax_h3"):
        # ai-toolkit's H3 has the authors' layer names, which are not ours.
        if only or ignored != ["adaln_proj"]:
            translation.leave_out(
                "The choice of layers. mm adapts the attention and feed-forward layers, and not "
                "adaln_proj. lora.target_modules names others."
            )
        return
    if not (only or ignored):
        return

    def has(layer: str, words: list[str]) -> bool:
        return any(word.replace("$$", ".") in f"transformer.{layer}" for word in words)

    def is_chosen(layer: str) -> bool:
        return (has(layer, only) or not only) and not has(layer, ignored)

    model = adapters.predictor_of(translation).build()
    adapters.set_layers(translation, model, is_chosen, "network_kwargs")
