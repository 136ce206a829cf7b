"""Passkey retrieval: a number is hidden in filler text, and asked for at the end.

Nothing is generated. Greedy decoding gives the answer exactly when each of its tokens is the likeliest after those
before it, so one forward pass decides, on any mesh. Short prompts share a row as separate documents.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from common.data.tokenizer import Tokenizer
from common.files import write_outputs
from common.step.backend import Scores
from common.step.batch import Batch
from common.tools.display import as_csv, new_figure, table
from common.tools.evaluation.folder import PASSKEY, Rows, with_earlier_cells
from common.tools.report.drawing import as_png
from common.wording import count_of

OPENING = "A pass key is hidden in this text. Remember it.\n"
FILLER = " The tide comes in. The boats go out. The gulls wait on the wall."
NEEDLE = ' The pass key is "{key}". Keep "{key}" in mind.'
# After an open quote only the key fits. Without one, a model that knows it may well go on with "a number".
QUESTION = '\nWhat is the pass key? The pass key is "'
_GUESS = 11.4  # the loss of a five-digit number drawn at random


@dataclass(frozen=True)
class Passkeys:
    """Each key is asked for at each length and depth."""

    tokenizer: Tokenizer
    lengths: list[int]
    depths: list[float]  # 0 puts the key before all filler, and 1 after it
    keys: list[int]


def draw_keys(seed: int, count: int) -> list[int]:
    return np.random.default_rng(seed).integers(10_000, 100_000, count).tolist()


def shortest_prompt(tokenizer: Tokenizer, key: int) -> int:
    return sum(map(len, _parts(tokenizer, key)))


def build_prompt(tokenizer: Tokenizer, length: int, depth: float, key: int) -> tuple[np.ndarray, int]:
    """Exactly `length` tokens, and how many at the end are the answer."""
    opening, needle, question, answer = parts = _parts(tokenizer, key)
    filler, spare = _following(tokenizer, ".", FILLER), length - sum(map(len, parts))
    before = round(depth * spare)
    # The filler is cut at its far ends, so that the key always stands between whole sentences.
    head, tail = np.resize(filler[::-1], before)[::-1], np.resize(filler, spare - before)
    return np.concatenate([opening, head, needle, tail, question, answer]).astype(np.int32), len(answer)


def _parts(tokenizer: Tokenizer, key: int) -> tuple[list[int], ...]:
    opening = ([] if tokenizer.bos_id is None else [tokenizer.bos_id]) + tokenizer.encode(OPENING)
    needle, question = _following(tokenizer, ".", NEEDLE.format(key=key)), _following(tokenizer, ".", QUESTION)
    return opening, needle, question, _following(tokenizer, QUESTION, str(key))


def _following(tokenizer: Tokenizer, before: str, text: str) -> list[int]:
    """As `text` is split in mid-sentence: some tokenizers put a space before whatever they are given."""
    prefix, whole = tokenizer.encode(before), tokenizer.encode(before + text)
    return whole[len(prefix) :] if whole[: len(prefix)] == prefix else tokenizer.encode(text)


def retrieve(asked: Passkeys, rows: int, seq_len: int, score: Callable[[Batch], Scores]) -> Iterator[dict[str, Any]]:
    """A row of passkey.csv for each length and depth. `score` takes up to `rows` sequences of `seq_len`."""
    places, trials = list(product(asked.depths, asked.keys)), len(asked.keys)
    for length in asked.lengths:
        at_once = rows * (seq_len // length)
        outcomes = []
        for first in range(0, len(places), at_once):
            prompts = [build_prompt(asked.tokenizer, length, *place) for place in places[first : first + at_once]]
            outcomes += _attempt(prompts, seq_len, score)
        means = np.reshape(outcomes, (-1, trials, 2)).mean(axis=1)
        for depth, (accuracy, loss) in zip(asked.depths, means.tolist(), strict=True):
            yield {"length": length, "depth": depth, "trials": trials, "accuracy": accuracy, "answer_loss": loss}


def _attempt(
    prompts: list[tuple[np.ndarray, int]], seq_len: int, score: Callable[[Batch], Scores]
) -> list[tuple[bool, float]]:
    """For prompts of one length: whether the answer was right, and its loss summed over its tokens."""
    length = len(prompts[0][0])
    in_a_row = seq_len // length
    tokens = np.zeros((-(-len(prompts) // in_a_row), seq_len + 1), np.int32)
    answers = []
    for index, (prompt, answer_length) in enumerate(prompts):
        row, stop = index // in_a_row, (index % in_a_row + 1) * length
        tokens[row, stop - length : stop] = prompt
        answers.append((row, slice(stop - answer_length - 1, stop - 1)))  # the positions that predict the answer
    documents = np.tile(np.arange(seq_len, dtype=np.int32) // length, (len(tokens), 1)) if in_a_row > 1 else None
    scores, targets = score(Batch(tokens, documents)), tokens[:, 1:]
    return [(np.array_equal(scores.predicted[at], targets[at]), float(scores.loss[at].sum())) for at in answers]


def save_passkey(out: Path, rows: Rows) -> str:
    """Adds to the folder's cells, and returns what to show."""
    rows = sorted(with_earlier_cells(out / PASSKEY, rows, ("length", "depth")), key=itemgetter("length", "depth"))
    lengths, depths = (sorted({row[name] for row in rows}) for name in ("length", "depth"))
    accuracy, loss = np.full((2, len(lengths), len(depths)), np.nan)
    for row in rows:
        place = lengths.index(row["length"]), depths.index(row["depth"])
        accuracy[place], loss[place] = row["accuracy"], row["answer_loss"]
    figure, (left, right) = new_figure(2)
    panels = (
        (left, accuracy, "Passkeys retrieved", "{:.0%}", "RdYlBu", 1),
        (right, loss, f"Loss of the answer; a guess scores {_GUESS}", "{:.1f}", "RdYlBu_r", _GUESS),
    )
    for axes, values, title, form, colours, most in panels:
        axes.imshow(values.T.clip(max=most), aspect="auto", cmap=colours, vmin=-0.3 * most, vmax=1.3 * most)
        axes.set(title=title, xlabel="length in tokens", ylabel="depth of the key")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths])
        for cell in np.argwhere(~np.isnan(values)).tolist():
            axes.text(*cell, form.format(values[tuple(cell)]), ha="center", va="center", fontsize=9)
    write_outputs({out / PASSKEY: as_csv(rows), (out / PASSKEY).with_suffix(".png"): as_png(figure)})
    lines = [
        (f"{length:,}", *("" if np.isnan(share) else f"{share:.0%}" for share in shares), f"{np.nanmean(losses):.2f}")
        for length, shares, losses in zip(lengths, accuracy, loss, strict=True)
    ]
    grid = table(("length", *(f"depth {depth:g}" for depth in depths), "answer loss"), lines)
    keys = " or ".join(count_of(trials, "key") for trials in sorted({row["trials"] for row in rows}))
    return f"{grid}\n\npasskeys retrieved: {np.nanmean(accuracy):.0%}, with {keys} in each cell"
