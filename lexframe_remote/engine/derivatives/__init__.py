"""Derivatives of the transport, and the directions that they give."""
