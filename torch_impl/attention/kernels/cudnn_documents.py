"""cuDNN for packed documents. It takes the large blocks, which hold nearly all of the work; flash takes the rest.

cuDNN is almost twice as fast as aten's flash kernel on Hopper, but builds a plan for each new shape, and documents
bring new shapes at every step. So it is given only a few sizes:

- A causal square is padded at its end, where no real query looks.
- A rectangle's queries are padded too. Padded keys would be seen, so the keys are cut to size, and flash takes the few
  that are over.

A padded query has no output gradient, so it adds nothing to dK or dV.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_impl.attention.kernels.interface import Gradients, Kernel, joined

_SHORTEST = 4  # units: under this, the padding and the copies cost what cuDNN gains


class CudnnForDocuments(Kernel):
    can_repeat = False

    def __init__(self, cudnn: Kernel, flash: Kernel, unit: int = 512) -> None:
        self._cudnn, self._flash, self._unit = cudnn, flash, unit

    def for_check(self, tokens: int) -> Kernel:
        return CudnnForDocuments(self._cudnn, self._flash, min(self._unit, max(1, tokens // 16)))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        count = q.shape[1]
        if not self._is_large(min(count, k.shape[1])):
            return self._flash.forward(q, k, v, causal)
        queries, keys = self._sizes(count, k.shape[1], causal)
        out, lse = self._cudnn.forward(_resized(q, queries), _resized(k, keys), _resized(v, keys), causal)
        out, lse = out[:, :count], lse[..., :count]
        if keys >= k.shape[1]:
            return out, lse
        rest_out, rest_lse = self._flash.forward(q, k[:, keys:], v[:, keys:], False)
        share = torch.sigmoid(rest_lse - lse).transpose(1, 2)[..., None]
        return out.lerp_(rest_out, share.to(out.dtype)), torch.logaddexp(lse, rest_lse)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, causal: bool
    ) -> Gradients:
        count = q.shape[1]
        if not self._is_large(min(count, k.shape[1])):
            return self._flash.backward(q, k, v, out, lse, dout, causal)
        queries, keys = self._sizes(count, k.shape[1], causal)
        of_queries = (_resized(out, queries), F.pad(lse, (0, queries - count)), _resized(dout, queries))
        dq, dk, dv = self._cudnn.backward(
            _resized(q, queries), _resized(k, keys), _resized(v, keys), *of_queries, causal
        )
        if keys >= k.shape[1]:
            return dq[:, :count], dk[:, : k.shape[1]], dv[:, : k.shape[1]]
        rest_dq, rest_dk, rest_dv = self._flash.backward(q, k[:, keys:], v[:, keys:], out, lse, dout, False)
        return rest_dq.add_(dq[:, :count]), torch.cat([dk, rest_dk], dim=1), torch.cat([dv, rest_dv], dim=1)

    def forward_packed(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        results = []
        for tokens, edges in self._calls(bounds):
            inputs = (q[:, tokens], k[:, tokens], v[:, tokens])
            results.append(self._flash.forward_packed(*inputs, edges) if edges else self.forward(*inputs, True))
        outs, lses = zip(*results, strict=True)
        return joined(outs, 1), joined(lses, 2)

    def backward_packed(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, bounds: tuple[int, ...]
    ) -> Gradients:
        results = []
        for tokens, edges in self._calls(bounds):
            inputs = (q[:, tokens], k[:, tokens], v[:, tokens], out[:, tokens], lse[..., tokens], dout[:, tokens])
            results.append(self._flash.backward_packed(*inputs, edges) if edges else self.backward(*inputs, True))
        dq, dk, dv = (joined(column, 1) for column in zip(*results, strict=True))
        return dq, dk, dv

    def _calls(self, bounds: tuple[int, ...]) -> Iterator[tuple[slice, tuple[int, ...] | None]]:
        """Each long document alone, and each run of short ones with their edges."""
        for are_long, group in groupby(pairwise(bounds), lambda span: self._is_large(span[1] - span[0])):
            spans = list(group)
            if are_long:
                yield from ((slice(*span), None) for span in spans)
            else:
                first = spans[0][0]
                yield slice(first, spans[-1][1]), (0, *(stop - first for _, stop in spans))

    def _is_large(self, tokens: int) -> bool:
        return tokens >= _SHORTEST * self._unit

    def _sizes(self, queries: int, keys: int, causal: bool) -> tuple[int, int]:
        """Eight sizes to an octave for squares. Rectangles have four, since their plans are one for each pair."""

        def step(tokens: int) -> int:
            octave = 1 << tokens.bit_length() - 1
            return max(self._unit, octave // 8) * (1 if causal else 2)

        padded = queries + -queries % step(queries)
        return padded, padded if causal else keys - keys % step(keys)


def _resized(x: Tensor, tokens: int) -> Tensor:
    return x[:, :tokens] if tokens <= x.shape[1] else F.pad(x, (0, 0, 0, 0, 0, tokens - x.shape[1]))
