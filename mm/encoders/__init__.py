"""The frozen parts: autoencoders, text encoders and image encoders."""
