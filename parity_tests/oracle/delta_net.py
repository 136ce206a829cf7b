"""Gated DeltaNet as its paper defines it: one token after another."""

import torch
import torch.nn.functional as F
from torch.nn import Linear, Parameter
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated, l2norm

from parity_tests.oracle.formulas import Settings, delta_sizes
from parity_tests.oracle.modules import Leaves, leaves_of

_TOKENS_PER_KEPT_STATE = 16  # at a published width, a state for each token would not fit


class DeltaNet(torch.nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._key_heads, self._heads, key_dim, value_dim = delta_sizes(settings)
        keys, values, width = self._key_heads * key_dim, self._heads * value_dim, settings["model.d_model"]
        self._widths = [keys, keys, values, values, self._heads, self._heads]  # of q, k, v, z, b and a
        self._is_by_head = settings["model.delta_packing"] == "by_head"
        rows = {"qkv": 2 * keys + values, "z": values, "b": self._heads, "a": self._heads}
        if self._is_by_head:
            rows = {"qkvz": 2 * keys + 2 * values, "ba": 2 * self._heads}
        self.inputs = torch.nn.ModuleDict({f"in_{name}_proj": Linear(width, rows[name], False) for name in rows})
        self.filters = Parameter(torch.zeros(2 * keys + values, settings["model.delta_conv"]))
        self.log_rate, self.step_bias = (Parameter(torch.zeros(self._heads)) for _ in range(2))
        self.norm = Qwen3NextRMSNormGated(value_dim, settings["model.norm_eps"])
        self.out_proj = Linear(values, width, False)

    def leaves(self) -> Leaves:
        modules = leaves_of(delta_in=[*self.inputs.values()], delta_norm=[self.norm], delta_out=[self.out_proj])
        bare = {"delta_conv": self.filters, "delta_log_rate": self.log_rate, "delta_step_bias": self.step_bias}
        return modules | {leaf: [values] for leaf, values in bare.items()}

    def forward(self, x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        goes_on = seen[:, 0].sum(dim=-1) > 1  # a document's first token sees only itself
        q, k, v, z, b, a = self._projected(x)
        mixed = F.silu(_convolution(torch.cat([q, k, v], dim=-1).to(x.dtype), self.filters, goes_on))
        q, k, v = mixed.split(self._widths[:3], dim=-1)
        q, k = (l2norm(y.unflatten(-1, (self._key_heads, -1))) for y in (q, k))
        q, k = (y.repeat_interleave(self._heads // self._key_heads, dim=2) for y in (q, k))
        v, z = (y.unflatten(-1, (self._heads, -1)) for y in (v, z))
        remains = torch.exp(-self.log_rate.exp() * F.softplus(a + self.step_bias, threshold=100)) * goes_on[..., None]
        by_token = (q / q.shape[-1] ** 0.5, k, v, remains, b.sigmoid())

        state, outs = x.new_zeros(len(x), self._heads, k.shape[-1], v.shape[-1]), []
        for some in zip(*(y.split(_TOKENS_PER_KEPT_STATE, dim=1) for y in by_token), strict=True):
            state, out = checkpoint(_recurrence, state, *some, use_reentrant=False)
            outs.append(out)
        return self.out_proj(self.norm(torch.cat(outs, dim=1).to(z.dtype), z).flatten(2))

    def _projected(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Packed by head, each Linear gives all that belongs to one key head, and then the next one's."""
        groups = self._key_heads if self._is_by_head else 1
        by_group = torch.cat([linear(x).unflatten(-1, (groups, -1)) for linear in self.inputs.values()], dim=-1)
        return [y.flatten(2) for y in by_group.split([width // groups for width in self._widths], dim=-1)]


def _convolution(x: torch.Tensor, filters: torch.Tensor, goes_on: torch.Tensor) -> torch.Tensor:
    """Of each document alone, with zeros before it."""
    starts = (~goes_on).flatten().nonzero().flatten().tolist()
    documents = x.flatten(0, 1).T.tensor_split(starts[1:], dim=1)
    padded = (F.pad(document, (filters.shape[1] - 1, 0)) for document in documents)
    convolved = [F.conv1d(document, filters[:, None], groups=len(filters)) for document in padded]
    return torch.cat(convolved, dim=1).T.reshape(x.shape).to(x.dtype)


def _recurrence(state: torch.Tensor, *by_token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The state is [rows, heads, key, value]. It has no matmul, so mixed precision leaves it in fp32."""
    outs = []
    for q, k, v, remains, strength in zip(*(y.unbind(1) for y in by_token), strict=True):
        state = state * remains[..., None, None]
        recalled = (state * k[..., None]).sum(dim=-2)
        state = state + k[..., None] * (strength[..., None] * (v - recalled))[..., None, :]
        outs.append((state * q[..., None]).sum(dim=-2))
    return state, torch.stack(outs, dim=1)
