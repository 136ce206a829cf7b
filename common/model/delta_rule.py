"""The gated delta rule with its short convolution, in chunks and across ranks, on either framework's arrays.

Each head has a state S of [K, V], a memory from keys to values. A token lets it decay, corrects what it holds for the
token's key, and reads it:

    S = exp(g) S        u = beta (v - S'k)        S = S + k u'        out = S'q

**In chunks.** Within a chunk, each u depends linearly on the earlier ones, so one triangular solve gives them all as
`u0 - w S`, where S is the state before the chunk. All the rest is matmuls, and only S goes from chunk to chunk.

**Across ranks.** Everything is affine in the state with which a span begins. So a rank does not wait for it. It runs
with a wider state that begins as [0 | I], and with values [v | 0]. The right-hand columns then say how each output, and
the state at the span's end, depend on the unknown one. common/mesh/spans.py says whose end is whose beginning.

**In groups.** A few chunks at a time are computed, and again in the backward pass, which keeps one state a group.

B is rows, T tokens, X the convolved width, W the convolution's reach, G key heads, R the value heads of each, H all
value heads, K and V their sizes, N chunks, C a chunk's tokens, and S and P the slots of this rank and of all.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.model.parts.delta_net import CHUNK, DeltaHeads

Array = Any
_UNIT_EPSILON = 1e-6


class Ops(NamedTuple):
    """What the frameworks spell differently."""

    xp: Any  # torch or jax.numpy
    scan: Callable[..., Any]  # as `jax.lax.scan`
    fused: Callable[[Callable], Callable]  # for pointwise work
    recomputed: Callable[[Callable], Callable]
    kept: Callable[[Array], Array]  # marks what a block's own recomputation need not make again
    arange: Callable[[int], Array]
    cast: Callable[[Array, Any], Array]
    pad: Callable[[Array, int, int], Array]  # with zeros before and after, along the second axis
    split: Callable[[Array, list[int], int], Any]  # by sizes. Each slice's gradient would be as large as the whole
    silu: Callable[[Array], Array]
    invert: Callable[[Array], Array]  # a lower triangle, with ones in place of its diagonal
    gather: Callable[[Array], Array]  # stacked, from the ranks of a sequence
    scaled: Callable[[Array, Array], Array] = operator.mul  # [B, T, X] by [X]
    convolve: Callable[[Array, Array], Array] | None = None  # within one span, where that beats shifted slices


class Memory(NamedTuple):
    """All that a layer knows of the tokens so far."""

    tokens_BWX: Array  # the convolution's last inputs
    state_BHKV: Array


class Tokens(NamedTuple):
    """[B, T, ...], of a row or of a group."""

    x: Array  # q, k and v before the convolution
    log_decay: Array  # g, for each value head
    strength: Array  # beta
    depth: Array | None = None  # these three are those of common/mesh/spans.py
    near_start: Array | None = None
    leaving: Array | None = None


@dataclass(frozen=True)
class DeltaRule:
    ops: Ops
    heads: DeltaHeads
    group_tokens: int

    def __call__(self, x: Array, filters: Array, log_decay: Array, strength: Array, *, spans: Any) -> Array:
        """The outputs, [B, T, H, V], in the type of `x`. The others are in fp32 or wider; `filters` is [X, W + 1]."""
        return self.forward(Tokens(x, log_decay, strength), filters, spans)[0]

    def forward(self, tokens: Tokens, filters: Array, spans: Any) -> tuple[Array, Memory | None]:
        """Also what enters at the spare slot."""
        tokens, crossings = tokens._replace(depth=spans.depth), spans.crossings
        if crossings is None:
            return self.over_row(tokens, filters, None)[0], None
        xp, size = self.ops.xp, self.heads.value_dim
        halos_BSWX = self._halos(tokens.x, crossings)
        tokens = tokens._replace(near_start=crossings.near_start, leaving=crossings.leaving)
        both_BTHV, maps_BSHKV = self.over_row(tokens, filters, self._from_halos(halos_BSWX[:, :-1], filters))
        states_BSHKV = self._entering_states(maps_BSHKV, crossings)
        out_BTHV, reads_BTHK = both_BTHV[..., :size], both_BTHV[..., size:]
        for slot in range(crossings.entering.shape[2]):
            state_BHKV = self.ops.cast(states_BSHKV[:, slot], out_BTHV.dtype)
            of_state = xp.einsum("bthk,bhkv->bthv", reads_BTHK, state_BHKV)
            out_BTHV = out_BTHV + xp.where(crossings.entering[:, :, slot, None, None], of_state, 0)
        return out_BTHV, Memory(halos_BSWX[:, -1], states_BSHKV[:, -1])

    def step(self, copies: Tokens, filters: Array, memory: Memory) -> tuple[Array, Memory]:
        """One more token of each row, whose copies are all alike."""
        tokens = Tokens(*(x[:, :1] for x in copies[:3]))
        q, k, v = self.convolved(memory.tokens_BWX, tokens, filters, None)
        out, state, _ = self._chunks(q, k, v, tokens, memory.state_BHKV, 1)
        last_BWX = self.ops.xp.concatenate([memory.tokens_BWX[:, 1:], tokens.x], axis=1)
        out = self.ops.xp.broadcast_to(out, (*copies.x.shape[:2], *out.shape[2:]))
        return self.ops.cast(out, tokens.x.dtype), Memory(last_BWX, state)

    def over_row(self, tokens: Tokens, filters: Array, from_halos: Array | None) -> tuple[Array, Array | None]:
        """The outputs; and where spans cross ranks, both of the wider state: those, and each leaving span's end."""
        ops, xp = self.ops, self.ops.xp
        rows, length = tokens.x.shape[:2]
        chunk = min(CHUNK, max(8, length // 32 * 8))  # short rows would be mostly padding
        count = -(-length // self.group_tokens)
        size = -(-length // (count * chunk)) * chunk

        def in_groups(x: Array) -> Array:
            return ops.pad(x, 0, count * size - length).reshape(rows, count, size, *x.shape[2:]).swapaxes(0, 1)

        @ops.recomputed
        def compute(state: Array, before_BWX: Array, group: Tokens, filters: Array, from_halos: Array) -> Any:
            q, k, v = ops.fused(DeltaRule.convolved)(self, before_BWX, group, filters, from_halos)
            out, state, ends = self._chunks(q, k, v, group, state, chunk)
            return state, (ops.cast(out, group.x.dtype), ends)

        def one_group(state: Array, given: tuple[Array, Tokens]) -> Any:
            return compute(ops.kept(state), *given, filters, from_halos)

        groups = Tokens(*(x if x is None else in_groups(x) for x in tokens))
        last_tokens = groups.x[:, :, size - filters.shape[1] + 1 :]
        before = xp.concatenate([xp.zeros_like(last_tokens[:1]), last_tokens[:-1]])
        _, (out, ends) = ops.scan(one_group, self.empty_state(tokens), (before, groups))
        out_BTHV = out.swapaxes(0, 1).reshape(rows, -1, *out.shape[3:])[:, :length]
        return ops.kept(out_BTHV), None if ends is None else ops.kept(ends.sum(0))

    def empty_state(self, tokens: Tokens) -> Array:
        heads, xp = self.heads, self.ops.xp
        width = heads.value_dim + (0 if tokens.leaving is None else heads.key_dim)
        zeros_BH = xp.zeros_like(tokens.strength[:, 0])
        return xp.broadcast_to(zeros_BH[..., None, None], (*zeros_BH.shape, heads.key_dim, width))

    def convolved(self, before_BWX: Array, tokens: Tokens, filters: Array, from_halos: Array | None) -> list[Array]:
        """q and k, [B, T, G, K], and v, [B, T, H, V]."""
        ops, heads = self.ops, self.heads
        y_BTX = self._convolution(ops.xp.concatenate([before_BWX, tokens.x], axis=1), filters, tokens.depth)
        if from_halos is not None:
            y_BTX = y_BTX + ops.cast(tokens.near_start, y_BTX.dtype) @ from_halos
        q, k, v = ops.split(ops.silu(y_BTX), list(heads.convolved), 2)

        def of_length(x: Array, length: float) -> Array:
            x = x.reshape(*x.shape[:2], -1, heads.key_dim)
            return x * (length * ((x * x).sum(-1)[..., None] + _UNIT_EPSILON) ** -0.5)

        return [of_length(q, heads.key_dim**-0.5), of_length(k, 1), v.reshape(*v.shape[:2], -1, heads.value_dim)]

    def _convolution(self, x: Array, filters: Array, depth_BT: Array | None) -> Array:
        """Of all but the first W tokens. None reaches back beyond its span."""
        if self.ops.convolve and depth_BT is None:
            return self.ops.convolve(x, filters)
        reach = filters.shape[1] - 1
        by_lag = self.ops.xp.stack([filters[:, reach - lag] for lag in range(reach + 1)])
        y = self.ops.scaled(x[:, reach:], by_lag[0])
        for lag in range(1, reach + 1):
            earlier = x[:, reach - lag : -lag]
            if depth_BT is not None:
                earlier = self.ops.xp.where(depth_BT[..., None] >= lag, earlier, 0)
            y = y + self.ops.scaled(earlier, by_lag[lag])
        return y

    def _chunks(self, q: Array, k: Array, v: Array, tokens: Tokens, state: Array, chunk: int) -> tuple[Any, ...]:
        """The outputs, the last state, and the state at each leaving span's end, or zeros if that lies elsewhere."""
        ops, xp = self.ops, self.ops.xp
        rows, length, key_heads, key_dim = k.shape

        def by_chunk(x: Array, groups: int = key_heads) -> Array:
            """From [B, T, heads, size] to [N, B, G, R, C, size]."""
            x = x.reshape(rows, length // chunk, chunk, groups, -1, x.shape[-1])
            x = xp.moveaxis(x, (1, 2), (0, 4))
            return x.ravel().reshape(x.shape)  # one copy now, and not one for each matmul

        q, k, v, g, beta = map(by_chunk, (q, k, v, tokens.log_decay[..., None], tokens.strength[..., None]))
        # Copied for each value head. A broadcast's gradient is a sum over an outer axis, at which XLA's CPU is slow.
        q, k, qk, kk = (xp.concatenate([x] * v.shape[3], axis=3) for x in (q, k, q @ k.mT, k @ k.mT))

        # `decay` is what remains at each token of an earlier one's write, and `carried` of the state before the chunk.
        total = g.cumsum(-2)
        sees, carried = ops.arange(chunk)[:, None] >= ops.arange(chunk), xp.exp(total)
        if tokens.depth is not None:
            begins = by_chunk(tokens.depth[..., None, None] == 0, groups=1)
            span = begins.cumsum(-2)
            sees, carried = sees & (span == span.mT), xp.where(span == 0, carried, 0)
        decay = xp.exp(xp.where(sees, total - total.mT, -xp.inf))

        first = None  # what remains of the [0 | I] with which a span begins in this chunk
        if tokens.leaving is not None:
            first = decay @ xp.where(begins, xp.exp(g), 0)
            v = xp.concatenate([v, -first * k], axis=-1)

        solve = ops.invert(beta * decay * kk) * beta.mT
        w, u0 = (solve * carried.mT) @ k, solve @ v

        def advance(state: Array, given: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
            w, u0, *to_end = given
            u = u0 - w @ state
            return self._state_after(state, u, *to_end), (state, u)

        of_last = (x if x is None else x[..., -1:, :] for x in (decay, carried, first))
        state = state.reshape(rows, key_heads, -1, *state.shape[2:])
        state, (states, u) = ops.scan(advance, state, (w, u0, k, *of_last))

        out = carried * (q @ states) + (decay * qk) @ u
        ends = None
        if tokens.leaving is not None:
            out = xp.concatenate([out[..., :-key_dim], out[..., -key_dim:] + first * q], axis=-1)
            ends = self._states_at(by_chunk(tokens.leaving[:, :, None], groups=1), states, u, k, decay, carried, first)
        out_BTHV = xp.moveaxis(out, (0, 4), (1, 2)).reshape(rows, length, -1, out.shape[-1])
        return out_BTHV, state.reshape(rows, -1, *state.shape[3:]), ends

    def _state_after(self, state: Array, u: Array, k: Array, decay: Array, carried: Array, first: Array) -> Array:
        """A token of a chunk that begins with `state`. The last three are that token's rows of their arrays."""
        state = carried * state + (decay.mT * k).mT @ u
        if first is None:
            return state
        key_dim, width = state.shape[-2:]
        is_identity = self.ops.arange(key_dim)[:, None] + width - key_dim == self.ops.arange(width)
        return state + self.ops.xp.where(is_identity, first, 0)

    def _states_at(self, is_end: Array, *by_chunk: Array) -> Array:
        """[B, S, H, K, V], after the token of each slot that `is_end`, [N, B, 1, 1, C, S]."""
        ops = self.ops
        is_end = ops.cast(is_end, by_chunk[0].dtype)
        chunks_BS = is_end.sum((2, 3, 4)).argmax(0)
        state, u, k, *by_token = (x[chunks_BS, ops.arange(len(chunks_BS))[:, None]] for x in by_chunk)
        row = ops.xp.moveaxis(is_end.sum(0), -1, 1)[..., None, :]
        states = self._state_after(state, u, k, *((row.mT * x).sum(-2)[..., None, :] for x in by_token))
        return states.reshape(*states.shape[:2], -1, *states.shape[4:])

    def _halos(self, x_BTX: Array, crossings: Any) -> Array:
        """[B, S + 1, W, X]: the inputs before each entering span, with zeros before its document's start."""
        ops, reach = self.ops, crossings.halo.shape[2]
        rows = ops.arange(len(x_BTX))[:, None, None]
        last_BS = (crossings.leaving * 1).argmax(1)
        leaving_BSWX = x_BTX[rows, (last_BS[..., None] + 1 - reach + ops.arange(reach)).clip(0)]
        everyone = ops.gather(leaving_BSWX).swapaxes(0, 1).reshape(len(x_BTX), -1, x_BTX.shape[2])
        return ops.kept(ops.xp.where(crossings.halo[..., None] >= 0, everyone[rows, crossings.halo], 0))

    def _from_halos(self, halos_BSWX: Array, filters: Array) -> Array:
        """[B, S x W, X]: what they add to the convolution of each entering span's first tokens."""
        rows, _, reach, width = halos_BSWX.shape
        followed_by_zeros = self.ops.pad(halos_BSWX.reshape(-1, reach, width), 0, reach)
        return self._convolution(followed_by_zeros, filters, None).reshape(rows, -1, width)

    def _entering_states(self, maps_BSHKV: Array, crossings: Any) -> Array:
        """[B, S + 1, H, K, V]. A span that begins with the state S and has the map [A | M] ends with A + M S."""
        ops, xp, size = self.ops, self.ops.xp, self.heads.value_dim
        rows = ops.arange(len(maps_BSHKV))[:, None]
        everyone = ops.gather(maps_BSHKV).swapaxes(0, 1).reshape(len(rows), -1, *maps_BSHKV.shape[2:])

        def follow(state: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            span, continues = given
            state = span[..., :size] + span[..., size:] @ xp.where(continues[:, None, None, None], state, 0)
            return state, state

        chain = everyone[rows, crossings.chain].swapaxes(0, 1)
        _, states = ops.scan(follow, xp.zeros_like(chain[0, ..., :size]), (chain, crossings.continues.T))
        return xp.where(crossings.takes[..., None, None, None] >= 0, states[crossings.takes, rows], 0)


def unpacked(y: Array, heads: DeltaHeads, packing: str, xp: Any, split: Callable) -> list[Array]:
    """From the layer's first Linear: q, k and v side by side; z, [B, T, H, V]; and b and a."""
    tokens, convolved, gates = y.shape[:2], sum(heads.convolved), 2 * heads.value_heads

    def cut(x: Array, *widths: int) -> Any:
        """Along the last axis: these, and the rest."""
        return split(x, [*widths, x.shape[-1] - sum(widths)], x.ndim - 1)

    if packing == "apart":
        x, z, b, a = cut(y, convolved, heads.values, heads.value_heads)
    else:
        wide, thin = (part.reshape(*tokens, heads.key_heads, -1) for part in cut(y, y.shape[2] - gates))
        parts = [*cut(wide, *(size // heads.key_heads for size in heads.convolved)), *cut(thin, thin.shape[3] // 2)]
        q, k, v, z, b, a = (part.reshape(*tokens, -1) for part in parts)
        x = xp.concatenate([q, k, v], axis=-1)
    return [x, z.reshape(*tokens, -1, heads.value_dim), b, a]
