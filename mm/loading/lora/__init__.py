"""LoRA: adapters in a predictor, and adapter files in every common key style."""
