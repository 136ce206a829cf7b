"""From what a user names (files, folders, globs) to the files of a corpus."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.data.discovery import expand
from common.data.origin import RECORD_SUFFIX, TOKENIZER_SUFFIX
from common.errors import InputError
from common.files import natural_key

LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
TEXT_SUFFIXES = (".txt", ".text", ".md")
_CORPUS_SUFFIXES = (*LINES_SUFFIXES, ".json", ".parquet", ".pq", *TEXT_SUFFIXES)
_PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# What a downloaded data set keeps beside its data.
_PAPERWORK = ("readme", "license", "dataset_info", "dataset_infos", "dataset_dict")


@dataclass(frozen=True)
class InputFile:
    path: Path
    size: int
    stamp: str  # changes when the file does


def find_inputs(patterns: Sequence[str]) -> tuple[list[InputFile], list[Path]]:
    """The files to read, each once and in natural name order within a pattern, and the files passed over."""
    chosen: dict[Path, InputFile] = {}
    passed_over: list[Path] = []
    for pattern in patterns:
        try:
            files, others = _matches(Path(pattern).expanduser())
            for path in sorted(files, key=natural_key):
                chosen.setdefault(path.resolve(), _described(path))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}; check the path") from None
        if not files:
            raise InputError(f"{pattern} matches no JSONL, JSON, Parquet or text file; check the path")
        passed_over += sorted(others, key=natural_key)
    return list(chosen.values()), [path for path in passed_over if path.resolve() not in chosen]


def content_suffix(path: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _PACKED_SUFFIXES else path).suffix.lower()


def _matches(path: Path) -> tuple[list[Path], list[Path]]:
    if path.exists() and not path.is_dir():
        return [path], []
    roots = [path] if path.is_dir() else expand(path)
    found = {file for root in roots for file in (_files_under(root) if root.is_dir() else [root])}
    found = {file for file in found if not _is_our_output(file)}
    corpus = {file for file in found if _is_corpus(file)}
    if not corpus and not any(root.is_dir() for root in roots):  # a glob may name a suffix of its own
        corpus = found
    return list(corpus), list(found - corpus)


def _files_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    files, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name for name in folders if not name.startswith(".") and Path(parent, name).resolve() not in visited
        ]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files


def _is_corpus(path: Path) -> bool:
    return content_suffix(path) in _CORPUS_SUFFIXES and path.stem.lower() not in _PAPERWORK


def _is_our_output(path: Path) -> bool:
    return path.name.endswith(RECORD_SUFFIX) or path.parent.name.endswith(TOKENIZER_SUFFIX)


def _described(path: Path) -> InputFile:
    status = path.stat()
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice; save it to a file first")
    if not os.access(path, os.R_OK):
        raise InputError(f"cannot read {path}; check its permissions")
    return InputFile(path, status.st_size, f"{path.resolve()} {status.st_size} {status.st_mtime_ns}")
