"""Brings an older manifest up to the present format, in memory. The stored files never change.

To change the format, add one function to the end of `_STEPS`, and a fixture beside tests/backends/format_1.
"""

from typing import Any

Content = dict[str, Any]


def _from_version_1(content: Content) -> Content:
    return content | {"shard_samples": [], "plugins": [], "base": None, "turn_end_id": None}


_STEPS = (_from_version_1,)
FORMAT_VERSION = len(_STEPS) + 1


def migrate(content: Content, version: int) -> Content:
    for step in _STEPS[version - 1 :]:
        content = step(content)
    return content
