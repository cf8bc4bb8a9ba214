"""Proves the safety claims on this machine, with the product's own code."""
