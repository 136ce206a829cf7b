"""A mixture of gated experts, in place of one MLP. common/model/experts.py has its balance loss."""

from dataclasses import dataclass, replace

from common.config.schema import ModelConfig
from common.model.parameters import Parameter, matrix
from common.model.parts.part import Part, Widths, between_norms, from_stream, into_stream, with_bias
from common.wording import count_of

SHARED = "shared_"  # before the shared expert's projections, which `lora.targets` names as an MLP's


@dataclass(frozen=True)
class Experts(Part):
    def parameters(self, model: ModelConfig) -> list[Parameter]:
        """Each expert's matrices lie under those of the one before. The router stays in fp32, since it decides."""
        count, width, hidden = model.n_experts, model.d_model, model.expert_width
        gate_up = matrix("experts_gate_up", count * 2 * hidden, width, "mlp")
        down = matrix("experts_down", count * width, hidden, "mlp")
        rows = [
            Parameter("router", (count, width), cut_by_fsdp=False),
            replace(gate_up, parts=(hidden,) * 2 * count, experts=count),
            replace(down, parts=(width,) * count, tp_axis=1, experts=count, ends_branch=True),
        ]
        if "experts" in model.biases:
            rows = [row for weight in rows for row in with_bias(weight)]
        if model.routing == "sigmoid":  # it has no gradient, and does not decay, so it stays as it was loaded
            rows.append(Parameter("router_correction", (count,), init="zeros"))
        if shared := model.shared_expert_hidden:
            plain = replace(model, biases=())
            rows += from_stream(plain, "shared_gate_up", "mlp", shared_gate=shared, shared_up=shared)
            rows += into_stream(plain, "shared_down", "mlp", "shared_down", shared)
        if model.shared_expert_gate:
            rows.append(Parameter("shared_share", (1, width), cut_by_fsdp=False))
        return between_norms(model, "mlp", rows)

    def widths(self, model: ModelConfig) -> Widths:
        copies = model.experts_per_token
        return Widths(
            hidden=copies * model.expert_width + model.shared_expert_hidden, dispatched=copies * model.d_model
        )

    def describe(self, model: ModelConfig) -> str:
        shared = f", and a shared one of {model.shared_expert_hidden}," if model.shared_expert_hidden else ""
        return (
            f"{model.experts_per_token} of {count_of(model.n_experts, 'expert')} of width {model.expert_width}{shared}"
        )
