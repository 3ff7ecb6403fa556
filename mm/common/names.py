"""Comparing names that different systems spell differently."""

import unicodedata


def composed(name: str) -> str:
    """macOS stores accents apart from their letters, and other systems store them as typed."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """macOS and Windows also ignore letter case."""
    return composed(name).casefold()
