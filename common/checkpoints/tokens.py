"""A stored model's tokenizer and special tokens.

A checkpoint holds up to two tokenizers: under `source/` the one that came with `init_from`, and under `tokenizer/` the
one that made its data. The second is the model's own.
"""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.checkpoints.manifest import TOKENIZER, Manifest
from common.checkpoints.stored import Stored
from common.data.corpus import Corpus, reopen_corpus
from common.data.provenance import TOKENIZER_SUFFIX
from common.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from common.errors import InputError
from common.files import read_json

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
Json = dict[str, Any]


def tokenizer_name(stored: Stored) -> str | None:
    """What `load_tokenizer` takes."""
    manifest = stored.manifest
    is_native = manifest is not None and manifest.storage != "portable"
    named = manifest.tokenizer if manifest else None
    if is_native and named == BYTES:
        return BYTES
    if (stored.path / TOKENIZER).is_dir():
        return str(stored.path / TOKENIZER)
    if manifest and named and _was_prepared_again(manifest, named):
        named = None
    if is_native and named and Path(named).is_dir():
        return named
    return _source_tokenizer(stored) or named


def bind_tokenizer(
    corpus: Corpus, stored: Stored | None, allow_other: bool, warn: Callable[[str], None]
) -> Tokenizer | None:
    """The tokenizer of a model that goes on with this data. Refuses data whose ids the model would misread."""
    datas = corpus.own_tokenizer()
    if stored is None or not (name := tokenizer_name(stored)):
        return datas
    if not corpus.made:
        warn(f"the shards do not say which tokenizer made them; make sure that it is that of {stored.path}")
    try:
        models = load_tokenizer(name, "the model's tokenizer")
    except InputError as error:
        if Path(name).is_relative_to(stored.path):
            raise
        warn(f"cannot hold the data against the tokenizer of {stored.path}: {error}")
        return datas
    if (clash := corpus.clash_with(models)) is None:
        return datas or models
    problem = f"the data was made with tokenizer {corpus.tokenizer}, but {stored.path} has another: {clash}"
    if not allow_other:
        raise InputError(
            f"{problem}. Prepare the data again with --tokenizer {name}, or give --data.allow_other_tokenizer"
        )
    warn(f"{problem}. The model must learn those ids anew")
    return datas


def came_with(stored: Stored, tokenizer: Tokenizer) -> bool:
    """Whether the files that came with the model hold this tokenizer, and so can stand for it."""

    def essence(each: Tokenizer) -> tuple[object, ...]:
        files = each.files()
        return files["tokenizer.json"], each.eod_id, json.loads(files["tokenizer_config.json"]).get("chat_template")

    source = _load_source_tokenizer(stored)
    return source is not None and essence(source) == essence(tokenizer)


def special_tokens(stored: Stored, tokenizer: Tokenizer | None, warn: Callable[[str], None]) -> tuple[Json, Json]:
    """The ids for config.json, and the generation config: the source's, as far as they hold for this tokenizer."""
    still_holds = _keeps_its_meaning(stored, tokenizer)
    trained_end = stored.manifest.eod_id if stored.manifest else None
    ids: Json = dict.fromkeys(TOKEN_IDS)
    if tokenizer:
        ids |= {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eod_id}
    if trained_end is not None:
        ids["eos_token_id"] = trained_end
    config, generation = (described(stored, name, warn) for name in ("config.json", "generation_config.json"))
    ids |= _holding({name: config.get(name) for name in TOKEN_IDS}, still_holds)
    generation = {name: value for name, value in ids.items() if value is not None} | _holding(generation, still_holds)

    ends = as_ids(generation.get("eos_token_id"))
    for end in (trained_end, stored.manifest.turn_end_id if stored.manifest else None):
        if end is not None and end not in ends:
            ends = [end, *ends]
            generation["eos_token_id"] = ends
    suppressed = set(as_ids(generation.pop("suppress_tokens", None)))
    if tokenizer and not came_with(stored, tokenizer):
        # The padding rows stay, so that logits and moments are unchanged, but nothing may sample them.
        suppressed |= set(range(tokenizer.vocab_size, stored.settings["model.vocab_size"]))
    if suppressed := suppressed - set(ends):
        generation["suppress_tokens"] = sorted(suppressed)
    return ids, generation


def described(stored: Stored, file: str, warn: Callable[[str], None]) -> Json:
    """config.json or generation_config.json of the Hugging Face model that this is, or started from."""
    path = stored.source_folder / file
    try:
        return read_json(path) if path.is_file() else {}
    except InputError:  # a checkpoint's files cannot be mended, since their checksums are sealed
        warn(f"{path} is not valid JSON, so its settings are left out")
        return {}


def as_ids(value: object) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]


def _holding(settings: Json, still_holds: Callable[[int], bool]) -> Json:
    """Without the ids that have lost their meaning."""
    kept = {}
    for name, value in settings.items():
        if not name.endswith(("_token_id", "suppress_tokens")):
            kept[name] = value
        elif ids := list(filter(still_holds, as_ids(value))):
            kept[name] = ids if isinstance(value, list) else value
    return kept


def _keeps_its_meaning(stored: Stored, tokenizer: Tokenizer | None) -> Callable[[int], bool]:
    if not (tokenizer and (source := _load_source_tokenizer(stored))):
        return lambda _: True
    before, now = source.vocabulary(), tokenizer.vocabulary()
    return lambda number: before.get(number) == now.get(number)


def _source_tokenizer(stored: Stored) -> str | None:
    return str(stored.source_folder) if (stored.source_folder / "tokenizer.json").is_file() else None


def _load_source_tokenizer(stored: Stored) -> Tokenizer | None:
    with contextlib.suppress(InputError):  # format 1 took these files unread
        return load_tokenizer(name) if (name := _source_tokenizer(stored)) else None
    return None


def _was_prepared_again(manifest: Manifest, name: str) -> bool:
    """Format 1 knows the tokenizer by the path of the shards' copy, which `prepare --overwrite` replaces."""
    if not (name.endswith(TOKENIZER_SUFFIX) and Path(name.removesuffix(TOKENIZER_SUFFIX) + ".bin").exists()):
        return False
    config = manifest.saved_config()
    try:
        corpus = reopen_corpus(config.data, config.model.vocab_size, manifest.data_fingerprint)
    except InputError:
        return True
    return corpus.fingerprint != manifest.data_fingerprint
