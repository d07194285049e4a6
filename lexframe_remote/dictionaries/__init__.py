"""Vectors from files: a sparse autoencoder's features, or a caller's own."""
