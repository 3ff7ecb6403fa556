"""Reads other trainers' configs. Each trainer has a reader, and they share the other modules."""
