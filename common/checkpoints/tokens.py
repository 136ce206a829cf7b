"""A stored model's tokenizer and special tokens.

A checkpoint holds up to two tokenizers: under `source/` the one that came with `init_from`, and under `tokenizer/` the
one that made its data. The second is the model's own.
"""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.checkpoints.catalog import CHECKPOINTS, START, WEIGHTS_ONLY
from common.checkpoints.manifest import TOKENIZER, Manifest
from common.checkpoints.stored import Stored
from common.data.corpus import reopen_corpus
from common.data.provenance import TOKENIZER_SUFFIX
from common.data.sources import Corpus
from common.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from common.errors import InputError
from common.files import read_json
from common.hub import CONFIG_FILES
from common.model.families import about_the_text_model

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OTHER_VOCABULARIES = ("tokenizer.model", "vocab.json")
_MENDED = "mended"
Json = dict[str, Any]


def tokenizer_name(stored: Stored) -> str | None:
    """What `load_tokenizer` takes."""
    manifest = stored.manifest
    named = manifest.tokenizer if manifest else None
    if stored.is_native and named == BYTES:
        return BYTES
    if (stored.path / TOKENIZER).is_dir():
        return str(stored.path / TOKENIZER)
    if manifest and named and _was_prepared_again(manifest, named):
        named = None
    if stored.is_native and named and Path(named).is_dir():
        return named
    return _source_tokenizer(stored) or named


def bind_tokenizer(
    corpus: Corpus, stored: Stored | None, allow_other: bool, warn: Callable[[str], None]
) -> Tokenizer | None:
    """The tokenizer of a model that goes on with this data. Refuses data whose ids the model would misread."""
    of_data = corpus.own_tokenizer()
    if stored is None:
        return of_data
    for file in CONFIG_FILES:
        described(stored, file)
    if not (name := tokenizer_name(stored)):
        if corpus.by_tokenizer and any((stored.source_folder / file).is_file() for file in _OTHER_VOCABULARIES):
            reason = "it has no tokenizer.json, which save_pretrained would write"
            _require_permission(corpus, stored, allow_other, reason)
        return of_data
    if not corpus.by_tokenizer:
        warn(f"the shards do not say which tokenizer made them; make sure that it is that of {stored.path}")
    try:
        of_model = load_tokenizer(name, "the model's tokenizer")
    except InputError as error:
        if not stored.manifest:  # its files can be mended
            raise
        _require_permission(corpus, stored, allow_other, str(error))
        return of_data
    if (clash := corpus.clash_with(of_model)) is None:
        return of_data or of_model
    problem = f"the data was made with tokenizer {corpus.tokenizer}, but {stored.path} has another: {clash}"
    if not allow_other:
        raise InputError(
            f"{problem}. Prepare the data again with --tokenizer {name}, or give --data.allow_other_tokenizer"
        )
    warn(f"{problem}. The model must learn those ids anew")
    return of_data


def _require_permission(corpus: Corpus, stored: Stored, allow_other: bool, reason: str) -> None:
    """To go on without the model's tokenizer. The data that it was trained on needs none."""
    is_its_own = stored.manifest is not None and stored.manifest.data_fingerprint == corpus.fingerprint
    if not (allow_other or is_its_own):
        raise InputError(
            f"cannot check the data against the tokenizer of {stored.path}: {reason}. "
            "If that tokenizer made the data, give --data.allow_other_tokenizer"
        )


def require_source_tokenizer(stored: Stored) -> None:
    """It tells which of the source's special-token ids still hold."""
    if name := _source_tokenizer(stored):
        load_tokenizer(name)


def came_with(stored: Stored, tokenizer: Tokenizer) -> bool:
    """Whether the files that came with the model hold this tokenizer, and so can stand for it."""

    def essence(each: Tokenizer) -> tuple[object, ...]:
        files = each.files()
        return files["tokenizer.json"], each.eod_id, json.loads(files["tokenizer_config.json"]).get("chat_template")

    source = _load_source_tokenizer(stored)
    return source is not None and essence(source) == essence(tokenizer)


def end_tokens(
    stored: Stored | None, tokenizer: Tokenizer, chat_end: int | None = None, corpus: Corpus | None = None
) -> list[int]:
    """Where decoding stops: as an export's does, and at the chat template's end of a turn, if one is in use."""
    ends = as_ids(special_tokens(stored, tokenizer, corpus)[1].get("eos_token_id"))
    return list(dict.fromkeys([*ends, *as_ids(chat_end)]))


def suppressed_tokens(stored: Stored, tokenizer: Tokenizer) -> list[int]:
    """Those that decoding never chooses."""
    return as_ids(special_tokens(stored, tokenizer)[1].get("suppress_tokens"))


def special_tokens(
    stored: Stored | None, tokenizer: Tokenizer | None, corpus: Corpus | None = None
) -> tuple[Json, Json]:
    """The ids for config.json, and the generation config: the source's, as far as they hold for this tokenizer.

    With `corpus`, those of the checkpoints of a run that goes on from `stored` with that data.
    """
    still_holds = _keeps_its_meaning(stored, tokenizer)
    data = corpus or (stored.manifest if stored else None)
    trained_end, turn_end = (data.eod_id, data.turn_end_id) if data else (None, None)
    ids: Json = dict.fromkeys(TOKEN_IDS)
    if tokenizer:
        ids |= {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eod_id}
    if trained_end is not None:
        ids["eos_token_id"] = trained_end
    config, generation = (described(stored, name) if stored else {} for name in CONFIG_FILES)
    ids |= _holding({name: about_the_text_model(config).get(name) for name in TOKEN_IDS}, still_holds)
    generation = {name: value for name, value in ids.items() if value is not None} | _holding(generation, still_holds)

    ends = as_ids(generation.get("eos_token_id"))
    for end in (trained_end, turn_end):
        if end is not None and end not in ends:
            ends = [end, *ends]
            generation["eos_token_id"] = ends
    suppressed = set(as_ids(generation.pop("suppress_tokens", None)))
    if stored and tokenizer and not came_with(stored, tokenizer):
        # The padding rows stay, so that logits and moments are unchanged, but nothing may sample them.
        suppressed |= set(range(tokenizer.vocab_size, stored.settings["model.vocab_size"]))
    if suppressed := suppressed - set(ends):
        generation["suppress_tokens"] = sorted(suppressed)
    return ids, generation


def described(stored: Stored, file: str) -> Json:
    """config.json or generation_config.json of the Hugging Face model that this is, or started from."""
    path = stored.source_folder / file
    try:
        return _read_description(path) if os.path.lexists(path) else {}
    except InputError as error:
        if not stored.manifest:
            raise
        # Format 1 took these files unread, and its checksums forbid an edit.
        is_in_a_run = stored.path.parent.name in (CHECKPOINTS, WEIGHTS_ONLY, START)
        mended = (stored.path.parent.parent if is_in_a_run else stored.path) / _MENDED / file
        if not mended.is_file():
            raise InputError(f"{error}. If it came so with the model, save a corrected copy as {mended}") from None
    return _read_description(mended)


def _read_description(path: Path) -> Json:
    content = read_json(path)
    for name in (*TOKEN_IDS, "suppress_tokens"):
        value = content.get(name)
        if value is not None and as_ids(value) != (value if isinstance(value, list) else [value]):
            raise InputError(f"{path} sets {name}={value!r:.100}; write a token's number there, or a list of them")
    return content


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


def _keeps_its_meaning(stored: Stored | None, tokenizer: Tokenizer | None) -> Callable[[int], bool]:
    if not (stored and tokenizer and (source := _load_source_tokenizer(stored))):
        return lambda _: True
    before, now = source.vocabulary(), tokenizer.vocabulary()
    return lambda number: before.get(number) == now.get(number)


def _source_tokenizer(stored: Stored) -> str | None:
    return str(stored.source_folder) if os.path.lexists(stored.source_folder / "tokenizer.json") else None


def _load_source_tokenizer(stored: Stored) -> Tokenizer | None:
    with contextlib.suppress(InputError):  # refused, unless --tokenizer stands in for it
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
