"""The search for a move of one state that meets a goal in the complete model."""
