"""Before the first step: the ranks prove that they are parts of one job."""

import hashlib
import importlib.metadata
import platform
import time
import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from common.cluster.peers import AgreedError, Peers
from common.config.keys import show
from common.files import writing
from common.plugins import load_plugins, loaded_plugins

RANKS = "ranks"  # holds a folder for this start, so that a rank of an earlier one that thaws can disturb nothing
_PACKAGES = ("common", "torch_impl", "jax_impl")
_VISIBLE_WITHIN_S = 10  # a network file system may show a new file late


@cache
def common_versions() -> dict[str, str]:
    """`code` covers the source itself, since researchers edit it."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(path for package in _PACKAGES for path in (root / package).rglob("*.py")):
        digest.update(path.read_bytes())
    try:
        version = importlib.metadata.version("twinring")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    return {
        "twinring": version,
        "code": digest.hexdigest()[:12],
        "python": platform.python_version(),
        "numpy": np.__version__,
    }


def compare_ranks(peers: Peers, facts: dict[str, Any]) -> None:
    """Refuses to go on unless every rank has these same facts, and the same code."""
    if peers.world == 1:
        return
    everyone = peers.gather("the job's facts", {"Twinring's source code": common_versions()["code"], **facts})
    for name in dict.fromkeys(name for theirs in everyone for name in theirs):
        holders: dict[str, list[int]] = {}
        for rank, theirs in enumerate(everyone):
            holders.setdefault(show(theirs[name]) if name in theirs else "not set", []).append(rank)
        if len(holders) > 1:
            sides = "; ".join(f"{value} on {peers.describe(ranks)}" for value, ranks in holders.items())
            raise AgreedError(f"the ranks differ in {name}: {sides}. Start all with the same code, command and files")


def prove_shared_folder(peers: Peers, run: Path, shown_as: Path | None = None) -> None:
    if blind := ranks_blind_to(peers, run / RANKS, _VISIBLE_WITHIN_S):
        raise AgreedError(
            f"run.dir={shown_as or run} is not one folder for all ranks: {peers.describe(blind)} cannot see what "
            f"rank 0 ({peers.hosts[0]}) writes there; give an absolute path on a file system that all hosts share"
        )


def ranks_blind_to(peers: Peers, folder: Path, within_s: float) -> list[int]:
    """Rank 0 writes a fresh token into the folder, and every other rank looks for it there."""
    if peers.world == 1:
        return []

    def write() -> str:
        name = f"roll_call_{uuid.uuid4().hex}"
        with writing(f"in {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        return name

    token, deadline = folder / peers.from_first("a token", write), time.monotonic() + within_s
    while not token.exists() and time.monotonic() < deadline:
        list(folder.glob("*"))  # listing a folder refreshes NFS's memory of it
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(peers.gather("the shared folder", token.exists())) if not sees]
    if peers.rank == 0:
        token.unlink()
    return blind


def load_agreed_plugins(peers: Peers, sources: Sequence[str], backend: str) -> None:
    peers.agree("the plugins", lambda: load_plugins(sources, backend))
    compare_ranks(peers, {f"the plugin {plugin.name}": plugin.sha256[:12] for plugin in loaded_plugins()})
