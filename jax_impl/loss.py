"""Head and objective together, a chunk of tokens at a time, so that the logits never exist whole.

Each chunk's gradient is taken while its logits are at hand, so nothing is computed twice.
torch_impl/loss.py matches it. N is tokens, D width and V this rank's vocabulary.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from common.model.lora import TOKEN_ROWS
from common.plugins import array_through_plugins, has_hook
from common.step.objective import Objective, Terms, Tokens
from jax_impl.linear import Runtime, Weights
from jax_impl.loops import equal_chunks
from jax_impl.lora import HeadRows
from jax_impl.parallel.tensor import SplitLogits, all_columns
from jax_impl.products import Products, widen

_HOOK = "jax_logits"


class Head(NamedTuple):
    """The Linear that gives the logits, with its backward pass written out."""

    runtime: Runtime
    weight_VD: Array
    rows: HeadRows | None  # what `lora.tokens` adds to it
    products: Products
    trains: bool  # its rows, if it has any, or else all of it

    @classmethod
    def of(cls, weights: Weights) -> "Head":
        runtime = weights.runtime
        leaf = "embed" if runtime.model.tie_embeddings else "head"
        weight_VD = runtime.cast(weights.values[leaf], "head")
        products = runtime.products("head")
        if TOKEN_ROWS[leaf] not in weights.values:
            return cls(runtime, weight_VD, None, products, weights.rows[leaf].trains)
        changes_RD = runtime.cast(weights.values[TOKEN_ROWS[leaf]], "head")
        rows = HeadRows.of(changes_RD, runtime.model, runtime.tp.index * len(weight_VD), len(weight_VD))
        return cls(runtime, weight_VD, rows, products, weights.rows[TOKEN_ROWS[leaf]].trains)

    @property
    def trained(self) -> Array | None:
        """What `backward` gives a gradient for."""
        values = self.rows.changes_RD if self.rows else self.weight_VD
        return values if self.trains else None

    def logits(self, hidden_ND: Array) -> Array:
        logits_NV = self.products.forward(hidden_ND, self.weight_VD)
        return self.rows.add_to(logits_NV, hidden_ND) if self.rows else logits_NV

    def for_student(self, hidden_ND: Array) -> Array:
        """A teacher's logits, in the columns that its student's `Logits` have."""
        logits_NV = self.logits(hidden_ND)
        return _through_plugins(logits_NV, self.runtime) if has_hook(_HOOK) else logits_NV

    def for_decoding(self, hidden_ND: Array) -> Array:
        """This rank's columns of the model's final logits."""
        logits_NV = widen(self.logits(hidden_ND))
        if not has_hook(_HOOK):
            return logits_NV
        tp, columns = self.runtime.tp, logits_NV.shape[1]
        whole = _through_plugins(logits_NV, self.runtime)
        padded = jnp.pad(whole, [(0, 0), (0, tp.size * columns - whole.shape[1])])
        return jax.lax.dynamic_slice_in_dim(padded, tp.index * columns, columns, axis=1)

    def backward(self, hidden_ND: Array, dlogits_NV: Array) -> tuple[Array, Array | None]:
        """The gradients of the hidden states and of `trained`. The compiler never computes one that is left out."""
        dhidden_ND = self.products.to_input(self.weight_VD, dlogits_NV)
        dtrained = self.products.to_weight(hidden_ND, dlogits_NV)
        if self.rows:
            through_rows_ND, dtrained = self.rows.backward(hidden_ND, dlogits_NV)
            dhidden_ND += through_rows_ND
        return dhidden_ND, dtrained if self.trains else None


class Logits:
    """A chunk of them, as an objective sees it: see common/step/objective.py."""

    backend = "jax"

    def __init__(self, values_NV: Array, targets_N: Array) -> None:
        self._values_NV = widen(values_NV)
        self.targets = targets_N

    def cross_entropy(self) -> Array:
        is_target_NV = self.targets[:, None] == jnp.arange(self._values_NV.shape[1])  # unlike a gather, this fuses
        return self.log_sum_exp() - jnp.where(is_target_NV, self._values_NV, 0).sum(axis=-1)

    def log_sum_exp(self) -> Array:
        return jax.nn.logsumexp(self._values_NV, axis=-1)

    def whole(self) -> Array:
        return self._values_NV

    def divergence(self, teacher_NV: Array, temperature: float, ids: int) -> Array:
        ours, theirs = (jax.nn.log_softmax(x[:, :ids] / temperature) for x in (self._values_NV, widen(teacher_NV)))
        return (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)

    def likeliest(self) -> Array:
        return self._values_NV.argmax(axis=-1)


class Loss:
    """Given how many targets are `counted`, it puts those first and ends its loop after them. That compiles nothing."""

    def __init__(self, objective: Objective, runtime: Runtime, chunk_tokens: int) -> None:
        self._objective = objective
        self._runtime = runtime
        self._chunk_tokens = chunk_tokens

    def gradients(
        self, tokens: Tokens, head: Head, counted: Array | None, teacher: Head | None = None
    ) -> tuple[Terms, Array, Array | None]:
        """This rank's share of each term's weighted sum, and the gradients for the hidden states and `head.trained`."""

        def of_chunk(chunk: Tokens) -> tuple[Any, Array]:
            if teacher:
                chunk = chunk._replace(teacher=teacher.for_student(chunk.teacher))
            dlogits_NV, sums = self._logit_gradients(head.logits(chunk.hidden), chunk)
            dhidden, dtrained = head.backward(chunk.hidden, dlogits_NV)
            return (sums, jax.tree.map(widen, dtrained)), dhidden

        (sums, dtrained), dhidden_ND = self._over_chunks(of_chunk, tokens, counted)
        return sums, dhidden_ND, None if dtrained is None else dtrained.astype(dhidden_ND.dtype)

    def scores(self, tokens: Tokens, head: Head, counted: Array | None) -> list[Array]:
        """Each token's `loss`, and the likeliest next token."""

        def of_chunk(chunk: Tokens) -> tuple[None, list[Array]]:
            logits = _logits_of(head.logits(chunk.hidden), chunk.targets, self._runtime)
            return None, [self._objective.terms(logits, chunk)["loss"], logits.likeliest()]

        return self._over_chunks(of_chunk, tokens, counted)[1]

    def _over_chunks(self, of_chunk: Callable[[Tokens], Any], tokens: Tokens, counted: Array | None) -> tuple[Any, Any]:
        """`of_chunk` gives what adds up over the chunks, and what is by token."""
        if counted is not None:
            order = jnp.argsort(tokens.weights == 0, stable=True)
            tokens = jax.tree.map(itemgetter(order), tokens)
        chunks = jax.tree.map(lambda x: equal_chunks(self._chunk_tokens, x)[0], tokens)
        count, size = chunks.targets.shape

        def add_chunk(index: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            sums, by_token = of_chunk(jax.tree.map(itemgetter(index), chunks))
            put = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return jax.tree.map(jnp.add, state[0], sums), jax.tree.map(put, state[1], by_token)

        sums, by_token = jax.eval_shape(of_chunk, jax.tree.map(itemgetter(0), chunks))
        zeros = (
            jax.tree.map(jnp.zeros_like, sums),
            jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), by_token),
        )
        sums, by_token = jax.lax.fori_loop(0, count if counted is None else -(-counted // size), add_chunk, zeros)
        by_token = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(tokens.targets)], by_token)
        return sums, by_token if counted is None else jax.tree.map(itemgetter(jnp.argsort(order)), by_token)

    def _logit_gradients(self, logits_NV: Array, tokens: Tokens) -> tuple[Array, Terms]:
        def weighted_sum(term_N: Array) -> Array:
            return jnp.where(tokens.weights == 0, 0, term_N * tokens.weights).sum()

        def lowered(logits_NV: Array) -> tuple[Array, Terms]:
            terms = self._objective.terms(_logits_of(logits_NV, tokens.targets, self._runtime), tokens)
            sums = {name: weighted_sum(term) for name, term in terms.items()}
            shared = {} if tokens.shares is None else {"loss": weighted_sum(tokens.shares * terms["loss"])}
            return jnp.stack(list((sums | shared).values())).sum(), sums

        dlogits_NV, sums = jax.grad(lowered, has_aux=True)(logits_NV)
        return dlogits_NV, {name: x / self._runtime.tp.size for name, x in sums.items()}  # tp's ranks all have the same


def _logits_of(values_NV: Array, targets_N: Array, runtime: Runtime) -> Logits | SplitLogits:
    if has_hook(_HOOK):
        return Logits(_through_plugins(values_NV, runtime), targets_N)
    if runtime.tp.size == 1:
        return Logits(values_NV, targets_N)
    return SplitLogits(values_NV, targets_N, runtime.tp, runtime.model.vocab_size)


def _through_plugins(values_NV: Array, runtime: Runtime) -> Array:
    """All columns, as the plugins leave them. Each rank of tp computes the same, and has its own columns' gradient."""
    model, whole = runtime.model, widen(values_NV)
    if runtime.tp.size > 1:
        whole = all_columns(whole, runtime.tp, model.vocab_size)
    return widen(array_through_plugins(_HOOK, whole, model, apply=model.takes_plugins))
