"""The `distill` recipe: a student that samples in a few steps, with its guidance built in."""
