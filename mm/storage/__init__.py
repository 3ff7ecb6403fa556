"""Globally named shards, and the checkpoint format that holds them."""
