"""Benchmarks and comparisons, one command each."""

import _twinring  # noqa: F401
