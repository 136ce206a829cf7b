"""A mixture of gated experts, in place of one MLP. common/model/experts.py has its balance loss."""

from dataclasses import dataclass, replace

from common.config.schema import ModelConfig
from common.model.parameters import Parameter, matrix
from common.model.parts.part import Part, Widths, between_norms, with_bias


@dataclass(frozen=True)
class Experts(Part):
    def parameters(self, model: ModelConfig) -> list[Parameter]:
        """Each expert's matrices lie under those of the one before. The router stays in fp32, since it decides."""
        count, width, hidden = model.n_experts, model.d_model, model.expert_width
        gate_up = matrix("experts_gate_up", count * 2 * hidden, width, "mlp")
        down = matrix("experts_down", count * width, hidden, "mlp")
        rows = [
            Parameter("router", (count, width), cut_by_fsdp=False),
            replace(gate_up, parts=(hidden,) * 2 * count, tp_axis=0, experts=count),
            replace(down, parts=(width,) * count, tp_axis=1, experts=count, ends_branch=True),
        ]
        if "experts" in model.biases:
            rows = [row for weight in rows for row in with_bias(weight)]
        return between_norms(model, "mlp", rows)

    def widths(self, model: ModelConfig) -> Widths:
        copies = model.experts_per_token
        return Widths(hidden=copies * model.expert_width, dispatched=copies * model.d_model)

    def describe(self, model: ModelConfig) -> str:
        return f"{model.experts_per_token} of {model.n_experts} experts of width {model.expert_width}"
