"""From what a user names (a file, a folder, a glob) to files, and the split that each belongs to by its name."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from common.files import natural_key

Rule = Callable[[Sequence[Path]], set[Path]]  # of these files, the ones to leave out

TRAIN, VAL, TEST = "train", "val", "test"
_WORDS = {"train": TRAIN, "training": TRAIN, "test": TEST}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "heldout", "holdout"), VAL)
# What may follow the split: numbers as in 00001-of-00004 with a hash after them, and Megatron's `_text_document`.
_NAME = re.compile(
    rf"(?P<base>(?:.*[\W_])?)(?P<word>{'|'.join(_WORDS)})"
    r"(?:[\W_\d]|of|shard|part|split|set|v\d|(?<=-)[0-9a-f]{16})*(?:[a-z]+_document)?"
)


def find_files(pattern: Path, recursive: bool) -> list[Path]:
    """In natural name order, without hidden ones.

    A dangling link stays in, to be refused by name: leaving it out would shorten the data without a word.
    """
    found = set()
    for match in [pattern] if pattern.exists() else expand(pattern):
        if not match.is_dir():
            found.add(match)
        elif recursive or match == pattern:
            found.update(_files_in(match, recursive, set()))
    return sorted(found, key=natural_key)


def expand(pattern: Path) -> list[Path]:
    """A glob's matches. Leading folders that exist are taken literally, since a name may hold brackets."""
    base = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    matches = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return [base / match for match in matches]


def is_one_file(pattern: Path) -> bool:
    """Whether it is a file or a prefix, and no folder or glob."""
    return pattern.is_file() or not (pattern.is_dir() or expand(pattern))


def narrowed(paths: list[Path], rules: Mapping[str, Rule]) -> tuple[list[Path], dict[str, list[Path]]]:
    """What the rules keep, and what each leaves out. One that would leave nothing is passed over."""
    left_out = {}
    for reason, rule in rules.items():
        if paths and 0 < len(unwanted := rule(paths)) < len(paths):
            left_out[reason] = [path for path in paths if path in unwanted]
            paths = [path for path in paths if path not in unwanted]
    return paths, left_out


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


def _files_in(folder: Path, recursive: bool, visited: set[Path]) -> Iterator[Path]:
    """Follows links, but not round a loop."""
    visited.add(folder.resolve())
    paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    yield from (path for path in paths if not path.is_dir())
    for inner in [path for path in paths if recursive and path.is_dir() and path.resolve() not in visited]:
        yield from _files_in(inner, recursive, visited)
