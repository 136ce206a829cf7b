"""Which shards a file, a prefix, a folder or a glob stands for.

A folder or a glob finds more than the shards that were meant. The rest is left out, and the banner says so. A file that
is named by itself is never left out.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from common.data.discovery import TEST, TRAIN, VAL, Rule, base_of, find_files, may_be_a_topic, narrowed, split_of
from common.data.downloads import unfinished_downloads
from common.data.shards import sibling
from common.errors import InputError
from common.files import natural_key, reading, user_path

_SUFFIXES = (".bin", ".npy", ".idx")
# Megatron's cached sample orders, and what a model's folder holds.
_NO_TOKENS = re.compile(
    r".*((doc|sample|shuffle)_idx|(document|sample|shuffle|dataset)_index)|.*tokenizer|training_args|pytorch_model.*"
)


def find_shards(key: str, patterns: Sequence[str]) -> list[Path]:
    """Each pattern's files in natural name order, the patterns in the order given."""
    found = []
    for pattern in patterns:
        with reading(pattern):
            matches = _matches(user_path(pattern))
        if not matches:
            raise InputError(
                f"{key}={pattern} matches no .bin or .npy file; check the path, "
                "or make shards from text with `twinring prepare`"
            )
        found += sorted({_token_file(path) for path in matches}, key=natural_key)
    return found


def select_shards(
    key: str, patterns: Sequence[str], held_out: Collection[Path] = (), refuse: Callable[[str], None] | None = None
) -> tuple[list[Path], list[str]]:
    """The shards of data.train or data.val, and warnings. `held_out` are the resolved paths of data.val.

    `refuse` hears each sign that these files are not the data that the user meant.
    """
    rules: dict[str, Rule] = {
        "no tokens": lambda paths: {path for path in paths if _NO_TOKENS.fullmatch(path.stem)},
        "another split": _held_out_by_name if key == "data.train" else _not_for_validation,
        "in data.val": lambda paths: {path for path in paths if held_out and path.resolve() in held_out},
        "a second name for a shard": _second_names,
    }
    chosen, warnings = [], []
    for pattern in patterns:
        found = find_shards(key, [pattern])
        kept, left_out = narrowed(found, rules)
        for reason, paths in left_out.items():
            warnings.append(f"{key}={pattern} leaves out {_some(paths)} ({reason}); name a file to have it read")
        with reading(pattern):
            if refuse and (doubt := next(_doubts(key, pattern, found, kept, held_out), None)):
                refuse(f"{key}={pattern}: {doubt}")
        chosen += kept
    return chosen, warnings


def _matches(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    prefixed = (Path(f"{path}{spelled}") for suffix in _SUFFIXES for spelled in (suffix, suffix.upper()))
    file = next((file for file in prefixed if file.is_file()), None)
    if file and not path.is_dir():
        return [file]
    matches = find_files(path, recursive=False)
    shards = [match for match in matches if _is_shard_name(match.name)]
    if file and shards:
        raise InputError(f"{path} is both a folder of shards and a prefix; give {file} or {path}/*")
    if path.is_dir():
        return [file] if file else shards
    return shards or matches  # a glob may name a suffix of its own


def _is_shard_name(name: str) -> bool:
    return Path(name).suffix.lower() in _SUFFIXES and not name.startswith(".")


def _token_file(path: Path) -> Path:
    if path.suffix.lower() != ".idx":
        return path
    if tokens := sibling(path, ".bin"):
        return tokens
    raise InputError(f"{path} is an index without its data; put {path.with_suffix('.bin').name} beside it")


def _doubts(
    key: str, pattern: str, found: Sequence[Path], kept: Sequence[Path], held_out: Collection[Path]
) -> Iterator[str]:
    yield from unfinished_downloads(user_path(pattern), found, _is_shard_name)
    for path in kept:
        if len(kept) > 1 and path.is_file() and not path.stat().st_size and not sibling(path, ".idx"):
            yield f"{path} is empty, as after a download that failed; fetch it again, or delete it"
    for path in sorted(set(found) - set(kept)) if key == "data.train" else ():
        if may_be_a_topic(path.stem) and path.resolve() not in held_out and not _has_training_split(path, kept):
            yield (
                f"{path.name} is named like a held-out split, but has no training split beside it. To train on it, "
                "rename it; to leave it out, move it away or give it to data.val"
            )


def _has_training_split(held_out: Path, kept: Sequence[Path]) -> bool:
    base = base_of(held_out.stem)
    return any(path.stem.lower().startswith(base) or split_of(path.stem) == TRAIN for path in kept)


def _held_out_by_name(paths: Sequence[Path]) -> set[Path]:
    return {path for path in paths if split_of(path.stem) in (VAL, TEST)}


def _not_for_validation(paths: Sequence[Path]) -> set[Path]:
    """`web` is for training if `web_val` lies beside it."""
    bases = {base_of(path.stem) for path in paths if split_of(path.stem) == VAL}
    others = (TRAIN, TEST) if bases else (TRAIN,)
    return {path for path in paths if split_of(path.stem) in others or path.stem.lower() in bases}


def _second_names(paths: Sequence[Path]) -> set[Path]:
    files = {path.resolve() for path in paths if not path.is_symlink()}
    return {path for path in paths if path.is_symlink() and path.resolve() in files}


def _some(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
