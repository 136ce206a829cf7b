"""A mixture of experts that drops no token. torch_impl/experts.py does the same job, and lists the steps.

Here no shape may depend on the router. On one rank that is easy: there are always C copies of each of the N tokens.
Under parallel.ep, a message to a rank has room for somewhat more than an even share of them. What does not fit goes in
further rounds, a loop whose length the ranks agree on as the step runs. Usually there is none. Those rounds
keep nothing for the backward pass, and are computed again there.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from common.config.schema import ModelConfig
from common.mesh.layout import EP_AXES
from common.mesh.pieces import piece_count
from common.model.experts import ADAPTER_ALIGNMENT, LEAST_SHARES, ROOM
from jax_impl.chunks import in_chunks
from jax_impl.grouped import grouped_linear, grouped_linear_in_fp8, with_grouped_bias
from jax_impl.linear import Runtime, Weights
from jax_impl.parallel.overlap import in_pipeline
from jax_impl.pointwise import gated, scaled

CHOICES = "choices"  # every recomputation policy keeps them: a near tie could fall the other way the second time
DISPATCHED = "dispatched"


def mixture(weights: Weights, x_BTD: Array, is_real_BT: Array | None) -> tuple[Array, Array]:
    """The layer's output, and its `routing` as common/model/experts.py has it."""
    runtime, tp = weights.runtime, weights.tp
    logits_BTE = tp.all_tokens(weights.linear(x_BTD, "router"))
    correction_E = weights.values.get("router_correction")
    choices_NC, shares_NC, routing = route(logits_BTE, runtime.model, is_real_BT, correction_E)
    x_BTD = tp.all_tokens(runtime.cast(x_BTD, "mlp"))
    mix = partial(_Experts(runtime).mix, _Linear.of(weights, "experts_gate_up"), _Linear.of(weights, "experts_down"))
    by_token = (x_BTD.reshape(len(choices_NC), -1), choices_NC, shares_NC)
    chunk = runtime.mlp_chunk_tokens * len(x_BTD) * tp.token_shares
    mixed_ND = in_chunks(mix, chunk, *by_token) if chunk else mix(*by_token)
    return tp.scatter(mixed_ND.reshape(x_BTD.shape)), routing


def route(
    logits_BTE: Array, model: ModelConfig, is_real_BT: Array | None, correction_E: Array | None
) -> tuple[Array, Array, Array]:
    """The choices and their shares, [N, C], and the routing."""
    count = model.experts_per_token
    if correction_E is None:
        scores_BTE = probabilities_BTE = ranking_BTE = jax.nn.softmax(logits_BTE)
    else:
        scores_BTE = jax.nn.sigmoid(logits_BTE)
        probabilities_BTE = jax.nn.softmax(jax.nn.log_sigmoid(logits_BTE))
        ranking_BTE = _in_best_groups(jax.lax.stop_gradient(scores_BTE + correction_E), model)
    choices_BTC = checkpoint_name(jax.lax.top_k(jax.lax.stop_gradient(ranking_BTE), count)[1], CHOICES)
    is_chosen_BTCE = choices_BTC[..., None] == jnp.arange(model.n_experts)
    shares_BTC = jnp.where(is_chosen_BTCE, scores_BTE[:, :, None], 0).sum(axis=-1)
    if model.normalize_choices:
        shares_BTC = shares_BTC / jnp.maximum(shares_BTC.sum(axis=-1, keepdims=True), LEAST_SHARES)
    shares_BTC = scaled(shares_BTC, model.routed_scale)
    by_token = [is_chosen_BTCE.sum(axis=2, dtype=logits_BTE.dtype), probabilities_BTE]
    if is_real_BT is not None:
        by_token = [jnp.where(is_real_BT[..., None], x, 0) for x in by_token]
    routing = jnp.stack([x.sum(axis=1) for x in by_token])
    return choices_BTC.reshape(-1, count), shares_BTC.reshape(-1, count), routing


def _in_best_groups(scores_BTE: Array, model: ModelConfig) -> Array:
    """With minus infinity for the experts of the others."""
    if model.groups_per_token == model.expert_groups:
        return scores_BTE
    by_group = scores_BTE.reshape(*scores_BTE.shape[:2], model.expert_groups, -1)
    best = jax.lax.top_k(jax.lax.top_k(by_group, 2)[0].sum(axis=-1), model.groups_per_token)[1]
    is_best = (best[..., None] == jnp.arange(model.expert_groups)).any(axis=-2)
    return jnp.where(is_best[..., None], by_group, -jnp.inf).reshape(scores_BTE.shape)


class _Linear(NamedTuple):
    """Of this rank's own experts."""

    weights_EOI: Array
    bias_EO: Array | None
    adapter: tuple[Array, Array] | None

    @classmethod
    def of(cls, weights: Weights, leaf: str) -> "_Linear":
        row = weights.rows[leaf]
        ends_branch = row.tp_axis == 1

        def by_expert(values: Array) -> Array:
            return values.reshape(row.experts, -1, *values.shape[1:])

        weights_EOI, bias_EO, adapter = by_expert(weights.values[leaf]), None, None
        if row.bias:
            bias_EO = by_expert(weights.values[row.bias])
            bias_EO = weights.tp.among_zeros(bias_EO, weights_EOI.shape[1]) if ends_branch else bias_EO
        for a, b in filter(None, row.adapters):  # the one on the side of the stream is whole, as the stream is
            a_ERI = by_expert(weights.values[a] if ends_branch else weights.whole(a))
            b_EOR = by_expert(weights.whole(b) if ends_branch else weights.values[b])
            spare = (0, -a_ERI.shape[1] % ADAPTER_ALIGNMENT)
            adapter = jnp.pad(a_ERI, [(0, 0), spare, (0, 0)]), jnp.pad(b_EOR, [(0, 0), (0, 0), spare])
        return cls(weights_EOI, bias_EO, adapter)


class _Hidden(NamedTuple):
    """Rows between an expert's two matrices, in whole tiles for each expert."""

    both_MF: Array
    ends_E: Array  # in tiles
    slots_M: Array  # where each row went
    sources: Array  # and the way back


@dataclass(frozen=True)
class _Experts:
    runtime: Runtime

    @property
    def own(self) -> int:
        return self.runtime.model.n_experts // self.runtime.ep

    def mix(self, gate_up: _Linear, down: _Linear, x_ND: Array, choices_NC: Array, shares_NC: Array) -> Array:
        experts_M = choices_NC.ravel()
        inputs = (x_ND, shares_NC, gate_up, down)
        if self.runtime.ep == 1:
            results_MD = self._down(down, self._gate_up(gate_up, _copies(x_ND, shares_NC), experts_M))
            return _weighted(checkpoint_name(results_MD, "mlp"), shares_NC)
        places_M, sizes_R = _places_in_groups(experts_M // self.own, self.runtime.ep)
        most = len(x_ND) * min(choices_NC.shape[1], self.own)
        pieces = piece_count(self.runtime.tp.pieces, len(x_ND))
        room = math.ceil(min(most, ROOM * len(experts_M) / self.runtime.ep) / pieces) * pieces
        first = self._round(room, pieces, 0, (experts_M, places_M), inputs)
        if room >= most:
            return first
        rounds = checkpoint_name(-(-jax.lax.pmax(sizes_R.max(), EP_AXES) // room), CHOICES)
        return first + _further_rounds(partial(self._round, room, 1), rounds, (experts_M, places_M), inputs)

    def _round(
        self, room: int, pieces: int, number: Array | int, choices: tuple[Array, Array], inputs: tuple[Any, ...]
    ) -> Array:
        """The part of the result that comes from the copies that go in this round."""
        experts_M, places_M = choices
        x_ND, shares_NC, gate_up, down = inputs
        own, ep = self.own, self.runtime.ep
        size = ep * room
        # The messages are [pieces, ranks, places]. Copies go to the pieces in turn, which are thus equally full.
        piece_M, place_M = places_M % pieces, places_M % room // pieces
        slots_M = (piece_M * ep + experts_M // own) * (room // pieces) + place_M
        slots_M = jnp.where(places_M // room == number, slots_M, size)
        sources = _sources(slots_M, size)
        local_experts = (experts_M % own).at[sources].get(mode="fill", fill_value=own)
        arrived_experts = self._exchange(local_experts.reshape(pieces, -1), axis=1)
        leaving = jnp.split(_moved(_copies(x_ND, shares_NC), sources, slots_M), pieces)

        def dispatch(piece: tuple[Array, Array]) -> tuple[Array, Array]:
            return self._exchange(piece[0]), piece[1]

        def into_hidden(arrived: tuple[Array, Array]) -> _Hidden:
            return self._gate_up(gate_up, *checkpoint_name(arrived, DISPATCHED))

        # One piece arrives under another's second matmul, and leaves under the next one's first.
        by_piece = list(zip(leaving, arrived_experts, strict=True))
        results = in_pipeline(by_piece, dispatch, into_hidden, partial(self._down, down), self._exchange, apart=2)
        results = checkpoint_name(results, DISPATCHED)
        return _weighted(_moved(jnp.concatenate(results), slots_M, sources), shares_NC)

    def _gate_up(self, gate_up: _Linear, rows_MD: Array, experts_M: Array) -> _Hidden:
        """A row whose expert is one past the last is padding."""
        count, tile = self.own, self.runtime.grouped.tile
        places_M, sizes_E = _places_in_groups(experts_M, count)
        tiles_E = -(-sizes_E // tile)
        ends_E = tiles_E.cumsum(dtype=jnp.int32)
        size = (len(rows_MD) + count * (tile - 1)) // tile * tile
        slots_M = jnp.where(experts_M < count, (ends_E - tiles_E)[experts_M] * tile + places_M, size)
        sources = _sources(slots_M, size)
        return _Hidden(self._linear(_moved(rows_MD, sources, slots_M), gate_up, ends_E), ends_E, slots_M, sources)

    def _down(self, down: _Linear, hidden: _Hidden) -> Array:
        both_MF, ends_E, slots_M, sources = checkpoint_name(hidden, "mlp")
        gate_MF, up_MF = jnp.split(both_MF, 2, axis=-1)
        return _moved(self._linear(gated(gate_MF, up_MF, self.runtime.model), down, ends_E), slots_M, sources)

    def _linear(self, rows_MI: Array, linear: _Linear, ends_E: Array) -> Array:
        kernel = self.runtime.grouped
        product = grouped_linear_in_fp8 if "mlp" in self.runtime.precision.fp8_groups else grouped_linear
        y_MO = product(kernel, rows_MI, linear.weights_EOI, ends_E)
        if linear.adapter:
            a_ERI, b_EOR = linear.adapter
            thin_MR = scaled(grouped_linear(kernel, rows_MI, a_ERI, ends_E), self.runtime.model.lora.scale)
            y_MO += grouped_linear(kernel, thin_MR.astype(y_MO.dtype), b_EOR, ends_E)
        return y_MO if linear.bias_EO is None else with_grouped_bias(kernel, y_MO, linear.bias_EO, ends_E)

    def _exchange(self, x: Array, axis: int = 0) -> Array:
        result = jax.lax.all_to_all(x, EP_AXES, axis, axis, tiled=True)
        if trace := self.runtime.tp.trace:
            trace("all-to-all of the experts' tokens", result)
        return result


def _copies(x_ND: Array, shares_NC: Array) -> Array:
    return jnp.repeat(x_ND, shares_NC.shape[1], axis=0)


def _weighted(results_MD: Array, shares_NC: Array) -> Array:
    return (results_MD.reshape(*shares_NC.shape, -1) * shares_NC[..., None]).sum(axis=1).astype(results_MD.dtype)


def _places_in_groups(groups_M: Array, count: int) -> tuple[Array, Array]:
    """Each member's place among those of its group, and the groups' sizes."""
    is_member_MG = groups_M[:, None] == jnp.arange(count)
    so_far_MG = is_member_MG.cumsum(axis=0, dtype=jnp.int32)  # a sort would take XLA minutes to compile for a GPU
    places_M = jnp.where(is_member_MG, so_far_MG - 1, 0).sum(axis=1, dtype=jnp.int32)
    return checkpoint_name(places_M, CHOICES), so_far_MG[-1]


def _sources(slots_M: Array, size: int) -> Array:
    """The row that goes into each slot. Either way, one past the end means none."""
    rows = jnp.arange(len(slots_M), dtype=jnp.int32)
    return jnp.full(size, len(slots_M), jnp.int32).at[slots_M].set(rows, mode="drop")


@jax.custom_vjp
def _moved(rows: Array, sources: Array, targets: Array) -> Array:
    """Rows from `sources`, which `targets` inverts. The gradient is a gather too, and needs no atomics."""
    return rows.at[sources].get(mode="fill", fill_value=0)


_moved.defvjp(
    lambda rows, sources, targets: (_moved(rows, sources, targets), (targets, sources)),
    lambda way_back, gradient: (_moved(gradient, *way_back), None, None),
)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _further_rounds(one_round: Callable[..., Array], rounds: Array, choices: Any, inputs: tuple[Any, ...]) -> Array:
    """Autodiff cannot go back through a loop whose length is not known beforehand."""
    return jax.lax.fori_loop(1, rounds, lambda at, y: y + one_round(at, choices, inputs), jnp.zeros_like(inputs[0]))


def _back_through_rounds(one_round: Callable[..., Array], saved: Any, dy: Array) -> Any:
    rounds, choices, inputs = saved

    def add(number: Array, sums: Any) -> Any:
        (gradients,) = jax.vjp(partial(one_round, number, choices), inputs)[1](dy)
        return jax.tree.map(jnp.add, sums, gradients)

    return None, None, jax.lax.fori_loop(1, rounds, add, jax.tree.map(jnp.zeros_like, inputs))


_further_rounds.defvjp(lambda one_round, *rest: (_further_rounds(one_round, *rest), rest), _back_through_rounds)
