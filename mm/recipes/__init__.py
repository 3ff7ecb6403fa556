"""What the one loop can train."""
