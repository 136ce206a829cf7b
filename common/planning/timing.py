"""A step's time: its compute, and what that does not hide of its transfers.

Under `parallel.pp` these are the mean stage's. The slowest stage and the bubble then stretch them all.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from common.config.models import teacher_of
from common.config.schema import Config
from common.mesh.cards import Card
from common.mesh.layout import Layout
from common.mesh.pipeline import bubble, layer_costs, stages_of
from common.model import muon
from common.model.flops import attention_flops_by_window, forward_flops_per_token, matmul_flops_per_token
from common.model.layers import recurrent_layers
from common.model.parameters import rule_for
from common.model.parts.delta_net import DeltaHeads
from common.model.table import trained
from common.planning.transfers import Passes, Traffic, Transfer

DEFAULT_MFU = 0.45
FP8_SPEEDUP = 1.2  # of a Linear: twice the rate, less the passes that scale and round its operands
_RECURRENCE_SLOWDOWN = 2  # its products are at best in TF32, at half the rate


class Waiting(NamedTuple):
    """What pipeline stages cost beside their transfers."""

    bubble: float = 0  # the share of a step in which the pipeline fills and drains
    imbalance: float = 1  # the slowest stage's work, over the mean

    @classmethod
    def of(cls, config: Config, micro_batches: int) -> "Waiting":
        if (pp := config.parallel.pp) == 1:
            return cls()
        costs = layer_costs(config.model, config.data.seq_len)
        slowest = max(sum(costs[layer] for layer in stage.layers) for stage in stages_of(config))
        return cls(bubble(pp, max(1, micro_batches)), pp * slowest / sum(costs))

    @property
    def slowdown(self) -> float:
        return self.imbalance / (1 - self.bubble)


@dataclass(frozen=True)
class StepTime:
    compute_s: float
    transfers: list[Transfer]
    waiting: Waiting
    teacher_s: float = 0  # of `compute_s`

    @property
    def total_s(self) -> float:
        return (self.compute_s + sum(transfer.exposed_s for transfer in self.transfers)) * self.waiting.slowdown


def step_time(
    config: Config, layout: Layout, backend: str, card: Card, mfu: float = DEFAULT_MFU, document: int | None = None
) -> StepTime:
    """`document` is the length of each. Without it, attention is a whole causal square even under the mask."""
    recompute = config.speed.recompute
    passes = Passes(linears=1 if recompute == "none" else 2, attention=2 if recompute == "full" else 1, backward=1)
    traffic = Traffic(config, layout, backend, card, passes)
    own = _through_model(traffic, mfu, document)
    muon_elements, muon_flops = _of_muon(config)
    muon_s = muon_flops / layout.world / (card.peak_flops * mfu)
    of_training = [*traffic.of_offloads(own.compute_s), traffic.of_muon(muon_elements), traffic.of_tied_ends()]
    transfers = own.transfers + of_training
    teacher_s = 0.0
    if teacher := teacher_of(config):
        forward = forward_time(teacher, layout, backend, card, mfu, document)
        teacher_s = forward.compute_s
        transfers += [transfer._replace(name=f"teacher's {transfer.name}") for transfer in forward.transfers]
    transfers = [one for one in transfers if one.sent_bytes]
    return replace(own, compute_s=own.compute_s + muon_s + teacher_s, transfers=transfers, teacher_s=teacher_s)


def forward_time(
    config: Config, layout: Layout, backend: str, card: Card, mfu: float = DEFAULT_MFU, document: int | None = None
) -> StepTime:
    """Of a step's tokens through a model that only goes forward: a teacher, or the reference of pairs."""
    return _through_model(Traffic(config, layout, backend, card, Passes()), mfu, document)


def _through_model(traffic: Traffic, mfu: float, document: int | None) -> StepTime:
    config, layout, passes = traffic.config, traffic.layout, traffic.passes
    seconds_a_flop = config.train.global_batch_tokens / layout.world / (traffic.card.peak_flops * mfu)
    matmul_s = _matmul_flops(config, passes) * seconds_a_flop
    flops = attention_flops_by_window(config.model, document or layout.seq_len)
    of_attention = (passes.attention + 2 * passes.backward) / 3 * seconds_a_flop
    attention_s = flops.pop(0, 0) * of_attention
    if not layout.headtail:
        attention_s *= (2 * layout.ring_size - 1) / layout.ring_size  # all wait for the last rank
    windows_s = sum(flops.values()) * of_attention
    recurrence_s = _recurrence_flops(config, layout, traffic.backend, passes) * seconds_a_flop
    compute_s = matmul_s + attention_s + windows_s + recurrence_s
    transfers = [
        *traffic.of_attention(attention_s),
        traffic.of_windows(windows_s),
        traffic.of_spans(),
        *traffic.of_tp_and_ep(matmul_s),
        *traffic.of_weights(compute_s),
        traffic.of_stream(),
    ]
    at_once = layout.micro_batches(config.train) if passes.backward else 1  # scoring takes one through all stages
    return StepTime(compute_s, [one for one in transfers if one.sent_bytes], Waiting.of(config, at_once))


def _matmul_flops(config: Config, passes: Passes) -> float:
    """A token's, with one in FP8 as less than one."""
    model = config.model
    # Experts are taken to gain nothing, since neither backend has one FP8 kernel for all their products.
    faster = [group for group in config.precision.fp8_layers if group != "mlp" or not model.n_experts]
    count = matmul_flops_per_token if passes.backward else forward_flops_per_token
    flops = count(model) - count(model, faster) * (1 - 1 / FP8_SPEEDUP)
    if not passes.backward:
        return flops
    if passes.linears > 1 or config.speed.mlp_chunk_tokens:
        flops *= 3 / 2 if config.lora.rank else 4 / 3  # the forward pass is a third, or half where weights are frozen
    if config.data.pairs:  # the margins need a pass of the head of their own. Any token may be an answer's
        flops += forward_flops_per_token(model, ["head"])
    return flops


def _recurrence_flops(config: Config, layout: Layout, backend: str, passes: Passes) -> float:
    """A token's, with one in fp32 as more than one. The backward pass computes each group again."""
    a_pass = recurrent_layers(config.model) * DeltaHeads.of(config.model).chunked_flops(layout.cp)
    forward = passes.attention if backend == "jax" else passes.linears  # under selective, only JAX keeps its results
    return a_pass * (forward + 3 * passes.backward) * _RECURRENCE_SLOWDOWN


def _of_muon(config: Config) -> tuple[int, int]:
    """The elements and the FLOPs of its update, over all ranks."""
    if config.optim.kind != "muon":
        return 0, 0
    table = [entry for entry in trained(config.model) if rule_for(entry, config.optim) == "muon"]
    flops = sum(muon.flops(rows, entry.shape[1]) for entry in table for rows in entry.part_rows)
    return sum(entry.size for entry in table), flops
