"""Carrying a state through the layers above it, by each method."""
