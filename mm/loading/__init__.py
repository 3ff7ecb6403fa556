"""From what the user wrote to a complete config, and from there to weights."""
