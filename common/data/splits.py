"""Which split a file belongs to, by the names that people give them."""

import re
from collections.abc import Sequence
from pathlib import PurePath

TRAIN, VAL, TEST = "train", "val", "test"
_WORDS = {"train": TRAIN, "training": TRAIN, "test": TEST}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "heldout", "holdout"), VAL)
# What may follow the split: numbers as in 00001-of-00004 with a hash after them, and Megatron's `_text_document`.
_NAME = re.compile(
    rf"(?P<base>(?:.*[\W_])?)(?P<word>{'|'.join(_WORDS)})"
    r"(?:[\W_\d]|of|shard|part|split|set|v\d|(?<=-)[0-9a-f]{16})*(?:[a-z]+_document)?"
)


def split_of(stem: str) -> str | None:
    """`web_val`, `fineweb_val_000000` and `validation-00000-of-00002` are all `val`. `dev_docs` has no split."""
    named = _NAME.fullmatch(stem.lower())
    return _WORDS[named["word"]] if named else None


def base_of(stem: str) -> str:
    """`web` for `web_val`."""
    named = _NAME.fullmatch(stem.lower())
    return named["base"][:-1] if named else stem.lower()


def may_be_a_topic(stem: str) -> bool:
    """`web_dev` and `unit_test` may be splits, or what the text is about."""
    named = _NAME.fullmatch(stem.lower())
    return bool(named and named["base"] and named["word"] in ("dev", "test", "eval"))


def split_in(parts: Sequence[str]) -> str | None:
    """Of a path's parts, the innermost that names a split."""
    return next(filter(None, (split_of(part) for part in reversed(parts))), None)


def stem_of(path: PurePath) -> str:
    """Without any suffix of letters: `c4-train.00001` for `c4-train.00001.json.gz`."""
    return re.sub(r"(\.(jsonl?|ndjson|parquet|pq|arrow|te?xt|md|gz|gzip|zstd?|bz2|xz))+$", "", path.name.lower())
