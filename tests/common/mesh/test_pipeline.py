"""The pipeline's schedule, run on paper for every small pipeline, and the cut of the layers."""

from collections import Counter
from itertools import accumulate, combinations, pairwise, product

import numpy as np
import pytest

from common.config.build import load_config
from common.mesh.pipeline import Backward, Forward, Trade, bubble, in_one_order, layer_costs, schedule, stages_of

SIZES = [*product(range(1, 7), range(1, 10)), (16, 5), (9, 33)]  # stages, and micro-batches
both_ways = pytest.mark.parametrize("ahead", [True, False])


def messages(stage, op):
    """As (from, to, micro-batch). Of two in one trade, the activations come first."""
    if not isinstance(op, Trade):
        return []
    both = [(stage, op.peer, op.sends), (op.peer, stage, op.receives)]
    return sorted(message for message in both if message[2] is not None)


def is_a(kind, op, number):
    """As tuples, a forward and a backward pass are equal."""
    return isinstance(op, kind) and op.micro_batch == number


def source(stage, op):
    return stage - 1 if isinstance(op, Forward) else stage + 1


def runs_to_the_end(lists, may_pass):
    """Each stage goes past an op once `may_pass(stage, places)`. Nothing undoes that, so one order speaks for all."""
    places = [0] * len(lists)
    while ready := [stage for stage, ops in enumerate(lists) if places[stage] < len(ops) and may_pass(stage, places)]:
        for stage in ready:
            places[stage] += 1
    return places == [*map(len, lists)]


@both_ways
def test_a_stage_makes_each_pass_once_after_its_input_came_and_before_its_result_leaves(ahead):
    for pp, count in SIZES:
        for stage, ops in enumerate(schedule(pp, count, ahead)):
            for kind in (Forward, Backward):
                assert [op.micro_batch for op in ops if isinstance(op, kind)] == list(range(count))
            posted = {message: place for place, op in enumerate(ops) for message in messages(stage, op)}
            for number in range(count):
                forward, backward = ([is_a(kind, op, number) for op in ops].index(True) for kind in (Forward, Backward))
                assert forward < backward
                if stage > 0:
                    assert posted[stage - 1, stage, number] < forward and backward < posted[stage, stage - 1, number]
                if stage < pp - 1:
                    assert forward < posted[stage, stage + 1, number] <= posted[stage + 1, stage, number] < backward


@both_ways
def test_every_send_meets_its_receive_in_one_order_on_both_sides_of_a_link(ahead):
    for pp, count in SIZES:
        by_side = {}
        for stage, ops in enumerate(schedule(pp, count, ahead)):
            for trade in (op for op in ops if isinstance(op, Trade)):
                by_side.setdefault((stage, trade.peer), []).extend(messages(stage, trade))
        assert len(by_side) == 2 * (pp - 1)
        for one, other in pairwise(range(pp)):
            assert by_side[one, other] == by_side[other, one]
            expected = [(*way, number) for way in ((one, other), (other, one)) for number in range(count)]
            assert sorted(by_side[one, other]) == expected


@both_ways
def test_a_result_leaves_before_the_next_of_its_kind_takes_its_place(ahead):
    for pp, count in SIZES:
        for stage, ops in enumerate(schedule(pp, count, ahead)):
            newest = {}
            for op in ops:
                if not isinstance(op, Trade):
                    newest[2 * stage - source(stage, op)] = op.micro_batch
                elif op.sends is not None:
                    assert newest.pop(op.peer) == op.sends


def ends_if_passes_wait_for_all_that_is_posted(lists):
    """A message is over once both sides have posted it. A trade waits for the send before it, as PyTorch's does."""
    posts = [{message: at for at, op in enumerate(ops) for message in messages(s, op)} for s, ops in enumerate(lists)]

    def may_pass(stage, places):
        op, awaited = lists[stage][places[stage]], [one for one, at in posts[stage].items() if at < places[stage]]
        if isinstance(op, Trade):
            awaited = [one for one in awaited if op.sends is not None and one[:2] == (stage, op.peer)]
        return all(posts[side][one] < places[side] for one in awaited for side in one[:2])

    return runs_to_the_end(lists, may_pass)


def ends_if_trades_block(lists):
    def may_pass(stage, places):
        op = lists[stage][places[stage]]
        if not isinstance(op, Trade):
            return True
        return lists[op.peer][places[op.peer] :][:1] == (Trade(stage, sends=op.receives, receives=op.sends),)

    return runs_to_the_end(lists, may_pass)


@both_ways
def test_no_deadlock_if_a_pass_first_waits_for_all_that_its_stage_has_posted(ahead):
    for pp, count in SIZES:
        assert ends_if_passes_wait_for_all_that_is_posted(schedule(pp, count, ahead)), (pp, count)


def test_without_asking_ahead_no_deadlock_if_every_trade_blocks_until_its_mirror():
    for pp, count in SIZES:
        assert ends_if_trades_block(schedule(pp, count, ahead=False)), (pp, count)


def test_these_simulations_find_a_deadlock_where_there_is_one():
    assert not ends_if_trades_block(schedule(2, 2, ahead=True))
    first, last = schedule(2, 1)
    assert not ends_if_passes_wait_for_all_that_is_posted([[Trade(1, receives=0), first[0], Trade(1, sends=0)], last])


@both_ways
def test_a_stage_keeps_no_more_micro_batches_than_there_are_stages_from_it_on(ahead):
    for pp, count in SIZES:
        for stage, ops in enumerate(schedule(pp, count, ahead)):
            kept = accumulate(isinstance(op, Forward) - isinstance(op, Backward) for op in ops)
            assert max(kept) == min(pp - stage, count)


def test_one_process_can_take_all_stages_through_their_passes_in_one_order():
    for pp, count in SIZES:
        done, sent = [[] for _ in range(pp)], Counter()
        for stage, op in in_one_order(pp, count):
            if isinstance(op, Trade):
                assert op.receives is None and is_a(Forward if op.peer > stage else Backward, done[stage][-1], op.sends)
                sent[stage, op.peer, op.sends] += 1
            else:
                assert sent[source(stage, op), stage, op.micro_batch] == (0 <= source(stage, op) < pp)
                done[stage].append(op)
        for passes, ops in zip(done, schedule(pp, count), strict=True):
            assert [*map(repr, passes)] == [repr(op) for op in ops if not isinstance(op, Trade)]


def test_stages_of_equal_cost_are_idle_for_the_bubble():
    for pp, count in SIZES:
        clocks, ends = [0] * pp, {}
        for stage, op in in_one_order(pp, count):
            if not isinstance(op, Trade):
                start = max(clocks[stage], ends.get((source(stage, op), repr(op)), 0))
                clocks[stage] = ends[stage, repr(op)] = start + (1 if isinstance(op, Forward) else 2)
        assert 1 - 3 * count / max(clocks) == pytest.approx(bubble(pp, count))


def config_of(pp, **model):
    return load_config("demo", {"parallel.pp": pp} | {f"model.{name}": value for name, value in model.items()})


def test_the_cut_gives_each_stage_a_layer_and_no_other_cut_has_a_cheaper_costliest_stage():
    generator = np.random.default_rng(0)
    for _ in range(60):
        layers = int(generator.integers(1, 10))
        has_experts = (*(generator.random(layers - 1) < 0.5).tolist(), True)
        sizes = {"vocab_size": int(2 ** generator.uniform(9, 15)), "expert_hidden": int(generator.integers(8, 2000))}
        pp = int(generator.integers(1, layers + 1))
        config = config_of(pp, n_layers=layers, n_experts=4, expert_layers=has_experts, **sizes)
        costs, runs = layer_costs(config.model, config.data.seq_len), [stage.layers for stage in stages_of(config)]
        assert len(runs) == pp and all(runs) and [layer for run in runs for layer in run] == list(range(layers))
        cuts = (pairwise((0, *edges, layers)) for edges in combinations(range(1, layers), pp - 1))
        least = min(max(sum(costs[start:stop]) for start, stop in cut) for cut in cuts)
        assert max(sum(costs[layer] for layer in run) for run in runs) == pytest.approx(least)


@pytest.mark.parametrize(("vocab_size", "expected"), [(512, [4, 4]), (2**20, [7, 1])])
def test_the_head_counts_towards_the_last_stage(vocab_size, expected):
    config = config_of(2, n_layers=8, vocab_size=vocab_size)
    assert [len(stage.layers) for stage in stages_of(config)] == expected
    *_, other, last = layer_costs(config.model, config.data.seq_len)
    assert last - other == pytest.approx(6 * vocab_size * config.model.d_model)
