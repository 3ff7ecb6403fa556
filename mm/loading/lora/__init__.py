"""LoRA files, in every common key style."""
