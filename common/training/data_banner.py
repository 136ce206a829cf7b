"""The banner's lines on the data: each source's size, its packing, and how often the run reads it."""

from collections.abc import Sequence

from common.config.schedule import Stretch
from common.data.order import shares_of
from common.data.sources import Corpus, Source
from common.wording import count_of


def describe_corpus(
    corpus: Corpus, seq_len: int, planned_tokens: int, val_windows: Sequence[int] = (), phases: Sequence[Stretch] = ()
) -> list[str]:
    lines = []
    shares = [shares_of(phase.weights or [1]) for phase in phases]
    for number, source in enumerate(corpus.train):
        an_epoch = source.windows(seq_len) * seq_len
        by_phase = [phase.tokens * share[number] for phase, share in zip(phases, shares, strict=True)]
        epochs = float((sum(by_phase) if phases else planned_tokens * source.share) / an_epoch)
        repeats = ", so it repeats" if epochs > 1 else ""
        label = f"train {source.name}" if len(phases) > 1 else _label("train", source)
        lines.append(f"{label}: {_size(source)}; the run reads {count_of(epochs, 'epoch', '.3g')}{repeats}")
        for phase, tokens in zip(phases, by_phase, strict=True) if len(phases) > 1 else ():
            read = f"{count_of(round(tokens), 'token', ',')}, {count_of(float(tokens / an_epoch), 'epoch', '.3g')}"
            lines.append(f"  steps {phase.first} to {phase.stop - 1}: {float(tokens / phase.tokens):.1%}, {read}")
        lines += _packing(source, corpus.too_long)
    for number, source in enumerate(corpus.val or ()):
        scored = f"scores the first {val_windows[number] * seq_len:,} of " if val_windows else ""
        if source.packing:
            scored = f"scores {count_of(val_windows[number], 'packed window', ',')} of " if val_windows else ""
        lines.append(f"{_label('val', source)}: {scored}{_size(source)}")
        if source.pairs and source.packing and source.packing.too_long:
            lines.append(f"  {_too_long(source.packing.too_long, 'dropped')}")
    if corpus.by_index:
        lines.append("documents end where the .idx files say")
    return lines + list(corpus.warnings)


def _packing(source: Source, too_long: str) -> list[str]:
    lines = ["only the answers count"] if source.stream.has_mask else []
    if packing := source.packing:
        if source.pairs:
            lines.append(f"each prompt stands {'twice' if packing.repeated else 'once'}")
        fate = {"auto": "cut into pieces", "drop": "dropped", "truncate": "truncated"}[too_long]
        lines.append(f"packed whole into {count_of(packing.windows, 'window', ',')}, {packing.fill:.1%} full")
        if packing.too_long:
            lines.append(_too_long(packing.too_long, fate))
    return [f"  {'; '.join(lines)}"] if lines else []


def _label(split: str, source: Source) -> str:
    return split if source.share == 1 else f"{split} {float(source.share):.1%} {source.name}"


def _too_long(number: int, fate: str) -> str:
    return f"1 that fits no window is {fate}" if number == 1 else f"{number:,} that fit no window are {fate}"


def _size(source: Source) -> str:
    shards = len(source.stream.shards) if source.stream is source.stream.whole else 0
    pairs = f"{count_of(source.pairs, 'pair', ',')}, " if source.pairs else ""
    return f"{pairs}{count_of(len(source.stream), 'token', ',')}" + (f" in {shards} shards" if shards > 1 else "")
