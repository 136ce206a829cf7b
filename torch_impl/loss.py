"""Head and objective together, a chunk of tokens at a time, so that the logits never exist whole.

Each chunk's gradient is taken while its logits are at hand, so nothing is computed twice.
jax_impl/loss.py matches it. N is tokens, D width and V this rank's vocabulary.
"""

from __future__ import annotations  # the compiler cannot evaluate those of a nested function

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.model.lora import TOKEN_ROWS
from common.plugins import array_through_plugins, has_hook
from common.step.objective import Objective, Terms, Tokens
from torch_impl import fp8, onednn
from torch_impl.linear import Runtime, Weights
from torch_impl.lora import HeadRows
from torch_impl.parallel.tensor import SplitLogits, all_columns
from torch_impl.products import Products, widen

_HOOK = "torch_logits"


class Head(NamedTuple):
    """The Linear that gives the logits, with its backward pass written out."""

    runtime: Runtime
    weight_VD: Tensor
    rows: HeadRows | None = None  # what `lora.tokens` adds to it
    in_fp8: Products | None = None

    @classmethod
    def of(cls, weights: Weights) -> Head:
        runtime = weights.runtime
        leaf = "embed" if runtime.model.tie_embeddings else "head"
        weight_VD = runtime.cast(weights.values[leaf], "head")
        rows = None
        if TOKEN_ROWS[leaf] in weights.values:
            changes_RD = runtime.cast(weights.values[TOKEN_ROWS[leaf]], "head")
            rows = HeadRows.of(changes_RD, runtime.model, runtime.tp.index * len(weight_VD), len(weight_VD))
        if "head" not in runtime.precision.fp8_groups:
            return cls(runtime, weight_VD, rows)
        return cls(runtime, weight_VD, rows, Products(*(runtime.compile(product) for product in fp8.PRODUCTS)))

    @property
    def trained(self) -> Tensor | None:
        """What `backward` gives a gradient for."""
        values = self.rows.changes_RD if self.rows else self.weight_VD
        return values if values.requires_grad else None

    def logits(self, hidden_ND: Tensor) -> Tensor:
        products = self._products(hidden_ND)
        weight_VD = self.weight_VD.detach()
        logits_NV = products.forward(hidden_ND, weight_VD) if products else hidden_ND @ weight_VD.T
        return self.rows.add_to(logits_NV, hidden_ND) if self.rows else logits_NV

    def for_student(self, hidden_ND: Tensor) -> Tensor:
        """A teacher's logits, in the columns that its student's `Logits` have."""
        logits_NV = self.logits(hidden_ND)
        return _through_plugins(logits_NV, self.runtime) if has_hook(_HOOK) else logits_NV

    def for_decoding(self, hidden_ND: Tensor) -> Tensor:
        """This rank's columns of the model's final logits."""
        logits_NV = widen(self.logits(hidden_ND))
        if not has_hook(_HOOK):
            return logits_NV
        tp, columns = self.runtime.tp, logits_NV.shape[1]
        whole = _through_plugins(logits_NV, self.runtime)
        padded = F.pad(whole, (0, tp.size * columns - whole.shape[1]))
        return padded[:, tp.index * columns :][:, :columns]

    def backward(self, hidden_ND: Tensor, dlogits_NV: Tensor, dhidden_ND: Tensor, dtrained: Tensor | None) -> None:
        """Fills `dhidden_ND`, and adds to `dtrained`."""
        products = self._products(hidden_ND)
        weight_VD = self.weight_VD.detach()
        dweight_VD = None if self.rows else dtrained
        if products is None:
            torch.mm(dlogits_NV, weight_VD, out=dhidden_ND)
            if dweight_VD is not None:
                _add_product(dweight_VD, dlogits_NV.T, hidden_ND)
        elif dweight_VD is None:
            dhidden_ND[:] = products.to_input(weight_VD, dlogits_NV)
        else:
            dhidden_ND[:], of_chunk_VD = products.backward(hidden_ND, weight_VD, dlogits_NV)
            dweight_VD += of_chunk_VD
        if self.rows:
            through_rows_ND, dchanges_RD = self.rows.backward(hidden_ND, dlogits_NV)
            dhidden_ND += through_rows_ND
            if dtrained is not None:
                dtrained += dchanges_RD

    def _products(self, hidden_ND: Tensor) -> Products | None:
        """None is torch's own."""
        return self.in_fp8 or (onednn.PRODUCTS if onednn.serves(hidden_ND) else None)


class Logits:
    """A chunk of them, as an objective sees it: see common/step/objective.py."""

    backend = "torch"

    def __init__(self, values_NV: Tensor, targets_N: Tensor) -> None:
        self._values_NV = widen(values_NV)
        self.targets = targets_N

    def cross_entropy(self) -> Tensor:
        return F.cross_entropy(self._values_NV, self.targets, reduction="none")

    def log_sum_exp(self) -> Tensor:
        return self._values_NV.logsumexp(dim=-1)

    def whole(self) -> Tensor:
        return self._values_NV

    def divergence(self, teacher_NV: Tensor, temperature: float, ids: int) -> Tensor:
        ours, theirs = ((x[:, :ids] / temperature).log_softmax(dim=-1) for x in (self._values_NV, widen(teacher_NV)))
        return (theirs.exp() * (theirs - ours)).sum(dim=-1)

    def likeliest(self) -> Tensor:
        return self._values_NV.argmax(dim=-1)


class Loss:
    """Given how many targets are `counted`, it puts those first and leaves out the chunks after them."""

    def __init__(self, objective: Objective, runtime: Runtime, chunk_tokens: int) -> None:
        self._objective = objective
        self._runtime = runtime
        self._chunk_tokens = chunk_tokens
        self._logit_gradients = runtime.compile(_logit_gradients)
        self._logit_scores = runtime.compile(_logit_scores)

    @torch.no_grad()
    def gradients(
        self, tokens: Tokens, head: Head, counted: int | None, teacher: Head | None = None
    ) -> tuple[Terms, Tensor, Tensor | None]:
        """This rank's share of each term's weighted sum, and the gradients for the hidden states and `head.trained`."""
        hidden_ND = tokens.hidden.detach()
        if (kept := self._kept(tokens, counted)) is not None:
            sums, dkept, dtrained = self.gradients(_at(tokens, kept), head, None, teacher)
            return sums, torch.zeros_like(hidden_ND).index_copy_(0, kept, dkept), dtrained
        totals: Terms = {}
        dhidden_ND = torch.empty_like(hidden_ND)
        dtrained = None if head.trained is None else torch.zeros_like(head.trained, dtype=tokens.weights.dtype)
        for span in self._spans(tokens):
            hidden, chunk = hidden_ND[span], _at(tokens._replace(hidden=None), span)
            if teacher:
                chunk = chunk._replace(teacher=teacher.for_student(chunk.teacher))
            dlogits_NV, sums = self._logit_gradients(self._objective, self._runtime, head.logits(hidden), chunk)
            head.backward(hidden, dlogits_NV, dhidden_ND[span], dtrained)
            totals = add_terms(totals, sums)
            del dlogits_NV, chunk  # or they would lie beside the next chunk's
        return totals, dhidden_ND, None if dtrained is None else dtrained.to(hidden_ND.dtype)

    @torch.no_grad()
    def scores(self, tokens: Tokens, head: Head, counted: int | None, in_step: bool = False) -> list[Tensor]:
        """Each token's `loss`, and the likeliest next token. Only eager code sees a plugin edit `loss` in place."""
        if (kept := self._kept(tokens, counted)) is not None:
            found = self.scores(_at(tokens, kept), head, None, in_step)
            return [x.new_zeros(len(tokens.targets)).index_copy_(0, kept, x) for x in found]
        of_chunk = self._logit_scores if in_step else _logit_scores
        by_chunk = [
            of_chunk(self._objective, self._runtime, head.logits(tokens.hidden[span]), tokens.targets[span])
            for span in self._spans(tokens)
        ]
        return [torch.cat(column) for column in zip(*by_chunk, strict=True)]

    def _kept(self, tokens: Tokens, counted: int | None) -> Tensor | None:
        """Only whole chunks are left out, and one stays: every call then meets the sizes that the first compiled."""
        size = self._chunk_tokens
        spare_chunks = 0 if counted is None else (len(tokens.targets) - max(counted, size)) // size
        return (tokens.weights == 0).argsort(stable=True)[: -spare_chunks * size] if spare_chunks > 0 else None

    def _spans(self, tokens: Tokens) -> list[slice]:
        size = self._chunk_tokens
        return [slice(first, first + size) for first in range(0, len(tokens.targets), size)]


def _at(tokens: Tokens, index: Tensor | slice) -> Tokens:
    return Tokens(*(x if x is None else x[index] for x in tokens))


def _logit_gradients(objective: Objective, runtime: Runtime, logits_NV: Tensor, tokens: Tokens) -> tuple[Tensor, Terms]:
    def weighted_sum(term_N: Tensor) -> Tensor:
        return torch.where(tokens.weights == 0, 0, term_N * tokens.weights).sum()

    def lowered(logits_NV: Tensor) -> tuple[Tensor, Terms]:
        terms = objective.terms(_logits_of(logits_NV, tokens.targets, runtime), tokens)
        sums = {name: weighted_sum(term) for name, term in terms.items()}
        shared = {} if tokens.shares is None else {"loss": weighted_sum(tokens.shares * terms["loss"])}
        return torch.stack(list((sums | shared).values())).sum(), sums

    dlogits_NV, sums = torch.func.grad(lowered, has_aux=True)(logits_NV)
    return dlogits_NV, {name: value / runtime.tp.size for name, value in sums.items()}  # tp's ranks all have the same


def _logit_scores(
    objective: Objective, runtime: Runtime, logits_NV: Tensor, targets_N: Tensor
) -> tuple[Tensor, Tensor]:
    logits = _logits_of(logits_NV, targets_N, runtime)
    return objective.terms(logits, Tokens(None, targets_N))["loss"], logits.likeliest()


def add_terms(totals: Terms, sums: Terms) -> Terms:
    return {name: value.double() + totals.get(name, 0) for name, value in sums.items()}


def with_gradients(*pairs: tuple[Tensor | None, Tensor | None]) -> Tensor:
    """A scalar whose backward pass gives each value its gradient. It holds no value, and no gradient once it is used.

    `torch.autograd.backward` would hold both until the whole pass is over, and the head is as large as a few blocks.
    """
    trained = [(value, gradient) for value, gradient in pairs if value is not None and value.requires_grad]
    if not trained:  # a pipeline's first stage may be frozen throughout
        return torch.zeros((), requires_grad=True)
    return _Known.apply([gradient for _, gradient in trained], *(value for value, _ in trained))


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *values: Tensor) -> Tensor:
        ctx.gradients = gradients
        return values[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, *gradients


def _logits_of(values_NV: Tensor, targets_N: Tensor, runtime: Runtime) -> Logits | SplitLogits:
    if has_hook(_HOOK):
        return Logits(_through_plugins(values_NV, runtime), targets_N)
    if runtime.tp.size == 1:
        return Logits(values_NV, targets_N)
    return SplitLogits(values_NV, targets_N, runtime.tp, runtime.model.vocab_size)


def _through_plugins(values_NV: Tensor, runtime: Runtime) -> Tensor:
    """All columns, as the plugins leave them. Each rank of tp computes the same, and has its own columns' gradient."""
    model, whole = runtime.model, widen(values_NV).clone()  # a plugin may write into it
    if runtime.tp.size > 1:
        whole = all_columns(whole, runtime.tp, model.vocab_size)
    return widen(array_through_plugins(_HOOK, whole, model, apply=model.takes_plugins))


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    else:
        total += a @ b
