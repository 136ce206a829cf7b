"""Telling the shard formats apart by their content, and checking their headers against their sizes."""

import os
import struct
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.data import megatron
from common.data.pairs import MASK_TRAILER
from common.data.provenance import MASK_SUFFIX, Provenance, read_provenance
from common.errors import InputError
from common.files import reading
from common.wording import count_of

_HEAD_BYTES = 8192
_LLMC_HEADER_BYTES = 1024
_LLMC_LAYOUTS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic: version, token type
_LLMC_OTHERS = (20240326, 20240327, 20240328, 20240522, 20240803)  # magics of its other files
_BARE_TYPES = {"uint16": "<u2", "uint32": "<u4", "int64": "<i8"}
_OTHER_FORMATS = {
    b"PAR1": "Parquet",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x1f\x8b\x08\x00": "gzip",
    b"\x1f\x8b\x08\x08": "gzip",
    b"PK\x03\x04": "zip",
}
_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".txt", ".md", ".csv")
_FEWEST_TO_JUDGE = 64  # bytes; a shorter file may look like anything


@dataclass(frozen=True)
class Shard:
    path: Path
    format: str
    dtype: np.dtype
    offset: int  # bytes before the first token
    length: int
    index: megatron.Index | None = None
    provenance: Provenance | None = None
    mask: Path | None = None
    has_pairs: bool = False

    @property
    def has_documents(self) -> bool:
        """Whether an index says where they end."""
        return bool(self.index and self.index.documents)


def open_shard(path: Path, vocab_size: int | None, bin_dtype: str = "auto") -> Shard:
    """Reads a few kilobytes, whatever the size. With no vocabulary, a bare file's width is judged by its content."""
    try:
        with reading(path), path.open("rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(_HEAD_BYTES)
            if head.startswith(np.lib.format.MAGIC_PREFIX) or (path.suffix.lower() == ".npy" and size < 8):
                return _open_npy(path, file, size)
            if int.from_bytes(head[:4], "little") in _LLMC_LAYOUTS:
                return _open_llmc(path, head, size)
            provenance = read_provenance(path)
            if index_path := sibling(path, ".idx"):
                index = megatron.read_index(index_path, size)
                mask, has_pairs = _mask_of(path, index.tokens, provenance)
                return Shard(path, "Megatron", index.dtype, 0, index.tokens, index, provenance, mask, has_pairs)
            if provenance:
                raise ValueError(f"its index {path.with_suffix('.idx').name} is missing")
            return _open_bare(path, head, size, vocab_size, bin_dtype)
    except ValueError as error:
        raise InputError(f"{path} is not a usable token shard: {error}; copy or prepare it again") from None


def header_bytes(head: bytes) -> int:
    """Of a file that begins with these bytes, whatever follows its header."""
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return head.find(b"\n") + 1
    return _LLMC_HEADER_BYTES if int.from_bytes(head[:4], "little") in _LLMC_LAYOUTS else 0


def sibling(path: Path, suffix: str) -> Path | None:
    return next((file for file in map(path.with_suffix, (suffix, suffix.upper())) if file.is_file()), None)


def _mask_of(path: Path, tokens: int, provenance: Provenance | None) -> tuple[Path | None, bool]:
    """The mask, and whether it is one of pairs. Without it, a run would learn the questions too."""
    mask = sibling(path, MASK_SUFFIX)
    if not (provenance.has_mask if provenance else mask):
        return None, False
    if mask:
        with mask.open("rb") as file:
            has_pairs = os.pread(file.fileno(), len(MASK_TRAILER) + 1, tokens) == MASK_TRAILER
        is_whole = has_pairs or mask.stat().st_size == tokens
        if is_whole and (not provenance or bool(provenance.has_pairs) == has_pairs):
            return mask, has_pairs
    raise ValueError(f"{path.with_suffix(MASK_SUFFIX).name}, which says what counts in it, is missing or cut")


def _open_npy(path: Path, file: BinaryIO, size: int) -> Shard:
    file.seek(0)
    old = np.lib.format.read_magic(file) == (1, 0)
    try:
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise ValueError("its NumPy header is cut or damaged") from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise InputError(
            f"{path} holds {dtype.name} of shape {shape}, not one row of integers; "
            "save tokens.reshape(-1) with an integer type"
        )
    return _of_stated_size(Shard(path, "NumPy", dtype, file.tell(), shape[0]), size)


def _open_llmc(path: Path, head: bytes, size: int) -> Shard:
    if size < _LLMC_HEADER_BYTES:
        raise ValueError("its llm.c header is cut short")
    magic, version, count = struct.unpack_from("<iiI", head)
    known_version, dtype = _LLMC_LAYOUTS[magic]
    if version != known_version:
        raise ValueError(f"its llm.c header has version {version}, not {known_version}")
    return _of_stated_size(Shard(path, "llm.c", np.dtype(dtype), _LLMC_HEADER_BYTES, count), size)


def _of_stated_size(shard: Shard, size: int) -> Shard:
    expected = shard.offset + shard.length * shard.dtype.itemsize
    if size != expected:
        raise ValueError(
            f"it has {count_of(size, 'byte', ',')} where its header promises "
            f"{count_of(shard.length, 'token', ',')} in {expected:,}"
        )
    return shard


def _open_bare(path: Path, head: bytes, size: int, vocab_size: int | None, bin_dtype: str) -> Shard:
    _refuse_other_formats(path, head)
    apparent = _apparent_type(head)
    if bin_dtype != "auto":
        name, reason = bin_dtype, f"data.bin_dtype={bin_dtype}"
    elif vocab_size is None:
        name, reason = apparent or "uint16", "its content"
    else:
        name, reason = "uint16" if vocab_size <= 2**16 else "uint32", f"a vocabulary of {vocab_size}"
    if apparent not in (None, name):
        raise InputError(
            f"{path} has no header, and {reason} implies {name} tokens, but its width looks like {apparent}; "
            f"if that is right, give --data.bin_dtype={apparent}"
        )
    dtype = np.dtype(_BARE_TYPES[name])
    length, spare = divmod(size, dtype.itemsize)
    if spare:
        has = count_of(size, "byte", ",")
        raise ValueError(f"it has {has}, which is not a whole number of {name} tokens (see data.bin_dtype)")
    return Shard(path, "bare", dtype, 0, length)


def _apparent_type(head: bytes) -> str | None:
    """The widest type under which the values stay as small as token ids are; None if the bytes do not tell."""
    if len(head) < _FEWEST_TO_JUDGE:
        return None
    quarters = np.frombuffer(head, "<u2", len(head) // 8 * 4).reshape(-1, 4)
    low, high = quarters[:, ::2], quarters[:, 1::2]
    if len(np.unique(low)) < 3:
        return None
    if not quarters[:, 2:].any():
        return "int64"
    # The high half of a wide token is mostly zero, and below 16 even in the largest vocabulary.
    mostly_zero = (high == 0).mean() > 0.9 and (low == 0).mean() < 0.5
    if not (mostly_zero or (high.max() < 16 and low.max() >= 256 and (low >= 16).mean() > 0.5)):
        return "uint16" if high.any() else None
    return "uint32"


def _refuse_other_formats(path: Path, head: bytes) -> None:
    kind = _OTHER_FORMATS.get(head[:4])
    if head.startswith(megatron.MAGIC):
        raise InputError(f"{path} is a Megatron index, not its tokens; give the .bin that belongs to it")
    if int.from_bytes(head[:4], "little") in _LLMC_OTHERS:
        raise InputError(f"{path} is llm.c's model, tokenizer or benchmark, not a token shard; give only the shards")
    if kind is None and (path.suffix.lower() in _TEXT_SUFFIXES or _reads_as_text(head)):
        kind = "text"
    if kind:
        raise InputError(
            f"{path} is a {kind} file, not a token shard; unpack it if it holds shards, "
            "or tokenize it with `twinring prepare FILE --out PREFIX --tokenizer NAME`"
        )


def _reads_as_text(head: bytes) -> bool:
    """Byte tokens stored as uint16 are also valid UTF-16, so only UTF-8 counts."""
    if len(head) < _FEWEST_TO_JUDGE or len(set(head)) < 16:
        return False
    text = head.decode("utf-8-sig", errors="replace")[:-1]  # the last character may be cut
    return "\ufffd" not in text and "".join(text.split()).isprintable()
