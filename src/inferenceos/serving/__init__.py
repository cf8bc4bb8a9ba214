"""Serving a setup to other programs."""
