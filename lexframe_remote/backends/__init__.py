"""The model under study, and where it runs."""
