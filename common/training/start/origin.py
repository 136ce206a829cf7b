"""Where a run starts from, and the config that follows from that and from the command line."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from common.checkpoints.manifest import Manifest
from common.checkpoints.stored import Stored
from common.config.build import assemble
from common.config.keys import Settings, settings_of, show
from common.config.schema import Config
from common.config.sources import overlay, without
from common.planning.space import MESH_KEYS
from common.training.start.defaults import BATCH, DECAY, WARMUP, Leeway

THIS_START_ONLY = ("run.dir", "run.plugins", "train.stop_at", "data.restart", "data.allow_other_tokenizer")
STARTING_POINTS = ("checkpoint.init_from", "checkpoint.resume_from")


OriginKind = Literal["fresh", "init", "branch", "resume"]


@dataclass(frozen=True)
class Planned:
    """What the planner has chosen for this start. See planned.py."""

    settings: Settings
    replicas: int  # what dp would be without it. A batch that nobody gave follows this
    account: list[str]  # for the banner


@dataclass(frozen=True)
class Origin:
    kind: OriginKind
    stored: Stored | None
    original: Path | None  # the checkpoint of which `stored` is this run's own copy
    # The layers of the settings, each over the one before.
    inherited: Settings  # from `stored`
    implied: Settings  # by the source, an adapter, or conversations
    asked: Settings  # by the file and the flags
    # Who has asked, which decides what may give way.
    preset: Settings  # as it is, under the flags
    by_user: Settings  # in flags, or in a file of their own
    planned: Planned | None = None  # what all of those leave open

    @property
    def continued(self) -> Manifest | None:
        """Of the run that this one goes on with, as a resume or as a branch."""
        return self.stored.manifest if self.stored and self.kind != "init" else None

    @property
    def resumed(self) -> Manifest | None:
        return self.continued if self.kind == "resume" else None

    @property
    def keeps_moments(self) -> bool:
        return self.kind == "resume" or (self.kind == "branch" and not self.asked.get("checkpoint.reset_optimizer"))

    @property
    def source(self) -> Path | None:
        return self.original or (self.stored.path if self.stored else None)

    @property
    def settings(self) -> Settings:
        return overlay(self.inherited, self.implied, self.asked, self.planned.settings if self.planned else {})

    @property
    def keeps_layout(self) -> bool:
        """Whether this goes on with a run on the mesh that it had."""
        return self.kind == "resume" and "parallel.dp" in self.inherited

    @property
    def planned_keys(self) -> list[str]:
        """Those whose values are the planner's, from this start or an earlier one."""
        if self.planned:
            return list(self.planned.settings)
        earlier = self.resumed.planned if self.resumed and self.keeps_layout else []
        return [name for name in earlier if name not in self.asked]

    def without_stored_layout(self) -> "Origin":
        return replace(self, inherited=without(self.inherited, of_layout(self.resumed))) if self.resumed else self

    def with_planned(self, planned: Planned | None) -> "Origin":
        return replace(self.without_stored_layout(), planned=planned) if planned else self

    @property
    def leeway(self) -> Leeway:
        is_new, replicas = self.kind in ("fresh", "init"), self.planned.replicas if self.planned else None
        return Leeway(self.settings, self.by_user, self.inherited | self.preset, is_new, replicas)

    def config(self) -> Config:
        """As far as it is known without the job and the data."""
        return self.leeway.apply(assemble(self.settings))

    def request_again(self) -> Settings:
        """Settings that ask for this same run from a file, where all would count as the user's own."""
        asked = self.asked if self.stored else self.settings
        fitted = settings_of(self.config())
        return asked | {name: fitted[name] for name in (BATCH, WARMUP, DECAY) if name in asked}

    def overridden(self, config: Config) -> list[str]:
        """The stored settings that this start changes."""
        if self.stored is None:
            return []
        stored = self.continued.config if self.continued else self.stored.settings
        before = settings_of(assemble(stored))
        now = settings_of(config)
        comparable = [name for name in before if name in stored and name not in (*THIS_START_ONLY, *STARTING_POINTS)]
        return [
            f"{name}: {show(before[name])} -> {show(now[name])}" for name in comparable if before[name] != now[name]
        ]


def of_layout(manifest: Manifest) -> list[str]:
    """What the planner chose for one mesh need not suit another, so it goes with the mesh."""
    return [*MESH_KEYS, *manifest.planned]
