"""The unfinished output: a hidden folder beside the prefix, with enough of a record to carry on from."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from common.data.prepare.chunks import Place
from common.data.prepare.encoding import SPLITS, Encoded
from common.data.prepare.inputs import InputFile
from common.errors import InputError
from common.files import read_json, sync_descriptor, write_json

_PROGRESS = "progress.json"
_PARTS = [f"{split}.{part}" for split in SPLITS for part in ("bin", "lengths", "mask")]


@dataclass(frozen=True)
class WorkDone:
    """How far the work has come. Never changed in place, so an interruption cannot leave half of one."""

    place: Place = Place()  # noqa: RUF009
    bytes_read: int = 0
    sizes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_PARTS, 0))  # of the draft's files
    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, str] = field(default_factory=dict)

    def documents(self, split: str) -> int:
        return self.sizes[f"{split}.lengths"] // 4

    @property
    def has_pairs(self) -> bool:
        return bool(self.counts.get("pairs"))


@contextmanager
def claimed_folder(prefix: Path) -> Iterator[Path]:
    """Only one preparation at a time may hold it. It is removed unless it holds progress."""
    folder = prefix.with_name(f".{prefix.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        remedy = f"wait for it, or choose another --out. If none is running, delete {lock.lock_file}"
        raise InputError(f"another preparation is writing {prefix}; {remedy}") from None
    except (OSError, NotImplementedError):
        pass  # some cluster file systems have no locks
    try:
        yield folder
    finally:
        is_spent = not (folder / _PROGRESS).exists()
        lock.release()  # first, since NFS cannot remove a folder with an open file in it
        if is_spent:
            shutil.rmtree(folder, ignore_errors=True)


def digest_of(settings: str, files: Sequence[InputFile]) -> str:
    return hashlib.sha256(ascii([settings, *(file.stamp for file in files)]).encode()).hexdigest()[:32]


class Draft:
    """Records its latest progress, and that at the start of the current file, for when that file gets repaired."""

    def __init__(self, folder: Path, settings: str, files: Sequence[InputFile]) -> None:
        self.folder, self._settings, self._files = folder, settings, files
        self.had_progress = (folder / _PROGRESS).exists()
        usable = self._recorded()
        self.done = usable[0] if usable else WorkDone()
        self._file_start = next((each for each in usable if not each.place.chunk), WorkDone())
        self._record()  # first, so that no record promises bytes that are about to go
        with ExitStack() as stack:
            self._open = {name: stack.enter_context((folder / name).open("ab", buffering=0)) for name in _PARTS}
            for name, file in self._open.items():
                file.truncate(self.done.sizes[name])
            self.close = stack.pop_all().close

    def add(self, result: Encoded) -> None:
        sizes = dict(self.done.sizes)
        for name, content in result.parts.items():
            sizes[name] += len(content)
            while content:  # a write to a nearly full disk may take only a part
                content = content[self._open[name].write(content) :]
        counts = dict(Counter(self.done.counts) + result.counts)
        firsts = result.firsts | self.done.firsts
        self.done = WorkDone(result.following, result.bytes_read, sizes, counts, firsts)
        if not result.following.chunk:
            self._file_start = self.done

    def counts_in_file(self) -> Counter[str]:
        """Of the input file that is being read."""
        return Counter(self.done.counts) - Counter(self._file_start.counts)

    def save(self) -> None:
        for file in self._open.values():
            sync_descriptor(file.fileno())
        self._record()

    def forget(self) -> None:
        (self.folder / _PROGRESS).unlink(missing_ok=True)

    def _record(self) -> None:
        if not any(self.done.sizes.values()):
            self.forget()
            return
        saved = [asdict(each) | {"digest": self._digest(each.place)} for each in (self.done, self._file_start)]
        write_json(self.folder / _PROGRESS, {"marks": saved})

    def _recorded(self) -> list[WorkDone]:
        """What still holds for these files and options, the latest first."""
        with suppress(InputError, KeyError, TypeError, OSError):  # a damaged record only means starting again
            return list(filter(None, map(self._usable, read_json(self.folder / _PROGRESS)["marks"])))
        return []

    def _usable(self, saved: dict[str, Any]) -> WorkDone | None:
        sizes = WorkDone().sizes | saved["sizes"]  # a draft of format 1 has no masks
        done = WorkDone(Place(**saved["place"]), saved["bytes_read"], sizes, saved["counts"], saved["firsts"])
        intact = all((self.folder / name).stat().st_size >= sizes[name] for name in _PARTS if sizes[name])
        return done if intact and saved["digest"] == self._digest(done.place) else None

    def _digest(self, place: Place) -> str:
        """Only the files read so far matter: later ones may be repaired, added or removed."""
        return digest_of(self._settings, self._files[: place.file + (place.chunk > 0)])
