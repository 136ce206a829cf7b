"""Sizes and checksums of a checkpoint's files. Each process handles the files that its own rank wrote."""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common.checkpoints.manifest import MOMENTS_PART, Damaged, Manifest
from common.errors import InputError
from common.files import sync

_THREADS = 4


def share_of(names: Iterable[str], rank: int, world: int) -> list[str]:
    def writer(name: str) -> int:
        match = re.search(r"/__(\d+)_\d+\.distcp$|/ocdbt\.process_(\d+)/", name)
        return int(match[1] or match[2]) if match else 0

    return [name for name in names if writer(name) % world == rank]


def seal_files(folder: Path, rank: int = 0, world: int = 1) -> dict[str, dict[str, Any]]:
    """Flush this rank's files to the disk, and describe them for the manifest."""

    def seal(name: str) -> dict[str, Any]:
        sync(folder / name)
        sync((folder / name).parent)
        return {"bytes": (folder / name).stat().st_size, "sha256": _sha256(folder / name)}

    present = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    names = share_of(present, rank, world)
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(seal, names), strict=True))


def verify_files(folder: Path, manifest: Manifest, rank: int = 0, world: int = 1, moments: bool = True) -> None:
    def verify(name: str) -> None:
        path, expected = folder / name, manifest.files[name]
        try:
            if (size := path.stat().st_size) != expected["bytes"]:
                raise Damaged(f"{path} is cut or altered: it has {size:,} bytes, not {expected['bytes']:,}")
            if _sha256(path) != expected["sha256"]:
                raise Damaged(f"{path} is altered: its checksum does not match")
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check its permissions and its disk") from None

    needed = [name for name in manifest.files if moments or not name.startswith(f"{MOMENTS_PART}/")]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(verify, share_of(needed, rank, world)))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
