"""Each result as a matplotlib figure."""
