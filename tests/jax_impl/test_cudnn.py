"""The cuDNN adapter: against a strict stand-in for its two primitives, and lowered for CUDA with the real ones."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from common.config.schema import ModelConfig
from common.context.kernel_check import Case, errors, make_case, plain_attention
from common.context.layout import Layout
from jax_impl.attention import cudnn
from jax_impl.attention.choice import loopback_ring, run_case

pytestmark = pytest.mark.slow
MODEL = ModelConfig(n_heads=4, n_kv_heads=2, head_dim=16)
FORWARD, BACKWARD = (getattr(cudnn.fused, f"_dot_product_attention_{way}_p_wrapper") for way in ("fwd", "bwd"))


def sequences(q, q_lengths, k_lengths, offsets):
    """Each one's row, its queries, its keys, and its row in the statistics."""
    if not q_lengths.size:
        return [(row, slice(q.shape[1]), slice(q.shape[1]), row) for row in range(len(q))]
    if not offsets.size:
        assert (q_lengths > 0).all() and (k_lengths > 0).all()
        return [(row, slice(q_lengths[row]), slice(k_lengths[row]), row) for row in range(len(q))]
    used = int((q_lengths > 0).sum())
    assert (q_lengths[0, used:] == -1).all() and (np.diff(offsets[0, : used + 1]) == q_lengths[0, :used]).all()
    return [(0, slice(*offsets[0, slot : slot + 2]), slice(*offsets[0, slot : slot + 2]), slot) for slot in range(used)]


def compute(results, causal, scale, q, k, v, _bias, q_lengths, k_lengths, offsets, *rest):
    """Whatever cuDNN leaves undefined is NaN."""
    results = [np.full(result.shape, np.nan, result.dtype) for result in results]
    q, k, v, q_lengths, k_lengths, offsets, *rest = map(np.asarray, (q, k, v, q_lengths, k_lengths, offsets, *rest))
    repeats = q.shape[2] // k.shape[2]
    for row, queries, keys, slot in sequences(q, q_lengths, k_lengths, offsets):
        Q, K, V = (x[row, span].astype(float).swapaxes(0, 1) for x, span in ((q, queries), (k, keys), (v, keys)))
        K, V, count = K.repeat(repeats, axis=0), V.repeat(repeats, axis=0), Q.shape[1]
        scores = np.where(np.tri(count, K.shape[1], dtype=bool) | (not causal), Q @ K.swapaxes(1, 2) * scale, -np.inf)
        if len(results) == 2:
            lse = results[1][slot, :, :count] = np.log(np.exp(scores).sum(axis=2))
            results[0][row, queries] = (np.exp(scores - lse[..., None]) @ V).swapaxes(0, 1)
            continue
        out, dout = (x[row, queries].astype(float).swapaxes(0, 1) for x in rest[-2:])
        weights = np.exp(scores - rest[-3][slot, :, :count, None])
        dscores = weights * (dout @ V.swapaxes(1, 2) - (dout * out).sum(axis=2, keepdims=True)) * scale
        results[0][row, queries] = (dscores @ K).swapaxes(0, 1)
        for result, x in zip(results[1:], (dscores.swapaxes(1, 2) @ Q, weights.swapaxes(1, 2) @ dout), strict=True):
            result[row, keys] = x.reshape(-1, repeats, *x.shape[1:]).sum(axis=1).swapaxes(0, 1)
    return results


def stand_in(primitive):
    def bind(*arrays, **settings):
        results = jax.eval_shape(partial(primitive.bind, **settings), *arrays)  # JAX's own rule gives the shapes
        mask = settings["mask_type"].name
        assert ("PADDING" in mask) == bool(arrays[4].size) and arrays[0].dtype == jnp.bfloat16
        assert cudnn._PACKS_GROUPED_HEADS or not arrays[6].size or arrays[0].shape == arrays[1].shape
        return jax.pure_callback(partial(compute, results, "CAUSAL" in mask, settings["scale"]), results, *arrays)

    return SimpleNamespace(bind=bind)


@pytest.mark.parametrize("masked", [False, True])
def test_the_adapter_keeps_cudnns_contract_round_a_ring(masked, monkeypatch):
    library = {"MaskType": cudnn.fused.MaskType, "AttentionLayout": cudnn.fused.AttentionLayout}
    library |= {"_dot_product_attention_fwd_p_wrapper": stand_in(FORWARD)}
    library |= {"_dot_product_attention_bwd_p_wrapper": stand_in(BACKWARD)}
    monkeypatch.setattr(cudnn, "fused", SimpleNamespace(**library))
    case = Case(*(x[:1] for x in make_case(MODEL, masked, 64).inputs()), None)
    if masked:  # more documents than one call takes
        case = Case(*case.inputs(), np.searchsorted([1, 3, 4, 16, 50], np.arange(64), "right")[None].astype(np.int32))
    found = run_case(cudnn.Cudnn(documents_per_call=2), case, "bfloat16")
    assert max(errors(found, plain_attention(case)).values()) < 1e-2


@pytest.mark.parametrize("masked", [False, True])
def test_a_ring_of_the_reference_shape_lowers_for_cuda(masked):
    q, k = (jax.ShapeDtypeStruct((2, 1, 16384, heads, 128), jnp.bfloat16) for heads in (12, 4))
    documents = jax.ShapeDtypeStruct((2, 1, 16384), jnp.int32) if masked else None
    traced = loopback_ring(cudnn.Cudnn(), Layout(32768, cp=2)).trace(documents, q, k, k, q)
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax" in program and "__cudnn$fmhaSoftmaxBackward" in program
    assert str(128**-0.5)[:10] in program
    assert "16384x16384xi1" not in program and "8192x8192xi1" not in program


def test_packed_documents_lower_in_a_loopback_ring_of_one():
    q, k = (jax.ShapeDtypeStruct((1, 1, 1024, heads, 128), jnp.bfloat16) for heads in (12, 4))
    documents = jax.ShapeDtypeStruct((1, 1, 1024), jnp.int32)
    traced = loopback_ring(cudnn.Cudnn(), Layout(1024)).trace(documents, q, k, k, q)
    assert "__cudnn$fmhaSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()
