"""`mm eval`: models side by side, on the same prompts, seeds and held-out clips."""
