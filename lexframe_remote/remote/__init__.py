"""Talking to an NDIF server."""
