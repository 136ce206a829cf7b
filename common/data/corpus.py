"""A run's training and validation data, opened and checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.config.schema import DataConfig
from common.data import builtin
from common.data.shards import find_shards, open_shard
from common.data.stream import ArrayStream, ShardStream, TokenStream, fingerprint
from common.errors import InputError


@dataclass(frozen=True)
class Corpus:
    train: TokenStream
    val: TokenStream | None
    fingerprint: str  # of the training tokens
    eod_id: int | None
    tokenizer: str | None  # "bytes", a Hub name or a path, where the data says what made it

    def describe(self, seq_len: int, planned_tokens: int) -> list[str]:
        """Lines for the banner."""
        epochs = planned_tokens / (whole_windows(self.train, seq_len) * seq_len)
        lines = [f"train: {_size(self.train)}; the run reads {epochs:.3g} epochs"]
        return lines + ([f"val: {_size(self.val)}"] if self.val else [])


def open_corpus(data: DataConfig, vocab_size: int) -> Corpus:
    if not data.train:
        raise InputError("data.train is not set; give token shards, or builtin:stdlib to try things out")
    train = open_stream("data.train", data.train, data.seq_len, vocab_size)
    val = open_stream("data.val", data.val, data.seq_len, vocab_size) if data.val else None
    is_builtin = isinstance(train, ArrayStream)
    eod_id = builtin.BYTES_EOD if data.eod_id is None and is_builtin else data.eod_id
    if data.document_mask and eod_id is None:
        raise InputError("data.document_mask needs data.eod_id, the token that ends a document (50256 for GPT-2)")
    return Corpus(train, val, fingerprint(train), eod_id, "bytes" if is_builtin else None)


def open_stream(key: str, patterns: Sequence[str], seq_len: int, vocab_size: int) -> TokenStream:
    stream: TokenStream
    if len(patterns) == 1 and patterns[0].startswith(builtin.PREFIX):
        stream = ArrayStream(builtin.builtin_tokens(patterns[0], vocab_size))
    else:
        stream = ShardStream([open_shard(path, vocab_size) for path in find_shards(key, patterns)], vocab_size)
    if whole_windows(stream, seq_len) < 1:
        raise InputError(
            f"{key}={', '.join(patterns)} holds {len(stream)} tokens, but one window of data.seq_len={seq_len} "
            f"needs {seq_len + 1}; give more data or a shorter length"
        )
    return stream


def absolute_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    """The same data, named so that a resume from another working directory finds it."""
    return tuple(p if p.startswith(builtin.PREFIX) else str(Path(p).expanduser().absolute()) for p in patterns)


def whole_windows(stream: TokenStream, seq_len: int) -> int:
    return (len(stream) - 1) // seq_len


def _size(stream: TokenStream) -> str:
    shards = f" in {len(stream.shards)} shards" if isinstance(stream, ShardStream) else ""
    return f"{len(stream):,} tokens{shards}"
