"""Raises the lengths at which transformers would cut a prompt or a text, where a run has trained past them."""

import json
from collections.abc import Sequence
from typing import Any

from common.errors import InputError
from common.files import encoding_of

_IN_TOKENIZER_CONFIG = ("model_max_length", "max_len", "max_length")


def raised_limits(settings: dict[str, Any], names: Sequence[str], length: int) -> dict[str, int]:
    """Those of `names` that are shorter than `length`, at that length."""
    return {name: length for name in names if isinstance(settings.get(name), int | float) and settings[name] < length}


def tokenizer_for_length(files: dict[str, bytes], length: int) -> dict[str, bytes]:
    """A file that needs no change keeps its bytes."""
    files = dict(files)
    config = _parsed(files, "tokenizer_config.json")
    if raised := raised_limits(config, _IN_TOKENIZER_CONFIG, length):
        files["tokenizer_config.json"] = json.dumps(config | raised, indent=1).encode()
    tokenizer = _parsed(files, "tokenizer.json")
    if raised := raised_limits(tokenizer.get("truncation") or {}, ["max_length"], length):
        tokenizer["truncation"] |= raised
        files["tokenizer.json"] = json.dumps(tokenizer).encode()
    return files


def _parsed(files: dict[str, bytes], name: str) -> dict[str, Any]:
    content = files.get(name, b"{}")
    try:
        return dict(json.loads(content.decode(encoding_of(content))))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"the {name} that came with the model is not valid JSON; give --tokenizer") from None
