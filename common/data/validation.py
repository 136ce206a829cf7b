"""Which windows a validation scores: the first of each source, whatever the seed, the mesh or the backend."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from os.path import commonpath
from pathlib import Path

import numpy as np

from common.config.schema import Config, DataConfig
from common.data.loader import read_rows
from common.data.order import Mixture
from common.data.sources import Corpus
from common.step.batch import Batch

USUAL_TOKENS = 262_144


def validation_keys(data: DataConfig) -> tuple[object, ...]:
    """Those that say which text is held out, and how it is cut."""
    return data.val, data.val_fraction, data.seq_len, data.pairs and not data.share_prompts


def window_budget(config: Config) -> int:
    tokens = config.eval.tokens or (config.eval.batches or 0) * config.train.global_batch_tokens or USUAL_TOKENS
    return max(1, tokens // config.data.seq_len)


def windows_by_source(corpus: Corpus, data: DataConfig, budget: int) -> list[int]:
    """A source that runs out leaves its share to the others. Each entry of data.val gets at least one window."""
    if not corpus.val:
        return []
    available = [source.windows(data.seq_len) for source in corpus.val]
    counts = Mixture([source.share for source in corpus.val]).counts_once(budget, available)
    return [max(1, count) for count in counts] if data.val else counts


def batches_of(corpus: Corpus, data: DataConfig, counts: Sequence[int], rows: int) -> Iterator[Batch]:
    """One source after another. The last batch may be short."""
    sources = zip(corpus.val or (), counts, strict=True)
    windows = ((source, number * data.seq_len) for source, count in sources for number in range(count))
    while some := list(islice(windows, rows)):
        yield read_rows(corpus, data, some)


def source_losses(
    corpus: Corpus, counts: Sequence[int], by_row: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, float]:
    """Columns for eval.csv, if there are several sources. `weights` are the rows' counted targets."""
    if len(counts) < 2:
        return {}
    labels = _labels([source.name for source in corpus.val or ()])
    parts = zip(labels, np.split(np.arange(len(by_row)), np.cumsum(counts)[:-1]), strict=True)
    means = {f"val_loss/{label}": mean_of(by_row, weights, rows) for label, rows in parts}
    return {name: mean for name, mean in means.items() if mean is not None}


def mean_of(means: np.ndarray, weights: np.ndarray | None, part: np.ndarray | slice = np.s_[:]) -> float | None:
    """Over the counted targets behind a part of `means`. None if there are none."""
    if not len(means[part]) or (weights is not None and not weights[part].any()):
        return None
    return float(np.average(means[part], weights=None if weights is None else weights[part]))


def _labels(names: Sequence[str]) -> list[str]:
    """As much of each path as tells it from the others."""
    folders = [Path(name).parent for name in names if Path(name).is_absolute()]
    shared = commonpath(folders) if folders else ""
    labels = [re.sub(r"\.(bin|npy|idx)$", "", name.removeprefix(shared).strip("/")) for name in names]
    labels = [re.sub(r"[^\w./*:-]+", "_", label) for label in labels]
    return [f"{label}_{number}" if labels.count(label) > 1 else label for number, label in enumerate(labels, 1)]
