"""Whether a source has anything to learn or to score."""

import numpy as np

from common.data.mixture import Source

_MOST_SPANS = 2**14
_MOST_TOKENS = 2**28


def has_targets(source: Source, seq_len: int) -> bool:
    """Stops at the first that counts. Of a huge source it tries an even sample of the documents or windows."""
    stream = source.stream
    if not stream.has_mask:
        return True
    packing = source.packing
    spans = len(packing.starts) if packing else source.windows(seq_len)
    tried = min(spans, _MOST_SPANS, _MOST_TOKENS // seq_len)
    for span in np.linspace(0, spans - 1, tried).round().astype(np.int64).tolist():
        start = int(packing.starts[span]) if packing else span * seq_len
        length = int(packing.lengths[span]) if packing else seq_len + 1
        if stream.counted(start + 1, start + length).any():  # nothing predicts the first token
            return True
    return False
