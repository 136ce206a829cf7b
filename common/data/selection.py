"""A folder or a glob finds more than the shards that were meant. This leaves out the rest, and says what it left out.

A file that is named by itself is never left out.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from common.data.discovery import find_shards, is_shard_name
from common.data.downloads import unfinished_download
from common.data.label_masks import find_label_mask
from common.data.shards import sibling
from common.data.splits import TEST, TRAIN, VAL, base_of, may_be_a_topic, split_of
from common.files import user_path

# Megatron's cached sample orders, and what a model's folder holds.
_NO_TOKENS = re.compile(
    r".*((doc|sample|shuffle)_idx|(document|sample|shuffle|dataset)_index)|.*tokenizer|training_args|pytorch_model.*"
)


def select_shards(
    key: str, patterns: Sequence[str], held_out: Collection[Path] = (), refuse: Callable[[str], None] | None = None
) -> tuple[list[Path], list[str]]:
    """The shards of data.train or data.val, and warnings. `held_out` are the resolved paths of data.val.

    `refuse` hears each sign that these files are not the data that the user meant.
    """
    chosen, warnings, doubts = [], [], list[str]()
    for pattern in patterns:
        paths = found = find_shards(key, [pattern])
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
        if refuse:
            doubts += (f"{key}={pattern}: {doubt}" for doubt in _doubts(key, pattern, found, paths, held_out))
        chosen += paths
    if refuse:
        if mask := find_label_mask(chosen):
            doubts.append(
                f"{key} has {mask}, which holds a mask or labels and no tokens. To learn every token, give a glob "
                "that matches the token files alone; to learn only the answers, use `twinring prepare --chat`"
            )
        for doubt in doubts:
            refuse(doubt)
    return chosen, warnings


def _doubts(
    key: str, pattern: str, found: Sequence[Path], kept: Sequence[Path], held_out: Collection[Path]
) -> Iterator[str]:
    if sign := unfinished_download(user_path(pattern), found, is_shard_name):
        yield sign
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


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
