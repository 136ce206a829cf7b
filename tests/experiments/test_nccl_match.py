"""The check that a job's ranks make NCCL calls that match, on logs written by hand."""

import pytest

from experiments.counting.mock_cuda.nccl import first_mismatch

START, END = "0 group_start 0 0 -1", "0 group_end 0 0 -1"


def logs(*by_rank):
    """Communicator 1 is the whole job. Communicator 2 pairs rank 0 with 2, and 1 with 3."""
    joins = [[f"1 join 0 0 {rank}", f"2 join 0 {rank % 2} {rank // 2}"] for rank in range(len(by_rank))]
    return ["\n".join([*joined, *calls]) for joined, calls in zip(joins, by_rank, strict=True)]


def hop(rank, size=3, elements=8):
    return [START, f"1 send {elements} 9 {(rank + 1) % size}", f"1 recv 8 9 {(rank - 1) % size}", END]


def test_a_ring_and_a_reduction_match():
    assert first_mismatch(logs(*([*hop(rank), *hop(rank), "1 all_reduce 4 7 -1"] for rank in range(3)))) is None


def test_subgroups_need_not_agree_with_each_other_and_name_peers_by_their_place():
    trade = [[START, f"2 send 8 9 {1 - rank // 2}", f"2 recv 8 9 {1 - rank // 2}", END] for rank in range(4)]
    assert first_mismatch(logs(*([*trade[rank], f"2 all_gather {rank % 2 + 1} 7 -1"] for rank in range(4)))) is None


@pytest.mark.parametrize(
    ("by_rank", "said"),
    [
        ([["1 all_reduce 4 7 -1"], []], "rank 0 is at a call: all_reduce of 4 elements"),
        ([["1 all_reduce 4 7 -1"], ["1 all_reduce 4 9 -1"]], "type 9"),
        ([hop(0), hop(1, elements=6), hop(2)], "send of 6 elements"),
        ([["1 send 8 9 1", "1 recv 8 9 1"], ["1 send 8 9 0", "1 recv 8 9 0"]], "rank 1 is at a call: send"),
        (
            [[START, "1 send 8 9 1", "1 send 4 9 1", END], [START, "1 recv 4 9 0", "1 recv 8 9 0", END]],
            "recv of 4 elements",
        ),
        (
            [["1 all_reduce 4 7 -1", "2 all_gather 4 7 -1"]] * 2 + [["2 all_gather 4 7 -1", "1 all_reduce 4 7 -1"]] * 2,
            "rank 2 is at a call: all_gather",
        ),
    ],
    ids=["skipped", "type", "size", "both send first", "crossed messages", "two communicators in two orders"],
)
def test_calls_that_could_hang_are_found(by_rank, said):
    assert said in first_mismatch(logs(*by_rank))
