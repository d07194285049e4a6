"""Prompts, tokens, positions and targets, as callers give them."""
