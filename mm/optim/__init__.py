"""The optimizer, its learning rate and EMA."""
