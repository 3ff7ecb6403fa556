"""ai-toolkit's job files, as people write them and as its web UI saves them."""
