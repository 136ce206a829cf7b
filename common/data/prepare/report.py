"""What a preparation tells its user: progress while it runs, and the counts at the end."""

import shlex
import sys
import time
from datetime import timedelta
from pathlib import Path

from common.data.pairs import labelled_texts
from common.data.prepare.draft import WorkDone
from common.data.prepare.encoding import SPLITS
from common.data.prepare.output import split_prefix
from common.data.shards import open_shard
from common.data.stream import ShardStream
from common.data.tokenizer import LEGEND, Tokenizer, marked_text
from common.errors import printable
from common.wording import count_of

_LOG_EVERY_S = 10.0
_TERMINAL_EVERY_S = 0.25
_CLEAR = "\r\x1b[K"  # the terminal's line
_SAMPLE_CHARACTERS = 1000
_COUNTED = {
    "empty": "empty records left out",
    "odd": "records without text left out",
    "broken": "broken records skipped",
    "repaired": "records with half a surrogate pair replaced by U+FFFD",
}


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


class ProgressLine:
    """One line that is redrawn on a terminal, and a line now and then in a log."""

    def __init__(self, total_bytes: int, start: WorkDone, token_bytes: int) -> None:
        self._total_bytes, self._start, self._token_bytes = total_bytes, start, token_bytes
        self._redraws = sys.stderr.isatty()
        self._began = self._shown = time.monotonic()

    def update(self, done: WorkDone) -> None:
        now = time.monotonic()
        if now - self._shown < (_TERMINAL_EVERY_S if self._redraws else _LOG_EVERY_S):
            return
        self._shown, line = now, self.line(done, now - self._began)
        print(f"{_CLEAR}{line}" if self._redraws else f"{line}\n", end="", file=sys.stderr, flush=True)

    def line(self, done: WorkDone, elapsed_s: float) -> str:
        read = done.bytes_read - self._start.bytes_read
        left = timedelta(seconds=round((self._total_bytes - done.bytes_read) * elapsed_s / read)) if read > 0 else "?"
        rate = (self._tokens(done) - self._tokens(self._start)) / elapsed_s
        return (
            f"{done.bytes_read / max(1, self._total_bytes):.1%}  "
            f"{count_of(sum(map(done.documents, SPLITS)), 'document', ',')}  "
            f"{count_of(self._tokens(done), 'token', ',')}  {rate / 1e6:.2f}M/s  {left} left"
        )

    def close(self) -> None:
        if self._redraws:
            print(_CLEAR, end="", file=sys.stderr, flush=True)

    def _tokens(self, done: WorkDone) -> int:
        return sum(done.sizes[f"{split}.bin"] for split in SPLITS) // self._token_bytes


def left_out(done: WorkDone) -> list[str]:
    return [
        f"{label}: {done.counts[what]:,}" + (f" (first: {done.firsts[what]})" if what in done.firsts else "")
        for what, label in _COUNTED.items()
        if done.counts.get(what)
    ]


def written(done: WorkDone, prefix: Path, token_bytes: int) -> list[str]:
    lines, flags = [], []
    kind = "pair" if done.has_pairs else "document"
    for split in filter(done.documents, SPLITS):
        name, tokens = split_prefix(prefix, split), done.sizes[f"{split}.bin"] // token_bytes
        documents = count_of(done.documents(split), kind, ",")
        lines.append(f"wrote {name}.bin and .idx: {documents}, {count_of(tokens, 'token', ',')}")
        flags.append(shlex.quote(f"--data.{split}={name}"))
    return [*lines, f"train on it with {' '.join(flags)}"]


def sample(done: WorkDone, prefix: Path, tokenizer: Tokenizer) -> list[str]:
    """The first conversation or pair, as the trainer will read it."""
    shard = open_shard(Path(f"{prefix}.bin"), None)
    assert shard.index is not None
    stream = ShardStream([shard], tokenizer.vocab_size)
    longest = max(int(lengths.max()) for lengths in shard.index.document_lengths())
    length = int(next(shard.index.document_lengths())[0])
    tokens, counted = stream.read(0, length), stream.counted(0, length)
    if shard.has_pairs:
        texts = labelled_texts(tokenizer, tokens, counted, stream.parts(0, length))
        text = "\n".join(f"--- {name}\n{_abridged(part)}" for name, part in texts.items())
    else:
        text = _abridged(marked_text(tokenizer, tokens, counted))
    kind = "pair" if shard.has_pairs else "conversation"
    share = done.counts.get("counted in train", 0) / shard.length
    return [
        f"the first {kind}; {LEGEND}:\n\n{text}\n",
        f"{share:.1%} of the tokens count; the longest {kind} needs data.seq_len={longest - 1}",
    ]


def _abridged(text: str) -> str:
    if len(text) <= 2 * _SAMPLE_CHARACTERS:
        return text
    return f"{text[:_SAMPLE_CHARACTERS]}\n[...]\n{text[-_SAMPLE_CHARACTERS:]}"
