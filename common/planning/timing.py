"""A step's compute and its transfers, and how much of those the compute hides.

Under `parallel.pp` these are the mean stage's. The slowest stage and the bubble then stretch them all.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from common.config.models import teacher_of
from common.config.schema import Config
from common.mesh.cards import Card
from common.mesh.layout import EP_AXES, OF_EXPERTS, USUAL, Holders, Layout
from common.mesh.pieces import head_groups, piece_count
from common.mesh.pipeline import bubble, layer_costs, stages_of
from common.mesh.window import Chain
from common.model import muon
from common.model.experts import ROOM, expert_layers
from common.model.flops import attention_flops_by_window, forward_flops_per_token, matmul_flops_per_token
from common.model.layers import layers_by_window, recurrent_layers
from common.model.parameters import Parameter, rule_for
from common.model.parts.delta_net import DeltaHeads
from common.model.precision import BYTES, Precision
from common.model.table import trained
from common.planning.memory import offloaded
from common.planning.recurrence import leaving_bytes
from common.planning.tensors import elements, of_rank, sharded
from common.step.choices import fetches_ahead

DEFAULT_MFU = 0.45
LINK_EFFICIENCY = 0.7
FP8_SPEEDUP = 1.2  # of a Linear: twice the rate, less the passes that scale and round its operands
_RECURRENCE_SLOWDOWN = 2  # its products are at best in TF32, at half the rate


class Transfer(NamedTuple):
    """All of one kind in a step."""

    name: str
    sent_bytes: float  # by each rank
    seconds: float
    cover_s: float  # of compute that runs meanwhile

    @property
    def exposed_s(self) -> float:
        return max(0.0, self.seconds - self.cover_s)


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


class _Passes(NamedTuple):
    """How often a token goes through a block."""

    linears: int  # forward; recomputation repeats them
    attention: int  # forward
    backward: int

    @classmethod
    def of_training(cls, config: Config) -> "_Passes":
        recompute = config.speed.recompute
        return cls(1 if recompute == "none" else 2, 2 if recompute == "full" else 1, 1)


_FORWARD = _Passes(1, 1, 0)


def step_time(
    config: Config, layout: Layout, backend: str, card: Card, mfu: float = DEFAULT_MFU, document: int | None = None
) -> StepTime:
    """`document` is the length of each. Without it, attention is a whole causal square even under the mask."""
    own = _through_model(config, layout, backend, card, mfu, document, _Passes.of_training(config))
    muon_s, muon_bytes = _of_muon(config, layout, card.peak_flops * mfu)
    transfers = [
        *own.transfers,
        _of_offload(config, layout, backend, card, own.compute_s),
        *_of_offloaded_state(config, layout, backend, card, own.compute_s),
        _transfer("Muon's matrices", muon_bytes, layout.stage_groups(), card, pools_links=False),
        *_of_tied_ends(config, layout, card),
    ]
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
    return _through_model(config, layout, backend, card, mfu, document, _FORWARD)


def _through_model(
    config: Config, layout: Layout, backend: str, card: Card, mfu: float, document: int | None, passes: _Passes
) -> StepTime:
    seconds_a_flop = config.train.global_batch_tokens / layout.world / (card.peak_flops * mfu)
    matmul_s = _matmul_flops(config, passes) * seconds_a_flop
    flops = attention_flops_by_window(config.model, document or layout.seq_len)
    of_attention = (passes.attention + 2 * passes.backward) / 3 * seconds_a_flop
    attention_s = flops.pop(0, 0) * of_attention
    if not layout.headtail:
        attention_s *= (2 * layout.ring_size - 1) / layout.ring_size  # all wait for the last rank
    windows_s = sum(flops.values()) * of_attention
    recurrence_s = _recurrence_flops(config, layout, backend, passes) * seconds_a_flop
    compute_s = matmul_s + attention_s + windows_s + recurrence_s
    transfers = [
        *_of_attention(config, layout, card, attention_s, passes),
        _of_windows(config, layout, card, windows_s, passes),
        _of_spans(config, layout, card, passes),
        *_of_slices(config, layout, backend, card, matmul_s, passes),
        *_of_state(config, layout, backend, card, compute_s, passes),
        *_of_stages(config, layout, card, passes),
    ]
    at_once = layout.micro_batches(config.train) if passes.backward else 1  # scoring takes one through all stages
    return StepTime(compute_s, [one for one in transfers if one.sent_bytes], Waiting.of(config, at_once))


def _of_stages(config: Config, layout: Layout, card: Card, passes: _Passes) -> list[Transfer]:
    """In a full pipeline, a micro-batch's way there and its gradient's way back both lie on the critical path."""
    if layout.pp == 1:
        return []
    a_token = config.model.d_model * BYTES[Precision.of(config.precision, "cuda").wide]
    sent = (1 + passes.backward) * config.train.global_batch_tokens / layout.stage_size * a_token
    return [_transfer("the stream, between stages", sent, layout.groups_along("pp"), card, pools_links=False)]


def _of_tied_ends(config: Config, layout: Layout, card: Card) -> list[Transfer]:
    if layout.pp == 1 or not config.model.tie_embeddings:
        return []
    first = stages_of(config)[0]
    shared = sharded([*filter(first.shares, of_rank(config, layout, first))], layout)
    sent = shared * BYTES[Precision.of(config.precision, "cuda").wide]
    return [_transfer("tied gradients, between the ends", sent, layout.groups_along("pp"), card, pools_links=False)]


def _matmul_flops(config: Config, passes: _Passes) -> float:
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


def _recurrences(backend: str, passes: _Passes) -> int:
    """How often a block runs it forward. Under selective recomputation only JAX keeps its results."""
    return passes.attention if backend == "jax" else passes.linears


def _recurrence_flops(config: Config, layout: Layout, backend: str, passes: _Passes) -> float:
    """A token's, with one in fp32 as more than one. The backward pass computes each group again."""
    a_pass = recurrent_layers(config.model) * DeltaHeads.of(config.model).chunked_flops(layout.cp)
    return a_pass * (_recurrences(backend, passes) + 3 * passes.backward) * _RECURRENCE_SLOWDOWN


def _of_spans(config: Config, layout: Layout, card: Card, passes: _Passes) -> Transfer:
    """Every rank gathers each slot's map and last tokens, and their gradients come back. Nothing runs meanwhile."""
    a_pass = recurrent_layers(config.model) * layout.micro_batches(config.train) * (layout.cp - 1) / layout.pp
    sent = a_pass * leaving_bytes(config, layout, Precision.of(config.precision, "cuda"))
    sent *= passes.linears + passes.backward
    return _transfer("DeltaNet's states", sent, layout.sequence_groups() if sent else [], card)


def _transfer(
    name: str, sent: float, groups: list[list[int]], card: Card, cover_s: float = 0, pools_links: bool = True
) -> Transfer:
    """NCCL runs a gather or a reduction as several rings, which leave a node through all of its members' links.

    A hop of our ring, or an all-to-all, has only the sender's own.
    """
    by_node = [Counter(rank // card.per_node for rank in group) for group in groups]
    rate = card.link_gb_s
    if any(len(nodes) > 1 for nodes in by_node):
        links = min(min(nodes.values()) for nodes in by_node) if pools_links else 1
        rate = min(max(rate, card.network_gb_s), links * card.network_gb_s)
    return Transfer(name, sent, sent / (1e9 * LINK_EFFICIENCY * rate), cover_s)


def _of_attention(config: Config, layout: Layout, card: Card, attention_s: float, passes: _Passes) -> list[Transfer]:
    model, precision = config.model, Precision.of(config.precision, "cuda")
    narrow, wide = BYTES[precision.attention], BYTES[precision.wide]
    if not (layers := model.n_layers - recurrent_layers(model)):
        return []
    elements_a_head = config.train.global_batch_tokens / layout.world * layers * model.head_dim
    kv_heads = 2 * layout.attention_shapes(config)[1][2] * layout.all_to_all_size * layout.tp
    gathers = config.parallel.cp_mode == "allgather"
    an_element = (layout.ring_size - 1) * _bytes_of_key(passes, narrow, wide if layout.sums_over_hops else narrow)
    full_share = layers_by_window(model, layout.seq_len)[0] / layers
    groups = head_groups(config, layout)
    key_groups = sum(group.is_first_with_keys for group in groups)
    keys = full_share * elements_a_head * kv_heads * an_element * len(groups) / key_groups
    heads = elements_a_head * (2 * model.n_heads + kv_heads) * narrow * (passes.linears + passes.backward)
    first_and_last = (2 * model.n_heads / len(groups) + kv_heads / key_groups) / (2 * model.n_heads + kv_heads)
    by_all_to_all = heads * (1 - 1 / layout.all_to_all_size)
    all_to_all = _transfer("heads, all-to-all", by_all_to_all, layout.all_to_all_groups(), card, pools_links=False)
    # A ring overlaps every hop. An all-gather overlaps only the rank's own block.
    cover_s = attention_s / layout.ring_size if gathers else attention_s
    return [
        _transfer(
            "keys, gathered" if gathers else "keys, round the ring", keys, layout.ring_groups(), card, cover_s, gathers
        ),
        _in_pieces(all_to_all, first_and_last, attention_s),
    ]


def _bytes_of_key(passes: _Passes, own: int, of_gradient: int) -> int:
    """An element travels in every pass, and in the backward one its gradient does too."""
    return passes.attention * own + passes.backward * (own + of_gradient)


def _in_pieces(transfer: Transfer, exposed: float, compute_s: float) -> Transfer:
    """That share of it has nothing to hide behind, and the rest has as large a share of the compute."""
    return transfer._replace(cover_s=(1 - exposed) * min(transfer.seconds, compute_s))


def _of_windows(config: Config, layout: Layout, card: Card, windows_s: float, passes: _Passes) -> Transfer:
    """For the rank that sends the most. Over several hops the gradients travel wide, though only in JAX."""
    precision = Precision.of(config.precision, "cuda")
    narrow, wide = BYTES[precision.attention], BYTES[precision.wide]
    rows, _, kv_heads, head_dim = layout.attention_shapes(config)[1]
    kv_heads = max(kv_heads, len(head_groups(config, layout)))  # groups that share one each send it
    elements_a_token = 2 * layout.micro_batches(config.train) * rows * kv_heads * head_dim
    sent = 0
    for window in layout.windows:
        chain = Chain(layout, window)
        tokens = min(chain.slots, layout.ring_size - 1) * sum(len(chain.edge_at(hop)) for hop in chain.hops)
        an_element = _bytes_of_key(passes, narrow, wide if len(chain.hops) > 1 else narrow)
        sent += layers_by_window(config.model, layout.seq_len)[window] * tokens * elements_a_token * an_element
    return _transfer(
        "keys, edges of windows", sent / layout.pp, layout.ring_groups(), card, windows_s, pools_links=False
    )


def _of_offload(config: Config, layout: Layout, backend: str, card: Card, compute_s: float) -> Transfer:
    """The way out must hide behind the forward pass, which is at most a third of the compute."""
    one_way = offloaded(config, layout, backend).activations * layout.micro_batches(config.train)
    seconds = one_way / (1e9 * LINK_EFFICIENCY * card.host_link_gb_s)
    cover_s = min(seconds, compute_s / 3)
    if backend == "jax" or fetches_ahead(config):
        cover_s += min(seconds, 2 * compute_s / 3)
    return Transfer("activations, to the host and back", 2 * one_way, 2 * seconds, cover_s)


def _of_offloaded_state(config: Config, layout: Layout, backend: str, card: Card, compute_s: float) -> list[Transfer]:
    """The update needs the gradients' norm, so it follows the backward pass, and only the update itself covers it."""
    _, sums, state = offloaded(config, layout, backend)
    rate = 1e9 * LINK_EFFICIENCY * card.host_link_gb_s
    adding = 2 * sums * layout.micro_batches(config.train)
    fetched = state + 2 * sums  # the sums come for their norm, and again for the update
    if backend == "jax":
        fetched += state / 3  # it rounds the masters as a step begins
    # PyTorch sends one piece back while it fetches the next.
    seconds = (fetched if backend == "torch" else fetched + state) / rate
    cover_s = min(compute_s / 3, adding / rate / (1 if backend == "torch" else 2))  # XLA hides only their way back
    return [
        Transfer("gradient sums, to the host and back", adding, adding / rate, cover_s),
        Transfer("masters and moments, from the host and back", fetched + state, seconds, 0),
    ]


def _of_muon(config: Config, layout: Layout, flops_per_s: float) -> tuple[float, float]:
    """A rank's seconds of compute, and the bytes that it sends."""
    if config.optim.kind != "muon":
        return 0, 0
    table = [entry for entry in trained(config.model) if rule_for(entry, config.optim) == "muon"]
    flops = sum(muon.flops(rows, entry.shape[1]) for entry in table for rows in entry.part_rows)
    size = sum(entry.size for entry in table) * BYTES[Precision.of(config.precision, "cuda").muon]
    sent = size / layout.pp * (1 / layout.stage_size + 1 / layout.shard_size) * (1 - 1 / layout.stage_size)
    return flops / layout.world / flops_per_s, sent


def _of_slices(
    config: Config, layout: Layout, backend: str, card: Card, matmul_s: float, passes: _Passes
) -> list[Transfer]:
    """The exchanges of tp and ep."""
    model = config.model
    narrow = BYTES[Precision.of(config.precision, "cuda").dtype("mlp")]
    stream = config.train.global_batch_tokens / (layout.dp * layout.cp * layout.pp) * model.d_model * narrow
    pieces = piece_count(config.parallel.pieces, config.train.micro_batch_size * layout.local_length)
    # Each branch gathers and scatters, both ways, and gathers its input again for the weights' gradient. That gather
    # and the scatter after it hide whole. Recomputing repeats all of the forward pass but its last scatter.
    in_pieces, hidden = 4 + 3 * (passes.linears - 1) + 2 * passes.backward, 4 * passes.backward
    by_tp = model.n_layers * (in_pieces + hidden) * stream * (1 - 1 / layout.tp)
    of_tp = _transfer("tokens, among the ranks of tp", by_tp, layout.groups_along("tp"), card)
    exchanges = 2 * (passes.linears + passes.backward)
    by_ep = expert_layers(config) * exchanges * model.experts_per_token * stream * (1 - 1 / layout.ep)
    by_ep *= ROOM if backend == "jax" else 1
    of_ep = _transfer("tokens, to the experts and back", by_ep, layout.groups_over(EP_AXES), card, pools_links=False)
    return [
        _in_pieces(of_tp, in_pieces / pieces / (in_pieces + hidden), matmul_s),
        _in_pieces(of_ep, 1 / pieces, matmul_s),
    ]


def _of_state(
    config: Config, layout: Layout, backend: str, card: Card, compute_s: float, passes: _Passes
) -> list[Transfer]:
    """In the stage that has the most weights."""
    tables = [of_rank(config, layout, one) + of_rank(config, layout, one, trains=False) for one in stages_of(config)]
    table = max(tables, key=elements) if layout.pp > 1 else tables[0]
    spread = [entry for entry in table if layout.holders(entry) == OF_EXPERTS]
    usual = [entry for entry in table if layout.holders(entry) != OF_EXPERTS]
    of_experts = _of_weights(config, layout, spread, OF_EXPERTS, backend, card, compute_s, passes)
    return _of_weights(config, layout, usual, USUAL, backend, card, compute_s, passes) + [
        transfer._replace(name=f"experts' {transfer.name}") for transfer in of_experts
    ]


def _of_weights(
    config: Config,
    layout: Layout,
    table: list[Parameter],
    holders: Holders,
    backend: str,
    card: Card,
    compute_s: float,
    passes: _Passes,
) -> list[Transfer]:
    precision = Precision.of(config.precision, "cuda")
    is_fsdp = config.parallel.sharding == "fsdp" and holders == USUAL
    by_block = [entry for entry in table if is_fsdp and entry.cut_by_fsdp]  # frozen weights are gathered too
    by_step = [entry for entry in table if entry.trains and not (is_fsdp and entry.cut_by_fsdp)]

    def weights(entries: list[Parameter]) -> int:
        return sum(entry.size * BYTES[precision.dtype(entry.group)] for entry in entries)

    def gradients(entries: list[Parameter]) -> int:
        return sum(entry.size for entry in entries if entry.trains) * BYTES[precision.reduce]

    shards = layout.size_of(holders.shard)
    groups = layout.groups_over(holders.shard)
    others = 1 - 1 / shards
    micro_batches = layout.micro_batches(config.train)
    if not passes.backward:
        by_blocks = _transfer("weights, by block", micro_batches * weights(by_block) * others, groups, card, compute_s)
        if backend != "jax":
            return [by_blocks]
        # Only its training pass gathers a block ahead, and each call begins with the masters alone.
        anew = _transfer("weights, all-gather", micro_batches * weights(by_step) * others, groups, card)
        return [by_blocks._replace(cover_s=0), anew]
    overlaps = backend == "torch" and config.parallel.overlap_reduce
    last_backward_s = 2 / 3 * compute_s / micro_batches if overlaps else 0
    across = 2 * gradients(table) / shards * (1 - 1 / layout.size_of(holders.replica))
    cover_s = last_backward_s if shards == 1 else 0
    for_blocks = micro_batches * (2 * weights(by_block) + gradients(by_block)) * others
    return [
        _transfer("weights and gradients, by block", for_blocks, groups, card, compute_s),
        _transfer("gradients, reduce-scatter", gradients(by_step) * others, groups, card, last_backward_s),
        _transfer("gradients, among replicas", across, layout.groups_over(holders.replica), card, cover_s),
        _transfer("weights, all-gather", weights(by_step) * others, groups, card),
    ]
