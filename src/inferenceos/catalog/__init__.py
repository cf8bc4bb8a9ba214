"""Reviewed runtime profiles: their format, digests and selection."""
