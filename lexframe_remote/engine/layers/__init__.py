"""The two routes through a layer, each of which serves the recurrence."""
