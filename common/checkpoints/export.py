"""The portable checkpoint: a Hugging Face folder, with the moments and a manifest if asked."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.checkpoints.catalog import Checkpoint
from common.checkpoints.checksums import seal_files
from common.checkpoints.hf_folder import write_tensors
from common.checkpoints.manifest import MOMENTS_PART, Manifest, write_manifest
from common.checkpoints.stored import Stored
from common.config.schema import Config
from common.data.tokenizer import load_tokenizer
from common.errors import InputError
from common.files import draft_folder, write_json
from common.hub import TOKENIZER_FILES
from common.model.huggingface import to_hf_config
from common.model.parameters import MOMENTS

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def export(
    checkpoint: Checkpoint,
    out: Path,
    *,
    with_optimizer: bool = False,
    dtype: str = "float32",
    tokenizer: str | None = None,
    file_bytes: int = 5 * 10**9,
    say: Callable[[str], None] = print,
) -> None:
    """`out` appears only when it is complete."""
    manifest = checkpoint.manifest
    if with_optimizer and not manifest.has_moments:
        raise InputError(f"{checkpoint.path} holds weights only; drop --with_optimizer, or give a full checkpoint")
    if with_optimizer and dtype == "bfloat16":
        raise InputError("--with_optimizer keeps the exact master weights, so it cannot be bf16; drop --dtype")
    with draft_folder(out) as draft:
        stored, model = Stored.of(checkpoint), manifest.saved_config().model
        _write_description(draft, stored, manifest, dtype, tokenizer, say)
        read = stored.reader(moments=with_optimizer)
        write_tensors(draft, read, "weights", model, dtype, file_bytes)
        if with_optimizer:
            for kind in MOMENTS:
                write_tensors(draft / MOMENTS_PART / kind, read, kind, model, dtype, file_bytes)
            write_manifest(draft, replace(manifest, storage="portable", files=seal_files(draft)))


def _write_description(
    draft: Path, stored: Stored, manifest: Manifest, dtype: str, tokenizer: str | None, say: Callable[[str], None]
) -> None:
    """config.json, generation_config.json and the tokenizer."""
    config, source = manifest.saved_config(), stored.source_files()
    earlier = json.loads(source.pop("config.json", b"{}"))
    generation = json.loads(source.pop("generation_config.json", b"{}"))
    longest = max(manifest.state.longest_context, _stretched_context(config), earlier.get("max_position_embeddings", 0))
    description = to_hf_config(config.model, config.rope, longest)
    ids: dict[str, Any] = {**dict.fromkeys(_TOKEN_IDS), "eos_token_id": manifest.eod_id}
    if tokenizer is None and source.keys() & set(TOKENIZER_FILES):
        for name, content in source.items():
            (draft / name).write_bytes(content)
    elif name := tokenizer or manifest.tokenizer or "":
        loaded = load_tokenizer(name, "--tokenizer" if tokenizer else "(give --tokenizer) the data's tokenizer")
        if loaded.vocab_size > config.model.vocab_size:
            raise InputError(
                f"the tokenizer {name} has {loaded.vocab_size} tokens, but model.vocab_size={config.model.vocab_size}; "
                "give the --tokenizer that made the training data"
            )
        loaded.save(draft)
        ids |= {
            "bos_token_id": loaded.bos_id,
            "eos_token_id": loaded.eod_id if manifest.eod_id is None else manifest.eod_id,
        }
        # The padding rows stay, so that logits and moments are unchanged, but nothing may sample them.
        if padding := list(range(loaded.vocab_size, config.model.vocab_size)):
            generation.setdefault("suppress_tokens", padding)
    else:
        say("the tokenizer is not known, so the export has none; --tokenizer adds one")
    ids |= {
        name: earlier[name] for name in _TOKEN_IDS if name in earlier and (earlier[name] is not None or not ids[name])
    }
    write_json(draft / "config.json", description | ids | {"dtype": dtype, "torch_dtype": dtype})
    write_json(draft / "generation_config.json", {name: v for name, v in ids.items() if v is not None} | generation)


def _stretched_context(config: Config) -> int:
    rope = config.rope
    return round(rope.factor * rope.original_context) if rope.scaling != "none" and rope.original_context else 0
