"""HunyuanVideo 1."""
