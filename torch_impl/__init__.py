"""The PyTorch trainer."""

import _twinring  # noqa: F401
