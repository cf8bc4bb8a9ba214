"""Explains why a model is slow, from evidence, rules and a local model's second opinion."""
