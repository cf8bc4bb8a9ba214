"""Keeps the state of conversations on disk, so that no prompt is prefilled twice."""
