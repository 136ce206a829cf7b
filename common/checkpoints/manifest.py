"""manifest.json: all that a checkpoint says about itself and its files. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from common.checkpoints.migrations import FORMAT_VERSION, migrate
from common.checkpoints.state import RunState
from common.config.build import assemble
from common.config.keys import Settings, parse_settings
from common.config.schema import Config
from common.errors import InputError
from common.files import read_json, sync, write_json
from common.plugins import Plugin
from common.wording import count_of

MANIFEST = "manifest.json"
WEIGHTS, MOMENTS_PART, SOURCE, TOKENIZER = "weights", "moments", "source", "tokenizer"  # a checkpoint's folders
CARRIED = f"{SOURCE}/carried.safetensors"
_THREADS = 4


def stage_folder(part: Path, stage: int | str) -> Path:
    """JAX's pipeline stages each write a folder of their own."""
    return part / f"stage_{stage}"


class Damaged(InputError):
    """A file of a checkpoint is missing, cut or altered."""


@dataclass(frozen=True)
class Base:
    """Where the frozen weights come from, since a checkpoint holds only those that train."""

    names: list[str]  # what the run started from, and then the run's own copy of that. None at all: random weights
    seed: int
    digests: dict[str, str]  # of each frozen parameter's values


@dataclass(frozen=True)
class Manifest:
    storage: str  # torch, jax or portable
    has_moments: bool
    run_id: str
    parent: str | None  # the checkpoint that this run branched from
    config: Settings
    state: RunState
    data_fingerprint: str
    tokenizer: str | None
    eod_id: int | None
    backend: str
    kernel: str
    versions: dict[str, str]
    files: dict[str, dict[str, Any]]  # path within the checkpoint -> bytes and sha256
    shard_samples: list[tuple[int, str]] = field(default_factory=list)  # each training shard's length and digest
    plugins: list[Plugin] = field(default_factory=list)
    base: Base | None = None
    turn_end_id: int | None = None  # the token that ends an answer in the conversations that it was reading
    planned: list[str] = field(default_factory=list)  # the keys of `config` that the planner chose
    teacher: str | None = None  # a digest of the weights of distill.teacher

    @property
    def step(self) -> int:
        return self.state.step

    def saved_config(self) -> Config:
        return assemble(self.config)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, "step": manifest.step, **asdict(manifest)}
    write_json(folder / MANIFEST, content | {"sha256": json_digest(content)})


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        raise Damaged(f"{path} is missing")
    try:
        content = read_json(path)
    except InputError as error:
        if isinstance(error.__context__, OSError):  # says nothing about the file's health
            raise
        raise Damaged(f"{path} is cut or altered") from None
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; this Twinring reads up to {FORMAT_VERSION}. Upgrade it")
    if content.pop("sha256", None) != json_digest(content):
        raise Damaged(f"{path} is altered: its checksum does not match")
    content = migrate(content, content.pop("format_version"))
    del content["step"]
    if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in content["files"]):
        raise Damaged(f"{path} lists a file outside its folder")
    try:
        config = parse_settings(content["config"])
    except InputError as error:
        raise InputError(f"{path} was written by a newer or changed Twinring ({error}); use that one") from None
    plugins = [Plugin(**entry) for entry in content.get("plugins", ())]
    base = Base(**content["base"]) if content.get("base") else None
    state = RunState.from_json(content["state"])
    return replace(Manifest(**content), config=config, state=state, plugins=plugins, base=base)


def json_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def seal_files(folder: Path, rank: int = 0, world: int = 1) -> dict[str, dict[str, Any]]:
    """Flush this rank's files to the disk, and describe them for the manifest."""

    def seal(name: str) -> dict[str, Any]:
        sync(folder / name)
        sync((folder / name).parent)
        return {"bytes": (folder / name).stat().st_size, "sha256": _sha256(folder / name)}

    present = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    names = _written_by(present, rank, world)
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(seal, names), strict=True))


def verify_files(folder: Path, manifest: Manifest, rank: int = 0, world: int = 1, moments: bool = True) -> None:
    def verify(name: str) -> None:
        path, expected = folder / name, manifest.files[name]
        try:
            if (size := path.stat().st_size) != expected["bytes"]:
                raise Damaged(
                    f"{path} is cut or altered: it has {count_of(size, 'byte', ',')}, not {expected['bytes']:,}"
                )
            if _sha256(path) != expected["sha256"]:
                raise Damaged(f"{path} is altered: its checksum does not match")
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check its permissions and its disk") from None

    needed = [name for name in manifest.files if moments or not name.startswith(f"{MOMENTS_PART}/")]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(verify, _written_by(needed, rank, world)))


def _written_by(names: Iterable[str], rank: int, world: int) -> list[str]:
    """Each process handles the files that its own rank wrote."""

    def writer(name: str) -> int:
        match = re.search(r"/__(\d+)_\d+\.distcp$|/ocdbt\.process_(\d+)/", name)
        return int(match[1] or match[2]) if match else 0

    return [name for name in names if writer(name) % world == rank]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
