"""A run's training and validation data, opened and checked."""

import contextlib
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path

from common.config.checks import check_sources
from common.config.phases import Stretch
from common.config.schema import DataConfig
from common.data import builtin
from common.data.copies import is_stray_copy, repeated_shards, shared_shards
from common.data.discovery import find_shards
from common.data.downloads import is_one_file
from common.data.meanings import Made, by_tokenizer
from common.data.mixture import Source, shares_of
from common.data.packing import pack_source
from common.data.provenance import MASK_SUFFIX, Origin, common_origin
from common.data.selection import select_shards
from common.data.shards import Shard, open_shard, sibling
from common.data.stream import ArrayStream, ShardStream, StreamPart, TokenStream, fingerprint
from common.data.targets import has_targets
from common.data.tokenizer import BYTES, ByteTokenizer, Tokenizer, load_tokenizer
from common.errors import InputError
from common.files import user_path

_TRAIN, _VAL, _BOUNDARIES = "data.train", "data.val", "data.boundaries"


@dataclass(frozen=True)
class Corpus:
    train: tuple[Source, ...]
    val: tuple[Source, ...] | None
    fingerprint: str  # of the training tokens and their shares
    eod_id: int | None
    tokenizer: str | None  # "bytes", a Hub name or a path, where the data says what made it
    tokenizer_digest: str | None = None
    warnings: tuple[str, ...] = ()
    made: tuple[Made, ...] = ()  # the shards that say what made them, by tokenizer
    by_index: bool = False  # whether the .idx files say where documents end
    too_long: str = "auto"

    @property
    def has_mask(self) -> bool:
        """Whether it holds conversations."""
        return any(stream.has_mask for stream in self._streams)

    @cached_property
    def all_count(self) -> bool:
        return not self.has_mask and not any(source.packing for source in (*self.train, *(self.val or ())))

    @property
    def turn_end_id(self) -> int | None:
        origins = (shard.origin for stream in _shard_streams(self.train) for shard in stream.shards)
        return next((origin.turn_end_id for origin in origins if origin and origin.turn_end_id is not None), None)

    def fingerprint_under(self, weights: Sequence[float]) -> str:
        """As it was, or would be, with other weights for the same sources."""
        if len(weights) != len(self.train) or shares_of(weights) == [source.share for source in self.train]:
            return self.fingerprint
        pairs = zip(self.train, shares_of(weights), strict=True)
        return _fingerprint([replace(source, share=share) for source, share in pairs])

    def describe(
        self, seq_len: int, planned_tokens: int, val_windows: Sequence[int] = (), phases: Sequence[Stretch] = ()
    ) -> list[str]:
        """Lines for the banner."""
        lines = []
        shares = [shares_of(phase.weights or [1]) for phase in phases]
        for number, source in enumerate(self.train):
            an_epoch = source.windows(seq_len) * seq_len
            by_phase = [phase.tokens * share[number] for phase, share in zip(phases, shares, strict=True)]
            epochs = float((sum(by_phase) if phases else planned_tokens * source.share) / an_epoch)
            repeats = ", so it repeats" if epochs > 1 else ""
            label = f"train {source.name}" if len(phases) > 1 else _label("train", source)
            lines.append(f"{label}: {_size(source)}; the run reads {epochs:.3g} epochs{repeats}")
            for phase, tokens in zip(phases, by_phase, strict=True) if len(phases) > 1 else ():
                read = f"{round(tokens):,} tokens, {float(tokens / an_epoch):.3g} epochs"
                lines.append(f"  steps {phase.first} to {phase.stop - 1}: {float(tokens / phase.tokens):.1%}, {read}")
            lines += self._describe_packing(source)
        for number, source in enumerate(self.val or ()):
            scored = f"scores the first {val_windows[number] * seq_len:,} of " if val_windows else ""
            if source.packing:
                scored = f"scores {val_windows[number]:,} packed windows of " if val_windows else ""
            lines.append(f"{_label('val', source)}: {scored}{_size(source)}")
        if self.by_index:
            lines.append("documents end where the .idx files say")
        return lines + list(self.warnings)

    def _describe_packing(self, source: Source) -> list[str]:
        lines = ["only the answers count"] * source.stream.has_mask
        if packing := source.packing:
            fate = {"auto": "cut into pieces", "drop": "dropped", "truncate": "truncated"}[self.too_long]
            lines.append(f"packed whole into {packing.windows:,} windows, {packing.fill:.1%} full")
            lines += [f"{packing.too_long:,} that fit no window are {fate}"] * (packing.too_long > 0)
        return [f"  {'; '.join(lines)}"] if lines else []

    def own_tokenizer(self) -> Tokenizer | None:
        """The one that made the data. Where several did, the largest, which must read the others' ids as they do."""
        if not self.made or (largest := self.made[0].tokenizer) is None:
            return None
        if clash := self.clash_with(largest):
            raise InputError(
                f"the shards were made with different tokenizers, and {self.made[0].origin.tokenizer} does not fit "
                f"all: {clash}. Prepare all with the same --tokenizer"
            )
        return largest

    def clash_with(self, tokenizer: Tokenizer) -> str | None:
        """In words, an id in the data that this tokenizer would misread."""
        return next(filter(None, (shards.clash_with(tokenizer) for shards in self.made)), None)

    def check_model_tokenizer(self, model_folder: Path) -> None:
        """Refuse a model that learned other meanings for these ids. Where either side does not say, all is well."""
        if (model_folder / "tokenizer.json").is_file() and (clash := self.clash_with(load_tokenizer(model_folder))):
            raise InputError(
                f"the data was made with tokenizer {self.tokenizer}, but the model in {model_folder} has another: "
                f"{clash}; prepare the data again with --tokenizer {model_folder}"
            )

    @property
    def shard_samples(self) -> list[tuple[int, str]]:
        """Of the training shards. The fingerprint's samples are too few to meet each of many shards."""
        return [sample for stream in _shard_streams(self.train) for sample in stream.samples]

    def replaced_shard(self, earlier: Sequence[Sequence[object]]) -> Path | None:
        """One whose tokens differ from those of `earlier` samples. Shards that were cut anew cannot be compared."""
        now = self.shard_samples
        if [length for length, _ in earlier] != [length for length, _ in now]:
            return None
        shards = [shard for stream in _shard_streams(self.train) for shard in stream.shards]
        for shard, (_, before), (_, digest) in zip(shards, earlier, now, strict=True):
            if str(before).startswith(shard.dtype.str) and digest not in ("", before):
                return shard.path
        return None

    def take_touched(self) -> list[Path]:
        """The shards that were found with a new time stamp since the last call."""
        return [stream.touched.pop() for stream in self._streams for _ in range(len(stream.touched))]

    @cached_property
    def _streams(self) -> list[ShardStream]:
        return _shard_streams([*self.train, *(self.val or ())])


def open_corpus(data: DataConfig, vocab_size: int) -> Corpus:
    return _open(_Opener(data, vocab_size))


def _open(opener: "_Opener", takes_all: bool = False) -> Corpus:
    """With `takes_all`, data.train has every file that its folders and globs find."""
    data = opener.data
    if not data.train:
        raise InputError("data.train is not set; give token shards, or builtin:stdlib to try things out")
    check_sources(data)
    val = opener.validation()
    held_out = {shard.path.resolve() for source in val for shard in _shards(source)}
    groups = [(pattern,) for pattern in data.train] if data.weights else [data.train]
    train = [
        opener.source("data.train", group, share, held_out, takes_all)
        for group, share in zip(groups, shares_of(data.weights or [1]), strict=True)
    ]
    for source in train:
        opener.require_window("data.train", source)
    return _joined(train, val, opener)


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
    opener = _Opener(data, vocab_size, excused)
    corpus = _open(opener)
    if is_same(corpus):
        return corpus
    if corpus.warnings:
        with contextlib.suppress(InputError):
            whole = _open(_Opener(data, vocab_size, excused), takes_all=True)
            if is_same(whole):
                notice = "warning: this run trains on every file in data.train, held-out ones too, as it did so far"
                return replace(whole, warnings=(*whole.warnings, notice))
    if opener.refusals:
        raise InputError(opener.refusals[0])
    return corpus


def open_validation(data: DataConfig, vocab_size: int) -> Corpus:
    """For scoring alone: the training data need not exist, unless `val_fraction` cuts from it."""
    opener = _Opener(data, vocab_size, excused=(_TRAIN, _BOUNDARIES))  # those are the stored run's
    return _joined([], opener.validation(), opener) if data.val else _open(opener)


def holds_conversations(patterns: Sequence[str]) -> bool:
    """A quick look, before the config is settled. What is wrong with the data is told when it is opened."""
    with contextlib.suppress(InputError):
        paths, _ = select_shards("data.train", [one for one in patterns if not one.startswith(builtin.PREFIX)])
        return any(sibling(path, MASK_SUFFIX) and open_shard(path, None).mask for path in paths)
    return False


class _Opener:
    def __init__(self, data: DataConfig, vocab_size: int, excused: Collection[str] = ()) -> None:
        self.data = data
        self.vocab_size = vocab_size
        self._excused = excused
        self.warnings: list[str] = []
        self.refusals: list[str] = []  # those that were excused
        self.named: dict[str, set[Path]] = {_TRAIN: set(), _VAL: set()}  # the files that a key names by themselves

    def refuse(self, key: str, reason: str) -> None:
        """For data that can be read, but is not what the user meant. A run that is reading it already is excused."""
        if key not in self._excused:
            raise InputError(reason)
        self.refusals.append(reason)
        self.warnings.append(f"the run keeps the data that it had, but a new one would be refused: {reason}")

    def validation(self) -> list[Source]:
        """Each entry is a source with an equal share."""
        sources = [self.source("data.val", [pattern], Fraction(1)) for pattern in self.data.val]
        usable = [source for source in sources if self._has_window(source)]
        for source in sources:
            if not usable:
                self.require_window("data.val", source)
            if source not in usable:
                self.refuse(
                    _VAL,
                    f"data.val={source.name} is shorter than one window of data.seq_len={self.data.seq_len}, so it "
                    "cannot be scored; drop that entry, or join it to others in a folder or glob",
                )
        return [replace(source, share=Fraction(1, len(usable))) for source in usable]

    def source(
        self, key: str, patterns: Sequence[str], share: Fraction, held_out: Collection[Path] = (), whole: bool = False
    ) -> Source:
        name = ", ".join(patterns)
        if any(pattern.startswith(builtin.PREFIX) for pattern in patterns):
            if len(patterns) > 1:
                raise InputError(
                    f"{key}={name} joins a built-in corpus to other data; give it alone, or with data.weights"
                )
            return Source(name, ArrayStream(builtin.builtin_tokens(name, self.vocab_size)), share)
        if whole:
            paths = find_shards(key, patterns)
        else:
            paths, warnings = select_shards(key, patterns, held_out, partial(self.refuse, key))
            self.warnings += warnings
        self.named[key].update(find_shards(key, [one for one in patterns if is_one_file(user_path(one))]))
        shards = [open_shard(path, self.vocab_size, self.data.bin_dtype) for path in paths]
        with_indexes = self.data.document_mask and self.data.boundaries != "token"
        return Source(name, ShardStream(shards, self.vocab_size, with_indexes), share)

    def _has_window(self, source: Source) -> bool:
        return _packs(self.data, source) or whole_windows(source.stream, self.data.seq_len) > 0

    def require_window(self, key: str, source: Source) -> None:
        seq_len = self.data.seq_len
        if not self._has_window(source):
            raise InputError(
                f"{key}={source.name} holds {len(source.stream)} tokens, but one window of data.seq_len={seq_len} "
                f"needs {seq_len + 1}; give more data or a shorter length"
            )


def _joined(train: list[Source], val: list[Source], opener: _Opener) -> Corpus:
    data = opener.data
    origins = [entry for source in train + val for entry in _origins(source)]
    eod_id, tokenizer, digest = data.eod_id, None, None
    if known := common_origin((path, origin) for path, origin, _ in origins):
        path, origin = known
        eod_id = _checked_eod_id(path, origin, data.eod_id)
        tokenizer, digest = origin.loadable_tokenizer(path), origin.tokenizer_digest
    for path, record, _ in origins:
        if record:
            _require_rows(path, record, opener.vocab_size)
    by_index = _goes_by_index(train + val, eod_id, opener)
    _check_shared(train, val, opener)
    _check_repeated(train, opener)
    if data.val_fraction:
        pairs = [_hold_out(source, data) for source in train]
        train, val = [kept for kept, _ in pairs], [held for _, held in pairs]
    made = by_tokenizer(origins)

    def packed(source: Source, shuffle: bool) -> Source:
        if not _packs(data, source):
            return source
        return replace(source, packing=pack_source(source.name, source.stream, data, eod_id, shuffle))

    sources = tuple(packed(source, data.shuffle) for source in train)
    held_out = tuple(packed(source, shuffle=False) for source in val) or None
    _require_targets(_TRAIN, sources, opener)
    _require_targets(_VAL, held_out or (), opener)
    warnings = tuple(f"warning: {text}" for text in opener.warnings)
    return Corpus(
        sources, held_out, _fingerprint(train), eod_id, tokenizer, digest, warnings, made, by_index, data.too_long
    )


def _packs(data: DataConfig, source: Source) -> bool:
    return data.packing == "whole" or (data.packing == "auto" and source.stream.has_mask)


def _require_targets(key: str, sources: Sequence[Source], opener: _Opener) -> None:
    data = opener.data
    for source in sources:
        if has_targets(source, data.seq_len):
            continue
        what = f"{key}={source.name}"
        remedy = "prepare conversations that have answers"
        if key == _VAL and data.val_fraction:
            what = f"the part that data.val_fraction={data.val_fraction} holds out of {source.name}"
            remedy = "raise that fraction"
        if source.packing and source.packing.too_long:
            remedy = f"data.too_long={data.too_long} leaves no answer at data.seq_len={data.seq_len}, so raise that"
        elif not source.packing:
            remedy += ", or use data.packing=whole"
        opener.refuse(key, f"no target counts in {what}; {remedy}")


def _goes_by_index(sources: list[Source], eod_id: int | None, opener: _Opener) -> bool:
    data = opener.data
    if not data.document_mask:
        if data.boundaries == "index" and not any(_packs(data, source) for source in sources):
            opener.refuse(
                _BOUNDARIES,
                "data.boundaries=index keeps no documents apart without the document mask; "
                "add --data.document_mask=true, or give --data.boundaries=auto",
            )
        return False
    shards = [shard for source in sources for shard in _shards(source)]
    unindexed = [shard.path for shard in shards if not (shard.index and shard.index.documents)]
    if data.boundaries == "index":
        if unindexed:
            raise InputError(
                f"data.boundaries=index needs an .idx file with documents, and {unindexed[0]} has none; "
                "use data.boundaries=token"
            )
        return True
    if data.boundaries == "auto" and not unindexed and any(shard.mask for shard in shards):
        return True  # the turns of a conversation may end with the document's end token too
    if eod_id is None:
        other = "" if unindexed else ", or data.boundaries=index"
        raise InputError(
            f"data.document_mask needs data.eod_id, the token that ends a document (50256 for GPT-2){other}"
        )
    if not any(shard.origin and shard.origin.bos_id == eod_id for shard in shards):
        return False
    cut_off = f"token {eod_id} also begins each document, and the mask cuts it off"
    if data.boundaries == "token":
        opener.warnings.append(f"{cut_off}; try data.boundaries=index")
        return False
    if unindexed:
        opener.refuse(
            _BOUNDARIES,
            f"{cut_off}, since {unindexed[0]} has no index to go by; make that shard with `twinring prepare` too, "
            "or accept this with --data.boundaries=token",
        )
        return False
    return True


def absolute_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    """The same data, named so that a resume from another working directory finds it."""
    return tuple(p if p.startswith(builtin.PREFIX) else str(user_path(p).absolute()) for p in patterns)


def whole_windows(stream: TokenStream, seq_len: int) -> int:
    return (len(stream) - 1) // seq_len


def _hold_out(source: Source, data: DataConfig) -> tuple[Source, Source]:
    """The cut does not depend on the context length, so a longer context never trains on what was held out."""
    total = len(source.stream)
    cut = total - round(total * data.val_fraction)
    if min(cut, total - cut) <= data.seq_len and not _packs(data, source):
        raise InputError(
            f"data.val_fraction={data.val_fraction} cuts {source.name} into {cut} and {total - cut} tokens, but each "
            f"part needs {data.seq_len + 1} for one window; change the fraction, or give more data"
        )
    kept, held = StreamPart(source.stream, 0, cut), StreamPart(source.stream, cut, total)
    return replace(source, stream=kept), replace(source, stream=held)


def _shard_streams(sources: Sequence[Source]) -> list[ShardStream]:
    wholes = (source.stream.whole if isinstance(source.stream, StreamPart) else source.stream for source in sources)
    return [stream for stream in wholes if isinstance(stream, ShardStream)]


def _shards(source: Source) -> list[Shard]:
    return source.stream.shards if isinstance(source.stream, ShardStream) else []


def _origins(source: Source) -> list[tuple[Path, Origin | None, TokenStream]]:
    stream = source.stream
    if isinstance(stream, ShardStream):
        return [(shard.path, shard.origin, stream.part(number)) for number, shard in enumerate(stream.shards)]
    tokenizer = ByteTokenizer()
    return [(Path(source.name), Origin(BYTES, tokenizer.digest, tokenizer.vocab_size, None, tokenizer.eod_id), stream)]


def _require_rows(path: Path, origin: Origin, vocab_size: int) -> None:
    if (origin.rows_needed or origin.vocab_size) > vocab_size:
        raise InputError(
            f"{path} was made with tokenizer {origin.tokenizer}, which has {origin.vocab_size} tokens, but "
            f"model.vocab_size={vocab_size}; raise that, or prepare the data with the model's tokenizer"
        )


def _checked_eod_id(path: Path, origin: Origin, eod_id: int | None) -> int | None:
    if None not in (eod_id, origin.eod_id) and eod_id != origin.eod_id:
        raise InputError(
            f"data.eod_id={eod_id}, but documents in {path} end with {origin.eod_id}; give --data.eod_id=auto"
        )
    return origin.eod_id if eod_id is None else eod_id


def _check_shared(train: list[Source], val: list[Source], opener: _Opener) -> None:
    """Whoever names one file in both keys wants the loss on training data."""
    shared = list(shared_shards(_shard_streams(train), _shard_streams(val)))
    if not shared:
        return
    in_train, in_val = ({path.resolve() for path in opener.named[key]} for key in (_TRAIN, _VAL))
    in_both = in_train & in_val
    if unmeant := [(path, held_out) for path, held_out in shared if held_out.resolve() not in in_both]:
        path, held_out = unmeant[0]
        where = f"{path} is in both" if path == held_out else f"{path} and {held_out} hold the same"
        opener.refuse(
            _VAL,
            f"data.val would score tokens of data.train: {where}; give data.val other shards, "
            "or use data.val_fraction in its place",
        )
    else:
        opener.warnings.append(f"data.train includes {shared[0][1]} of data.val, which flatters the validation loss")


def _check_repeated(train: list[Source], opener: _Opener) -> None:
    """Repeating a shard is a way to give it more weight."""
    repeated = [pair for stream in _shard_streams(train) for pair in repeated_shards(stream)]
    if not repeated:
        return
    stray = [pair for pair in repeated if is_stray_copy(pair, opener.named[_TRAIN])]
    first, second = (stray or repeated)[0]
    text = f"{second} looks like a copy of {first}, and data.train has both"
    if stray:
        opener.refuse(_TRAIN, f"{text}; delete one or move it away")
    elif opener.data.val_fraction:
        opener.refuse(_TRAIN, f"{text}, so data.val_fraction may hold out what is trained on; use data.weights instead")
    elif first != second:
        opener.warnings.append(text)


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
