"""A stored model in any of its forms: either backend's checkpoint, a portable one, or a Hugging Face folder."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.checkpoints.catalog import (
    BASE,
    START,
    Checkpoint,
    Verify,
    candidates,
    is_ours,
    list_checkpoints,
    manifest_only,
    newest_sound,
)
from common.checkpoints.dcp_reader import dcp_reader
from common.checkpoints.hf_folder import carried_in, has_own_head, hf_reader
from common.checkpoints.manifest import CARRIED, MOMENTS_PART, SOURCE, WEIGHTS, Base, Manifest, json_digest
from common.checkpoints.merging import merged
from common.checkpoints.tensor_files import StoredTensor, tensors_in
from common.cluster.peers import Peers
from common.config.build import assemble
from common.config.keys import Settings
from common.config.schema import ModelConfig
from common.errors import InputError
from common.files import in_blocks, read_json
from common.hub import (
    CONFIG_FILES,
    MODEL_FILES,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    TOKENIZER_FILES,
    is_hub_name,
    locate,
)
from common.model.families import FAMILIES, family_of, from_hf_config, require_family
from common.model.families.base import Family
from common.model.initial import initial_state
from common.model.layers import stock_kinds
from common.model.lora import untuned
from common.model.parameters import KINDS, Kind, Parameter, StateReader, with_zero_moments
from common.model.slices import Split, joining
from common.model.table import parameters, stock_parameters
from common.plugins import Plugin, loaded_plugins, plugin_name

_CHECKED_AT_ONCE = 2**24  # elements


@dataclass(frozen=True)
class Stored:
    path: Path
    settings: Settings  # of `model` and `rope`
    manifest: Manifest | None = None  # None for a plain Hugging Face folder
    passed_over: tuple[tuple[Path, str], ...] = ()
    notices: tuple[str, ...] = ()
    base_at: str | None = None  # checkpoint.base

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Stored":
        manifest = checkpoint.manifest
        return cls(checkpoint.path, model_settings(manifest.config), manifest, checkpoint.passed_over)

    @property
    def model(self) -> ModelConfig:
        """As it was trained, with its adapters and frozen weights."""
        return assemble(self.manifest.config if self.manifest else self.settings).model

    @property
    def plugins(self) -> list[Plugin]:
        return self.manifest.plugins if self.manifest else []

    @property
    def base(self) -> Base | None:
        return self.manifest.base if self.manifest else None

    @property
    def is_native(self) -> bool:
        """In a backend's own files, as against a Hugging Face folder."""
        return self.manifest is not None and self.manifest.storage != "portable"

    @property
    def source_folder(self) -> Path:
        """Holds what came with the model that the run started from: its config, tokenizer and generation config."""
        return self.path / SOURCE if self.is_native else self.path

    @property
    def family(self) -> Family:
        """If none can express the model, the one that it came from, or else the plain one."""
        return family_of(self.model) or FAMILIES.get(self.model.family or "", Family())

    def source_files(self) -> dict[str, bytes]:
        of_processor = (*PROCESSOR_FILES, PROCESSOR_TEMPLATE) if self.family.carried else ()
        paths = (self.source_folder / name for name in (*CONFIG_FILES, *TOKENIZER_FILES, *of_processor))
        return {path.name: path.read_bytes() for path in paths if path.is_file()}

    def carried(self) -> list[StoredTensor]:
        """The tensors that came with the model and are no part of it, such as a vision tower's."""
        if not (self.manifest and self.is_native):
            return carried_in(self.path, self.model)
        return tensors_in(self.path / CARRIED) if CARRIED in self.manifest.files else []

    def carries_into(self, model: ModelConfig) -> bool:
        return bool(self.family.carried) and self.settings.get("model.family") == model.family

    def require_same_rope_tables(self, changed: Settings) -> None:
        """Where windowed layers have a RoPE of their own, a change of model.windows could swap a layer's."""
        if not (theta := self.settings.get("model.window_rope_theta")):
            return
        before, now = assemble(self.settings), assemble(self.settings | model_settings(changed))
        if all((rope.scaling, rope.theta) == ("none", theta) for rope in (before.rope, now.rope)):
            return
        for layer, (old, new) in enumerate(zip(stock_kinds(before.model), stock_kinds(now.model), strict=False)):
            if old.rope and bool(old.window) != bool(new.window):
                raise InputError(
                    f"model.windows gives layer {layer} the window {new.window} in place of {old.window}, and so "
                    f"another RoPE, since the windowed layers of {self.path} have their own; keep the zeros where they "
                    "are. A window as long as the sequence hides nothing"
                )

    def require_sound_description(self) -> None:
        """What an export will need is checked now, and not after days of training."""
        for name in self.source_files():
            if name.endswith(".json") and name != "tokenizer.json":
                read_json(self.source_folder / name)

    def require_plugins(self, given: Sequence[str], weights_only: bool) -> None:
        """Only their names are looked at. Importing one on a checkpoint's word would run code from a model file."""
        names = set(map(plugin_name, given))
        for plugin in self.plugins:
            if plugin.name not in names and not (weights_only and plugin.only_loss):
                raise InputError(
                    f"{self.path} was trained with the plugin {plugin.name}, and a checkpoint never imports one; "
                    f"give your copy with --run.plugins={plugin.name}.py"
                )

    @property
    def table(self) -> list[Parameter]:
        """What it holds. A stock model lacks what a plugin adds now."""
        model = untuned(self.model)
        return stock_parameters(model) if all(plugin.only_loss for plugin in self.plugins) else parameters(model)

    def new_parameters(self) -> list[Parameter]:
        """Those that a plugin adds to this model."""
        if not loaded_plugins():
            return []
        held = {entry.name: entry.shape for entry in self.table}
        wanted = parameters(untuned(self.model))
        for entry in wanted:
            if held.get(entry.name, entry.shape) != entry.shape:
                raise InputError(f"a plugin gives {entry.name} another shape than {self.path} has; give it a new name")
        return [entry for entry in wanted if entry.name not in held]

    def require_finite(self, rank: int = 0, world: int = 1) -> None:
        """Reads this rank's share of the weights."""
        read = self.plain_reader()
        for entry in self.table[rank::world]:
            if not all(np.isfinite(values).all() for values in _in_pieces(read, entry)):
                tensors = [entry] if self.manifest else require_family(self.model).tensors(entry)
                raise InputError(
                    f"{self.path} holds NaN or infinity in {' or '.join(tensor.name for tensor in tensors)}; "
                    "use an earlier save, or convert the model again"
                )

    def reader(self, moments: bool) -> StateReader:
        """Without `moments`, they read as zeros. A frozen parameter comes from the base."""
        readers = {kind: self._part(kind) for kind in KINDS if moments or kind == "weights"}
        frozen = self.base.digests if self.base else {}
        base = self._base_reader() if frozen else None

        def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
            chosen = base if base and parameter.name in frozen else readers[kind]
            return chosen(kind, parameter, start, stop)

        return read if moments else with_zero_moments(read)

    def plain_reader(self) -> StateReader:
        """The weights alone, as those of a model with no adapter and nothing frozen."""
        read = self.reader(moments=False)
        return merged(read, self.model) if self.manifest else read

    def base_name(self) -> str | None:
        """Where the frozen weights lie. None if there are none, or they are random."""
        if not (self.base and self.base.names):
            return None
        if self.base_at:
            return self.base_at
        # The run's own copy, wherever its folder lies now, comes first: the original's run may write anew.
        run = self.path.parent.parent
        in_format_2 = [run / START / Path(name).name for name in self.base.names if Path(name).parent.name == START]
        copies = list_checkpoints(run, BASE) + [path for path in in_format_2 if path != self.path]
        for name in (*map(str, copies), *self.base.names):
            if Path(name).exists() or is_hub_name(name):
                return name
        raise InputError(
            f"{self.path} holds only the weights that train, and its base {self.base.names[0]} is missing; "
            "restore that, or give its new place as checkpoint.base"
        )

    def require_same_base(self, rank: int = 0, world: int = 1) -> None:
        """Reads this rank's share of the frozen weights."""
        if not (self.base and self.base.names):
            return
        frozen = [entry for entry in parameters(self.model) if not entry.trains]
        for name, digest in digests_of(self._base_reader(), frozen[rank::world]).items():
            if digest != self.base.digests.get(name):
                raise InputError(
                    f"the base {self.base_name()} has changed: its {name} is not what {self.path} was trained on; "
                    "restore it, or give the right one as checkpoint.base"
                )

    def _base_reader(self) -> StateReader:
        assert self.base
        fresh = initial_state(self.base.seed)
        if not (name := self.base_name()):
            return fresh
        base = open_weights(name, "the base", manifest_only)
        held = {entry.name: entry for entry in base.table}
        if base.model.lora.rank:
            raise InputError(f"the base {name} is itself an adapter; give the model that {self.path} started from")
        for entry in self.table:
            if entry.name in held and held[entry.name].shape != entry.shape:
                raise InputError(f"the base {name} has changed: its {entry.name} has another shape; restore it")
        stored = base.plain_reader()

        def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
            return (stored if parameter.name in held else fresh)(kind, held.get(parameter.name, parameter), start, stop)

        return read

    def _part(self, kind: Kind) -> StateReader:
        if not (self.manifest and self.is_native):
            return hf_reader(self.path if kind == "weights" else self.path / MOMENTS_PART / kind, self.model)
        folder = self.path / (WEIGHTS if kind == "weights" else MOMENTS_PART)
        parallel = self.manifest.saved_config().parallel
        if self.manifest.storage == "torch":
            return joining(dcp_reader(folder), Split(parallel.ep, parallel.tp))
        from common.checkpoints.orbax_reader import orbax_reader  # TensorStore is slow to import

        return joining(orbax_reader(folder), Split(parallel.ep, parallel.tp))


def model_settings(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name.startswith(("model.", "rope."))}


def digests_of(read: StateReader, table: Sequence[Parameter]) -> dict[str, str]:
    """Of the values in fp32, so that the same weights in other files have the same digests."""
    digests = {}
    for entry in table:
        digest = hashlib.sha256()
        for values in _in_pieces(read, entry):
            digest.update(np.ascontiguousarray(values, np.float32).data)
        digests[entry.name] = digest.hexdigest()[:16]
    return digests


def shared_digests(read: StateReader, table: Sequence[Parameter], peers: Peers) -> dict[str, str]:
    """`digests_of`. Every rank calls it, and they share the reading."""
    mine = peers.agree("the weights' digests", lambda: digests_of(read, table[peers.rank :: peers.world]))
    return {name: digest for part in peers.gather("the digests", mine) for name, digest in part.items()}


def shared_digest(read: StateReader, table: Sequence[Parameter], peers: Peers) -> str:
    """One for all of these weights."""
    return json_digest(shared_digests(read, table, peers))


def _in_pieces(read: StateReader, entry: Parameter) -> Iterator[np.ndarray]:
    return (read("weights", entry, *block) for block in in_blocks(entry.size, _CHECKED_AT_ONCE))


def open_weights(name: str, key: str, verify: Verify, with_arrays: bool = True) -> Stored:
    """A run folder, a checkpoint, a Hugging Face folder or a Hub name."""
    folder = locate(name, MODEL_FILES if with_arrays else CONFIG_FILES, key)
    if is_ours(folder):
        return Stored.of(newest_sound(candidates(folder, key), verify, moments=False))
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise InputError(f"{key}={name} is an adapter; give it as lora.init_from, and its base as checkpoint.init_from")
    if not (folder / "config.json").is_file():
        raise InputError(f"{key}={name} has no config.json; give a Hugging Face folder, a run folder or a checkpoint")
    settings = from_hf_config(read_json(folder / "config.json"), f"{key}={name}")
    if settings["model.tie_embeddings"] and has_own_head(folder, FAMILIES[settings["model.family"]]):
        notice = f"{name} sets tie_word_embeddings, but its lm_head differs; as in transformers, the two stay untied"
        return Stored(folder, settings | {"model.tie_embeddings": False}, notices=(notice,))
    return Stored(folder, settings)
