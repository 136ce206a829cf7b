"""The finished files, and how they take their names."""

import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from common.data import megatron
from common.data.pairs import MASK_TRAILER
from common.data.prepare.draft import Draft
from common.data.prepare.encoding import SPLITS
from common.data.provenance import MASK_SUFFIX, RECORD_SUFFIX, TOKENIZER_SUFFIX, Provenance, read_provenance
from common.data.shards import open_shard
from common.data.tokenizer import GENERIC_CONFIG
from common.errors import InputError
from common.files import read_json, sync, write_json

TOKENIZER_DRAFT = "tokenizer"
_SUFFIXES = (".idx", MASK_SUFFIX, RECORD_SUFFIX, ".bin")  # the .bin takes its name last: where it exists, all is there


def split_prefix(prefix: Path, split: str) -> Path:
    return prefix if split == "train" else Path(f"{prefix}_{split}")


def replaceable(prefix: Path, with_val: bool, overwrite: bool) -> list[Path]:
    """What the new output would replace. Refuses unless that was asked for, and a preparation made all of it."""
    ours: dict[Path, bool] = {}
    for split in SPLITS if with_val or _has_own_val(prefix) else SPLITS[:1]:
        stem = split_prefix(prefix, split)
        for path in (Path(f"{stem}{suffix}") for suffix in reversed(_SUFFIXES)):
            ours[path] = path.is_file() and Path(f"{stem}{RECORD_SUFFIX}").is_file()  # a shard is known by its record
    copy = Path(f"{prefix}{TOKENIZER_SUFFIX}")
    ours[copy] = _is_saved_tokenizer(copy)
    existing = [path for path in ours if os.path.lexists(path)]
    if foreign := [path for path in existing if not ours[path]]:
        raise InputError(f"{foreign[0]} exists, and prepare did not make it as it is; move it, or choose another --out")
    if existing and not overwrite:
        raise InputError(f"{existing[0]} exists; choose another --out, or give --overwrite to replace it")
    return existing


def was_made_by(prefix: Path, job: str, draft: Path) -> bool:
    """The job's digest covers the tokens. The tokenizer in `draft` must also have the chat template of the copy."""

    def template(folder: Path) -> object:
        return read_json(folder / "tokenizer_config.json").get("chat_template")

    try:
        provenance = open_shard(Path(f"{prefix}.bin"), None).provenance
        if template(draft / TOKENIZER_DRAFT) != template(Path(f"{prefix}{TOKENIZER_SUFFIX}")):
            return False
    except InputError:
        return False
    return provenance is not None and provenance.job == job


def _is_saved_tokenizer(folder: Path) -> bool:
    """Whether the folder holds what `Tokenizer.save` writes, and nothing else."""
    if folder.is_symlink() or not folder.is_dir():
        return False
    names = {path.name for path in folder.iterdir()}
    try:
        first_settings = list(read_json(folder / "tokenizer_config.json").items())[: len(GENERIC_CONFIG)]
    except InputError:
        return not names
    return names <= {"tokenizer.json", "tokenizer_config.json"} and first_settings == list(GENERIC_CONFIG.items())


def _has_own_val(prefix: Path) -> bool:
    """Whether PREFIX_val was split off from PREFIX, and not prepared by itself."""
    try:
        provenance = read_provenance(Path(f"{split_prefix(prefix, 'val')}.bin"))
    except InputError:
        return False
    return provenance is not None and provenance.tokenizer_copy == prefix.name + TOKENIZER_SUFFIX


def publish(draft: Draft, prefix: Path, provenance: Provenance, replaced: list[Path]) -> None:
    """Everything slow or fallible happens in the draft; only renames are left at the end."""
    copy = Path(f"{prefix}{TOKENIZER_SUFFIX}")
    dtype = megatron.dtype_for(provenance.vocab_size)
    moves = [(draft.folder / TOKENIZER_DRAFT, copy)]
    for split in filter(draft.done.documents, reversed(SPLITS)):
        stem = draft.folder / split
        megatron.write_index(stem.with_suffix(".idx"), stem.with_suffix(".lengths"), dtype)
        sync(stem.with_suffix(".idx"))
        if provenance.has_pairs:
            with stem.with_suffix(MASK_SUFFIX).open("ab") as mask:  # a draft that carries on cuts this off again
                mask.write(MASK_TRAILER)
            sync(stem.with_suffix(MASK_SUFFIX))
        sizes = {
            "documents": draft.done.documents(split),
            "tokens": draft.done.sizes[f"{split}.bin"] // dtype.itemsize,
        }
        rows = max(provenance.rows_needed or provenance.vocab_size, _rows_used(stem.with_suffix(".bin"), provenance))
        record = replace(provenance, tokenizer_copy=copy.name, rows_needed=rows)
        write_json(stem.with_suffix(RECORD_SUFFIX), asdict(record) | sizes)
        suffixes = [suffix for suffix in _SUFFIXES if provenance.has_mask or suffix != MASK_SUFFIX]
        moves += [(stem.with_suffix(suffix), Path(f"{split_prefix(prefix, split)}{suffix}")) for suffix in suffixes]
    old = draft.folder / "replaced"
    shutil.rmtree(old, ignore_errors=True)
    old.mkdir()
    _rename_all([(path, old / path.name) for path in replaced] + moves)
    draft.forget()
    sync(prefix.parent)


def _rows_used(tokens: Path, provenance: Provenance) -> int:
    """Stops early where the tokenizer's last id is in use, as an end token often is."""
    dtype, rows = megatron.dtype_for(provenance.vocab_size), 0
    with tokens.open("rb") as file:
        while rows < provenance.vocab_size and (block := file.read(2**22)):
            rows = max(rows, int(np.frombuffer(block, dtype).max()) + 1)
    return rows


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """All of them, or none."""
    renamed = []
    try:
        for source, target in moves:
            renamed.append((source.rename(target), source))
    except BaseException:
        for target, source in reversed(renamed):
            target.rename(source)
        raise
