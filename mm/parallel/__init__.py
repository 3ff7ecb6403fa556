"""Running a network that is spread over the ranks."""
