"""Predicts speed and memory use, to save engine loads. Nothing here runs an engine."""
