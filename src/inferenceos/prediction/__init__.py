"""Arithmetic in place of engine loads. Nothing here runs anything."""
