"""From what a user names (files, folders, globs) to the files of a corpus."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from common.data.discovery import expand
from common.data.downloads import unfinished_download
from common.data.provenance import MASK_SUFFIX, RECORD_SUFFIX, TOKENIZER_SUFFIX
from common.data.splits import TEST, TRAIN, VAL, base_of, split_in, stem_of
from common.errors import InputError
from common.files import natural_key, read_json, user_path

LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
TEXT_SUFFIXES = (".txt", ".text", ".md")
TABLE_SUFFIXES = (".parquet", ".pq", ".arrow")
FOREIGN_SUFFIXES = (".csv", ".tsv", ".xlsx", ".zip", ".tar", ".tgz", ".pdf", ".docx")  # they may hold data
_TEXTLESS_SUFFIXES = (
    *(".bin", ".idx", MASK_SUFFIX, ".npy", ".safetensors", ".pyc", ".lock"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp"),
)
_RECORD_SUFFIXES = (*LINES_SUFFIXES, ".json", *TABLE_SUFFIXES)
_CORPUS_SUFFIXES = (*_RECORD_SUFFIXES, *TEXT_SUFFIXES)
_PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# What a downloaded data set keeps beside its data.
_PAPERWORK = re.compile(r"readme([._-]\w\w)?|licen[cs]e|dataset_(info|infos|dict)|(md5|sha\d*|check)sums?")
# Beside records these are paperwork too. Among plain texts they may be texts.
_NOTES = re.compile(r"(readme|licen[cs]e)[._-].*|changelog|citation|notice|datasheet|manifest|metadata|stats|urls")
_SMALL_BYTES = 2**16  # a download script, a configuration and the like
_SAVED_STATE = "state.json"  # of the `datasets` library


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
            files, others = _matches(user_path(pattern))
            for path in sorted(files, key=natural_key):
                chosen.setdefault(path.resolve(), _described(path))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}; check the path") from None
        if not files:
            raise InputError(f"{pattern} matches no JSONL, JSON, Parquet, Arrow or text file; check the path")
        passed_over += sorted(others, key=natural_key)
    return list(chosen.values()), [path for path in passed_over if path.resolve() not in chosen]


def content_suffix(path: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`, and for `a.jsonl.txt`, as Notepad and browsers save it."""
    path = _unpacked_name(path)
    inner = path.with_suffix("").suffix.lower()
    return inner if path.suffix.lower() == ".txt" and inner in _RECORD_SUFFIXES else path.suffix.lower()


def _unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _PACKED_SUFFIXES else path


def _matches(path: Path) -> tuple[list[Path], list[Path]]:
    if path.exists() and not path.is_dir():
        _require_finished(path, {path})
        return [path], []
    roots = [path] if path.is_dir() else expand(path)
    found = {file for root in roots for file in (_files_under(root) if root.is_dir() else [root])}
    found = {file for file in found if not _is_our_output(file)}
    corpus = {file for file in found if _is_corpus(file)}
    unknown = found - corpus
    for unwanted in (_beside_saved_data, _notes_beside_records, _packed_copies, _held_out):
        corpus = (corpus - unwanted(corpus)) or corpus
    if not corpus and not any(root.is_dir() for root in roots):  # a glob may name a suffix of its own
        corpus = found
    _require_finished(path, corpus | unknown)
    if corpus:
        _require_no_other_data(path, corpus, unknown - corpus)
    return list(corpus), list(found - corpus)


def _require_finished(pattern: Path, files: set[Path]) -> None:
    if sign := unfinished_download(pattern, files, lambda name: _is_corpus(Path(name))):
        raise InputError(sign)


def _require_no_other_data(pattern: Path, corpus: set[Path], unknown: set[Path]) -> None:
    """A file of an unknown kind is data if its suffix says so, or if such files outweigh those that are read."""
    stems = {(file.parent, stem_of(file)) for file in corpus}  # an archive or a table that was converted in place
    others = [
        file
        for file in unknown
        if file.is_file()
        and file.suffix.lower() not in _TEXTLESS_SUFFIXES
        and (file.parent, stem_of(file)) not in stems
        if not (_PAPERWORK.fullmatch(file.stem.lower()) or _NOTES.fullmatch(stem_of(file)))
    ]
    data = [file for file in others if content_suffix(file) in FOREIGN_SUFFIXES]
    if not data and others and _size(others) > max(_size(corpus), _SMALL_BYTES):
        data = [max(others, key=lambda file: file.stat().st_size)]
    if data:
        folder = pattern if pattern.is_dir() else pattern.parent
        raise InputError(
            f"{min(data)} would be left out, as its kind is not read from a folder; convert it to JSONL or plain text, "
            f"or name the files that you want, as in '{folder}/**/*{min(corpus).suffix}'"
        )


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _beside_saved_data(files: set[Path]) -> set[Path]:
    """`save_to_disk` lists its files. The others in its folder are caches of `map` and `shuffle`."""
    unwanted = {file for file in files if re.fullmatch(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow", file.name)}
    for folder in {file.parent for file in files if file.suffix == ".arrow"}:
        if folder / _SAVED_STATE not in files:
            continue
        entries = read_json(folder / _SAVED_STATE).get("_data_files")
        if not isinstance(entries, list):
            continue
        listed = {folder / str(entry.get("filename")) for entry in entries if isinstance(entry, dict)}
        if missing := sorted(file for file in listed if not file.exists()):
            raise InputError(
                f"{folder / _SAVED_STATE} lists {missing[0].name}, which is missing; copy the folder again"
            )
        unwanted = (unwanted | {file for file in files if file.parent == folder}) - listed
    return unwanted


def _notes_beside_records(files: set[Path]) -> set[Path]:
    notes = {file for file in files if _NOTES.fullmatch(stem_of(file)) and file.suffix in (".json", *TEXT_SUFFIXES)}
    return notes if any(content_suffix(file) in _RECORD_SUFFIXES for file in files - notes) else set()


def _packed_copies(files: set[Path]) -> set[Path]:
    """`a.jsonl.gz` beside `a.jsonl`."""
    return {file for file in files if _unpacked_name(file) != file and _unpacked_name(file) in files}


def _held_out(files: set[Path]) -> set[Path]:
    """Validation and test splits, where their training split is there too: `train` beside `test`, or `web_val`."""
    if len(files) < 2:
        return set()
    root = os.path.commonpath([file.absolute().parent for file in files])
    splits = {file: split_in([*file.absolute().relative_to(root).parent.parts, stem_of(file)]) for file in files}
    held_out = {file for file, split in splits.items() if split in (VAL, TEST)}
    if TRAIN in splits.values():
        return held_out
    stems = {(file.parent, stem_of(file)) for file in files - held_out}
    return {file for file in held_out if (file.parent, base_of(stem_of(file))) in stems}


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
    return content_suffix(path) in _CORPUS_SUFFIXES and not _PAPERWORK.fullmatch(path.stem.lower())


def _is_our_output(path: Path) -> bool:
    return path.name.endswith(RECORD_SUFFIX) or path.parent.name.endswith(TOKENIZER_SUFFIX)


def _described(path: Path) -> InputFile:
    status = path.stat()
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice; save it to a file first")
    if not os.access(path, os.R_OK):
        raise InputError(f"cannot read {path}; check its permissions")
    return InputFile(path, status.st_size, f"{path.resolve()} {status.st_size} {status.st_mtime_ns}")
