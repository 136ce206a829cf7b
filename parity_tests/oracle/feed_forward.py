"""The parts that take each token alone. No module of `transformers` has all their options at once."""

import torch
from torch.nn import Linear
from transformers.activations import ACT2FN

from parity_tests.oracle.formulas import Settings
from parity_tests.oracle.modules import Leaves, leaves_of


class Mlp(torch.nn.Module):
    def __init__(self, settings: Settings, width: int, bias: bool) -> None:
        super().__init__()
        self._activation, self._limit = settings["model.activation"], settings["model.clamp_limit"]
        self.gate_proj, self.up_proj = (Linear(settings["model.d_model"], width, bias) for _ in range(2))
        self.down_proj = Linear(width, settings["model.d_model"], bias)

    def leaves(self) -> Leaves:
        return leaves_of(gate_up=[self.gate_proj, self.up_proj], down=[self.down_proj])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if self._activation == "clamped":
            gate, up = gate.clamp(max=self._limit), up.clamp(-self._limit, self._limit) + 1
        name = {"swiglu": "silu", "geglu": "gelu_pytorch_tanh", "clamped": "quick_gelu"}[self._activation]
        return self.down_proj(ACT2FN[name](gate) * up)


class Mixture(torch.nn.Module):
    """`choices` and `probabilities` are the router's in the last forward pass."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        count, bias = settings["model.n_experts"], "experts" in settings["model.biases"]
        width = settings["model.expert_hidden"] or settings["model.ffn_hidden"]
        self.router = Linear(settings["model.d_model"], count, bias)
        self.correction = torch.nn.Parameter(torch.zeros(count)) if settings["model.routing"] == "sigmoid" else None
        self._experts = [Mlp(settings, width, bias) for _ in range(count)]
        self.experts = torch.nn.ModuleList(self._experts)
        shared_width = settings["model.shared_expert_hidden"]
        self.shared = Mlp(settings, shared_width, bias=False) if shared_width else None
        self.share = Linear(settings["model.d_model"], 1, bias=False) if settings["model.shared_expert_gate"] else None

    def leaves(self) -> Leaves:
        by_expert = [expert.leaves() for expert in self._experts]
        stacked = {f"experts_{leaf}": [x for leaves in by_expert for x in leaves[leaf]] for leaf in by_expert[0]}
        shared = {f"shared_{leaf}": x for leaf, x in self.shared.leaves().items()} if self.shared else {}
        share = leaves_of(shared_share=[self.share]) if self.share else {}
        correction: Leaves = {} if self.correction is None else {"router_correction": [self.correction]}
        return leaves_of(router=[self.router]) | correction | stacked | shared | share

    def _ranking(self, scores: torch.Tensor) -> torch.Tensor:
        """A group is as good as its best two experts. Only the choice sees the correction."""
        if self.correction is None:
            return scores
        groups = (scores + self.correction).chunk(self._settings["model.expert_groups"], dim=-1)
        merits = torch.stack([group.sort().values[..., -2:].sum(dim=-1) for group in groups], dim=-1)
        places = merits.argsort(descending=True).argsort().repeat_interleave(groups[0].shape[-1], dim=-1)
        return torch.cat(groups, dim=-1).masked_fill(places >= self._settings["model.groups_per_token"], -torch.inf)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits = self.router(x).to(x.dtype)
        scores = logits.softmax(dim=-1) if self.correction is None else logits.sigmoid()
        self.probabilities = scores / scores.sum(dim=-1, keepdim=True)
        self.choices = choices = self._ranking(scores).topk(self._settings["model.experts_per_token"]).indices
        shares = scores.gather(-1, choices)
        if self._settings["model.normalize_choices"]:
            shares = shares / shares.sum(dim=-1, keepdim=True)
        shares = shares * self._settings["model.routed_scale"]
        mixed = torch.zeros_like(x)
        for index in choices.unique().tolist():
            row, token, place = torch.where(choices == index)
            mixed[row, token] += shares[row, token, place, None] * self._experts[index](x[row, token])
        if self.shared:
            mixed = mixed + self.shared(x) * (self.share(x).sigmoid() if self.share else 1)
        return mixed
