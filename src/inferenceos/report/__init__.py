"""Writes reports of a tune, and exports the saved setup for other tools."""
