"""Which files a corpus consists of."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.data.discovery import TEST, TRAIN, VAL, Rule, base_of, expand, find_files, narrowed, split_of
from common.data.downloads import unfinished_downloads
from common.data.provenance import MASK_SUFFIX, RECORD_SUFFIX, TOKENIZER_SUFFIX
from common.errors import InputError
from common.files import read_json, reading, user_path

# Suffixes.
JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
PLAIN_TEXT = (".txt", ".text", ".md")
TABLES = (".parquet", ".pq", ".arrow")
FOREIGN = (".csv", ".tsv", ".xlsx", ".zip", ".tar", ".tgz", ".pdf", ".docx")  # not read, but they may hold data
_RECORDS = (*JSON_LINES, ".json", *TABLES)
_PACKED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_TEXTLESS = (".bin", ".idx", MASK_SUFFIX, ".npy", ".safetensors", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")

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
        with reading(pattern):
            files, others = _matches(user_path(pattern))
            for path in files:
                chosen.setdefault(path.resolve(), _described(path))
        if not files:
            raise InputError(f"{pattern} matches no JSONL, JSON, Parquet, Arrow or text file; check the path")
        passed_over += others
    return list(chosen.values()), [path for path in passed_over if path.resolve() not in chosen]


def content_suffix(path: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`, and for `a.jsonl.txt`, as Notepad and browsers save it."""
    path = _unpacked_name(path)
    inner = path.with_suffix("").suffix.lower()
    return inner if path.suffix.lower() == ".txt" and inner in _RECORDS else path.suffix.lower()


def _unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _PACKED else path


def _stem(path: Path) -> str:
    """`c4-train.00001` for `c4-train.00001.json.gz`."""
    while path.suffix.lower() in (*_RECORDS, *PLAIN_TEXT, *_PACKED):
        path = path.with_suffix("")
    return path.name.lower()


def _is_corpus(name: str) -> bool:
    return content_suffix(Path(name)) in (*_RECORDS, *PLAIN_TEXT) and not _PAPERWORK.fullmatch(Path(name).stem.lower())


def _matches(pattern: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, and the others."""
    found = find_files(pattern, recursive=True)
    if found != [pattern]:
        found = [file for file in found if not _is_our_output(file)]
    rules: dict[str, Rule] = {
        "note": _notes_beside_records,
        "cache": _beside_saved_data,
        "copy": _packed_copies,
        "split": _held_out,
    }
    corpus, _ = narrowed([file for file in found if _is_corpus(file.name)], rules)
    unknown = [file for file in found if not _is_corpus(file.name)]
    if not corpus and not pattern.is_dir() and not any(match.is_dir() for match in expand(pattern)):
        corpus, unknown = unknown, []  # a file or a glob may have a suffix of its own
    if sign := next(unfinished_downloads(pattern, corpus + unknown, _is_corpus), None):
        raise InputError(sign)
    if corpus and (other := _other_data(corpus, unknown)):
        folder = pattern if pattern.is_dir() else pattern.parent
        raise InputError(
            f"{other} would be left out, as its kind is not read from a folder; convert it to JSONL or plain text, "
            f"or name the files that you want, as in '{folder}/**/*{corpus[0].suffix}'"
        )
    chosen = set(corpus)
    return corpus, [file for file in found if file not in chosen]


def _other_data(corpus: list[Path], unknown: list[Path]) -> Path | None:
    """A file of an unknown kind is data if its suffix says so, or if such files outweigh those that are read."""
    stems = {(file.parent, _stem(file)) for file in corpus}  # a table or an archive that was converted in place
    sizes = {
        file: file.stat().st_size
        for file in unknown
        if file.is_file() and file.suffix.lower() not in _TEXTLESS and (file.parent, _stem(file)) not in stems
        if not (_PAPERWORK.fullmatch(file.stem.lower()) or _NOTES.fullmatch(_stem(file)))
    }
    if foreign := [file for file in sizes if content_suffix(file) in FOREIGN]:
        return foreign[0]
    if sum(sizes.values()) > max(sum(file.stat().st_size for file in corpus), _SMALL_BYTES):
        return max(sizes, key=sizes.__getitem__)
    return None


def _beside_saved_data(files: Sequence[Path]) -> set[Path]:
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


def _notes_beside_records(files: Sequence[Path]) -> set[Path]:
    notes = {file for file in files if _NOTES.fullmatch(_stem(file)) and file.suffix in (".json", *PLAIN_TEXT)}
    return notes if any(content_suffix(file) in _RECORDS for file in files if file not in notes) else set()


def _packed_copies(files: Sequence[Path]) -> set[Path]:
    """`a.jsonl.gz` beside `a.jsonl`."""
    present = set(files)
    return {file for file in files if _unpacked_name(file) != file and _unpacked_name(file) in present}


def _held_out(files: Sequence[Path]) -> set[Path]:
    """Validation and test splits, where their training split is there too: `train` beside `test`, or `web_val`."""
    root = os.path.commonpath([file.absolute().parent for file in files])

    def split(file: Path) -> str | None:
        innermost_first = [_stem(file), *reversed(file.absolute().relative_to(root).parent.parts)]
        return next(filter(None, map(split_of, innermost_first)), None)

    held_out = {file for file in files if split(file) in (VAL, TEST)}
    if any(split(file) == TRAIN for file in files):
        return held_out
    stems = {(file.parent, _stem(file)) for file in files if file not in held_out}
    return {file for file in held_out if (file.parent, base_of(_stem(file))) in stems}


def _is_our_output(path: Path) -> bool:
    return path.name.endswith(RECORD_SUFFIX) or path.parent.name.endswith(TOKENIZER_SUFFIX)


def _described(path: Path) -> InputFile:
    status = path.stat()
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice; save it to a file first")
    if not os.access(path, os.R_OK):
        raise InputError(f"cannot read {path}; check its permissions")
    return InputFile(path, status.st_size, f"{path.resolve()} {status.st_size} {status.st_mtime_ns}")
