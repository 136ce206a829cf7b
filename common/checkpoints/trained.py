"""A stored model as those who only run it need it: its weights, its tokenizer and the length that it knows."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path

from common.checkpoints.catalog import list_checkpoints, manifest_only, verifier
from common.checkpoints.manifest import Damaged
from common.checkpoints.stored import Stored, digests_of, open_weights
from common.checkpoints.tokens import described, require_source_tokenizer, tokenizer_name
from common.cluster.peers import AgreedError, Peers
from common.cluster.preflight import compare_ranks
from common.config.keys import Settings
from common.config.stretch import check_stretch
from common.data.tokenizer import Tokenizer, load_tokenizer
from common.errors import InputError
from common.model.parameters import StateReader
from common.plugins import loaded_plugins, plugin_name

SOURCE_HELP = "a run folder, for its newest checkpoint; a checkpoint; a Hugging Face folder; or a Hub name"
TOKENIZER_HELP = "bytes, a Hub name, a folder or a tokenizer.json, if the model came with none"
CHANGED_PLUGINS_HELP = "a plugin was edited since the training, and still computes the same"


def require_newest(passed_over: Sequence[tuple[Path, str]], sound: Path | str) -> None:
    """An older checkpoint never stands in for a damaged one unasked. `sound` is as the user would give it."""
    if passed_over:
        raise InputError(f"{passed_over[0][1]}; restore it, or give the older {sound}")


@dataclass(frozen=True)
class Trained:
    stored: Stored
    allow_changed_plugins: bool = False

    @classmethod
    def open(cls, source: str, base: str | None = None, allow_changed_plugins: bool = False) -> "Trained":
        """Reads no array yet."""
        stored = open_weights(source, "SOURCE", manifest_only)
        require_newest(stored.passed_over, stored.path)
        return cls(replace(stored, base_at=base), allow_changed_plugins)

    def settings(self, asked: Settings) -> Settings:
        """The model's, under those asked for. A stretch starts from the trained length unless told otherwise."""
        self.stored.require_plugins(asked.get("run.plugins", ()), weights_only=True)
        check_stretch(self.stored.settings, asked, self.context, seq_len=0)
        settings = self.stored.settings | asked
        if settings.get("rope.scaling") in ("yarn", "llama3") and not settings.get("rope.original_context"):
            settings["rope.original_context"] = self.context
        return settings

    def require_loss_plugins(self, given: Sequence[str]) -> None:
        """A run validates with its plugin's `loss`, so without that plugin the scores would be of another kind."""
        for plugin in self.stored.manifest.plugins if self.stored.manifest else ():
            if plugin.replaces_loss is not False and plugin.name not in map(plugin_name, given):
                raise InputError(
                    f"{self.stored.path} was trained with the plugin {plugin.name}, which "
                    f"{'replaces' if plugin.replaces_loss else 'may replace'} `loss`; give your copy with "
                    f"--run.plugins={plugin.name}.py, or evaluate an export for the plain cross-entropy"
                )

    def weights(self, peers: Peers) -> StateReader:
        """Every rank calls this, and they share the work of checking the files."""
        if self.stored.manifest:
            compare_ranks(peers, {"the checkpoint": self.stored.path.name})
            try:
                verifier(peers)(self.stored.path, False)
            except Damaged as damage:
                raise AgreedError(f"{damage}; restore it{self._older()}") from None
            peers.agree("the plugins' digests", self._require_same_plugins)
        else:
            peers.agree("the weights' values", lambda: self.stored.require_finite(peers.rank, peers.world))
        if new := peers.agree("the plugins' parameters", self.stored.new_parameters):
            raise AgreedError(f"{self.stored.path} lacks {new[0].name}, which a plugin adds; drop run.plugins")
        peers.agree("the base", lambda: self.stored.require_same_base(peers.rank, peers.world))
        return peers.agree("the weights", self.stored.plain_reader)

    def _older(self) -> str:
        path = self.stored.path
        older = dropwhile(lambda other: other != path, list_checkpoints(path.parent.parent, path.parent.name))
        return next((f", or give the older {other}" for other in older if other != path), " from a copy")

    def _require_same_plugins(self) -> None:
        assert self.stored.manifest
        now = {plugin.name: plugin.sha256 for plugin in loaded_plugins()}
        for plugin in () if self.allow_changed_plugins else self.stored.manifest.plugins:
            is_needed = not plugin.only_loss or plugin.replaces_loss is not False
            if is_needed and now.get(plugin.name, plugin.sha256) != plugin.sha256:
                raise InputError(
                    f"the plugin {plugin.name} has changed since {self.stored.path} was trained; "
                    "restore it, or add --allow_changed_plugins"
                )

    def identity(self, peers: Peers) -> str:
        """Differs for other weights. A checkpoint has checksums; the ranks share the reading of any other model."""
        if manifest := self.stored.manifest:
            return _digest(manifest.files)
        share = self.stored.table[peers.rank :: peers.world]
        mine = peers.agree("the weights' digests", lambda: digests_of(self.stored.plain_reader(), share))
        return _digest({name: digest for part in peers.gather("the digests", mine) for name, digest in part.items()})

    def sampled_identity(self) -> str:
        """How earlier releases recorded a Hugging Face model."""
        sample = [entry for entry in self.stored.table if entry.name in ("final_norm", "layers.0.qkv", "layers.0.wo")]
        return "".join(digests_of(self.stored.plain_reader(), sample).values())

    @property
    def context(self) -> int | None:
        """The longest sequence that it was trained on, if that is known."""
        own = self.stored.manifest.state.longest_context if self.stored.manifest else 0
        stated = described(self.stored, "config.json").get("max_position_embeddings")
        return max(own, stated if isinstance(stated, int) else 0) or None

    @property
    def tokenizer_name(self) -> str | None:
        return tokenizer_name(self.stored)

    def tokenizer(self, asked: str | None) -> Tokenizer:
        if not (name := asked or self.tokenizer_name):
            raise InputError(f"{self.stored.path} does not say which tokenizer it uses; give --tokenizer")
        try:
            tokenizer = load_tokenizer(name)
            if not asked:
                require_source_tokenizer(self.stored)
        except InputError as error:
            if asked:
                raise
            raise InputError(f"cannot load the model's own tokenizer, so give --tokenizer ({error})") from None
        if tokenizer.ordinary_size > (rows := self.stored.settings["model.vocab_size"]):
            raise InputError(
                f"the tokenizer {name} has {tokenizer.vocab_size} tokens, but model.vocab_size={rows}; "
                "give the --tokenizer that the model was trained with"
            )
        return tokenizer


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
