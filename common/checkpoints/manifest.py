"""manifest.json: all that a checkpoint says about itself. docs/checkpoints.md describes the format."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from common.checkpoints.migrations import FORMAT_VERSION, migrate
from common.checkpoints.state import RunState
from common.config.build import assemble
from common.config.keys import Settings, parse_settings
from common.config.schema import Config
from common.errors import InputError
from common.files import read_json, write_json
from common.plugins import Plugin

MANIFEST = "manifest.json"
WEIGHTS, MOMENTS_PART, SOURCE, TOKENIZER = "weights", "moments", "source", "tokenizer"  # a checkpoint's folders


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

    @property
    def step(self) -> int:
        return self.state.step

    def saved_config(self) -> Config:
        return assemble(self.config)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, "step": manifest.step, **asdict(manifest)}
    write_json(folder / MANIFEST, content | {"sha256": _checksum(content)})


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
    if content.pop("sha256", None) != _checksum(content):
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


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
