"""A run's training and validation data, opened and checked."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from common.config.checks import check_sources
from common.config.schema import DataConfig
from common.data import builtin
from common.data.discovery import find_shards
from common.data.mixture import Source, shares_of
from common.data.origin import Origin, common_origin
from common.data.shards import Shard, open_shard
from common.data.stream import ArrayStream, ShardStream, StreamPart, TokenStream, fingerprint
from common.data.tokenizer import BYTES, ByteTokenizer, load_tokenizer
from common.errors import InputError


@dataclass(frozen=True)
class Corpus:
    train: tuple[Source, ...]
    val: tuple[Source, ...] | None
    fingerprint: str  # of the training tokens and their shares
    eod_id: int | None
    tokenizer: str | None  # "bytes", a Hub name or a path, where the data says what made it
    tokenizer_digest: str | None = None
    warnings: tuple[str, ...] = ()

    def describe(self, seq_len: int, planned_tokens: int) -> list[str]:
        """Lines for the banner."""
        lines = []
        for source in self.train:
            epochs = float(planned_tokens * source.share / (whole_windows(source.stream, seq_len) * seq_len))
            repeats = ", so it repeats" if epochs > 1 else ""
            lines.append(f"{_label('train', source)}: {_size(source)}; the run reads {epochs:.3g} epochs{repeats}")
        lines += [f"{_label('val', source)}: {_size(source)}" for source in self.val or ()]
        return lines + list(self.warnings)

    def check_model_tokenizer(self, model_folder: Path) -> None:
        """Refuse a model that learned other meanings for these ids. Where either side does not say, all is well."""
        if self.tokenizer_digest is None or not (model_folder / "tokenizer.json").is_file():
            return
        if load_tokenizer(model_folder).digest != self.tokenizer_digest:
            raise InputError(
                f"the data was made with tokenizer {self.tokenizer}, but the model in {model_folder} has another; "
                f"prepare the data again with --tokenizer {model_folder}"
            )


def open_corpus(data: DataConfig, vocab_size: int) -> Corpus:
    if not data.train:
        raise InputError("data.train is not set; give token shards, or builtin:stdlib to try things out")
    check_sources(data)
    groups = [(pattern,) for pattern in data.train] if data.weights else [data.train]
    train = [
        _open_source("data.train", group, share, data, vocab_size)
        for group, share in zip(groups, shares_of(data.weights or [1]), strict=True)
    ]
    return _with_validation(train, data, vocab_size)


def open_validation(data: DataConfig, vocab_size: int) -> Corpus:
    """For scoring alone: the training data need not exist, unless `val_fraction` cuts from it."""
    return _with_validation([], data, vocab_size) if data.val else open_corpus(data, vocab_size)


def _with_validation(train: list[Source], data: DataConfig, vocab_size: int) -> Corpus:
    val = [_open_source("data.val", data.val, Fraction(1), data, vocab_size)] if data.val else []
    warnings = _overlap(train, val)
    eod_id, tokenizer, digest = data.eod_id, None, None
    if known := common_origin(pair for source in train + val for pair in _origins(source)):
        path, origin = known
        eod_id = _checked_eod_id(path, origin, data.eod_id, vocab_size)
        tokenizer, digest = origin.loadable_tokenizer(path), origin.tokenizer_digest
    if data.document_mask and eod_id is None:
        raise InputError("data.document_mask needs data.eod_id, the token that ends a document (50256 for GPT-2)")
    if data.val_fraction:
        pairs = [_hold_out(source, data) for source in train]
        train, val = [kept for kept, _ in pairs], [held for _, held in pairs]
    return Corpus(tuple(train), tuple(val) or None, _fingerprint(train), eod_id, tokenizer, digest, warnings)


def absolute_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    """The same data, named so that a resume from another working directory finds it."""
    return tuple(p if p.startswith(builtin.PREFIX) else str(Path(p).expanduser().absolute()) for p in patterns)


def whole_windows(stream: TokenStream, seq_len: int) -> int:
    return (len(stream) - 1) // seq_len


def _open_source(key: str, patterns: Sequence[str], share: Fraction, data: DataConfig, vocab_size: int) -> Source:
    name = ", ".join(patterns)
    stream: TokenStream
    if not any(pattern.startswith(builtin.PREFIX) for pattern in patterns):
        shards = [open_shard(path, vocab_size, data.bin_dtype) for path in find_shards(key, patterns)]
        stream = ShardStream(shards, vocab_size)
    elif len(patterns) == 1:
        stream = ArrayStream(builtin.builtin_tokens(name, vocab_size))
    else:
        raise InputError(f"{key}={name} joins a built-in corpus to other data; give it alone, or with data.weights")
    if whole_windows(stream, data.seq_len) < 1:
        raise InputError(
            f"{key}={name} holds {len(stream)} tokens, but one window of data.seq_len={data.seq_len} "
            f"needs {data.seq_len + 1}; give more data or a shorter length"
        )
    return Source(name, stream, share)


def _hold_out(source: Source, data: DataConfig) -> tuple[Source, Source]:
    """The cut does not depend on the context length, so a longer context never trains on what was held out."""
    total = len(source.stream)
    cut = total - round(total * data.val_fraction)
    if min(cut, total - cut) <= data.seq_len:
        raise InputError(
            f"data.val_fraction={data.val_fraction} cuts {source.name} into {cut} and {total - cut} tokens, but each "
            f"part needs {data.seq_len + 1} for one window; change the fraction, or give more data"
        )
    kept, held = StreamPart(source.stream, 0, cut), StreamPart(source.stream, cut, total)
    return replace(source, stream=kept), replace(source, stream=held)


def _shards(source: Source) -> list[Shard]:
    return source.stream.shards if isinstance(source.stream, ShardStream) else []


def _origins(source: Source) -> list[tuple[Path, Origin | None]]:
    if isinstance(source.stream, ArrayStream):
        tokenizer = ByteTokenizer()
        return [(Path(source.name), Origin(BYTES, tokenizer.digest, tokenizer.vocab_size, None, tokenizer.eod_id))]
    return [(shard.path, shard.origin) for shard in _shards(source)]


def _checked_eod_id(path: Path, origin: Origin, eod_id: int | None, vocab_size: int) -> int | None:
    if origin.vocab_size > vocab_size:
        raise InputError(
            f"{path} was made with tokenizer {origin.tokenizer}, which has {origin.vocab_size} tokens, but "
            f"model.vocab_size={vocab_size}; raise that, or prepare the data with the model's tokenizer"
        )
    if None not in (eod_id, origin.eod_id) and eod_id != origin.eod_id:
        raise InputError(
            f"data.eod_id={eod_id}, but documents in {path} end with {origin.eod_id}; give --data.eod_id=auto"
        )
    return origin.eod_id if eod_id is None else eod_id


def _overlap(train: list[Source], val: list[Source]) -> tuple[str, ...]:
    """A folder often holds both splits."""
    held_out = {shard.path.resolve() for source in val for shard in _shards(source)}
    shared = [
        shard.path for source in train for shard in _shards(source) if held_out and shard.path.resolve() in held_out
    ]
    if not shared:
        return ()
    return (f"warning: data.train includes {shared[0]} of data.val, which flatters the validation loss",)


def _fingerprint(sources: list[Source]) -> str:
    if len(sources) == 1:
        return fingerprint(sources[0].stream)
    parts = " ".join(f"{fingerprint(source.stream)}:{source.share}" for source in sources)
    return hashlib.sha256(parts.encode()).hexdigest()[:32]


def _label(split: str, source: Source) -> str:
    return split if source.share == 1 else f"{split} {float(source.share):.1%} {source.name}"


def _size(source: Source) -> str:
    shards = len(_shards(source))
    return f"{len(source.stream):,} tokens" + (f" in {shards} shards" if shards > 1 else "")
