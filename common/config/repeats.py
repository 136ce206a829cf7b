"""A flag that is given twice: an override to warn of, or a lost value to refuse."""

import shlex
from collections.abc import Sequence
from itertools import pairwise

from common.config.flags import with_underscores
from common.config.keys import KEYS, show
from common.errors import InputError

_ONE_INPUT = (
    "checkpoint.init_from",
    "checkpoint.resume_from",
    "checkpoint.base",
    "lora.init_from",
    "distill.teacher",
    "eval.haystack",
    "eval.prompts",
    "haystack",
    "prompts",
    "text_field",
)
_LISTS_OF_TOOLS = ("tasks", "lengths", "depths")
# These have an entry for each source or layer, so two of them cannot add up.
_BY_POSITION = ("data.weights", "model.windows", "model.rope_layers", "model.expert_layers", "model.delta_layers")
_UNSET = ("", "none", "auto", "[]")


def repeated_flags(arguments: Sequence[str]) -> list[str]:
    """A warning for each value that a later one replaces, which is how scripts override a setting.

    Raises InputError where the user may have meant both values.
    """
    values: dict[str, str] = {}
    warnings = []
    for word, following in pairwise([*with_underscores(arguments), "--"]):
        if not word.startswith("--"):
            continue
        name, equals, value = word[2:].partition("=")
        if not equals:
            value = "true" if following.startswith("--") else following
        if (earlier := values.get(name, value)) != value:
            if remedy := _remedy_for_loss(name, earlier, value):
                raise InputError(f"--{name} is given twice, and {value[:200]} would replace {earlier[:200]}; {remedy}")
            warnings.append(f"--{name} is given twice: {value[:200]} replaces {earlier[:200]}")
        values[name] = value
    return warnings


def _remedy_for_loss(name: str, earlier: str, later: str) -> str | None:
    """None if nothing is lost that the user could have wanted."""
    if earlier.lower() in _UNSET or later.lower() in _UNSET:
        return None
    if name == "config":
        return "files are not merged, so put all settings in one, or give the others as flags"
    if name in _ONE_INPUT:
        return "it takes one value, so give only the one that you mean"
    if name in _LISTS_OF_TOOLS:
        first, second = earlier.split(","), later.split(",")
    elif name in KEYS and KEYS[name].is_list and name not in _BY_POSITION:
        first, second = KEYS[name].parse(earlier), KEYS[name].parse(later)
    else:
        return None
    if set(first) <= set(second):
        return None
    both = list(dict.fromkeys([*first, *second]))
    spelled = show(both) if name in KEYS else ",".join(both)
    return f"give it once. For both, write --{name}={shlex.quote(spelled)}"
