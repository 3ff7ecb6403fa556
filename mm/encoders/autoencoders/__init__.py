"""Autoencoders. A family's own is declared in that family's module."""
