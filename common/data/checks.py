"""Data that can be read, but is not what the user meant. A new run is refused; one that was reading it goes on."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from common.config.schema import DataConfig
from common.data.builtin import is_builtin
from common.data.discovery import is_one_file
from common.data.packing import packs_whole
from common.data.selection import find_shards
from common.data.shards import Shard, header_bytes
from common.data.sources import Source, shards_of
from common.data.stream import sampled_bytes
from common.errors import InputError
from common.files import user_path

_NAMED_AS_COPY = re.compile(r".*(\(\d+\)|(?<![a-z])(copy|backup|bak|old)[\W_\d]*)|copy of .*")
_NAMED_AS_MASK = re.compile(r"(?<![a-z])(labels?|targets|[a-z]*masks?|(position|segment|token_type)_ids)(?![a-z])")
# The bytes of 0 and 1 as an integer or a bool; as float32 or bfloat16; as float16; as float64.
_BYTES_OF_MASKS = ({0, 1}, {0, 0x80, 0x3F}, {0, 0x3C}, {0, 0xF0, 0x3F})
_HEAD_BYTES = 2048
_FEWEST_TO_JUDGE = 64  # bytes


@dataclass
class Findings:
    excused: Collection[str] = ()  # the keys whose data a run was reading already
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # those that were excused

    def refuse(self, key: str, reason: str) -> None:
        if key not in self.excused:
            raise InputError(reason)
        self.refusals.append(reason)
        self.warnings.append(f"the run keeps the data that it had, but a new one would be refused: {reason}")


def check_overlap(data: DataConfig, train: Sequence[Source], val: Sequence[Source], findings: Findings) -> None:
    """Validation on training data. Whoever names one file by itself in both keys wants that."""
    held_out = {sample: path for source in val for path, sample in _samples(source)}
    shared = [(path, held_out[sample]) for source in train for path, sample in _samples(source) if sample in held_out]
    if not shared:
        return
    in_train, in_val = ({path.resolve() for path in _named_alone(patterns)} for patterns in (data.train, data.val))
    in_both = in_train & in_val
    if unmeant := [(path, scored) for path, scored in shared if scored.resolve() not in in_both]:
        path, scored = unmeant[0]
        where = f"{path} is in both" if path == scored else f"{path} and {scored} hold the same"
        remedy = "give data.val other shards, or use data.val_fraction in its place"
        findings.refuse("data.val", f"data.val would score tokens of data.train: {where}; {remedy}")
    else:
        findings.warnings.append(f"data.train includes {shared[0][1]} of data.val, which flatters the validation loss")


def check_copies(data: DataConfig, train: Sequence[Source], findings: Findings) -> None:
    """Repeating a shard is a way to give it more weight. A browser's second download, or a backup, is not."""
    repeated = []
    for source in train:
        seen: dict[tuple[int, str], Path] = {}
        for path, sample in _samples(source):
            if sample in seen:
                repeated.append((seen[sample], path))
            seen.setdefault(sample, path)
    if not repeated:
        return
    named = _named_alone(data.train)
    stray = [
        pair for pair in repeated if any(_NAMED_AS_COPY.fullmatch(path.stem.lower()) for path in set(pair) - named)
    ]
    first, second = (stray or repeated)[0]
    text = f"{second} looks like a copy of {first}, and data.train has both"
    if stray:
        findings.refuse("data.train", f"{text}; delete one or move it away")
    elif data.val_fraction:
        danger = "data.val_fraction may hold out what is trained on"
        findings.refuse("data.train", f"{text}, so {danger}; use data.weights instead")
    elif first != second:
        findings.warnings.append(text)


def check_label_masks(key: str, paths: Sequence[Path], findings: Findings) -> None:
    """Other tools store them beside their tokens, in the same formats and with the same suffixes.

    No single sign is enough: a corpus may be called `food_labels`, and a toy task may have two tokens.
    """
    contents = {path: _zeros_and_ones(path) for path in paths if path.exists()}
    named = {path for path in contents if _NAMED_AS_MASK.search(path.name.lower())}
    token_sizes = {path.stat().st_size for path, content in contents.items() if path not in named and not content}
    for path, content in contents.items():
        by_name = path in named and (content or path.stat().st_size in token_sizes)
        if by_name or (token_sizes and _is_no_constant_token(content)):
            return findings.refuse(
                key,
                f"{key} has {path}, which holds a mask or labels and no tokens. To learn every token, give a glob "
                "that matches the token files alone; to learn only the answers, use `twinring prepare --chat`",
            )


def check_pairs(data: DataConfig, sources: Sequence[Source]) -> None:
    with_pairs = next((shard.path for shard in shards_of(sources) if shard.has_pairs), None)
    if with_pairs is None:
        return
    others = [shard.path for shard in shards_of(sources) if not shard.has_pairs]
    others += [Path(source.name) for source in sources if not source.stream.shards]  # built in
    if others:
        raise InputError(
            f"{with_pairs} holds preference pairs, but {others[0]} does not, and a run has one loss; "
            "give data.train and data.val pairs alone, or none"
        )
    unfit = {
        "data.packing=stream": (data.packing == "stream", "cut them at a window's end", "data.packing=whole"),
        "data.document_mask=false": (not data.document_mask, "let them see each other", "data.document_mask=true"),
        "data.boundaries=token": (data.boundaries == "token", "split them at each end token", "data.boundaries=auto"),
        "data.too_long=truncate": (data.too_long == "truncate", "cut their answers off", "data.too_long=drop"),
    }
    for setting, (is_set, harm, remedy) in unfit.items():
        if is_set:
            raise InputError(f"{with_pairs} holds preference pairs, and {setting} would {harm}; give --{remedy}")


def goes_by_index(data: DataConfig, shards: Sequence[Shard], eod_id: int | None, findings: Findings) -> bool:
    """Whether there is a document mask that goes by the .idx files, and not by the end token."""
    has_mask = any(shard.mask for shard in shards)
    if not data.document_mask:
        if data.boundaries == "index" and not packs_whole(data, has_mask):
            findings.refuse(
                "data.boundaries",
                "data.boundaries=index keeps no documents apart without the document mask; "
                "add --data.document_mask=true, or give --data.boundaries=auto",
            )
        return False
    unindexed = [shard.path for shard in shards if not shard.has_documents]
    if data.boundaries == "index":
        if unindexed:
            raise InputError(
                f"data.boundaries=index needs an .idx file with documents, and {unindexed[0]} has none; "
                "use data.boundaries=token"
            )
        return True
    if data.boundaries == "auto" and not unindexed and has_mask:
        return True  # the turns of a conversation may end with the document's end token too
    if eod_id is None:
        other = "" if unindexed else ", or data.boundaries=index"
        raise InputError(
            f"data.document_mask needs data.eod_id, the token that ends a document (50256 for GPT-2){other}"
        )
    if not any(shard.provenance and shard.provenance.bos_id == eod_id for shard in shards):
        return False
    cut_off = f"token {eod_id} also begins each document, and the mask cuts it off"
    if data.boundaries == "token":
        findings.warnings.append(f"{cut_off}; try data.boundaries=index")
        return False
    if unindexed:
        findings.refuse(
            "data.boundaries",
            f"{cut_off}, since {unindexed[0]} has no index to go by; make that shard with `twinring prepare` too, "
            "or accept this with --data.boundaries=token",
        )
    return not unindexed


def _named_alone(patterns: Sequence[str]) -> set[Path]:
    """The shards that no folder or glob has picked up."""
    alone = [pattern for pattern in patterns if not is_builtin(pattern) and is_one_file(user_path(pattern))]
    return set(find_shards("data", alone))


def _samples(source: Source) -> list[tuple[Path, tuple[int, str]]]:
    samples = zip(source.stream.shards, source.stream.samples, strict=True)
    return [(shard.path, (length, digest)) for shard, (length, digest) in samples if digest]


def _zeros_and_ones(path: Path) -> bytes:
    """Samples of a file that holds no other values. Of any other file, nothing."""
    try:
        with path.open("rb", buffering=0) as file:
            head = file.read(_HEAD_BYTES)
            offset = header_bytes(head)
            if not _could_be_mask(head[offset:]):
                return b""
            samples = sampled_bytes(file, offset)
    except OSError:  # told when the shard is opened
        return b""
    return samples if _could_be_mask(samples) else b""


def _could_be_mask(content: bytes) -> bool:
    found = set(content)
    return any(found <= allowed for allowed in _BYTES_OF_MASKS)


def _is_no_constant_token(samples: bytes) -> bool:
    if len(samples) < _FEWEST_TO_JUDGE:
        return False
    words = np.frombuffer(samples, np.uint64, len(samples) // 8)
    return bool((words != words[0]).any()) or set(samples) == {1}
