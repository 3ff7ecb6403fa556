"""What every published part shares: its config section, and where its files are."""
