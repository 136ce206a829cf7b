"""The portable checkpoint: a Hugging Face folder, with the moments and a manifest if asked."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from common.checkpoints.adapters import write_peft
from common.checkpoints.catalog import Checkpoint
from common.checkpoints.checksums import seal_files
from common.checkpoints.hf_folder import write_tensors
from common.checkpoints.manifest import MOMENTS_PART, Manifest, write_manifest
from common.checkpoints.stored import Stored
from common.checkpoints.tokens import as_ids, came_with, described, special_tokens, tokenizer_name
from common.checkpoints.trained import Trained
from common.config.schema import Config
from common.data.tokenizer import Tokenizer
from common.errors import InputError
from common.files import draft_folder, write_json
from common.hub import TOKENIZER_FILES
from common.model.huggingface import to_hf_config
from common.model.parameters import MOMENTS


def export(
    checkpoint: Checkpoint,
    out: Path,
    *,
    with_optimizer: bool = False,
    dtype: str = "float32",
    tokenizer: str | None = None,
    file_bytes: int = 5 * 10**9,
    say: Callable[[str], None] = print,
    ignore_plugins: bool = False,
    adapter: bool = False,
    base: str | None = None,
) -> None:
    """`out` appears only when it is complete."""
    manifest = checkpoint.manifest
    if changing := [plugin.name for plugin in manifest.plugins if not (plugin.only_loss or ignore_plugins)]:
        raise InputError(
            f"{checkpoint.path} was trained with the plugin {changing[0]}, whose changes transformers would not make; "
            "if the model is still the stock one, add --ignore_plugins"
        )
    if with_optimizer and not manifest.has_moments:
        raise InputError(f"{checkpoint.path} holds weights only; drop --with_optimizer, or give a full checkpoint")
    if with_optimizer and dtype == "bfloat16":
        raise InputError("--with_optimizer keeps the exact master weights, so it cannot be bf16; drop --dtype")
    if with_optimizer and manifest.base:
        raise InputError(
            f"{checkpoint.path} has frozen weights, which have no moments; copy that folder itself instead"
        )
    stored = replace(Stored.of(checkpoint), base_at=base)
    model = manifest.saved_config().model
    if adapter and not model.lora.rank:
        raise InputError(f"{checkpoint.path} was trained without lora.rank, so it has no adapter; drop --adapter")
    stored.require_same_base()
    with draft_folder(out) as draft:
        if adapter:
            write_peft(draft, stored.reader(moments=False), model, dtype, stored.base_name())
            _write_tokenizer(draft, stored, tokenizer, say)
            return
        _write_description(draft, stored, manifest, dtype, tokenizer, say)
        read = stored.reader(moments=True) if with_optimizer else stored.plain_reader()
        write_tensors(draft, read, "weights", model, dtype, file_bytes)
        if with_optimizer:
            for kind in MOMENTS:
                write_tensors(draft / MOMENTS_PART / kind, read, kind, model, dtype, file_bytes)
            write_manifest(draft, replace(manifest, storage="portable", files=seal_files(draft)))


def _write_description(
    draft: Path, stored: Stored, manifest: Manifest, dtype: str, tokenizer: str | None, say: Callable[[str], None]
) -> None:
    """config.json, generation_config.json and the tokenizer."""
    config = manifest.saved_config()

    def warn(text: str) -> None:
        say(f"warning: {text}")

    stated = described(stored, "config.json", warn).get("max_position_embeddings")
    longest = max(manifest.state.longest_context, _stretched_context(config), *as_ids(stated))
    description = to_hf_config(config.model, config.rope, longest)
    loaded = _write_tokenizer(draft, stored, tokenizer, say)
    ids, generation = special_tokens(stored, loaded, warn)
    write_json(draft / "config.json", description | ids | {"dtype": dtype, "torch_dtype": dtype})
    write_json(draft / "generation_config.json", generation)


def _write_tokenizer(draft: Path, stored: Stored, asked: str | None, say: Callable[[str], None]) -> Tokenizer | None:
    loaded = Trained(stored).tokenizer(asked) if asked or tokenizer_name(stored) else None
    for name, content in _tokenizer_files(stored, loaded, say).items():
        (draft / name).write_bytes(content)
    return loaded


def _tokenizer_files(stored: Stored, tokenizer: Tokenizer | None, say: Callable[[str], None]) -> dict[str, bytes]:
    """The source's own files wherever they serve, since they may hold forms that other programs need."""
    source = {name: content for name, content in stored.source_files().items() if name in TOKENIZER_FILES}
    if tokenizer is None and not source:
        say("the tokenizer is not known, or was replaced since, so the export has none; --tokenizer adds one")
    if tokenizer is None or came_with(stored, tokenizer):
        return source
    if source:
        say("the export's tokenizer is not the one that came with checkpoint.init_from; --tokenizer chooses another")
    return tokenizer.files()


def _stretched_context(config: Config) -> int:
    rope = config.rope
    return round(rope.factor * rope.original_context) if rope.scaling != "none" and rope.original_context else 0
