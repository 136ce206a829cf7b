"""A stored model as those who only run it need it: its weights, its tokenizer and the length that it knows."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from common.checkpoints.catalog import manifest_only, verifier
from common.checkpoints.manifest import Damaged
from common.checkpoints.stored import Stored, digests_of, open_weights
from common.checkpoints.tokens import described, tokenizer_name
from common.cluster.peers import AgreedError, Peers
from common.cluster.preflight import compare_ranks
from common.config.keys import Settings
from common.data.tokenizer import Tokenizer, load_tokenizer
from common.errors import InputError
from common.model.parameters import StateReader

SOURCE_HELP = "a run folder, for its newest checkpoint; a checkpoint; a Hugging Face folder; or a Hub name"
TOKENIZER_HELP = "bytes, a Hub name, a folder or a tokenizer.json, if the model came with none"


@dataclass(frozen=True)
class Trained:
    stored: Stored

    @classmethod
    def open(cls, source: str, base: str | None = None) -> "Trained":
        """Reads no array yet."""
        stored = open_weights(source, "SOURCE", manifest_only)
        if stored.passed_over:
            raise InputError(f"{stored.passed_over[0][1]}; restore it, or give the older {stored.path}")
        return cls(replace(stored, base_at=base))

    def settings(self, asked: Settings) -> Settings:
        """The model's, under those asked for. A stretch starts from the trained length unless told otherwise."""
        self.stored.require_plugins(asked.get("run.plugins", ()), weights_only=True)
        settings = self.stored.settings | asked
        scaling = settings.get("rope.scaling", "none")
        if scaling == "none" and asked.get("rope.factor", 1) != 1:
            raise InputError(f"rope.factor={asked['rope.factor']:g} does nothing alone; add --rope.scaling=yarn")
        if scaling in ("yarn", "llama3") and not settings.get("rope.original_context"):
            settings["rope.original_context"] = self.context
        return settings

    def weights(self, peers: Peers) -> StateReader:
        """Every rank calls this, and they share the work of checking the files."""
        if self.stored.manifest:
            compare_ranks(peers, {"the checkpoint": self.stored.path.name})
            try:
                verifier(peers)(self.stored.path, False)
            except Damaged as damage:
                raise AgreedError(f"{damage}; restore it, or give an older checkpoint") from None
        else:
            peers.agree("the weights' values", lambda: self.stored.require_finite(peers.rank, peers.world))
        if new := peers.agree("the plugins' parameters", self.stored.new_parameters):
            raise AgreedError(f"{self.stored.path} lacks {new[0].name}, which a plugin adds; drop run.plugins")
        peers.agree("the base", lambda: self.stored.require_same_base(peers.rank, peers.world))
        return peers.agree("the weights", self.stored.plain_reader)

    def identity(self) -> str:
        """Differs for another model. A checkpoint has checksums; of a Hugging Face folder, a few weights stand in."""
        if manifest := self.stored.manifest:
            return hashlib.sha256(json.dumps(manifest.files, sort_keys=True).encode()).hexdigest()
        sample = [entry for entry in self.stored.table if entry.name in ("final_norm", "layers.0.qkv", "layers.0.wo")]
        return "".join(digests_of(self.stored.plain_reader(), sample).values())

    def described(self, file: str) -> dict[str, Any]:
        """config.json or generation_config.json of the Hugging Face model that this is, or started from."""
        return described(self.stored, file, lambda _: None)

    @property
    def context(self) -> int | None:
        """The longest sequence that it was trained on, if that is known."""
        own = self.stored.manifest.state.longest_context if self.stored.manifest else 0
        stated = self.described("config.json").get("max_position_embeddings")
        return max(own, stated if isinstance(stated, int) else 0) or None

    @property
    def tokenizer_name(self) -> str | None:
        return tokenizer_name(self.stored)

    def tokenizer(self, asked: str | None) -> Tokenizer:
        if not (name := asked or self.tokenizer_name):
            raise InputError(f"{self.stored.path} does not say which tokenizer it uses; give --tokenizer")
        try:
            tokenizer = load_tokenizer(name)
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
