"""Brings an older manifest up to the present format, in memory. The stored files never change.

To change the format, add one function to the end of `_STEPS`, and a fixture beside tests/backends/format_1.
"""

from typing import Any

Content = dict[str, Any]


def _from_version_1(content: Content) -> Content:
    return content | {"shard_samples": [], "plugins": [], "base": None, "turn_end_id": None}


def _from_version_2(content: Content) -> Content:
    """What a rollback undid must not count towards train.epochs. The tokens went back, and the cursor did not."""
    state, cursor = content["state"], content["state"]["cursor"]
    undone = cursor["windows"] - state["tokens"] // content["config"]["data.seq_len"] if state["rollbacks"] else 0
    more: Content = {"cursor": cursor | {"credit": -max(0, undone)}, "best_on": None, "former_bests": []}
    return content | {"state": state | more}


_STEPS = (_from_version_1, _from_version_2)
FORMAT_VERSION = len(_STEPS) + 1


def migrate(content: Content, version: int) -> Content:
    for step in _STEPS[version - 1 :]:
        content = step(content)
    return content
