"""Proof that the two trainers compute the same run."""

import _twinring  # noqa: F401
