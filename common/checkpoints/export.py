"""A checkpoint as a Hugging Face folder, with the moments and a manifest if asked; or as a PEFT folder."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.checkpoints.adapters import write_peft
from common.checkpoints.catalog import BASE, START, Checkpoint, manifest_only
from common.checkpoints.hf_folder import write_tensors
from common.checkpoints.manifest import MOMENTS_PART, seal_files, write_manifest
from common.checkpoints.reference import REFERENCE
from common.checkpoints.stored import Stored, model_settings, open_weights
from common.checkpoints.tensor_files import StoredTensor
from common.checkpoints.tokens import as_ids, came_with, described, special_tokens, tokenizer_name
from common.checkpoints.trained import Trained, require_newest
from common.config.build import assemble
from common.config.keys import Settings, settings_of, show
from common.data.tokenizer import Tokenizer
from common.errors import InputError
from common.files import draft_folder, require_new_folder, user_path, write_json
from common.hub import CONFIG_FILES, PROCESSOR_FILES, PROCESSOR_TEMPLATE, TOKENIZER_FILES
from common.model.families import from_hf_config, to_hf_config
from common.model.families.base import Family, Wrapper
from common.model.families.tensors import FP8
from common.model.parameters import MOMENTS

_MERGE = "drop --adapter, for the merged model"


def export(
    checkpoint: Checkpoint,
    out: Path,
    *,
    with_optimizer: bool = False,
    dtype: str = "float32",
    tokenizer: str | None = None,
    file_bytes: int = 5 * 10**9,
    ignore_plugins: bool = False,
    adapter: bool = False,
    base: str | None = None,
) -> None:
    """`out` appears only when it is complete."""
    _require_exportable(checkpoint, with_optimizer, dtype, ignore_plugins, adapter)
    require_new_folder(out)
    stored = replace(Stored.of(checkpoint), base_at=base)
    stored, family = _with_peft_base(stored) if adapter else (stored, stored.family)
    stored.require_same_base()
    config = checkpoint.manifest.saved_config()
    model, rope = config.model, config.rope
    stretched = 0 if rope.scaling == "none" else round(rope.factor * (rope.original_context or 0))
    length = max(checkpoint.manifest.state.longest_context, stretched)
    with draft_folder(out) as draft:
        ids, ends = _write_tokenizer(draft, stored, tokenizer, length)
        if adapter:
            write_peft(draft, stored.reader(moments=False), model, dtype, stored.base_name(), family)
            _tell_of_new_ends(stored, ends)
            return
        context, extra = max(length, Trained(stored).context or 0), ids | {"dtype": dtype, "torch_dtype": dtype}
        write_json(draft / "config.json", to_hf_config(model, rope, context, extra, described(stored, "config.json")))
        if key := family.needs_transformers_5(model, rope):
            print(f"load this export with transformers 5: version 4 has no place for its {key}")
        for name, content in stored.source_files().items():
            if name in PROCESSOR_FILES:
                (draft / name).write_bytes(content)
        read = stored.reader(moments=True) if with_optimizer else stored.plain_reader()
        carried = stored.carried()
        write_tensors(draft, read, "weights", model, dtype, file_bytes, carried)
        _tell_of_carried_types(carried, family)
        if with_optimizer:
            for kind in MOMENTS:
                write_tensors(draft / MOMENTS_PART / kind, read, kind, model, dtype, file_bytes)
            if REFERENCE in checkpoint.manifest.files:
                shutil.copyfile(checkpoint.path / REFERENCE, draft / REFERENCE)
            write_manifest(draft, replace(checkpoint.manifest, storage="portable", files=seal_files(draft)))


def _require_exportable(
    checkpoint: Checkpoint, with_optimizer: bool, dtype: str, ignore_plugins: bool, adapter: bool
) -> None:
    path, manifest = checkpoint.path, checkpoint.manifest
    require_newest(checkpoint.passed_over, path)
    if changing := [plugin.name for plugin in manifest.plugins if not (plugin.only_loss or ignore_plugins)]:
        raise InputError(
            f"{path} was trained with the plugin {changing[0]}, whose changes transformers would not make; "
            "if the model is still the stock one, add --ignore_plugins"
        )
    if with_optimizer and not manifest.has_moments:
        raise InputError(f"{path} holds weights only; drop --with_optimizer, or give a full checkpoint")
    if with_optimizer and dtype == "bfloat16":
        raise InputError("--with_optimizer keeps the exact master weights, so it cannot be bf16; drop --dtype")
    if with_optimizer and manifest.base:
        raise InputError(f"{path} has frozen weights, which have no moments; copy that folder itself instead")
    if adapter and not manifest.saved_config().model.lora.rank:
        raise InputError(f"{path} was trained without lora.rank, so it has no adapter; drop --adapter")


def _write_tokenizer(draft: Path, stored: Stored, asked: str | None, length: int) -> tuple[dict[str, Any], list[int]]:
    """With the generation config. Returns the special tokens' ids for config.json, and those that end a text."""
    tokenizer = Trained(stored).tokenizer(asked) if asked or tokenizer_name(stored) else None
    for name, content in _for_length(_tokenizer_files(stored, tokenizer), length).items():
        (draft / name).write_bytes(content)
    ids, generation = special_tokens(stored, tokenizer)
    write_json(draft / "generation_config.json", generation | _raised_limits(generation, ["max_length"], length))
    return ids, as_ids(generation.get("eos_token_id"))


def _tell_of_carried_types(carried: list[StoredTensor], family: Family) -> None:
    codes = sorted({held.code for held in carried})
    if codes:
        print(f"{family.carried} is written as it came, in {', '.join(codes)}")
    if FP8 in codes:
        print(
            "config.json has no quantization_config, since the model itself is widened. A program that uses "
            "the carried FP8 tensors must multiply them by their weight_scale_inv"
        )


def _tell_of_new_ends(stored: Stored, ends: list[int]) -> None:
    config, generation = (described(stored, name) for name in CONFIG_FILES)
    if set(ends) - set(as_ids((config | generation).get("eos_token_id"))):
        print(f"PEFT reads only the base's generation config, so pass eos_token_id={ends} to its generate()")


def _tokenizer_files(stored: Stored, tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """The source's own files wherever they serve, since they may hold forms that other programs need."""
    names = (*TOKENIZER_FILES, PROCESSOR_TEMPLATE)
    source = {name: content for name, content in stored.source_files().items() if name in names}
    if tokenizer is None and not source:
        print("the tokenizer is not known, or was replaced since, so the export has none; --tokenizer adds one")
    if tokenizer is None or came_with(stored, tokenizer):
        return source
    if source:
        print("the export's tokenizer is not the one that came with checkpoint.init_from; --tokenizer chooses another")
    files = tokenizer.files()
    template = _parsed(files, "tokenizer_config.json").get("chat_template")
    if isinstance(stored.family, Wrapper) and isinstance(template, str):
        files["chat_template.jinja"] = template.encode()  # a processor does not look into the tokenizer's config
    return files


def _raised_limits(settings: dict[str, Any], names: list[str], length: int) -> dict[str, int]:
    """Those of `names` that are shorter than `length`, at that length."""
    return {name: length for name in names if isinstance(settings.get(name), int | float) and settings[name] < length}


def _for_length(files: dict[str, bytes], length: int) -> dict[str, bytes]:
    """Raises the lengths at which a tokenizer would cut a text. A file that needs no change keeps its bytes."""
    files = dict(files)
    config = _parsed(files, "tokenizer_config.json")
    if raised := _raised_limits(config, ["model_max_length", "max_len", "max_length"], length):
        files["tokenizer_config.json"] = json.dumps(config | raised, indent=1).encode()
    tokenizer = _parsed(files, "tokenizer.json")
    if raised := _raised_limits(tokenizer.get("truncation") or {}, ["max_length"], length):
        tokenizer["truncation"] |= raised
        files["tokenizer.json"] = json.dumps(tokenizer).encode()
    return files


def _parsed(files: dict[str, bytes], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"the {name} that came with the model is not valid JSON; give --tokenizer") from None


def _with_peft_base(stored: Stored) -> tuple[Stored, Family]:
    """With `base_at` as PEFT finds it from any folder, and that base's family, whose modules the adapter must name.

    Refuses a base on which the adapter would compute otherwise.
    """
    assert stored.base
    started_from = next((name for name in stored.base.names[:1] if Path(name, "config.json").is_file()), None)
    if not (name := stored.base_at or started_from or stored.base_name()):
        raise InputError(f"{stored.path} adapts random weights, which PEFT has nowhere to load from; {_MERGE}")
    base = open_weights(name, "--base", manifest_only)
    trained, loaded = _as_transformers_reads(stored.settings), _as_transformers_reads(base.settings)
    if key := next((key for key in trained if trained[key] != loaded[key]), None):
        raise InputError(
            f"{stored.path} was trained with {key}={show(trained[key])}, but PEFT would load its base {name} with "
            f"{show(loaded[key])}, and an adapter cannot change that; {_MERGE}"
        )
    is_held = base.path.parent.name in (START, BASE)
    if base.manifest and (base.manifest.storage != "portable" or is_held):
        raise InputError(
            f"PEFT cannot load the base of {stored.path}, which is a run's checkpoint; run "
            f"`twinring export {shlex.quote(str(base.path))} DIR` and add --base DIR, or {_MERGE}"
        )
    if is_held:
        raise InputError(
            f"the base of {stored.path} is left only as the run's own copy; "
            f"copy {base.path} to a DIR that stays and add --base DIR, or {_MERGE}"
        )
    return replace(stored, base_at=str(base.path.resolve()) if user_path(name).exists() else name), base.family


def _as_transformers_reads(settings: Settings) -> Settings:
    """Through a config.json and back, so that two spellings of one model are equal, and what has no effect is gone."""
    config = assemble(settings)
    plain = settings_of(assemble(from_hf_config(to_hf_config(config.model, config.rope, 1), "the model")))
    return {key: value for key, value in model_settings(plain).items() if key != "model.family"}
