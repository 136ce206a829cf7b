"""Opens a run's training and validation data, and checks it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from common.config.checks import check_sources
from common.config.schema import DataConfig
from common.data.builtin import builtin_tokens, is_builtin
from common.data.checks import Findings, check_copies, check_label_masks, check_overlap, check_pairs, goes_by_index
from common.data.meanings import by_tokenizer
from common.data.order import shares_of
from common.data.packing import document_edges, pack_source, packs_whole
from common.data.provenance import MASK_SUFFIX, Origin, common_origin
from common.data.selection import find_shards, select_shards
from common.data.shards import Shard, open_shard, sibling
from common.data.sources import Corpus, Source, fingerprint_of, shard_streams
from common.data.stream import ArrayStream, ShardStream, StreamPart, TokenStream
from common.data.tokenizer import BYTES, ByteTokenizer
from common.errors import InputError
from common.files import user_path
from common.wording import count_of

_TRAIN, _VAL, _BOUNDARIES = "data.train", "data.val", "data.boundaries"


def open_corpus(data: DataConfig, vocab_size: int) -> Corpus:
    return _as_declared(_open(data, vocab_size, Findings()), data)


def reopen_corpus(
    data: DataConfig,
    vocab_size: int,
    earlier_fingerprint: str,
    earlier_weights: Sequence[float] = (),
    same_val: bool = True,
) -> Corpus:
    """For a run that goes on. It keeps the data that it was reading, even data that a new run is refused.

    One begun in format 1 may read all that lies in its folder, and may have recorded no fingerprint.
    """

    def is_same(corpus: Corpus) -> bool:
        return earlier_fingerprint in ("", corpus.fingerprint_under(earlier_weights))

    excused = (_TRAIN, _BOUNDARIES, _VAL) if same_val else (_TRAIN, _BOUNDARIES)
    findings = Findings(excused)
    corpus = _as_declared(_open(data, vocab_size, findings), data)
    if is_same(corpus):
        return corpus
    if corpus.warnings:
        with contextlib.suppress(InputError):
            whole = _open(data, vocab_size, Findings(excused), takes_all=True)
            if is_same(whole):
                notice = "warning: this run trains on every file in data.train, held-out ones too, as it did so far"
                return replace(whole, warnings=(*whole.warnings, notice))
    if findings.refusals:
        raise InputError(findings.refusals[0])
    return corpus


def open_validation(data: DataConfig, vocab_size: int) -> Corpus:
    """For scoring alone: the training data need not exist, unless `val_fraction` cuts from it.

    The shards say whether they hold pairs, whatever `data.pairs` says.
    """
    findings = Findings(excused=(_TRAIN, _BOUNDARIES))  # those are the stored run's
    if not data.val:
        return _open(data, vocab_size, findings)
    return _joined([], _open_val(data, vocab_size, findings), data, vocab_size, findings)


def holds_conversations(patterns: Sequence[str]) -> bool:
    """A quick look, before the config is settled. What is wrong with the data is told when it is opened."""
    return _any_masked(patterns, lambda shard: shard.mask is not None)


def holds_pairs(patterns: Sequence[str]) -> bool:
    """As quick a look as `holds_conversations`, which is true of pairs too."""
    return _any_masked(patterns, lambda shard: shard.has_pairs)


def absolute_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    """The same data, named so that a resume from another working directory finds it."""
    return tuple(pattern if is_builtin(pattern) else str(user_path(pattern).absolute()) for pattern in patterns)


def _any_masked(patterns: Sequence[str], is_sought: Callable[[Shard], bool]) -> bool:
    with contextlib.suppress(InputError):
        paths, _ = select_shards(_TRAIN, [pattern for pattern in patterns if not is_builtin(pattern)])
        return any(sibling(path, MASK_SUFFIX) and is_sought(open_shard(path, None)) for path in paths)
    return False


def _as_declared(corpus: Corpus, data: DataConfig) -> Corpus:
    if corpus.has_pairs and not data.pairs:
        raise InputError(
            f"data.pairs=false, but {', '.join(data.train)} holds preference pairs; give --data.pairs=true"
        )
    if data.pairs and not corpus.has_pairs:
        raise InputError(
            f"data.pairs=true, but {', '.join(data.train)} holds no preference pairs; give --data.pairs=false, or "
            "shards that `twinring prepare --chat` made from records with chosen and rejected"
        )
    return corpus


def _open(data: DataConfig, vocab_size: int, findings: Findings, takes_all: bool = False) -> Corpus:
    """With `takes_all`, data.train has every file that its folders and globs find."""
    if not data.train:
        raise InputError("data.train is not set; give token shards, or builtin:stdlib to try things out")
    check_sources(data)
    val = _open_val(data, vocab_size, findings)
    held_out = None if takes_all else {shard.path.resolve() for source in val for shard in source.shards}
    groups = [(pattern,) for pattern in data.train] if data.weights else [data.train]
    train = []
    for patterns, share in zip(groups, shares_of(data.weights or [1]), strict=True):
        stream = _open_stream(_TRAIN, patterns, data, vocab_size, findings, held_out)
        train.append(Source(", ".join(patterns), stream, share))
        if problem := _too_short(_TRAIN, train[-1].name, stream, data):
            raise InputError(f"{problem}; give more data or a shorter length")
    return _joined(train, val, data, vocab_size, findings)


def _open_val(data: DataConfig, vocab_size: int, findings: Findings) -> list[Source]:
    """Each entry is a source with an equal share."""
    usable, problems = [], []
    for pattern in data.val:
        stream = _open_stream(_VAL, [pattern], data, vocab_size, findings, held_out=())
        if problem := _too_short(_VAL, pattern, stream, data):
            problems.append(problem)
        else:
            usable.append((pattern, stream))
    for problem in problems:
        if not usable:
            raise InputError(f"{problem}; give more data or a shorter length")
        findings.refuse(_VAL, f"{problem}; drop that entry, or join it to others in a folder or glob")
    return [Source(pattern, stream, Fraction(1, len(usable))) for pattern, stream in usable]


def _open_stream(
    key: str,
    patterns: Sequence[str],
    data: DataConfig,
    vocab_size: int,
    findings: Findings,
    held_out: Collection[Path] | None,
) -> TokenStream:
    """`held_out` are the shards to leave out, beside those that are not meant for this key. None leaves out nothing."""
    if any(map(is_builtin, patterns)):
        if len(patterns) > 1:
            given = f"{key}={', '.join(patterns)}"
            raise InputError(f"{given} joins a built-in corpus to other data; give it alone, or with data.weights")
        return ArrayStream(builtin_tokens(patterns[0], vocab_size))
    if held_out is None:
        paths = find_shards(key, patterns)
    else:
        paths, warnings = select_shards(key, patterns, held_out, partial(findings.refuse, key))
        findings.warnings += warnings
        check_label_masks(key, paths, findings)
    shards = [open_shard(path, vocab_size, data.bin_dtype) for path in paths]
    return ShardStream(shards, vocab_size, with_indexes=data.document_mask and data.boundaries != "token")


def _too_short(key: str, name: str, stream: TokenStream, data: DataConfig) -> str | None:
    if len(stream) > data.seq_len or packs_whole(data, stream.has_mask):
        return None
    needed = f"one window of data.seq_len={data.seq_len} needs {data.seq_len + 1}"
    return f"{key}={name} holds {count_of(len(stream), 'token')}, but {needed}"


def _joined(train: list[Source], val: list[Source], data: DataConfig, vocab_size: int, findings: Findings) -> Corpus:
    """Checks the sources against each other, and then cuts and packs them."""
    check_pairs(data, [kind for source in train + val for kind in _kinds(source)])
    origins = [entry for source in train + val for entry in _origins(source)]
    eod_id, tokenizer, digest = data.eod_id, None, None
    if known := common_origin((path, origin) for path, origin, _ in origins):
        path, origin = known
        eod_id = origin.checked_eod_id(path, data.eod_id)
        tokenizer, digest = origin.loadable_tokenizer(path), origin.tokenizer_digest
    for path, record, _ in origins:
        if record:
            record.require_rows(path, vocab_size)
    shards = [shard for source in train + val for shard in source.shards]
    by_index = data.document_mask and goes_by_index(data, shards, eod_id, findings)
    has_mask = any(shard.mask for shard in shards)
    if data.boundaries == "index" and not (data.document_mask or packs_whole(data, has_mask)):
        findings.refuse(
            _BOUNDARIES,
            "data.boundaries=index keeps no documents apart without the document mask; "
            "add --data.document_mask=true, or give --data.boundaries=auto",
        )
    check_overlap(data, shard_streams(train), shard_streams(val), findings)
    check_copies(data, shard_streams(train), findings)
    if data.val_fraction:
        cuts = [_hold_out(source, data) for source in train]
        train, val = [kept for kept, _ in cuts], [held for _, held in cuts]
    sources = tuple(_packed(_TRAIN, source, data, eod_id, findings) for source in train)
    held_out = tuple(_packed(_VAL, source, data, eod_id, findings) for source in val) or None
    warnings = tuple(f"warning: {text}" for text in findings.warnings)
    made = by_tokenizer(origins)
    return Corpus(
        sources, held_out, fingerprint_of(train), eod_id, tokenizer, digest, warnings, made, by_index, data.too_long
    )


def _packed(key: str, source: Source, data: DataConfig, eod_id: int | None, findings: Findings) -> Source:
    """Packed whole, if it is to be. One in which no target is left is refused."""
    if packs_whole(data, source.stream.has_mask):
        shuffle = data.shuffle and key == _TRAIN
        source = replace(source, packing=pack_source(source.name, source.stream, data, eod_id, shuffle))
    if source.has_targets(data.seq_len):
        return source
    what, remedy = f"{key}={source.name}", "prepare conversations that have answers"
    if key == _VAL and data.val_fraction:
        what = f"the part that data.val_fraction={data.val_fraction} holds out of {source.name}"
        remedy = "raise that fraction"
    if source.packing and source.packing.too_long:
        remedy = f"data.too_long={data.too_long} leaves no answer at data.seq_len={data.seq_len}, so raise that"
    elif not source.packing:
        remedy += ", or use data.packing=whole"
    findings.refuse(key, f"no target counts in {what}; {remedy}")
    return source


def _hold_out(source: Source, data: DataConfig) -> tuple[Source, Source]:
    """The cut does not depend on the context length, so a longer context never trains on what was held out."""
    total = len(source.stream)
    cut = total - round(total * data.val_fraction)
    if source.stream.has_pairs:
        between = document_edges(source.name, source.stream, data, None)[1:-1]
        if not len(between):
            raise InputError(f"data.val_fraction cannot hold out a part of {source.name}, which is one pair; give more")
        cut = int(between[np.abs(between - cut).argmin()])
    if min(cut, total - cut) <= data.seq_len and not packs_whole(data, source.stream.has_mask):
        raise InputError(
            f"data.val_fraction={data.val_fraction} cuts {source.name} into {cut} and "
            f"{count_of(total - cut, 'token')}, but each part needs {data.seq_len + 1} for one window; "
            "change the fraction, or give more data"
        )
    kept, held = StreamPart(source.stream, 0, cut), StreamPart(source.stream, cut, total)
    return replace(source, stream=kept), replace(source, stream=held)


def _kinds(source: Source) -> list[tuple[Path, bool]]:
    return [(shard.path, shard.has_pairs) for shard in source.shards] or [(Path(source.name), False)]


def _origins(source: Source) -> list[tuple[Path, Origin | None, TokenStream]]:
    stream = source.stream
    if isinstance(stream, ShardStream):
        return [(shard.path, shard.origin, stream.part(number)) for number, shard in enumerate(stream.shards)]
    tokenizer = ByteTokenizer()
    return [(Path(source.name), Origin(BYTES, tokenizer.digest, tokenizer.vocab_size, None, tokenizer.eod_id), stream)]
