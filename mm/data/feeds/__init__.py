"""Each step's micro-batches, for every kind of recipe."""
