"""From what a user names (files, prefixes, folders, globs) to shard files."""

import glob
from collections.abc import Sequence
from pathlib import Path

from common.data.shards import sibling
from common.errors import InputError
from common.files import natural_key, user_path

_SUFFIXES = (".bin", ".npy", ".idx")


def find_shards(key: str, patterns: Sequence[str]) -> list[Path]:
    """Each pattern's files in natural name order, the patterns in the order given."""
    found = []
    for pattern in patterns:
        try:
            matches = _matches(user_path(pattern))
        except OSError as error:
            raise InputError(f"cannot read {key}={pattern}: {error.strerror}; check the path") from None
        if not matches:
            raise InputError(
                f"{key}={pattern} matches no .bin or .npy file; check the path, "
                "or make shards from text with `twinring prepare`"
            )
        found += sorted({_token_file(path) for path in matches}, key=natural_key)
    return found


def expand(pattern: Path) -> list[Path]:
    """A glob's matches. Leading folders that exist are taken literally, since a name may hold brackets."""
    base = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    matches = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return [base / match for match in matches]


def is_shard_name(name: str) -> bool:
    return Path(name).suffix.lower() in _SUFFIXES and not name.startswith(".")


def _matches(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    prefixed = (Path(f"{path}{spelled}") for suffix in _SUFFIXES for spelled in (suffix, suffix.upper()))
    if file := next((file for file in prefixed if file.is_file()), None):
        if path.is_dir() and _shards_among(list(path.iterdir())):
            raise InputError(f"{path} is both a folder of shards and a prefix; give {file} or {path}/*")
        return [file]
    if path.is_dir():
        return _shards_among(list(path.iterdir()))
    matches = [match for match in expand(path) if not match.is_dir()]
    return _shards_among(matches) or matches  # a glob may name a suffix of its own


def _shards_among(paths: list[Path]) -> list[Path]:
    # A dangling link stays in, to be refused by name: leaving it out would shorten the data without a word.
    return [p for p in paths if is_shard_name(p.name) and not p.is_dir()]


def _token_file(path: Path) -> Path:
    if path.suffix.lower() != ".idx":
        return path
    if tokens := sibling(path, ".bin"):
        return tokens
    raise InputError(f"{path} is an index without its data; put {path.with_suffix('.bin').name} beside it")
