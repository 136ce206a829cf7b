"""The portable checkpoint: a Hugging Face folder, with the moments and a manifest if asked."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from common.checkpoints.adapters import write_peft
from common.checkpoints.catalog import Checkpoint
from common.checkpoints.checksums import seal_files
from common.checkpoints.hf_folder import write_tensors
from common.checkpoints.length_limits import raised_limits, tokenizer_for_length
from common.checkpoints.manifest import MOMENTS_PART, write_manifest
from common.checkpoints.peft_base import with_peft_base
from common.checkpoints.stored import Stored
from common.checkpoints.tokens import as_ids, came_with, described, special_tokens, tokenizer_name
from common.checkpoints.trained import Trained, require_newest
from common.config.schema import Config
from common.data.tokenizer import Tokenizer
from common.errors import InputError
from common.files import draft_folder, require_new_folder, write_json
from common.hub import CONFIG_FILES, TOKENIZER_FILES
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
    require_newest(checkpoint.passed_over, checkpoint.path)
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
    config = manifest.saved_config()
    model = config.model
    if adapter and not model.lora.rank:
        raise InputError(f"{checkpoint.path} was trained without lora.rank, so it has no adapter; drop --adapter")
    require_new_folder(out)
    if adapter:
        stored = with_peft_base(stored)
    stored.require_same_base()
    with draft_folder(out) as draft:
        loaded = Trained(stored).tokenizer(tokenizer) if tokenizer or tokenizer_name(stored) else None
        length = max(manifest.state.longest_context, _stretched_context(config))
        for name, content in tokenizer_for_length(_tokenizer_files(stored, loaded, say), length).items():
            (draft / name).write_bytes(content)
        ids, generation = special_tokens(stored, loaded)
        write_json(draft / "generation_config.json", generation | raised_limits(generation, ["max_length"], length))
        if adapter:
            write_peft(draft, stored.reader(moments=False), model, dtype, stored.base_name())
            _tell_of_new_ends(stored, as_ids(generation.get("eos_token_id")), say)
            return
        description = to_hf_config(model, config.rope, max(length, Trained(stored).context or 0))
        write_json(draft / "config.json", description | ids | {"dtype": dtype, "torch_dtype": dtype})
        read = stored.reader(moments=True) if with_optimizer else stored.plain_reader()
        write_tensors(draft, read, "weights", model, dtype, file_bytes)
        if with_optimizer:
            for kind in MOMENTS:
                write_tensors(draft / MOMENTS_PART / kind, read, kind, model, dtype, file_bytes)
            write_manifest(draft, replace(manifest, storage="portable", files=seal_files(draft)))


def _tell_of_new_ends(stored: Stored, ends: list[int], say: Callable[[str], None]) -> None:
    config, generation = (described(stored, name) for name in CONFIG_FILES)
    if set(ends) - set(as_ids((config | generation).get("eos_token_id"))):
        say(f"PEFT reads only the base's generation config, so pass eos_token_id={ends} to its generate()")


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
