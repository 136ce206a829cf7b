"""The loops over the layers: what they compile, and the scheduled pass against autodiff of the plain one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_impl.loops import Repeat, repeats_in
from tests.backends.golden import RUNS, curves_of
from tests.backends.test_golden import assert_golden


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_the_repeats_give_back_the_pattern(pattern):
    assert [x for first, period, times in repeats_in(pattern) for x in pattern[first:][:period] * times] == pattern


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a" * 80, [(0, 1, 80)]),
        ("wwwf" * 9, [(0, 4, 9)]),
        ("ddd" + "e" * 58, [(0, 1, 3), (3, 1, 58)]),
        ("wwwwwf" * 10 + "ww", [(0, 6, 10), (60, 1, 2)]),
    ],
)
def test_a_usual_model_needs_the_code_of_one_period(pattern, expected):
    assert list(repeats_in(pattern)) == [Repeat(*one) for one in expected]


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [{"model.windows": (5, 0)}, {"model.n_experts": 2, "model.expert_layers": (0, 1)}])
def test_a_rolled_step_of_mixed_layers_does_not_grow_with_the_depth(mixed):
    from common.config.build import load_config
    from experiments.counting.in_jax import trace_step
    from jax_impl.attention.kernels.tiled import Tiled
    from jax_impl.grouped import TileByTile

    def calls_of_a_block(layers):
        config = load_config("demo", mixed | {"parallel.cp": 1, "speed.unroll": False, "model.n_layers": layers})
        return str(trace_step(config, Tiled(64), grouped=TileByTile()).programs[0].jaxpr).count("name=_backward")

    assert calls_of_a_block(4) == calls_of_a_block(12) == 2


def differentiate_the_plain_pass():
    import jax

    from jax_impl.step import Programs

    def accumulate(programs, arrays, _on_host, micro_batches, rope, _of_teacher):
        trained = {name: arrays[name] for name in programs.sharding.stacks}

        def of_micro_batch(inputs):
            def forward(trained):
                hidden, routing = programs.model(arrays | trained, inputs.tokens, programs.context(inputs, rope))
                return hidden, programs.model.output_head(arrays | trained).trained, routing

            (hidden, _, routing), backward = jax.vjp(forward, trained)
            sums, cotangents = programs.loss(arrays, hidden, routing, inputs)
            return (sums, None), *backward(cotangents)

        return jax.tree.map(lambda x: x.sum(axis=0), jax.lax.map(of_micro_batch, micro_batches))

    Programs._accumulate = accumulate


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["mixed layers", "experts", "LoRA"])
def test_the_plain_pass_gives_the_curves_that_the_scheduled_one_does(name, tmp_path):
    assert_golden(name, curves_of("jax", tmp_path, RUNS[name], before=differentiate_the_plain_pass))
