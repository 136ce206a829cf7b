"""Attention with a sliding window. common/mesh/window.py draws its blocks; its twin is in torch_impl/attention.

All ranks run one program, so the stretches are the same whatever the documents, which the kernel reads. A rank's chunks
are stacked as rows, and so are the equal squares of a chunk: a few kernel calls serve any number of them.

XLA keeps one transfer in flight, and left alone it gives all the compute to one of them. So each is tied to its own.
A hop has two, for the edges of the even chunks and of the odd ones. With one hop:

                forward                               backward, once the edges are here
    computes    diagonal    below + even    odd       even    odd          below + diagonal
    sends       even edge   odd edge                          even's sums  odd's sums

The backward pass gets its edges during the MLP's, unless FSDP needs that time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.mesh.ring_plan import Block
from common.mesh.window import Chain
from jax_impl.attention.blocks import merge, placed
from jax_impl.attention.kernels.interface import Documents, Gradients, Kernel, MirroredDocuments, Pair
from jax_impl.attention.ring import by_itself
from jax_impl.attention.transport import Transport
from jax_impl.products import widen

# Here every array is [rows, tokens, ...], the log-sum-exp too. An edge has its values after its keys, as more heads.
Arrays = tuple[Array, ...]
Method = Callable[..., Arrays]  # of `_Call`
Transfer = tuple[int, int]  # a hop, and the parity of the chunks that receive at it


class _Work:
    """Kernel calls that run once: beside a transfer, or else when their results are needed."""

    def __init__(self, run: Callable[[], list[Arrays]]) -> None:
        self.run = jax.jit(run)  # traced once, for its shapes and for itself
        self.done: list[Arrays] | None = None

    def results(self) -> list[Arrays]:
        if self.done is None:
            self.done = self.run()
        return self.done


@dataclass(frozen=True)
class Window:
    kernel: Kernel
    transport: Transport
    chain: Chain
    documents: Array | None  # as `ring_documents` gives them, [ring_size, batch, tokens]
    has_other_transfers: bool = False  # to hide: FSDP's

    def forward(self, q: Array, k: Array, v: Array) -> Pair:
        edges, own_calls = _Edges(self, (q,), k, v), self._own_calls()
        diagonal, below = (self._own(_Call.attend, calls, (q,), k, v) for calls in own_calls)
        visits = {transfer: edges.visit(transfer, _Call.attend, nothing=(0, -jnp.inf)) for transfer in edges.transfers}
        for place, transfer in enumerate(edges.transfers):
            ready = [diagonal, below, *list(visits.values())[:place]] if place else [diagonal]
            edges.bring(transfer, "forward edges", meanwhile=ready)

        # The diagonal gives every query a key, so no merge ever meets an empty row.
        out, lse = (jnp.concatenate(column, 1) for column in zip(*diagonal.results(), strict=True))
        merged = _merge_all((widen(out), lse), [call.block for call in own_calls[1]], below.results())
        out, lse = map(self._unfolded, merged)
        floor = jnp.finfo(lse.dtype).min / 2  # finite, for a query that sees none of an edge
        for parity, (queries,) in edges.queries.items():
            merged = widen(jnp.zeros_like(queries)), jnp.full(queries.shape[:3], floor, lse.dtype)
            for hop in self.chain.hops:
                merged = _merge_all(merged, self.chain.with_edge(hop), visits[hop, parity].results())
            new = edges.among_queries(merged[0], parity), edges.among_queries(merged[1], parity, -jnp.inf)
            out, lse = _merge((out, lse), new)
        return out.astype(q.dtype), lse.swapaxes(1, 2)

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array) -> Gradients:
        saved = (q, out, lse.swapaxes(1, 2), dout)
        edges, own_calls = _Edges(self, saved, k, v), self._own_calls()
        diagonal, below = (self._own(_Call.gradients, calls, saved, k, v) for calls in own_calls)
        visits = {transfer: edges.visit(transfer, _Call.gradients, nothing=(0, 0)) for transfer in edges.transfers}
        for hop, parity in edges.transfers:
            spare = [below, visits[hop, 0]] if parity and hop == self.chain.hops[-1] else [below]
            edges.bring((hop, parity), "backward edges", meanwhile=spare if self.has_other_transfers else [])

        # From the last hop to the first. An edge's gradients gather those of the chunks that it was passed on to.
        dqs = {parity: widen(jnp.zeros_like(queries)) for parity, (queries, *_) in edges.queries.items()}
        sums = {transfer: widen(jnp.zeros_like(edge)) for transfer, edge in edges.arrived.items()}
        back, returned = sorted(edges.transfers, key=lambda transfer: -transfer[0]), []
        for place, transfer in enumerate(back):
            hop, parity = transfer
            so_far = dqs[parity], sums[transfer]
            dqs[parity], sums[transfer] = _add_all(so_far, self.chain.with_edge(hop), visits[transfer].results())
            meanwhile = [visits[back[place + 1]]] if place + 1 < len(back) else [below, diagonal]
            returned.append(edges.send_back(transfer, sums, meanwhile))

        dq, dkv = (widen(jnp.zeros_like(self._folded(x))) for x in (q, jnp.concatenate([k, v], 2)))
        for calls, work in zip(own_calls, (diagonal, below), strict=True):
            dq, dkv = _add_all((dq, dkv), [call.block for call in calls], work.results())
        dq = sum((edges.among_queries(x, parity) for parity, x in dqs.items()), self._unfolded(dq))
        dk, dv = jnp.split(sum(returned, self._unfolded(dkv)).astype(k.dtype), 2, axis=2)
        return dq.astype(q.dtype), dk, dv

    def _own_calls(self) -> tuple[list["_Call"], list["_Call"]]:
        """Those on the diagonal, and those below it."""
        tokens = range(self.chain.longest_chunk)
        first, *others = ends = self.chain.stretches(tokens)
        documents = by_stretch = None
        if self.documents is not None:
            numbers = self._folded(self.documents[self.transport.ring_rank()])
            stretch = np.searchsorted(ends, tokens, "right").astype(numbers.dtype)  # XLA would be slow to fold this
            documents, by_stretch = Documents(numbers, numbers), Documents(numbers + stretch, numbers + stretch)

        if documents or not others:  # with documents, one call keeps them and the stretches apart
            diagonal = [Block(tokens, tokens, causal=True)]
        elif first == others[0] - first:
            diagonal = [Block(tokens, tokens, causal=True, bounds=(0, *ends))]
        else:
            short, rest = tokens[:first], tokens[first:]
            diagonal = [Block(short, short, True), Block(rest, rest, True, bounds=tuple(end - first for end in ends))]
        below = self.chain.below_diagonal(tokens)
        return [_Call(self.kernel, x, by_stretch) for x in diagonal], [_Call(self.kernel, x, documents) for x in below]

    def _own(self, method: Method, calls: list["_Call"], by_query: Arrays, k: Array, v: Array) -> _Work:
        return _Work(lambda: [method(call, *jax.tree.map(self._folded, (by_query, k, v))) for call in calls])

    def _folded(self, x: Array) -> Array:
        return x.reshape(-1, self.chain.longest_chunk, *x.shape[2:])

    def _unfolded(self, x: Array) -> Array:
        return x.reshape(-1, self.chain.layout.ring_length, *x.shape[2:])


class _Span(NamedTuple):
    """A document's tokens in one of this rank's chunks. Each field is a number, or [rows, 1]."""

    first: Any  # among the rank's tokens
    count: Any
    before: Any  # how many the document has in earlier chunks


class _Edges:
    """The edges of one pass, on their way along the chain."""

    def __init__(self, window: Window, by_query: Arrays, k: Array, v: Array) -> None:
        self._kernel, self._transport, self._documents = window.kernel, window.transport, window.documents
        self._chain, self._k, self._v = window.chain, k, v
        self.transfers = list(product(self._chain.hops, range(self._chain.slots)))
        self.arrived: dict[Transfer, Array] = {}
        # By the parity of the chunk that it enters: the document that comes to this rank, and the one that leaves it.
        chunks = [self._chain.chunk_at(self._transport.ring_rank(), parity) for parity in range(self._chain.slots)]
        self._entering = [self._span(chunk, entering=chunk) for chunk in chunks]
        self._leaving = [self._span(chunk, entering=chunk + 1) for chunk in reversed(chunks)]
        # Only the first of an entering document see its edge.
        length = min(self._chain.reach, self._chain.longest_chunk)
        self.queries = {
            parity: tuple(_take(x, self._entering[parity].first, length) for x in by_query)
            for parity in range(self._chain.slots if self.transfers else 0)
        }

    def bring(self, transfer: Transfer, name: str, meanwhile: Sequence[_Work]) -> None:
        (hop, parity), (is_own, among_own, among_edges) = transfer, self._sources(transfer)
        length = len(self._chain.edge_at(hop))
        message = jnp.where(is_own, jnp.concatenate([_take(x, among_own, length) for x in (self._k, self._v)], 2), 0)
        for earlier, start in among_edges.items():
            message += _take(self.arrived[earlier], start, length)
        self.arrived[transfer] = self._pass(message, self._chain.links(parity), name, hop, meanwhile)

    def send_back(self, transfer: Transfer, sums: dict[Transfer, Array], meanwhile: Sequence[_Work]) -> Array:
        """`bring`, transposed. Adds to the sums of the earlier edges, and returns what is for the rank's own keys."""
        (hop, parity), (is_own, among_own, among_edges) = transfer, self._sources(transfer)
        message = sums[transfer]
        if len(self._chain.hops) == 1:  # it goes no further
            message = message.astype(self._k.dtype)
        links = [(receiver, sender) for sender, receiver in self._chain.links(parity)]
        returned = self._pass(message, links, "edge gradients", hop, meanwhile)
        for earlier, start in among_edges.items():
            sums[earlier] += _take(returned, -start, sums[earlier].shape[1])
        return _take(jnp.where(is_own, returned, 0), -among_own, self._k.shape[1])

    def visit(self, transfer: Transfer, method: Method, nothing: tuple[float, ...]) -> _Work:
        """A chunk's first queries meet an edge. The results are `nothing` if there is no chunk so far before it."""
        hop, parity = transfer
        mine, keys, blocks = self._entering[parity], self._chain.edge_at(hop), self._chain.with_edge(hop)
        queries = self.queries[parity]

        def run() -> list[Arrays]:
            documents = None
            if self._documents is not None:  # the one that enters is number 0
                is_later = jnp.arange(queries[0].shape[1]) >= mine.count
                is_earlier = jnp.arange(keys.start, keys.stop) < -mine.before
                documents = Documents(is_later.astype(jnp.int32), -is_earlier.astype(jnp.int32))
            k, v = jnp.split(self.arrived[transfer], 2, axis=2)
            return [method(_Call(self._kernel, block, documents), queries, k, v) for block in blocks]

        def run_or_skip() -> list[Arrays]:
            traced = jax.jit(run)
            skip = partial(jax.tree.map, jnp.full_like, jax.eval_shape(traced), [nothing] * len(blocks))
            return jax.lax.cond(mine.before > -keys.stop, traced, skip)

        return _Work(run if self._documents is not None or parity >= hop else run_or_skip)

    def among_queries(self, part: Array, parity: int, elsewhere: float = 0) -> Array:
        """A result for `queries`, in its place among the rank's tokens."""
        return _take(part, -self._entering[parity].first, self._k.shape[1], elsewhere)

    def _span(self, chunk: Array, entering: Array) -> _Span:
        """In `chunk`, of the document that crosses into the chunk `entering`."""
        chain, layout, codes = self._chain, self._chain.layout, self._documents
        if codes is None:
            return _Span(chunk // layout.ring_size * chain.chunk_length, chain.chunk_length, chunk * chain.chunk_length)
        if layout.moves_with_documents:
            documents, is_tail, may_cross = codes // 4, codes // 2 % 2, codes % 2 == 1
        else:
            is_tail, place = divmod(jax.lax.broadcasted_iota(jnp.int32, codes.shape, 2), chain.chunk_length)
            documents, may_cross = codes, place == 0
        ranks = jnp.arange(layout.ring_size)[:, None, None]
        chunks = jnp.where(is_tail, chain.chunk_count - 1 - ranks, ranks)
        is_it = documents == jnp.where(may_cross & (chunks == entering), documents, -1).max(axis=(0, 2), keepdims=True)
        held = (is_it & (chunks == chunk))[self._transport.ring_rank()]
        before = (is_it & (chunks < chunk)).sum(axis=(0, 2))
        return _Span(held.argmax(axis=1)[:, None], held.sum(axis=1)[:, None], before[:, None])

    def _sources(self, transfer: Transfer) -> tuple[Array, Array, dict[Transfer, Array]]:
        """Of the keys that this rank sends: which are its own, where they start among its tokens, and where in each
        edge that has come."""
        hop, parity = transfer
        mine, keys = self._leaving[parity], self._chain.edge_at(hop)
        is_own = jnp.arange(keys.start, keys.stop)[None] >= -mine.count
        starts = {
            (earlier, (parity - 1) % self._chain.slots): mine.count + keys.start - self._chain.edge_at(earlier).start
            for earlier in range(1, hop)
        }
        return is_own[..., None, None], mine.first + mine.count + keys.start, starts

    def _pass(
        self, message: Array, links: list[tuple[int, int]], name: str, hop: int, meanwhile: Sequence[_Work]
    ) -> Array:
        """The work of `meanwhile` runs beside the transfer, unless it has run already."""
        moves = [(sender, receiver) for sender, receiver in links if sender != receiver]
        waiting = [work for work in meanwhile if work.done is None]

        def together(state: tuple[Array, Any]) -> tuple[Array, Any]:
            return self._transport.send(state[0], moves, name, hop), [work.run() for work in waiting]

        arrived = jnp.zeros_like(message)
        if moves:
            room = jax.tree.map(partial(_room_for, beside=message), [jax.eval_shape(x.run) for x in waiting])
            arrived, results = by_itself(together, (message, room)) if any(room) else together((message, room))
            for work, done in zip(waiting, results, strict=True):
                work.done = done
        for sender, receiver in links:
            if sender == receiver:
                arrived = jnp.where(self._transport.ring_rank() == receiver, message, arrived)
        return arrived


@dataclass(frozen=True)
class _Call:
    """A block, as one call of the kernel. Its squares become rows, and a mirrored one is reversed."""

    kernel: Kernel
    block: Block
    documents: Documents | None  # of all queries and keys, also those outside the block

    def attend(self, by_query: Arrays, k: Array, v: Array) -> Arrays:
        """The output and the log-sum-exp of the block's own queries."""
        block, (q,) = self.block, by_query
        k, v = (self._given(x, block.keys) for x in (k, v))
        out, lse = self.kernel.forward(self._given(q, block.queries), k, v, self._documents(), causal=block.causal)
        return self._taken(out), self._taken(lse.swapaxes(1, 2))

    def gradients(self, by_query: Arrays, k: Array, v: Array) -> Arrays:
        """dQ of the block's own queries, and dK beside dV of its own keys."""
        block = self.block
        q, out, lse, dout = (self._given(x, block.queries) for x in by_query)
        inputs = (q, self._given(k, block.keys), self._given(v, block.keys), out, lse.swapaxes(1, 2), dout)
        dq, dk, dv = self.kernel.backward(inputs, self._documents(), causal=block.causal)
        return self._taken(dq), self._taken(jnp.concatenate([dk, dv], 2))

    @property
    def _squares(self) -> int:
        return len(self.block.bounds) - 1 if self.block.bounds else 1

    def _given(self, x: Array, tokens: range) -> Array:
        x = x[:, tokens.start : tokens.stop]
        x = x.reshape(len(x) * self._squares, -1, *x.shape[2:])
        return jnp.flip(x, 1) if self.block.mirrored else x

    def _taken(self, x: Array) -> Array:
        x = jnp.flip(x, 1) if self.block.mirrored else x
        return x.reshape(len(x) // self._squares, -1, *x.shape[2:])

    def _documents(self) -> Documents | None:
        if self.documents is None:
            return None
        of_queries = self._given(self.documents.of_queries, self.block.queries)
        of_keys = self._given(self.documents.of_keys, self.block.keys)
        # Reversed numbers would fall.
        return MirroredDocuments(-of_queries, -of_keys) if self.block.mirrored else Documents(of_queries, of_keys)


def _room_for(result: Any, beside: Array) -> Array:
    """Where `shard_map` checks types, it varies along the same mesh axes as `beside`."""
    axes = tuple(jax.typeof(beside).manual_axis_type.varying)
    return jax.lax.pcast(jax.lax.empty(result.shape, result.dtype), axes, to="varying")


def _merge(merged: Pair, new: Pair) -> Pair:
    out, lse = merge(*((out, lse.swapaxes(1, 2)) for out, lse in (merged, new)))
    return out, lse.swapaxes(1, 2)


def _merge_all(merged: Pair, blocks: list[Block], results: list[Arrays]) -> Pair:
    for block, (out, lse) in zip(blocks, results, strict=True):
        first = block.queries.start
        merged = _merge(merged, (placed(out, merged[0], first), placed(lse, merged[1], first, elsewhere=-jnp.inf)))
    return merged


def _add_all(sums: Pair, blocks: list[Block], results: list[Arrays]) -> Pair:
    dq, dkv = sums
    for block, (new_dq, new_dkv) in zip(blocks, results, strict=True):
        dq += placed(new_dq, dq, block.queries.start)
        dkv += placed(new_dkv, dkv, block.keys.start)
    return dq, dkv


def _take(x: Array, first: Array, length: int, elsewhere: float = 0) -> Array:
    """`length` tokens from `first` on, which is a number or [rows, 1]. They may reach beyond either end."""
    tokens = jnp.broadcast_to(first + jnp.arange(length), (len(x), length))
    found = jax.vmap(lambda row, places: jnp.take(row, places, axis=0, mode="clip"))(x, tokens)
    is_inside = (tokens >= 0) & (tokens < x.shape[1])
    return jnp.where(jnp.expand_dims(is_inside, range(2, x.ndim)), found, elsewhere)
