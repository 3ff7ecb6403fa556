"""What a network is built through."""
