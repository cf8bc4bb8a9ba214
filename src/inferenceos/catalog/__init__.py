"""The format, digests and selection of reviewed runtime profiles."""
