"""Where the answers lie in a traced conversation: from the end of each one's header to the token that ends its turn."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby

from common.data.chat.frame import Frame
from common.data.chat.sandbox import Message
from common.data.chat.trace import Piece, Span, Trace, Untraceable


def answer_spans(trace: Trace, messages: Sequence[Message], frame: Frame) -> dict[int, list[Span]]:
    """By turn. An answer has several spans where the template writes a tool's result in the middle of it.

    Headers and end tokens are sought only in the gaps between pieces, so a text that quotes one misleads nothing.
    """
    text = trace.text
    spans: dict[int, list[Span]] = {turn: [] for turn, m in enumerate(messages) if m["role"] == "assistant"}
    runs = [list(run) for _, run in groupby(trace.found, key=lambda piece: piece.turn)]
    empty = deque(sorted(spans.keys() - {run[0].turn for run in runs}))
    limits = [*(run[0].start for run in runs), len(text)]
    cursor, after_answer = 0, False

    def pass_empty_answers(before_turn: int, limit: int) -> int:
        place = cursor
        while empty and empty[0] < before_turn:
            turn = empty.popleft()
            if frame.header and (header := text.find(frame.header, place, limit)) >= 0:
                start = _past_filler(text, header + len(frame.header), limit, frame)
                place = _end_of_text(text, start, limit, frame)
                spans[turn].append((start, place))
        return place

    for run, limit in zip(runs, limits[1:], strict=True):
        first, last = run[0], run[-1]
        cursor = pass_empty_answers(first.turn, first.start)
        stop = last.stop + _verbatim(text, last.stop, last.trail)
        if first.turn in spans:
            start = _start(text, cursor, first, frame, after_answer)
            is_call = any(piece.kind in ("tool call", "arguments") for piece in run)
            stop = (_end_of_call if is_call else _end_of_text)(text, stop, limit, frame)
            spans[first.turn].append((start, stop))
        cursor, after_answer = min(stop, limit), first.turn in spans
    pass_empty_answers(len(messages), len(text))
    return spans


def _start(text: str, cursor: int, first: Piece, frame: Frame, after_answer: bool) -> int:
    """Content starts where it starts. Reasoning and calls also take in the words with which the template opens them."""
    header = text.find(frame.header, cursor, first.start) if frame.header else -1
    past_header = header + len(frame.header) if header >= 0 else cursor
    past_filler = _past_filler(text, past_header, first.start, frame)
    if first.lead.strip():  # such as `<think>`, which counts where the template has left it as it was
        for lead in (first.lead, first.lead.lstrip()):
            if text.endswith(lead, past_header, first.start):
                return first.start - len(lead)
    if first.kind == "text":  # with as much of the white space before it as the template has kept
        return first.start - min(_trailing_space(first.lead), _trailing_space(text[past_filler : first.start]))
    if header >= 0:
        return past_filler
    for opening in frame.other_openings:
        if (place := text.rfind(opening, cursor, first.start)) >= 0:
            return _past_filler(text, place + len(opening), first.start, frame)
    if after_answer:  # the template goes on in the same turn
        return cursor
    raise Untraceable


def _trailing_space(text: str) -> int:
    return len(text) - len(text.rstrip())


def _past_filler(text: str, start: int, limit: int, frame: Frame) -> int:
    return start + next((len(filler) for filler in frame.fillers if text.startswith(filler, start, limit)), 0)


def _verbatim(text: str, place: int, trail: str) -> int:
    return next(len(part) for part in (trail, trail.rstrip(), "") if text.startswith(part, place))


def _end_of_text(text: str, stop: int, limit: int, frame: Frame) -> int:
    """In a template of plain words, the next token ends the turn."""
    if (end := _past_first(text, frame.ends, stop, limit)) is not None:
        return end
    if token := frame.added_token.match(text, stop, limit):
        return token.end()
    return max(stop, min(limit, stop + frame.is_plain_words))


def _end_of_call(text: str, stop: int, limit: int, frame: Frame) -> int:
    """A call's own end token may be followed by others, up to the usual one."""
    end = _past_first(text, frame.call_ends, stop, limit)
    if end is None:
        if limit < len(text):
            raise Untraceable
        return limit
    place = end
    while not text.endswith(tuple(frame.ends), stop, place):
        if not (token := frame.added_token.match(text, place, limit)):
            return end
        place = token.end()
    return place


def _past_first(text: str, tokens: Sequence[str], start: int, limit: int) -> int | None:
    return min((place + len(token) for token in tokens if (place := text.find(token, start, limit)) >= 0), default=None)
