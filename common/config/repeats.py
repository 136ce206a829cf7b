"""A flag that is given twice keeps only its last value. Scripts rely on that, so it is said and not refused."""

from collections.abc import Sequence

from common.config.keys import KEYS


def repeated_flags(arguments: Sequence[str]) -> list[str]:
    """A warning for each value that a later one replaces."""
    values: dict[str, str] = {}
    warnings = []
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        if not word.startswith("--"):
            continue
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        if not equals:
            value = "true" if following.startswith("--") else following
        if values.get(name, value) != value:
            warnings.append(f"--{name} is given twice: {value[:200]} replaces {values[name][:200]}{_remedy(name)}")
        values[name] = value
    return warnings


def _remedy(name: str) -> str:
    if name == "config":
        return "; files are not merged, so put all settings in one"
    if name in ("data.train", "data.val"):
        return f'; for both, write --{name}=\'["A", "B"]\''
    return f"; for both, write --{name}=A,B" if name in KEYS and KEYS[name].is_list else ""
