"""The loss on data.val, in the files that a run writes, so that `twinring report` can overlay several."""

from pathlib import Path

import numpy as np

from common.data.sources import Corpus
from common.data.validation import batches_of, source_losses, windows_by_source
from common.errors import Fault
from common.files import write_outputs
from common.runs.tables import EVAL, POSITIONS
from common.step.backend import Backend, Setup
from common.tools.display import as_csv, new_figure, table
from common.tools.report.charts import draw_positions
from common.tools.report.drawing import as_png
from common.training.validation import Losses, mean_losses, perplexity, position_rows
from common.wording import count_of


def score_text(backend: Backend, setup: Setup, corpus: Corpus, most: int, rows: int) -> tuple[Losses, dict[str, float]]:
    """Over the sources' first windows, `most` in all. Also returns each source's loss."""
    counts = windows_by_source(corpus, setup.config.data, most)
    batches = batches_of(corpus, setup.config.data, counts, rows)
    agreed = iter(lambda: setup.peers.agree("the batch", lambda: next(batches, None)), None)
    losses = mean_losses(backend, agreed, rows)
    if not np.isfinite(losses.mean):
        raise Fault("the loss is not finite; the weights have diverged, so try an earlier checkpoint")
    return losses, source_losses(corpus, counts, losses.by_row, losses.in_row)


def save_loss(out: Path, step: int, losses: Losses, by_source: dict[str, float], bins: int, context: int | None) -> str:
    """Returns what to show."""
    loss, windows, length = losses.mean, len(losses.by_row), len(losses.by_position)
    tokens = windows * length if losses.at_position is None else int(losses.at_position.sum())
    row = {"step": step, "val_loss": loss, "val_ppl": perplexity(loss), "tokens": tokens}
    totals = {out / EVAL: as_csv([row | by_source])}
    scored = f"{count_of(windows, 'window', ',')} of {count_of(length, 'token', ',')}"
    summary = f"loss {loss:.4f}, perplexity {perplexity(loss):.2f}, on {scored}"
    summary += "".join(f"\n  {name} {value:.4f}" for name, value in by_source.items())
    if not (spans := position_rows(step, losses.by_position, bins, losses.at_position)):
        write_outputs(totals)
        return summary
    figure, axes = new_figure()
    draw_positions(axes, spans)
    axes.set_title("Loss by position")
    if context and context < length:
        axes.axvline(context, color="grey", linestyle="--", label="trained length")
        axes.legend()
    write_outputs({**totals, out / POSITIONS: as_csv(spans), (out / POSITIONS).with_suffix(".png"): as_png(figure)})
    rows = [(f"{s['first']:,}-{s['last']:,}", f"{s['loss']:.4f}", f"{perplexity(s['loss']):.2f}") for s in spans]
    return f"{table(('positions', 'loss', 'perplexity'), rows)}\n\n{summary}"
