"""The sections that only one recipe reads."""

from mm.config.recipes import LPIPS_VGG, DistillConfig, DpoConfig, VaeConfig

__all__ = ["LPIPS_VGG", "DistillConfig", "DpoConfig", "VaeConfig"]
