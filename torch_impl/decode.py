"""Decoding, with the keys on their ranks. common/backend/decoding.py explains it; jax_impl/decode.py matches it.

B is rows, S a cache's slots, G key heads, R the query heads of each, and K the head size.
"""

from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from common.backend.decoding import Decoding, TokenShare
from common.model.delta_rule import Tokens
from common.model.slices import share
from torch_impl.attention.sinks import with_sinks
from torch_impl.model import Context
from torch_impl.parallel.mesh import Mesh
from torch_impl.products import widen
from torch_impl.step import Programs

eagerly = torch.compiler.set_stance("force_eager")  # or each length would be a new program


class Decoder:
    """The blocks come in order, so each call of `attend` or `recur` is for the next cache or memory."""

    @torch.no_grad()
    @eagerly
    def __init__(self, programs: Programs, mesh: Mesh, decoding: Decoding) -> None:
        self._programs = programs
        self._mesh = mesh
        self._decoding = decoding
        self._attention = programs.exchanges.resized(decoding.config, decoding.layout).attention(None)
        self._caches: list[Tensor] = []  # by layer, keys over values: [2, B, S, G, K]
        self._rule = programs.delta_rule
        self._memories: deque[Any] = deque()
        self._fed = 0
        prompts = self._on_device(decoding.prompts(mesh.world.index))

        def keep(window: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            rows = torch.arange(len(q), device=q.device)[:, None]
            self._caches.append(torch.stack([k, v])[:, rows, prompts.kept[window]])
            return self._attention.over_ring(window, q, k, v, sinks)

        def remember(x: Tensor, filters: Tensor, *gates: Tensor) -> Tensor:
            out, memory = self._rule.forward(Tokens(x, *gates), filters, prompts.spans)
            self._memories.append(memory)
            return out

        self._forward(prompts.tokens, prompts.rope, keep, remember)

    @torch.no_grad()
    @eagerly
    def feed(self, tokens: np.ndarray) -> np.ndarray:
        new = self._on_device(self._decoding.new_tokens(self._mesh.world.index, self._fed, tokens))
        self._fed += 1
        caches = iter(self._caches)

        def attend(window: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            return with_sinks(*self._attend(next(caches), new, window, q, k, v), sinks)[0].to(q.dtype).expand_as(q)

        hidden = self._forward(new.tokens, new.rope, attend, self._recur)
        model, runtime = self._programs.model, self._programs.model.runtime
        logits = new.rope.new_zeros(len(new.tokens), share(runtime.model.vocab_size, runtime.tp.size))
        if hidden is not None:
            logits.copy_(model.output_head().for_decoding(hidden[:, 0]))
        return self._decoding.logits(self._programs.of_last_stage(logits, "the logits").cpu().numpy())

    def _forward(self, tokens_BT: Tensor, rope: Tensor, attend: Any, recur: Any) -> Tensor | None:
        def by_heads(q: Tensor, k: Tensor, v: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
            return self._attention.by_heads(partial(attend, window), q, k, v, sinks)

        return self._programs.last_hidden(tokens_BT.long(), Context(rope[0], rope[1], by_heads, recur=recur))

    def _recur(self, x: Tensor, filters: Tensor, *gates: Tensor) -> Tensor:
        out, memory = self._rule.step(Tokens(x, *gates), filters, self._memories.popleft())
        self._memories.append(memory)
        return out

    def _attend(
        self, cache: Tensor, new: TokenShare, window: int, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp of one token of each row, whose copies are all alike."""
        cache[:, :, new.slot[window]] = torch.stack([k[:, :1], v[:, :1]])
        keys_BSGK, values_BSGK = widen(cache)
        q_BGRK = widen(q[:, 0]).unflatten(1, (k.shape[2], -1))
        scores = torch.einsum("bgrk,bsgk->bgrs", q_BGRK, keys_BSGK) * q.shape[-1] ** -0.5
        lowest = torch.finfo(scores.dtype).min  # finite, for a rank that sees no key
        scores = torch.where(new.visible[window][:, None, None], scores, lowest)
        out_BGRK = torch.einsum("bgrs,bsgk->bgrk", scores.softmax(dim=-1), values_BSGK)
        mine = torch.cat([out_BGRK, scores.logsumexp(dim=-1, keepdim=True)], dim=-1)
        by_rank = self._mesh.ring.gather(mine, "a token")()
        merged = (by_rank[..., :-1] * by_rank[..., -1:].softmax(dim=0)).sum(dim=0)
        lse_BH1 = by_rank[..., -1:].logsumexp(dim=0).flatten(1, 2)
        return merged.flatten(1, 2)[:, None], lse_BH1

    def _on_device(self, arrays: Any) -> Any:
        return tree_map_only(np.ndarray, partial(torch.tensor, device=self._mesh.device), arrays)
