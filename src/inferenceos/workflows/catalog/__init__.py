"""The catalog commands that load a model."""
