"""The losses of the `train` section that hold a LoRA to its base."""

from mm.importing.trainers import adapters
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation


def read_preservation(translation: Translation, train: Table) -> None:
    """The network and the datasets come first."""
    settings = translation.imported.settings
    sources = translation.sources()
    has_lora = adapters.has_lora(translation)
    has_trigger = "data.trigger" in settings or any("trigger" in source for source in sources)
    has_masks = any("loss_mask_dir" in source for source in sources)
    on_captions = None
    if has_lora and has_trigger and train.get("diff_output_preservation", bool):
        on_captions = train.get("diff_output_preservation_multiplier", float, 1.0)
    outside_masks = None
    if has_lora and has_masks and train.get("inverted_mask_prior", bool):
        outside_masks = train.get("inverted_mask_prior_multiplier", float, 0.5)
    if not (weight := on_captions or outside_masks):
        return
    translation.set("preserve.weight", weight)
    if on_captions:
        word = train.get("diff_output_preservation_class", str, "").strip()
        translation.set("preserve.class_word", word or None)
    if has_trigger and has_masks and on_captions != outside_masks:
        translation.leave_out(
            "Separate settings for diff_output_preservation and inverted_mask_prior. "
            f"preserve.weight={weight:g} holds the model without the trigger and outside the masks."
        )
    translation.advise(
        "mm holds the model to its base in one step of preserve.every, at that many times the "
        "weight. For every step, as in ai-toolkit, set preserve.every=1."
    )
