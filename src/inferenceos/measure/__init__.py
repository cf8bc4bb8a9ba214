"""Workloads, trials, statistics, validity, quality and experiments."""
