"""Diffusion objectives: how noise is added in training, and removed in sampling."""
