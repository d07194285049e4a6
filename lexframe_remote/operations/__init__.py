"""One module for each call of a frame: its options, their checks, its plan and its result."""
