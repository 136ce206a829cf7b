"""Shards with the same tokens, under whatever names: in both splits, or twice in one source."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from common.data.stream import ShardStream

_NAMED_AS_COPY = re.compile(r".*(\(\d+\)|(?<![a-z])(copy|backup|bak|old)[\W_\d]*)|copy of .*")


def shared_shards(train: Sequence[ShardStream], val: Sequence[ShardStream]) -> Iterator[tuple[Path, Path]]:
    """Each as a shard of the training data, and its like in the validation data."""
    held_out = {sample: path for stream in val for path, sample in _samples(stream)}
    for stream in train:
        yield from ((path, held_out[sample]) for path, sample in _samples(stream) if sample in held_out)


def repeated_shards(stream: ShardStream) -> Iterator[tuple[Path, Path]]:
    """Each as the first shard with those tokens, and a later one."""
    seen: dict[tuple[int, str], Path] = {}
    for path, sample in _samples(stream):
        if sample in seen:
            yield seen[sample], path
        seen.setdefault(sample, path)


def is_stray_copy(pair: Sequence[Path], named: Collection[Path]) -> bool:
    """Whether one is a browser's second download or a backup, which a folder or a glob has picked up."""
    return any(path not in named and _NAMED_AS_COPY.fullmatch(path.stem.lower()) for path in pair)


def _samples(stream: ShardStream) -> list[tuple[Path, tuple[int, str]]]:
    return [(shard.path, sample) for shard, sample in zip(stream.shards, stream.samples, strict=True) if sample[1]]
