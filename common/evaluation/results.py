"""An evaluation's files and tables. The folder is laid out like a run's, so `twinring report` can overlay several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.display import new_figure, table, write_csv
from common.report.charts import draw_positions
from common.runs.tables import EVAL, POSITIONS
from common.training.validation import perplexity, position_rows

PASSKEY = "passkey.csv"
_GUESS = 11.4  # the loss of a five-digit number drawn at random


def save_loss(
    out: Path,
    step: int,
    by_position: np.ndarray,
    windows: int,
    bins: int,
    context: int | None,
    by_source: dict[str, float] | None = None,
    weights: np.ndarray | None = None,
) -> str:
    """Returns what to show."""
    loss, length = float(np.average(by_position, weights=weights)), len(by_position)
    row = {
        "step": step,
        "val_loss": loss,
        "val_ppl": perplexity(loss),
        "tokens": windows * length if weights is None else int(weights.sum()),
    }
    write_csv(out / EVAL, [row | (by_source or {})])
    summary = f"loss {loss:.4f}, perplexity {perplexity(loss):.2f}, on {windows:,} windows of {length:,} tokens"
    summary += "".join(f"\n  {name} {value:.4f}" for name, value in (by_source or {}).items())
    if not (spans := position_rows(step, by_position, bins, weights)):
        return summary
    write_csv(out / POSITIONS, spans)
    figure, axes = new_figure()
    draw_positions(axes, spans)
    axes.set_title("Loss by position")
    if context and context < length:
        axes.axvline(context, color="grey", linestyle="--", label="trained length")
        axes.legend()
    figure.savefig((out / POSITIONS).with_suffix(".png"))
    rows = [(f"{s['first']:,}-{s['last']:,}", f"{s['loss']:.4f}", f"{perplexity(s['loss']):.2f}") for s in spans]
    return f"{table(('positions', 'loss', 'perplexity'), rows)}\n\n{summary}"


def save_passkey(out: Path, rows: Sequence[dict[str, Any]]) -> str:
    """Returns what to show. `rows` go by length, then depth."""
    write_csv(out / PASSKEY, rows)
    lengths, depths = (list(dict.fromkeys(row[name] for row in rows)) for name in ("length", "depth"))
    accuracy, loss = (
        np.reshape([row[name] for row in rows], (len(lengths), len(depths))) for name in ("accuracy", "answer_loss")
    )
    figure, (left, right) = new_figure(2)
    panels = (
        (left, accuracy, "Passkeys retrieved", "{:.0%}", {"cmap": "RdYlBu", "vmin": -0.3, "vmax": 1.3}),
        (
            right,
            loss,
            f"Loss of the answer; a guess scores {_GUESS}",
            "{:.1f}",
            {"cmap": "RdYlBu_r", "vmin": -0.3 * _GUESS, "vmax": 1.3 * _GUESS},
        ),
    )
    for axes, values, title, form, colours in panels:
        axes.imshow(values.T.clip(max=_GUESS), aspect="auto", **colours)
        axes.set(title=title, xlabel="length in tokens", ylabel="depth of the key")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths])
        for place, value in np.ndenumerate(values):
            axes.text(*place, form.format(value), ha="center", va="center", fontsize=9)
    figure.savefig((out / PASSKEY).with_suffix(".png"))
    lines = [
        (f"{length:,}", *(f"{share:.0%}" for share in shares), f"{losses.mean():.2f}")
        for length, shares, losses in zip(lengths, accuracy, loss, strict=True)
    ]
    grid = table(("length", *(f"depth {depth:g}" for depth in depths), "answer loss"), lines)
    return f"{grid}\n\npasskeys retrieved: {accuracy.mean():.0%}, with {rows[0]['trials']} keys in each cell"
