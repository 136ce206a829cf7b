"""How many of the first n windows each source gives: closed-form, so that a resume replays nothing."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from common.data.stream import TokenStream


@dataclass(frozen=True)
class Source:
    name: str
    stream: TokenStream
    share: Fraction  # of the windows; a corpus's shares add up to 1


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    """By their decimal spelling, so that 0.7 and 0.3 are exactly 7 to 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def apportion(windows: int, shares: Sequence[Fraction]) -> list[int]:
    """Halve the sources and round each half's share, again and again.

    One more window raises exactly one count by one. Over any span of windows a source gets exactly its share if all
    the shares come to whole numbers, and is otherwise off by less than one window for each halving.
    """
    if len(shares) == 1:
        return [windows]
    left, right = shares[: len(shares) // 2], shares[len(shares) // 2 :]
    to_left = (2 * windows * sum(left) + sum(shares)) // (2 * sum(shares))
    return apportion(to_left, left) + apportion(windows - to_left, right)


def apportion_once(windows: int, shares: Sequence[Fraction], available: Sequence[int]) -> list[int]:
    """As `apportion`, but a source that runs out leaves its turns to the others."""

    def counts(turns: int) -> list[int]:
        return list(map(min, apportion(turns, shares), available))

    wanted = min(windows, sum(available))
    enough = max(1, wanted)
    while sum(counts(enough)) < wanted:
        enough *= 2
    return counts(bisect_left(range(enough), wanted, key=lambda turns: sum(counts(turns))))
