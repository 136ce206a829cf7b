"""Text to ids and back: raw bytes, or a Hugging Face `tokenizer.json`."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import processors

from common.data.added_tokens import add_tokens, named_tokens, settings_beside
from common.data.long_texts import PIECE, encode_in_pieces
from common.errors import InputError
from common.files import read_text, write_atomically
from common.hub import TEMPLATE_FILES, TOKENIZER_FILES, locate

BYTES = "bytes"
BYTES_EOD = 256
MAX_FILE_MB = 256
LEGEND = "what counts in the loss stands in ⟦brackets⟧"

# For tokenizers that declare no end token, as GPT-2's does not.
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_CACHED_WORDS = 50_000  # BPE remembers the first words that it meets; its own 10,000 are few for a corpus
# Without a class of its own, AutoTokenizer would take the model's, which splits text by other rules.
GENERIC_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any], literal_specials: bool = False) -> None:
        """`config` is that of tokenizer_config.json. With `literal_specials`, `</s>` in a text is plain text."""
        self._backend, self._config = backend, config
        self._backend.encode_special_tokens = literal_specials or bool(config.get("split_special_tokens"))
        self.chat_template: Any = config.get("chat_template")  # a text, a list of named ones, or None
        self.named_tokens = named_tokens(config)
        self._ids: dict[str, int] = self._backend.get_vocab()
        self._added = self._backend.get_added_tokens_decoder()
        self.vocab_size = max(self._ids.values(), default=0) + 1
        # Without the added tokens at its end, for which a model need have no rows.
        self.ordinary_size = max((i for i in self._ids.values() if i not in self._added), default=0) + 1
        self.before_text, after_text = self._added_around_text()
        self.bos_id: int | None = next(iter(self.before_text), None)  # what it puts before a text by itself
        ends = (self._declared("eos"), *after_text[-1:], *map(self.token_id, _USUAL_END_TOKENS))
        self.eod_id = next((token for token in ends if token is not None), None)

    @cached_property
    def digest(self) -> str:
        """Equal for two tokenizers whose ordinary tokens have the same ids."""
        return _digest({token: i for token, i in self._ids.items() if i not in self._added})

    @property
    def vocabulary_digest(self) -> str:
        """Unlike `digest`, this covers the added tokens."""
        return _digest({token: number for number, token in self.vocabulary().items()})

    @property
    def disputed_bos_id(self) -> int | None:
        """A begin token that `add_bos_token` asks for in vain: transformers 5 follows tokenizer.json alone."""
        return self._declared("bos") if self._config.get("add_bos_token") and self.bos_id is None else None

    def begin_texts_with(self, token: int) -> None:
        """So that a saved copy starts a prompt as the documents were started."""
        special = {"id": "bos", "ids": [token], "tokens": [self._backend.id_to_token(token)]}
        template = processors.TemplateProcessing("bos $A", special_tokens=[special])
        self._backend.post_processor = processors.Sequence([*filter(None, [self._backend.post_processor]), template])
        self.bos_id = token

    @property
    def added_tokens(self) -> list[str]:
        """Those that are no ordinary text, such as `<|im_end|>`."""
        return [token.content for token in self._added.values() if token.special or token.content.startswith("<")]

    def encode(self, text: str) -> list[int]:
        """With no special token added."""
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_with_offsets(self, text: str) -> tokenizers.Encoding:
        return self._backend.encode(text, add_special_tokens=False)

    def encode_many(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts end to end, and how many each has."""
        short = [text for text in texts if len(text) <= 2 * PIECE]
        encodings = iter(self._backend.encode_batch_fast(short, add_special_tokens=False))
        ids = array("I")  # takes a list of ints faster than NumPy does
        ends = []
        for text in texts:
            pieces = [next(encodings).ids] if len(text) <= 2 * PIECE else encode_in_pieces(self._encode_fast, text)
            for piece in pieces:
                ids.fromlist(piece)
            ends.append(len(ids))
        return np.frombuffer(ids, np.uint32), np.diff(np.array(ends, np.int64), prepend=0)

    def with_bos(self, ids: list[int]) -> list[int]:
        """After its begin token, if it uses one and they do not begin with it."""
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def decode(self, ids: Iterable[int], specials: bool = True) -> str:
        """With `specials`, special tokens are spelled out. Ids past the vocabulary are left out."""
        known = [int(i) for i in ids if 0 <= i < self.vocab_size]
        return self._backend.decode(known, skip_special_tokens=not specials)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def is_ordinary(self, number: int) -> bool:
        return number < self.ordinary_size and number not in self._added

    def vocabulary(self) -> dict[int, str]:
        return {number: token for token, number in self._ids.items()}

    def files(self) -> dict[str, bytes]:
        """What `transformers.AutoTokenizer` loads, by file name."""
        named: dict[str, str | None] = dict(self.named_tokens)
        for role, token in (("bos_token", self.bos_id), ("eos_token", self.eod_id)):
            if token is not None:
                named.setdefault(role, self._backend.id_to_token(token))
        # Naming a token that is not special yet would make transformers add it, and split texts at it.
        special = {token.content for token in self._added.values()}
        config: dict[str, Any] = {role: token for role, token in named.items() if token in special}
        if self.chat_template is not None:
            config["chat_template"] = self.chat_template
        if "split_special_tokens" in self._config:
            config["split_special_tokens"] = self._config["split_special_tokens"]
        settings = json.dumps(GENERIC_CONFIG | config, indent=1) + "\n"
        return {"tokenizer.json": self._backend.to_str().encode(), "tokenizer_config.json": settings.encode()}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            write_atomically(folder / name, content)

    def _encode_fast(self, text: str) -> list[int]:
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _declared(self, role: str) -> int | None:
        if token := self.named_tokens.get(f"{role}_token"):
            return self.token_id(token)
        number = self._config.get(f"{role}_token_id")
        number = number[0] if isinstance(number, list) and number else number
        return number if isinstance(number, int) and 0 <= number < self.vocab_size else None

    def _added_around_text(self) -> tuple[list[int], list[int]]:
        """Tried on a text of one id that is no token's, since a small vocabulary may have none for any given word."""
        text = self._backend.encode("", add_special_tokens=False)
        text.pad(1, pad_id=self.vocab_size)
        ids = self._backend.post_process(text).ids
        place = ids.index(self.vocab_size)
        return ids[:place], ids[place + 1 :]


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes as ids 0 to 255. It encodes them without the library, which is far slower at that."""

    def __init__(self) -> None:
        # The byte-level alphabet: a visible Latin-1 character stands for itself, the others for U+0100 onwards.
        hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
        alphabet = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|endoftext|>"])
        super().__init__(backend, {"eos_token": "<|endoftext|>", "split_special_tokens": True})

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_many(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        encoded = [text.encode() for text in texts]
        return np.frombuffer(b"".join(encoded), np.uint8), np.fromiter(map(len, encoded), np.int64)


def load_tokenizer(name: str | Path, key: str = "--tokenizer", *, literal_specials: bool = False) -> Tokenizer:
    """`bytes`, a Hub name, a folder or a `tokenizer.json`."""
    if str(name) == BYTES:
        return ByteTokenizer()
    path = locate(str(name), (*TOKENIZER_FILES, *TEMPLATE_FILES, "config.json"), key)
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise InputError(
            f"{key}={name} has no tokenizer.json; write one with transformers' "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER), and give that folder"
        )
    config = settings_beside(file)
    backend = _read_backend(file)
    add_tokens(backend, config, file.parent)
    return Tokenizer(backend, config, literal_specials)


def marked_text(tokenizer: Tokenizer | None, tokens: np.ndarray, counted: np.ndarray) -> str:
    """The text, or with no tokenizer the ids, marked as `LEGEND` says."""
    parts = []
    for counts, run in groupby(zip(tokens.tolist(), counted.tolist(), strict=True), key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
        parts.append(f"⟦{text}⟧" if counts else text)
    return "".join(parts)


def _read_backend(file: Path) -> tokenizers.Tokenizer:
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


def _digest(vocabulary: dict[str, int]) -> str:
    return hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:32]
