"""Opens a run's training and validation data, and checks it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from common.config.checks import check_sources
from common.config.schema import DataConfig
from common.data.builtin import builtin_tokens, is_builtin
from common.data.checks import Findings, check_copies, check_label_masks, check_overlap, check_pairs, goes_by_index
from common.data.meanings import RecordedShard, by_tokenizer
from common.data.order import shares_of
from common.data.packing import document_edges, pack_source, packs_whole
from common.data.provenance import MASK_SUFFIX, Provenance, common_provenance
from common.data.selection import find_shards, select_shards
from common.data.shards import Shard, open_shard, sibling
from common.data.sources import Corpus, Source, fingerprint_of, shards_of
from common.data.stream import ArrayStream, ShardStream, TokenStream
from common.data.tokenizer import BYTES, ByteTokenizer
from common.errors import InputError
from common.files import user_path
from common.wording import count_of

_TRAIN, _VAL, _BOUNDARIES = "data.train", "data.val", "data.boundaries"


def open_corpus(data: DataConfig, vocab_size: int) -> Corpus:
    return _as_declared(_Opener(data, vocab_size).open(), data)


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
    corpus = _as_declared(_Opener(data, vocab_size, findings).open(), data)
    if is_same(corpus):
        return corpus
    if corpus.warnings:
        with contextlib.suppress(InputError):
            whole = _Opener(data, vocab_size, Findings(excused)).open(every_file=True)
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
    opener = _Opener(data, vocab_size, Findings(excused=(_TRAIN, _BOUNDARIES)))  # those are the stored run's
    return opener.join([], opener.val_sources()) if data.val else opener.open()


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


@dataclass(frozen=True)
class _Opener:
    data: DataConfig
    vocab_size: int
    findings: Findings = field(default_factory=Findings)

    def open(self, every_file: bool = False) -> Corpus:
        """With `every_file`, data.train has all that its folders and globs find."""
        data = self.data
        if not data.train:
            raise InputError("data.train is not set; give token shards, or builtin:stdlib to try things out")
        check_sources(data)
        val = self.val_sources()
        held_out = None if every_file else {shard.path.resolve() for shard in shards_of(val)}
        groups = [(pattern,) for pattern in data.train] if data.weights else [data.train]
        train = []
        for patterns, share in zip(groups, shares_of(data.weights or [1]), strict=True):
            train.append(Source(", ".join(patterns), self._stream(_TRAIN, patterns, held_out), share))
            if problem := self._too_short(_TRAIN, train[-1]):
                raise InputError(f"{problem}; give more data or a shorter length")
        return self.join(train, val)

    def val_sources(self) -> list[Source]:
        """Each entry is a source with an equal share."""
        sources = [Source(pattern, self._stream(_VAL, [pattern], ()), Fraction(1)) for pattern in self.data.val]
        usable = [source for source in sources if not self._too_short(_VAL, source)]
        for problem in filter(None, (self._too_short(_VAL, source) for source in sources)):
            if not usable:
                raise InputError(f"{problem}; give more data or a shorter length")
            self.findings.refuse(_VAL, f"{problem}; drop that entry, or join it to others in a folder or glob")
        return [replace(source, share=Fraction(1, len(usable))) for source in usable]

    def join(self, train: list[Source], val: list[Source]) -> Corpus:
        """Checks the sources against each other, and then cuts and packs them."""
        data, findings, shards = self.data, self.findings, shards_of(train + val)
        check_pairs(data, train + val)
        recorded = [shard for source in train + val for shard in _recorded_shards(source)]
        eod_id, tokenizer = data.eod_id, None
        if known := common_provenance((shard.path, shard.provenance) for shard in recorded):
            path, provenance = known
            eod_id, tokenizer = provenance.checked_eod_id(path, data.eod_id), provenance.loadable_tokenizer(path)
        for shard in recorded:
            shard.provenance.require_rows(shard.path, self.vocab_size)
        by_index = goes_by_index(data, shards, eod_id, findings)
        check_overlap(data, train, val, findings)
        check_copies(data, train, findings)
        if data.val_fraction:
            cuts = [self._hold_out(source) for source in train]
            train, val = [kept for kept, _ in cuts], [held for _, held in cuts]
        sources = tuple(self._packed(_TRAIN, source, eod_id) for source in train)
        held_out = tuple(self._packed(_VAL, source, eod_id) for source in val) or None
        warnings = tuple(f"warning: {text}" for text in findings.warnings)
        groups = by_tokenizer(recorded)
        return Corpus(
            sources, held_out, fingerprint_of(train), eod_id, tokenizer, warnings, groups, by_index, data.too_long
        )

    def _stream(self, key: str, patterns: Sequence[str], held_out: Collection[Path] | None) -> TokenStream:
        """Without the shards in `held_out`, and those not meant for this key. With None, nothing is left out."""
        data = self.data
        if any(map(is_builtin, patterns)):
            if len(patterns) > 1:
                given = f"{key}={', '.join(patterns)}"
                raise InputError(f"{given} joins a built-in corpus to other data; give it alone, or with data.weights")
            return ArrayStream(builtin_tokens(patterns[0], self.vocab_size))
        if held_out is None:
            paths = find_shards(key, patterns)
        else:
            paths, warnings = select_shards(key, patterns, held_out, partial(self.findings.refuse, key))
            self.findings.warnings += warnings
            check_label_masks(key, paths, self.findings)
        shards = [open_shard(path, self.vocab_size, data.bin_dtype) for path in paths]
        return ShardStream(shards, self.vocab_size, with_indexes=data.document_mask and data.boundaries != "token")

    def _too_short(self, key: str, source: Source) -> str | None:
        tokens, seq_len = len(source.stream), self.data.seq_len
        if tokens > seq_len or packs_whole(self.data, source.stream.has_mask):
            return None
        needed = f"one window of data.seq_len={seq_len} needs {seq_len + 1}"
        return f"{key}={source.name} holds {count_of(tokens, 'token')}, but {needed}"

    def _hold_out(self, source: Source) -> tuple[Source, Source]:
        """The cut does not depend on the context length, so a longer context never trains on what was held out."""
        data, name, stream, total = self.data, source.name, source.stream, len(source.stream)
        cut = total - round(total * data.val_fraction)
        if stream.has_pairs:
            between = document_edges(name, stream, data, None)[1:-1]
            if not len(between):
                raise InputError(f"data.val_fraction cannot hold out a part of {name}, which is one pair; give more")
            cut = int(between[np.abs(between - cut).argmin()])
        if min(cut, total - cut) <= data.seq_len and not packs_whole(data, stream.has_mask):
            raise InputError(
                f"data.val_fraction={data.val_fraction} cuts {name} into {cut} and {count_of(total - cut, 'token')}, "
                f"but each part needs {data.seq_len + 1} for one window; change the fraction, or give more data"
            )
        return replace(source, stream=stream.between(0, cut)), replace(source, stream=stream.between(cut, total))

    def _packed(self, key: str, source: Source, eod_id: int | None) -> Source:
        """Packed whole, if it is to be. One in which no target is left is refused."""
        data = self.data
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
        self.findings.refuse(key, f"no target counts in {what}; {remedy}")
        return source


def _recorded_shards(source: Source) -> list[RecordedShard]:
    """A built-in corpus counts as one."""
    stream = source.stream
    if isinstance(stream, ShardStream):
        shards = enumerate(stream.shards)
        return [RecordedShard(shard.path, shard.provenance, stream.part(n)) for n, shard in shards if shard.provenance]
    tokenizer = ByteTokenizer()
    provenance = Provenance(BYTES, tokenizer.digest, tokenizer.vocab_size, None, tokenizer.eod_id)
    return [RecordedShard(Path(source.name), provenance, stream)]
