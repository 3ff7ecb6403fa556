"""Training an autoencoder: its architectures, its losses and its measures of quality."""
