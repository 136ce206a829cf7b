"""Brings each of Muon's matrices whole to one rank, and its result back. jax_impl/parallel/muon.py does the same job.

A rank holds runs of flattened parameters, which begin and end anywhere. But a matrix must be orthogonalised whole, and
doing so on every rank would multiply the work. So the matrices are dealt to all ranks of the stage by cost. One
all-to-all takes every run to its matrix's owner, and another takes the results to all ranks that hold that run.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from common.model import muon
from common.model.parameters import Parameter
from torch_impl.parallel.group import Group
from torch_impl.products import widen

Held = Sequence[tuple[str, int, int, int]]  # a rank's runs: the parameter's name, the slice's number, start and stop


class _Matrix(NamedTuple):
    """Its owner gets it as tp's slices, one after another. Their padding of zeros stays zeros."""

    rows: int
    columns: int
    slices: tuple[int, int, int]  # their number and their shape
    by_columns: bool

    def orthogonalised(self, flat: Tensor) -> Tensor:
        slices = widen(flat).view(self.slices)
        # The order of the rows is of no account, and nor is a transposition.
        stacked = slices.mT if self.by_columns else slices
        result = muon.orthogonalised(stacked.flatten(0, 1), lambda x: x.to(flat.dtype)).reshape(stacked.shape)
        return (result.mT if self.by_columns else result).flatten()


class _Overlap(NamedTuple):
    """What one rank holds of one matrix."""

    matrix: int
    in_matrix: slice
    holder: int
    run: int  # among the holder's
    in_run: slice

    @property
    def size(self) -> int:
        return self.in_run.stop - self.in_run.start


class WholeMatrices:
    def __init__(self, table: Sequence[Parameter], held: Sequence[Held], stage: Group, like: Tensor) -> None:
        """`held` is by rank. `like` is empty, and has the device and the type of the messages and the products."""
        self._stage = stage
        self._like = like
        self._matrices, overlaps = _overlaps(table, held)
        owners = muon.deal([muon.flops(matrix.rows, matrix.columns) for matrix in self._matrices], stage.size)

        # Replicas hold the same run. All get the result, and the one nearest to the owner sends it.
        copies = defaultdict(list)
        for overlap in overlaps:
            copies[overlap.matrix, overlap.in_matrix.start].append(overlap)
        sent = [min(same, key=lambda one: abs(one.holder - owners[one.matrix])) for same in copies.values()]

        def with_owners(some: list[_Overlap]) -> list[list[_Overlap]]:
            mine = [one for one in some if one.holder == stage.index]
            return [[one for one in mine if owners[one.matrix] == rank] for rank in range(stage.size)]

        def with_holders(some: list[_Overlap]) -> list[list[_Overlap]]:
            mine = [one for one in some if owners[one.matrix] == stage.index]
            return [[one for one in mine if one.holder == rank] for rank in range(stage.size)]

        self._outward = with_owners(sent), with_holders(sent)
        self._homeward = with_holders(overlaps), with_owners(overlaps)

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    def steps(self, runs: list[Tensor]) -> list[tuple[int, slice, Tensor, float]]:
        """From this rank's runs of X, to the parts of the step: the run, a span of it, the values and their factor."""
        arrived = self._exchange(*self._outward, [runs[one.run][one.in_run] for one in _all(self._outward[0])])
        by_matrix = defaultdict(list)
        for one, values in sorted(arrived, key=lambda pair: pair[0].in_matrix.start):
            by_matrix[one.matrix].append(values)
        results = {index: self._matrices[index].orthogonalised(torch.cat(parts)) for index, parts in by_matrix.items()}
        back = [results[one.matrix][one.in_matrix] for one in _all(self._homeward[0])]
        return [
            (one.run, one.in_run, values, muon.step_size(*self._matrices[one.matrix][:2]))
            for one, values in self._exchange(*self._homeward, back)
        ]

    def _exchange(
        self, outgoing: list[list[_Overlap]], incoming: list[list[_Overlap]], values: list[Tensor]
    ) -> list[tuple[_Overlap, Tensor]]:
        """Both lists are by rank."""
        sizes = [[sum(one.size for one in of_rank) for of_rank in side] for side in (outgoing, incoming)]
        message = torch.cat([self._like, *values])
        received = self._stage.post_all_to_all(message, "Muon's matrices", *sizes)()
        expected = _all(incoming)
        return list(zip(expected, received.split([one.size for one in expected]), strict=True)) if expected else []


def _overlaps(table: Sequence[Parameter], held: Sequence[Held]) -> tuple[list[_Matrix], list[_Overlap]]:
    matrices: list[_Matrix] = []
    found = {}
    for entry in table:
        _, ep, tp, _ = entry.slice or (entry, 1, 1, 0)
        found[entry.name] = (
            len(matrices),
            tp,
            [rows * entry.shape[1] for rows in accumulate(entry.part_rows, initial=0)],
        )
        for rows, in_slice in zip(entry.whole.part_rows, entry.part_rows * ep, strict=True):
            matrices.append(_Matrix(rows, entry.whole.shape[1], (tp, in_slice, entry.shape[1]), entry.tp_axis == 1))
    overlaps = []
    for holder, runs in enumerate(held):
        for run, (name, number, start, stop) in enumerate(runs):
            first_matrix, tp, edges = found[name]
            first_matrix += number // tp * (len(edges) - 1)
            for part in range(bisect_right(edges, start) - 1, bisect_right(edges, stop - 1)):
                a, b = max(start, edges[part]), min(stop, edges[part + 1])
                shift = number % tp * (edges[part + 1] - edges[part]) - edges[part]
                in_matrix = slice(a + shift, b + shift)
                overlaps.append(_Overlap(first_matrix + part, in_matrix, holder, run, slice(a - start, b - start)))
    return matrices, overlaps


def _all(by_rank: list[list[_Overlap]]) -> list[_Overlap]:
    return [one for of_rank in by_rank for one in of_rank]
