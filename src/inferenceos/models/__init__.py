"""GGUF files: reading them, sizing them and finding them."""

from inferenceos.models.model import Model, open_model

__all__ = ["Model", "open_model"]
