"""Text to ids and back: raw bytes, or a Hugging Face `tokenizer.json`."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from common.errors import InputError
from common.files import read_json, read_text, write_atomically, write_json
from common.hub import TOKENIZER_FILES, locate

if TYPE_CHECKING:
    import tokenizers

BYTES = "bytes"
BYTES_EOD = 256
MAX_FILE_MB = 256

# For tokenizers that declare no end token, as GPT-2's does not.
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_KEPT = ("chat_template", "split_special_tokens")
_CACHED_WORDS = 50_000  # BPE remembers the first words that it meets; its own 10,000 are few for a corpus
# Without a class of its own, AutoTokenizer would take the model's, which splits text by other rules.
_GENERIC_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


class Tokenizer(Protocol):
    vocab_size: int
    bos_id: int | None  # what the tokenizer itself puts before a text; None if it puts nothing
    eod_id: int | None

    @property
    def digest(self) -> str:
        """Equal for two tokenizers whose ordinary tokens have the same ids."""

    def encode(self, text: str) -> list[int]:
        """The whole text, with no special token added."""

    def encode_many(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts end to end, and how many each has."""

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out; ids past the vocabulary are left out."""

    def token_id(self, token: str) -> int | None: ...

    def save(self, folder: Path) -> None:
        """Write the files that `transformers.AutoTokenizer` loads."""


def load_tokenizer(name: str | Path, key: str = "--tokenizer", *, literal_specials: bool = False) -> Tokenizer:
    """`bytes`, a Hub name, a folder or a `tokenizer.json`. With `literal_specials`, `</s>` in a text is plain text."""
    if str(name) == BYTES:
        return ByteTokenizer()
    path = locate(str(name), (*TOKENIZER_FILES, "config.json"), key)
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise InputError(
            f"{key}={name} has no tokenizer.json; write one with transformers' "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER), and give that folder"
        )
    return FileTokenizer(file, literal_specials)


class ByteTokenizer:
    """UTF-8 bytes as ids 0 to 255."""

    _END = "<|endoftext|>"

    def __init__(self) -> None:
        self.vocab_size = BYTES_EOD + 1
        self.bos_id: int | None = None
        self.eod_id: int | None = BYTES_EOD

    @property
    def digest(self) -> str:
        return _digest(_byte_vocabulary())

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_many(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        encoded = [text.encode() for text in texts]
        return np.frombuffer(b"".join(encoded), np.uint8), np.fromiter(map(len, encoded), np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        pieces = (self._END.encode() if i == BYTES_EOD else bytes([i]) for i in ids if 0 <= i <= BYTES_EOD)
        return b"".join(pieces).decode(errors="replace")

    def token_id(self, token: str) -> int | None:
        return BYTES_EOD if token == self._END else None

    def save(self, folder: Path) -> None:
        import tokenizers

        backend = tokenizers.Tokenizer(tokenizers.models.BPE(_byte_vocabulary(), []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([self._END])
        _save(folder, backend, {"eos_token": self._END, "split_special_tokens": True})


class FileTokenizer:
    def __init__(self, file: Path, literal_specials: bool) -> None:
        self._config = _settings_beside(file)
        self._backend = _read_backend(file)
        self._backend.encode_special_tokens = literal_specials or bool(self._config.get("split_special_tokens"))
        self.vocab_size: int = max(self._backend.get_vocab().values(), default=0) + 1
        self.bos_id, appended = self._added_around_text()
        ends = (self._declared("eos"), appended, *map(self.token_id, _USUAL_END_TOKENS))
        self.eod_id = next((token for token in ends if token is not None), None)

    @cached_property
    def digest(self) -> str:
        added = self._backend.get_added_tokens_decoder()
        return _digest({token: i for token, i in self._backend.get_vocab().items() if i not in added})

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_many(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = array("I")  # takes a list of ints faster than NumPy does
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return np.frombuffer(ids, np.uint32), np.fromiter(map(len, encodings), np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids if 0 <= i < self.vocab_size], skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def save(self, folder: Path) -> None:
        named = {role: self._config.get(role) for role in _ROLES}
        for role, token in (("bos_token", self.bos_id), ("eos_token", self.eod_id)):
            if token is not None:
                named[role] = self._backend.id_to_token(token)
        # Naming a token that is not special yet would make transformers add it, and split texts at it.
        special = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        config = {role: token for role, token in named.items() if isinstance(token, str) and token in special}
        _save(folder, self._backend, config | {name: self._config[name] for name in _KEPT if name in self._config})

    def _declared(self, role: str) -> int | None:
        token, number = self._config.get(f"{role}_token"), self._config.get(f"{role}_token_id")
        if isinstance(token, str):
            return self.token_id(token)
        return number if isinstance(number, int) and 0 <= number < self.vocab_size else None

    def _added_around_text(self) -> tuple[int | None, int | None]:
        probe = self._backend.post_process(self._probe())
        first, last = (probe.ids[end] if probe.special_tokens_mask[end] else None for end in (0, -1))
        if first is None and self._config.get("add_bos_token") and (first := self._declared("bos")) is not None:
            _put_before_texts(self._backend, first)
        return first, last

    def _probe(self) -> "tokenizers.Encoding":
        """Any encoding of at least one token, which a small vocabulary may not have for a letter."""
        for text in chain(["a"], filter(None, map(self._backend.id_to_token, range(self.vocab_size)))):
            try:
                if encoding := self._backend.encode(text, add_special_tokens=False):
                    return encoding
            except Exception:  # the library raises nothing narrower
                continue
        raise InputError("the tokenizer turns no text into tokens; check its tokenizer.json")


def _read_backend(file: Path) -> "tokenizers.Tokenizer":
    import tokenizers

    text = read_text(file, MAX_FILE_MB)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} is not a tokenizer ({str(error)[:200]!r}); give a tokenizer.json") from None
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None  # it would give other ids each time
    if hasattr(backend.model, "_resize_cache"):
        backend.model._resize_cache(_CACHED_WORDS)
    return backend


def _put_before_texts(backend: "tokenizers.Tokenizer", token: int) -> None:
    """Older configs ask for this with a flag that a saved copy's generic class would ignore."""
    from tokenizers import processors

    special = {"id": "bos", "ids": [token], "tokens": [backend.id_to_token(token)]}
    template = processors.TemplateProcessing("bos $A", special_tokens=[special])
    backend.post_processor = processors.Sequence([*filter(None, [backend.post_processor]), template])


def _settings_beside(file: Path) -> dict[str, Any]:
    """What the neighbouring files say about special tokens; the later file wins."""
    settings: dict[str, Any] = {}
    if file.name != "tokenizer.json":  # a renamed file's neighbours may belong to another tokenizer
        return settings
    for name in ("config.json", "special_tokens_map.json", "tokenizer_config.json"):
        if (path := file.with_name(name)).is_file():
            settings |= {key: value for key, value in read_json(path).items() if value is not None}
    if (template := file.with_name("chat_template.jinja")).is_file():
        settings["chat_template"] = read_text(template, MAX_FILE_MB)
    return settings | {role: settings[role].get("content") for role in _ROLES if isinstance(settings.get(role), dict)}


def _save(folder: Path, backend: "tokenizers.Tokenizer", config: dict[str, Any]) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "tokenizer.json", backend.to_str())
    write_json(folder / "tokenizer_config.json", _GENERIC_CONFIG | config)


def _byte_vocabulary() -> dict[str, int]:
    """The byte-level alphabet: a visible Latin-1 character stands for itself, the others for U+0100 onwards."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


def _digest(vocabulary: dict[str, int]) -> str:
    return hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:32]
