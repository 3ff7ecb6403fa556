"""Single-device building blocks, and the tensors that pass between them."""
