"""A stored model as those who only run it need it: its weights, its tokenizer and the length that it knows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.checkpoints.catalog import list_checkpoints, manifest_only, verifier
from common.checkpoints.manifest import Damaged
from common.checkpoints.stored import Stored, open_weights
from common.checkpoints.tokens import described, require_source_tokenizer, tokenizer_name
from common.cluster.peers import AgreedError, Peers
from common.cluster.preflight import compare_ranks
from common.config.build import assemble
from common.config.keys import Settings
from common.config.schema import RopeConfig
from common.config.stretch import check_stretch
from common.data.tokenizer import Tokenizer, load_tokenizer
from common.errors import InputError
from common.model.families import about_the_text_model
from common.model.parameters import StateReader
from common.plugins import changed_plugins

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
    takes_plugins: bool = True  # False: the loaded ones are for another model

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
        self.stored.require_same_rope_tables(settings)
        return settings

    def weights(self, peers: Peers) -> StateReader:
        """Every rank calls this, and they share the work of checking the files."""
        path = self.stored.path
        if self.stored.manifest:
            compare_ranks(peers, {"the checkpoint": path.name})
            try:
                verifier(peers)(path, False)
            except Damaged as damage:
                saves = list_checkpoints(path.parent.parent, path.parent.name)
                older = saves[saves.index(path) + 1 :] if path in saves else []
                remedy = f", or give the older {older[0]}" if older else " from a copy"
                raise AgreedError(f"{damage}; restore it{remedy}") from None
            peers.agree("the plugins' digests", self.require_same_plugins)
        else:
            peers.agree("the weights' values", lambda: self.stored.require_finite(peers.rank, peers.world))
        if self.takes_plugins and (new := peers.agree("the plugins' parameters", self.stored.new_parameters)):
            raise AgreedError(f"{path} lacks {new[0].name}, which a plugin adds; drop run.plugins")
        peers.agree("the base", lambda: self.stored.require_same_base(peers.rank, peers.world))
        return peers.agree("the weights", self.stored.plain_reader)

    def require_same_plugins(self) -> None:
        changed = changed_plugins(self.stored.plugins)
        for plugin in () if self.allow_changed_plugins else self.stored.plugins:
            is_needed = not plugin.only_loss or plugin.replaces_loss is not False
            if is_needed and plugin.name in changed:
                raise InputError(
                    f"the plugin {plugin.name} has changed since {self.stored.path} was trained; "
                    "restore it, or add --allow_changed_plugins"
                )

    @property
    def context(self) -> int | None:
        """The longest sequence that it was trained on, if that is known."""
        own = self.stored.manifest.state.longest_context if self.stored.manifest else 0
        stated = about_the_text_model(described(self.stored, "config.json")).get("max_position_embeddings")
        return max(own, stated if isinstance(stated, int) else 0) or None

    def reach(self, rope: RopeConfig) -> int | None:
        """Its `context`, or the length that this RoPE is stretched to."""
        if not self.context or rope.scaling == "none":
            return self.context
        unstretched = rope.original_context or self.context / assemble(self.stored.settings).rope.factor
        return max(self.context, round(rope.factor * unstretched))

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
