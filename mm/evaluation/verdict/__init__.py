"""Which model to take: what each one learned, less what it lost against its base."""
