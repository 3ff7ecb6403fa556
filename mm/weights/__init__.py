"""Tensors in files: published parts, single files, quantised formats and checkpoints."""
