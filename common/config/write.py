"""Settings as the text of a config file."""

from typing import Any

import tomli_w

from common.config.keys import Settings


def as_toml(settings: Settings) -> str:
    """TOML has no null, so what is `auto` is left out."""
    sections: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        if value is not None:
            section, _, key = name.partition(".")
            sections.setdefault(section, {})[key] = value
    return tomli_w.dumps(sections)
