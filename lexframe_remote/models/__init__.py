"""Finding, describing, identifying and loading a model."""
