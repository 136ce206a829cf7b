"""All that is not tensor arithmetic, written once for both backends."""

import _twinring  # noqa: F401
