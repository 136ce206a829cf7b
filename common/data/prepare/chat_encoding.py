"""A worker's task under `--chat`: one chunk of records to the bytes of their tokens and of their mask."""

import json
from bisect import bisect_right
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from common.data import pairs
from common.data.chat.sandbox import Unrenderable
from common.data.chat.trace import Span
from common.data.chat_template import ChatTemplate
from common.data.prepare.chunks import Chunk
from common.data.prepare.conversations import PREFERENCES, Completion, Conversation, Labelled, example_of, fields_of
from common.data.prepare.encoding import SPLITS, Encoded, Encoder
from common.data.prepare.preferences import EQUAL, ChatPair, TextPair, is_pair, pair_of
from common.data.prepare.records import Broken, Format, Reading, Record, matching_name, value_of
from common.errors import InputError

_Example = Conversation | Completion | Labelled | ChatPair | TextPair
_Repair = Callable[[str], str]


class _Document(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray  # a byte for each token
    key: str  # decides its split


class ChatEncoder(Encoder):
    def _encode(self, chunk: Chunk, result: Encoded) -> None:
        if chunk.kind is Format.TEXT:
            raise InputError(f"{chunk.path} is plain text, and --chat reads JSON, Parquet or Arrow; drop one of them")
        by_split: dict[str, list[_Document]] = {split: [] for split in SPLITS}
        for number, record in chunk.records:
            where = chunk.where(number)
            try:
                example = self._example(record)
                document = self._document(example, partial(result.repaired, where=where))
            except (Broken, Unrenderable) as error:
                result.count("broken", f"{chunk.where(number + getattr(error, 'lines_in', 0))}: {error}")
                continue
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            result.count("pairs" if isinstance(example, TextPair | ChatPair) else "conversations", where)
            by_split[self._split_of(document.key)].append(document)
        for split, documents in by_split.items():
            result.parts[f"{split}.bin"] = b"".join(ids.astype(self._dtype).tobytes() for ids, _, _ in documents)
            result.parts[f"{split}.mask"] = b"".join(mask.tobytes() for _, mask, _ in documents)
            result.parts[f"{split}.lengths"] = np.array([len(ids) for ids, _, _ in documents], "<i4").tobytes()
        targets = (pairs.counted_in(document.mask)[1:].sum() for document in by_split["train"])
        result.counts["counted in train"] = int(sum(targets))

    def _example(self, record: Record) -> _Example:
        """A list of messages that the user has named is a conversation, even beside chosen and rejected."""
        reading, has_template = self._recipe.reading, bool(self._tokenizer.chat_template)
        field = None if reading.text_field == Reading.text_field else reading.text_field
        value = value_of(record, reading)
        may_be_pair = isinstance(value, dict) and not (field and matching_name(field, value))
        if may_be_pair and is_pair(found := fields_of(value)):
            return pair_of(found, has_template)
        return example_of(value, field, has_template)

    def _document(self, example: _Example, repaired: _Repair) -> _Document:
        if isinstance(example, Labelled):
            if not 0 <= min(example.ids) <= max(example.ids) < self._tokenizer.vocab_size:
                raise Broken(f"its input_ids go outside the tokenizer's {self._tokenizer.vocab_size} tokens")
            return _Document(np.array(example.ids), np.array(example.counted), json.dumps(example.ids))
        if isinstance(example, Completion):
            text = repaired(example.prompt + example.completion)
            return _Document(*self._framed(self._tokenized(text, [(len(example.prompt), len(text))])), text)
        if isinstance(example, Conversation):
            text, answers = self._rendered(example)
            text = repaired(text)
            return _Document(*self._tokenized(text, answers), text)
        if isinstance(example, TextPair):
            return _joined(*self._plain_sides(example, repaired))
        rendered = map(self._rendered, (example.chosen, example.rejected))
        return _joined(*(self._tokenized(repaired(text), answers) for text, answers in rendered))

    def _rendered(self, conversation: Conversation) -> tuple[str, list[Span]]:
        text, answers = self._template.answers(conversation.messages, conversation.tools, conversation.options)
        return text, [span for spans in compress(answers, conversation.learnt) for span in spans]

    def _plain_sides(self, pair: TextPair, repaired: _Repair) -> list[pairs.Side]:
        """As in TRL's DPOTrainer, both count from where either parts from the tokens of the prompt alone."""
        prompt = self._framed(self._tokenized(repaired(pair.prompt), []), ends=False).ids
        texts = (repaired(pair.prompt + answer) for answer in (pair.chosen, pair.rejected))
        sides = [self._framed(self._tokenized(text, [])).ids for text in texts]
        shared = min(pairs.common_length(prompt.tolist(), ids.tolist()) for ids in sides)
        return [pairs.Side(ids, np.arange(len(ids)) >= shared) for ids in sides]

    @cached_property
    def _template(self) -> ChatTemplate:
        now = datetime.fromisoformat(self._recipe.today) if self._recipe.today else None
        return ChatTemplate(self._tokenizer, self._recipe.tokenizer_name, now)

    def _tokenized(self, text: str, answers: list[Span]) -> pairs.Side:
        """The whole text is tokenized at once, so a token that straddles an answer's edge is whole, and counts."""
        encoding = self._tokenizer.encode_with_offsets(text)
        ids = np.array(encoding.ids, np.int64)
        counted = np.zeros(len(ids), bool)
        for start, stop in answers:
            if start < stop and len(ids):
                counted[_overlapping(encoding, start, stop)] = True
        return pairs.Side(ids, counted)

    def _framed(self, text: pairs.Side, ends: bool = True) -> pairs.Side:
        """A text that no template frames gets the begin and end tokens."""
        if self._recipe.bos_doubt:
            raise InputError(self._recipe.bos_doubt)
        ids, counted = text
        bos_id, eod_id = self._recipe.bos_id, self._recipe.eod_id
        if bos_id is not None and ids[:1].tolist() != [bos_id]:
            ids, counted = np.r_[bos_id, ids], np.r_[False, counted]
        if ends and eod_id is not None and ids[-1:].tolist() != [eod_id]:
            ids, counted = np.r_[ids, eod_id], np.r_[counted, True]
        return pairs.Side(ids, counted)


def _joined(chosen: pairs.Side, rejected: pairs.Side) -> _Document:
    """Its split goes by its prompt, so that no prompt is both trained on and held out."""
    if np.array_equal(chosen.ids, rejected.ids):
        raise Broken(f"as tokens, {EQUAL}")
    for name, side in zip(PREFERENCES, (chosen, rejected), strict=True):
        if not side.counted.any():
            raise Broken(f"as tokens, its {name} answer is empty")
    shared = pairs.shared_length(chosen, rejected)
    if not shared:
        raise Broken("no token comes before its answers (give it a prompt, or give --bos)")
    return _Document(*pairs.stored(chosen, rejected, shared), chosen.ids[:shared].tobytes().hex())


def _overlapping(encoding: Any, start: int, stop: int) -> slice:
    """By the tokens' ends alone, since a tokenizer may trim the spaces from their starts."""

    def end(token: int) -> int:
        return encoding.token_to_chars(token)[1]

    tokens = range(len(encoding))
    first = bisect_right(tokens, start, key=end)
    last = min(bisect_right(tokens, stop - 1, key=end), len(tokens) - 1)
    return slice(first, bisect_right(tokens, end(last), key=end))  # a character's bytes end alike
