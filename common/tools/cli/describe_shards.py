"""What `twinring inspect` says about token shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from common.data.pairs import labelled_texts
from common.data.provenance import common_provenance
from common.data.selection import find_shards
from common.data.shards import Shard, open_shard
from common.data.stream import ShardStream, blocks
from common.data.tokenizer import LEGEND, Tokenizer, load_tokenizer
from common.errors import InputError, printable
from common.wording import count_of

SCAN_TOKENS = 2**28
_SAMPLE_TOKENS = 96
_PART_CHARACTERS = 200  # of each end of a sample pair's part
_BAR_WIDTH = 30
_ANY_ID = 2**31


def describe_shards(
    patterns: Sequence[str],
    seq_len: int,
    tokenizer: str | None = None,
    eod_id: int | None = None,
    bin_dtype: str = "auto",
    scan_tokens: int = SCAN_TOKENS,
) -> list[str]:
    """Lines that are safe to print. Reads every index whole, and the first `scan_tokens` tokens."""
    shards = [open_shard(path, None, bin_dtype) for path in find_shards("path", patterns)]
    name, decoder, eod_id = _tokenizer_and_eod(shards, tokenizer, eod_id)
    stream = ShardStream(shards, _ANY_ID)
    formats = dict.fromkeys(f"{shard.format} {shard.dtype.name}" for shard in shards)
    lines = [f"format: {', '.join(formats)}", f"shards: {len(shards):,}", f"tokens: {len(stream):,}"]
    if not len(stream):
        return lines
    scanned = min(len(stream), scan_tokens)
    extent = "" if scanned == len(stream) else f" in the first {count_of(scanned, 'token', ',')}"
    largest, documents = _scan(stream, scanned, eod_id, seq_len)
    lines.append(f"largest id{extent}: {largest}")
    if decoder:
        lines.append(f"tokenizer: {name}, {decoder.vocab_size} tokens; end of document: {eod_id}")
        if largest >= decoder.vocab_size:
            lines.append("warning: that id is outside this tokenizer's vocabulary, so another made these shards")
    if all(shard.has_documents for shard in stream.shards):
        lines += _indexed_documents(shards, seq_len).lines("")
    elif eod_id is None:
        lines.append("documents: unknown; give --eod_id or --tokenizer")
    else:
        lines += documents.lines(extent)
    if stream.has_pairs:
        return [printable(line) for line in lines + _describe_pairs(stream, decoder)]
    sample = stream.read(0, min(len(stream), _SAMPLE_TOKENS)).tolist()
    if decoder:
        lines.append("sample: " + decoder.decode(sample).replace("\n", "\\n"))
    else:
        lines.append(f"sample (--tokenizer decodes it): {sample[:24]}")
    return [printable(line) for line in lines]


def _describe_pairs(stream: ShardStream, decoder: Tokenizer | None) -> list[str]:
    indexes = {number: shard.index for number, shard in enumerate(stream.shards) if shard.has_pairs and shard.index}
    lines = [f"preference pairs: {sum(index.documents for index in indexes.values()):,}, each one document"]
    if other := next((shard for shard in stream.shards if not shard.has_pairs), None):
        lines.append(f"warning: {other.path} holds no pairs, so one run cannot read all of these shards")
    number, index = next(iter(indexes.items()))
    shard, length = stream.part(number), int(next(index.document_lengths())[0])
    texts = labelled_texts(decoder, shard.read(0, length), shard.counted(0, length), shard.parts(0, length))
    lines.append(f"the first pair{'' if decoder else ' (--tokenizer decodes it)'}; {LEGEND}:")
    for name, text in texts.items():
        if len(text) > 2 * _PART_CHARACTERS:
            text = f"{text[:_PART_CHARACTERS]} [...] {text[-_PART_CHARACTERS:]}"
        lines.append(f"  {name}: " + text.replace("\n", "\\n"))
    return lines


@dataclass
class _Documents:
    """Lengths, counted in bins that end at powers of two."""

    seq_len: int
    counts: np.ndarray = field(default_factory=lambda: np.zeros(64, np.int64))
    tokens: np.ndarray = field(default_factory=lambda: np.zeros(64, np.int64))
    tokens_in_long: int = 0
    longest: int = 0

    def add(self, lengths: np.ndarray) -> None:
        bins = np.frexp(np.maximum(lengths - 1, 0))[1]
        np.add.at(self.counts, bins, 1)
        np.add.at(self.tokens, bins, lengths)
        self.tokens_in_long += int(lengths[lengths > self.seq_len].sum())
        self.longest = max(self.longest, int(lengths.max(initial=0)))

    def lines(self, extent: str) -> list[str]:
        count, total = int(self.counts.sum()), int(self.tokens.sum())
        lines = [
            f"documents{extent}: {count:,}; mean length {total / count:,.0f}, longest {self.longest:,}",
            f"{'length up to':>14}{'documents':>13}{'tokens':>8}",
        ]
        used = np.flatnonzero(self.counts)
        for power in range(used[0], used[-1] + 1):
            bar = "#" * round(_BAR_WIDTH * self.counts[power] / self.counts.max())
            lines.append(f"{2**power:>14,}{self.counts[power]:>13,}{self.tokens[power] / total:>8.1%}  {bar}".rstrip())
        return [*lines, f"tokens in documents longer than {self.seq_len:,}: {self.tokens_in_long / total:.1%}"]


def _tokenizer_and_eod(
    shards: list[Shard], name: str | None, eod_id: int | None
) -> tuple[str | None, Tokenizer | None, int | None]:
    known = common_provenance((shard.path, shard.provenance) for shard in shards)
    if known is None:
        decoder = load_tokenizer(name) if name else None
        return name, decoder, decoder.eod_id if decoder and eod_id is None else eod_id
    path, provenance = known
    decoder = load_tokenizer(name or provenance.loadable_tokenizer(path))
    if decoder.digest != provenance.tokenizer_digest:
        raise InputError(f"{path} was made with another tokenizer; give --tokenizer {provenance.tokenizer}")
    return name or provenance.tokenizer, decoder, provenance.eod_id if eod_id is None else eod_id


def _scan(stream: ShardStream, count: int, eod_id: int | None, seq_len: int) -> tuple[int, _Documents]:
    """The largest id, and the documents as the document mask would see them."""
    largest, documents, last_end = 0, _Documents(seq_len), 0
    for start, block in blocks(stream, count):
        largest = max(largest, int(block.max()))
        if eod_id is not None:
            ends = np.flatnonzero(block == eod_id) + start + 1
            ends = ends[ends > 1]  # llm.c opens with the token, which ends nothing
            documents.add(np.diff(ends, prepend=last_end))
            last_end = int(ends[-1]) if len(ends) else last_end
    if last_end < count:
        documents.add(np.array([count - last_end]))
    return largest, documents


def _indexed_documents(shards: list[Shard], seq_len: int) -> _Documents:
    documents = _Documents(seq_len)
    for shard in shards:
        for lengths in shard.index.document_lengths() if shard.index else ():
            documents.add(lengths)
    return documents
