"""A folder or a glob finds more than the shards that were meant. This leaves out the rest, and says what it left out.

A file that is named by itself is always taken.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from common.data.discovery import find_shards
from common.data.splits import TEST, TRAIN, VAL, base_of, split_of

# Megatron's cached sample orders, and what a model's folder holds.
_NO_TOKENS = re.compile(
    r".*((doc|sample|shuffle)_idx|(document|sample|shuffle|dataset)_index)|.*tokenizer|training_args|pytorch_model.*"
)
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete", ".aria2", ".download", ".tmp")


def select_shards(key: str, patterns: Sequence[str], held_out: Collection[Path] = ()) -> tuple[list[Path], list[str]]:
    """The shards of data.train or data.val, and warnings. `held_out` are the resolved paths of data.val."""
    chosen, warnings = [], []
    for pattern in patterns:
        paths = find_shards(key, [pattern])
        rules = {
            "no tokens": lambda among: {path for path in among if _NO_TOKENS.fullmatch(path.stem)},
            "another split": _held_out_by_name if key == "data.train" else _not_for_validation,
            "in data.val": lambda among: {path for path in among if held_out and path.resolve() in held_out},
            "a second name for a shard": _second_names,
        }
        for reason, rule in rules.items():
            if len(paths) > 1 and 0 < len(unwanted := rule(paths)) < len(paths):
                names = [path.name for path in paths if path in unwanted]
                warnings.append(f"{key}={pattern} leaves out {_some(names)} ({reason}); name a file to have it read")
                paths = [path for path in paths if path not in unwanted]
        if unfinished := _unfinished_in(Path(pattern)):
            warnings.append(f"{key}={pattern} holds {_some(unfinished)}, so a copy or download has not finished")
        chosen += paths
    return chosen, warnings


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


def _unfinished_in(folder: Path) -> list[str]:
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(path.name for path in paths if path.suffix in _UNFINISHED and not path.name.startswith("."))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
