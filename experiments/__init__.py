"""Benchmarks and comparisons, one command each."""
