"""Signs that a download or a copy has not finished. Training on what has arrived would learn from part of the data."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from common.data.discovery import expand, is_one_file
from common.wording import count_of

# Names that only a download gives. Each pattern's `name` is the file that is to come.
_DOWNLOADING = re.compile(
    r"(?P<name>.+?)(\.[0-9a-f]{8,})?(\.(part|partial|filepart|incomplete|download|crdownload|opdownload|aria2|!qb)"
    r"|_?\.gstmp|\.lftp-pget-status)",
    re.IGNORECASE,
)
# Other files have such names too, so these count only where `name` is a data file that is not there.
_TEMPORARY = (
    re.compile(r"\.?(?P<name>.+)\.te?mp"),
    re.compile(r"\.(?P<name>.+)\.[A-Za-z0-9]{6}"),  # rsync
    re.compile(r"(?P<name>.+)\.(?!\d{8})[0-9A-Fa-f]{8}"),  # aws s3; eight digits are a date
    re.compile(r"\.azDownload-[0-9a-f-]{36}-(?P<name>.+)"),
)
_PREPARING = re.compile(r"\.(?P<prefix>.+)\.partial")
_RSYNC_FOLDERS = (".rsync-partial", ".~tmp~")
_HUB_FOLDERS = (".cache/huggingface/download", ".huggingface/download")
_POINTERS = (b"version https://git-lfs", b"/annex/objects/")
_LONGEST_POINTER = 1024  # bytes
_NUMBERED = re.compile(r"(?P<series>.*?)(?P<number>\d{1,6})(?P<rest>[-_]of[-_](?P<count>\d{1,6})(?!\d).*)")

Names = Callable[[str], bool]


def unfinished_downloads(pattern: Path, files: Collection[Path], is_data: Names) -> Iterator[str]:
    """Each sign, with its remedy.

    `files` are what the user's file, folder or glob has found. `is_data` tells the names that a folder is searched for.
    """
    for file in sorted(files):
        if (is_data(file.name) or not pattern.is_dir()) and _is_pointer(file):
            yield f"{file} is a pointer of Git LFS or git-annex, not the data; fetch that, as with `git lfs pull`"
        if (control := Path(f"{file}.aria2")).exists():  # the file has its full size from the start
            yield _unfinished(control)
    if is_one_file(pattern):
        return
    folders = {file.parent for file in files}
    is_glob = not pattern.is_dir() and any(fnmatchcase(file.name, pattern.name) for file in files)
    if pattern.is_dir():
        folders = {folder for folder in folders if folder.is_relative_to(pattern)}  # none, if it was a prefix too
    if is_glob and pattern.parent.name:
        folders |= {folder for folder in expand(pattern.parent) if folder.is_dir()}  # nothing may have arrived in one

    def is_asked(name: str) -> bool:
        return not is_glob or fnmatchcase(name, pattern.name)

    for folder in sorted(folders):
        names = {path.name for path in folder.iterdir()}
        yield from (_unfinished(folder / name) for name in _leftovers(folder, names, is_asked, is_data))
        yield from map(_unfinished, _hub_leftovers(folder.absolute()))
        yield from _gaps(folder, names, {file.name for file in files if file.parent == folder}, is_asked, is_data)


def _unfinished(leftover: Path) -> str:
    return (
        f"{leftover} is left from a download, a copy or a preparation that has not finished; "
        "let that finish or repeat it. If the data is all there, delete this leftover"
    )


def _is_pointer(file: Path) -> bool:
    return file.is_file() and file.stat().st_size < _LONGEST_POINTER and file.read_bytes().startswith(_POINTERS)


def _leftovers(folder: Path, names: set[str], is_asked: Names, is_data: Names) -> Iterator[str]:
    def is_awaited(name: str) -> bool:
        return is_asked(name) and is_data(name) and name not in names

    for name in sorted(names):
        if name in _RSYNC_FOLDERS and (folder / name).is_dir():
            is_left = any((folder / name).iterdir())
        elif (match := _PREPARING.fullmatch(name)) and (folder / name).is_dir():
            is_left = is_awaited(f"{match['prefix']}.bin")
        elif match := _DOWNLOADING.fullmatch(name):
            is_nameless = not Path(match["name"]).suffix  # as in "Unconfirmed 123.crdownload"
            is_left = is_nameless or is_asked(match["name"])
        else:
            is_left = any((match := form.fullmatch(name)) and is_awaited(match["name"]) for form in _TEMPORARY)
        if is_left:
            yield name


def _hub_leftovers(folder: Path) -> Iterator[Path]:
    """The Hub's client keeps them apart from the data: under the download's top folder, or among its cache's blobs."""
    for top in (folder, *folder.parents):
        for hidden in _HUB_FOLDERS:
            yield from (top / hidden / folder.relative_to(top)).rglob("*.incomplete")
        if top.name == "snapshots":
            yield from top.with_name("blobs").glob("*.incomplete")


def _gaps(folder: Path, names: set[str], found: set[str], is_asked: Names, is_data: Names) -> Iterator[str]:
    """In files that are numbered like train-00003-of-00008, from 0 or from 1."""
    by_series = defaultdict(list)
    for name in sorted(names):
        if (name in found or is_data(name)) and (match := _NUMBERED.fullmatch(name)):
            by_series[match["series"], int(match["count"])].append(match)
    for (series, count), members in by_series.items():
        first = next((member for member in members if member.string in found), None)
        if first is None or (len(members) == 1 and len(first["number"]) != len(first["count"])):
            continue  # the second is a name such as top-10-of-2019
        present = {int(member["number"]) for member in members}
        if len(present) >= count:
            continue
        width = min(len(member["number"]) for member in members)
        numbers = [*range(1, count), *([] if present & {0, count} else [0, count])]
        missing = (f"{series}{number:0{width}}{first['rest']}" for number in numbers if number not in present)
        if lacking := next(filter(is_asked, missing), None):
            yield (
                f"{folder} has {len(present):,} of {count_of(count, 'numbered file', ',')}, and lacks {lacking}; "
                "download the rest. To use only a part, list its files, or give a glob that matches no missing one"
            )
