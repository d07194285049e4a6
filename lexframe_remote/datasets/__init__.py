"""Prompts and corpora from the files that users bring."""
