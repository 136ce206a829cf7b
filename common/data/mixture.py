"""How many of the first n windows each source gives: closed-form, so that a resume replays nothing."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

from common.data.packing import Packing
from common.data.stream import TokenStream


@dataclass(frozen=True)
class Source:
    name: str
    stream: TokenStream
    share: Fraction  # of the windows; a corpus's shares add up to 1
    packing: Packing | None = None  # None: its windows are cut from the stream

    def windows(self, seq_len: int) -> int:
        """In one epoch."""
        return self.packing.windows if self.packing else (len(self.stream) - 1) // seq_len


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    """By their decimal spelling, so that 0.7 and 0.3 are exactly 7 to 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    total = sum(exact)
    return [weight / total for weight in exact]


class Mixture:
    """Halves the sources and rounds each half's share, again and again.

    One more window raises exactly one count by one. Over any span of windows a source gets exactly its share if all
    the shares come to whole numbers, and is otherwise off by less than one window for each halving.
    """

    def __init__(self, shares: Sequence[Fraction]) -> None:
        scale = math.lcm(*(share.denominator for share in shares))
        self._sums = list(accumulate((int(share * scale) for share in shares), initial=0))

    def turns(self, first: int, stop: int) -> list[tuple[int, int, int]]:
        """The sources of windows `first` to `stop`, each with how many it has given before them and after.

        A half that gives none is not entered, so the cost follows the windows and not the number of sources.
        """
        sums, found = self._sums, []
        pending = [(0, len(sums) - 1, first, stop)]
        while pending:
            low, high, before, after = pending.pop()
            if before == after:
                continue
            if high - low == 1:
                found.append((low, before, after))
                continue
            middle = low + (high - low) // 2
            left, both = sums[middle] - sums[low], sums[high] - sums[low]
            left_before = (2 * before * left + both) // (2 * both)
            left_after = (2 * after * left + both) // (2 * both)
            pending.append((middle, high, before - left_before, after - left_after))
            pending.append((low, middle, left_before, left_after))
        return found

    def counts(self, windows: int) -> list[int]:
        counts = [0] * (len(self._sums) - 1)
        for source, _, given in self.turns(0, windows):
            counts[source] = given
        return counts


def apportion(windows: int, shares: Sequence[Fraction]) -> list[int]:
    return Mixture(shares).counts(windows)


def apportion_once(windows: int, shares: Sequence[Fraction], available: Sequence[int]) -> list[int]:
    """As `apportion`, but a source that runs out leaves its turns to the others."""
    mixture = Mixture(shares)

    def counts(turns: int) -> list[int]:
        return list(map(min, mixture.counts(turns), available))

    wanted = min(windows, sum(count for count, share in zip(available, shares, strict=True) if share))
    enough = max(1, wanted)
    while sum(counts(enough)) < wanted:
        enough *= 2
    return counts(bisect_left(range(enough), wanted, key=lambda turns: sum(counts(turns))))
