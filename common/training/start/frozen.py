"""The frozen weights of a run: checked at every start, and named in its checkpoints, which do not hold them."""

from dataclasses import replace
from pathlib import Path

from common.checkpoints.catalog import BASE, list_checkpoints
from common.checkpoints.manifest import Base
from common.checkpoints.stored import shared_digests
from common.cluster.peers import AgreedError, Peers
from common.model.parameters import StateReader
from common.model.table import parameters
from common.training.start.resolve import Start
from common.training.start.start_copy import keep_base_copy


def frozen_digests(start: Start, read: StateReader, peers: Peers) -> dict[str, str]:
    """The ranks share the reading."""
    origin, stored = start.origin, start.origin.stored
    if stored:
        peers.agree("the base", lambda: stored.require_same_base(peers.rank, peers.world))
    if origin.continued:
        return origin.continued.base.digests if origin.continued.base else {}
    frozen = [entry for entry in parameters(start.config.model) if not entry.trains]
    if frozen and stored and stored.manifest and stored.manifest.saved_config().model.lora.rank:
        raise AgreedError(
            f"checkpoint.init_from={origin.source} holds an adapter, which cannot be the base of frozen weights; "
            "merge it with `twinring export`, or go on with it by checkpoint.resume_from"
        )
    return shared_digests(read, frozen, peers)


def hold_base(start: Start, digests: dict[str, str], run: Path, peers: Peers) -> Base | None:
    """Keeps a copy of the frozen weights, or of those needed to read the start again. Returns this run's base."""
    origin, stored, seed = start.origin, start.origin.stored, start.config.run.seed
    if stored is None:
        return Base([], seed, digests) if digests else None

    def hold() -> list[str]:
        if origin.kind == "resume" and (held := list_checkpoints(run, BASE)):
            return [str(held[0].absolute())]
        base = stored.path if digests and origin.kind == "init" else stored.base_name()
        copy = keep_base_copy(run, Path(base)) if base else None
        return [str(copy.absolute())] if copy else []

    copies = peers.from_first("the base's copy", hold)
    if not digests:
        return None
    if origin.continued and (base := origin.continued.base):
        return replace(base, names=[stored.base_at or base.names[0], *copies]) if base.names else base
    return Base([str(start.source_name), *copies], seed, digests)
