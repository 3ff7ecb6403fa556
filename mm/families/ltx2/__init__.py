"""LTX-2 and its later versions."""
