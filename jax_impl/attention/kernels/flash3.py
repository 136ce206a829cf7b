"""flash-attn 3 on Hopper, from the wheel flash-attn3-jax, for rows of one document.

Only the wheel's compiled library is used. Its Python functions hide the log-sum-exp, and give the backward pass too
little room: they round the queries up to a multiple of 128, and the kernel writes up to the next multiple of 80.
"""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from common.kernels.choice import Unavailable
from common.kernels.limits import FLASH
from jax_impl.attention.kernels.interface import Documents, Gradients, Operands, Pair, by_rows

_CAPABILITY = (9, 0)  # the wheel holds code for no other card, and ends the process on one
_HEAD_DIM = 128  # nor for other heads
_LARGEST_TILE = 128  # queries


class Flash3:
    def __init__(self, capability: tuple[int, ...] | None) -> None:
        if capability != _CAPABILITY:
            raise Unavailable("needs a Hopper card in JAX")
        _register()

    def forward(self, q: Array, k: Array, v: Array, documents: Documents | None, *, causal: bool) -> Pair:
        _require_served(q, documents)
        return _within_the_grid(partial(_forward, causal), q, k, v)

    def backward(self, operands: Operands, documents: Documents | None, *, causal: bool) -> Gradients:
        _require_served(operands[0], documents)
        return _within_the_grid(partial(_backward, causal), *operands)


def is_installed() -> bool:
    return importlib.util.find_spec("flash_attn3_jax_lib") is not None


@cache
def _register() -> None:
    if not is_installed():
        raise Unavailable("is not installed: install Twinring's extra jax-flash3")
    from flash_attn3_jax_lib import flash_api

    for name, handler in flash_api.get_ffi_registrations().items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")


def _require_served(q: Array, documents: Documents | None) -> None:
    if documents is not None:
        raise Unavailable("does not serve data.document_mask in JAX")
    if q.shape[-1] != _HEAD_DIM:
        raise Unavailable(f"needs model.head_dim to be {_HEAD_DIM} in JAX, and it is {q.shape[-1]}")


def _within_the_grid(call: Callable[..., tuple[Array, ...]], *inputs: Array) -> Any:
    return call(*inputs) if len(inputs[0]) <= FLASH.most_sequences else by_rows(FLASH.most_sequences, call, *inputs)


def _forward(causal: bool, q: Array, k: Array, v: Array) -> tuple[Array, ...]:
    rows, tokens, heads, _ = q.shape
    lse = ShapeDtypeStruct((rows, heads, tokens), jnp.float32)
    of_split_keys = [ShapeDtypeStruct((1,) * axes, jnp.float32) for axes in (4, 3)]  # unused, with one split
    call = jax.ffi.ffi_call("flash_mha_fwd", [_like(q), lse, *of_split_keys])
    return tuple(
        call(
            *(q, k, v, *_absent(18)),  # those are for packed rows, a KV cache and FP8
            max_seqlen_q=tokens,
            max_seqlen_k=k.shape[1],
            pack_gqa_has_value=False,
            pack_gqa_val=False,
            attention_chunk=0,
            is_rotary_interleaved=False,
            num_splits=1,
            **_settings(q, causal),
        )[:2]
    )


def _backward(causal: bool, q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array) -> tuple[Array, ...]:
    rows, tokens, heads, _ = q.shape
    scratch = ShapeDtypeStruct((rows, heads, tokens + _LARGEST_TILE), jnp.float32)
    call = jax.ffi.ffi_call("flash_mha_bwd", [_like(q), _like(k), _like(v), scratch, scratch])
    return tuple(
        call(
            *(dout, q, k, v, out, lse, *_absent(4)),  # those are for packed rows
            max_seqlen_q_val=tokens,
            max_seqlen_k_val=k.shape[1],
            deterministic=False,
            **_settings(q, causal),
        )[:3]
    )


def _settings(q: Array, causal: bool) -> dict[str, Any]:
    return {
        "is_causal": causal,
        "softmax_scale_val": q.shape[-1] ** -0.5,
        "softmax_scale_has_value": True,
        "max_seqlen_q_has_value": True,
        "max_seqlen_k_has_value": True,
        "window_size_left": -1,
        "window_size_right": -1,
        "softcap": 0.0,
        "sm_margin": 0,
    }


def _absent(count: int) -> list[Array]:
    """An empty array stands for none."""
    return [jnp.zeros(0, jnp.int32)] * count


def _like(x: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(x.shape, x.dtype)
