"""What a sample is given besides its caption."""
