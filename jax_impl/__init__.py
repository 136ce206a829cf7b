"""The JAX trainer."""

import _twinring  # noqa: F401
