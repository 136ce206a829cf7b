"""What a rank sends in a step, how long that takes, and how much compute runs meanwhile."""

from collections import Counter
from typing import NamedTuple

from common.config.schema import Config
from common.mesh.cards import Card
from common.mesh.layout import EP_AXES, OF_EXPERTS, USUAL, Holders, Layout
from common.mesh.pieces import head_groups, piece_count
from common.mesh.pipeline import stages_of
from common.mesh.window import Chain
from common.model.experts import ROOM, expert_layers
from common.model.layers import layers_by_window, recurrent_layers
from common.model.precision import BYTES, Precision
from common.planning.memory import offloaded
from common.planning.recurrence import leaving_bytes
from common.planning.weights import Weights, weights_of
from common.step.choices import fetches_ahead

LINK_EFFICIENCY = 0.7


class Transfer(NamedTuple):
    """All of one kind in a step."""

    name: str
    sent_bytes: float  # by each rank
    seconds: float
    cover_s: float  # of compute that runs meanwhile

    @property
    def exposed_s(self) -> float:
        return max(0.0, self.seconds - self.cover_s)

    def in_pieces(self, exposed: float, compute_s: float) -> "Transfer":
        """That share of it has nothing to hide behind, and the rest has as large a share of the compute."""
        return self._replace(cover_s=(1 - exposed) * min(self.seconds, compute_s))


class Passes(NamedTuple):
    """How often a token goes through a block."""

    linears: int = 1  # forward; recomputation repeats them
    attention: int = 1  # forward
    backward: int = 0


class Traffic:
    """A method for each kind of transfer. Any seconds that it takes are those of the compute which may hide it."""

    def __init__(self, config: Config, layout: Layout, backend: str, card: Card, passes: Passes) -> None:
        self.config, self.layout, self.backend, self.card, self.passes = config, layout, backend, card, passes
        self._precision = Precision.of(config.precision, "cuda")
        self._narrow, self._wide = BYTES[self._precision.attention], BYTES[self._precision.wide]
        self._micro_batches = layout.micro_batches(config.train)

    def of_attention(self, attention_s: float) -> list[Transfer]:
        config, model, layout, passes = self.config, self.config.model, self.layout, self.passes
        if not (layers := model.n_layers - recurrent_layers(model)):
            return []
        elements_a_head = config.train.global_batch_tokens / layout.world * layers * model.head_dim
        kv_heads = 2 * layout.attention_shapes(config)[1][2] * layout.all_to_all_size * layout.tp
        groups = head_groups(config, layout)
        key_groups = sum(group.is_first_with_keys for group in groups)

        an_element = (layout.ring_size - 1) * self._bytes_of_key(is_summed=layout.sums_over_hops)
        full_share = layers_by_window(model, layout.seq_len)[0] / layers
        keys = full_share * elements_a_head * kv_heads * an_element * len(groups) / key_groups
        if config.parallel.cp_mode == "allgather":  # it overlaps only the rank's own block, and a ring every hop
            of_keys = self._collective("keys, gathered", keys, layout.ring_groups(), attention_s / layout.ring_size)
        else:
            of_keys = self._direct("keys, round the ring", keys, layout.ring_groups(), attention_s)

        heads = elements_a_head * (2 * model.n_heads + kv_heads) * self._narrow * (passes.linears + passes.backward)
        sent = heads * (1 - 1 / layout.all_to_all_size)
        of_heads = self._direct("heads, all-to-all", sent, layout.all_to_all_groups())
        first_and_last = (2 * model.n_heads / len(groups) + kv_heads / key_groups) / (2 * model.n_heads + kv_heads)
        return [of_keys, of_heads.in_pieces(first_and_last, attention_s)]

    def of_windows(self, windows_s: float) -> Transfer:
        """For the rank that sends the most. Over several hops the gradients travel wide, though only in JAX."""
        config, layout = self.config, self.layout
        rows, _, kv_heads, head_dim = layout.attention_shapes(config)[1]
        kv_heads = max(kv_heads, len(head_groups(config, layout)))  # groups that share one each send it
        elements_a_token = 2 * self._micro_batches * rows * kv_heads * head_dim
        sent = 0
        for window in layout.windows:
            chain = Chain(layout, window)
            tokens = min(chain.slots, layout.ring_size - 1) * chain.edge_length
            an_element = self._bytes_of_key(is_summed=len(chain.hops) > 1)
            sent += layers_by_window(config.model, layout.seq_len)[window] * tokens * elements_a_token * an_element
        return self._direct("keys, edges of windows", sent / layout.pp, layout.ring_groups(), windows_s)

    def _bytes_of_key(self, is_summed: bool) -> int:
        """An element travels in every pass, and in the backward one its gradient does too."""
        of_gradient = self._wide if is_summed else self._narrow
        return self.passes.attention * self._narrow + self.passes.backward * (self._narrow + of_gradient)

    def of_spans(self) -> Transfer:
        """Every rank gathers each slot's map and last tokens, and their gradients come back. Nothing runs meanwhile."""
        layout, passes = self.layout, self.passes
        a_pass = recurrent_layers(self.config.model) * self._micro_batches * (layout.cp - 1) / layout.pp
        sent = a_pass * leaving_bytes(self.config, layout, self._precision) * (passes.linears + passes.backward)
        return self._collective("DeltaNet's states", sent, layout.sequence_groups())

    def of_tp_and_ep(self, matmul_s: float) -> list[Transfer]:
        config, model, layout, passes = self.config, self.config.model, self.layout, self.passes
        tokens = config.train.global_batch_tokens / (layout.dp * layout.cp * layout.pp)
        stream = tokens * model.d_model * BYTES[self._precision.dtype("mlp")]
        pieces = piece_count(config.parallel.pieces, config.train.micro_batch_size * layout.local_length)
        # Each branch gathers and scatters, both ways, and gathers its input again for the weights' gradient. That
        # gather and the scatter after it hide whole. Recomputing repeats all of the forward pass but its last scatter.
        in_pieces, hidden = 4 + 3 * (passes.linears - 1) + 2 * passes.backward, 4 * passes.backward
        by_tp = model.n_layers * (in_pieces + hidden) * stream * (1 - 1 / layout.tp)
        of_tp = self._collective("tokens, among the ranks of tp", by_tp, layout.groups_along("tp"))
        exchanges = 2 * (passes.linears + passes.backward)
        by_ep = expert_layers(config) * exchanges * model.experts_per_token * stream * (1 - 1 / layout.ep)
        by_ep *= ROOM if self.backend == "jax" else 1
        of_ep = self._direct("tokens, to the experts and back", by_ep, layout.groups_over(EP_AXES))
        exposed_of_tp = in_pieces / pieces / (in_pieces + hidden)
        return [of_tp.in_pieces(exposed_of_tp, matmul_s), of_ep.in_pieces(1 / pieces, matmul_s)]

    def of_weights(self, compute_s: float) -> list[Transfer]:
        """In the stage that has the most."""
        by_stage = (weights_of(self.config, self.layout, stage) for stage in stages_of(self.config))
        weights = max(by_stage, key=lambda one: one.elements)
        if self.layout.ep == 1:
            return self._among(USUAL, weights, compute_s)
        usual = self._among(USUAL, weights.where(lambda row: not row.experts), compute_s)
        of_experts = self._among(OF_EXPERTS, weights.experts, compute_s)
        return usual + [transfer._replace(name=f"experts' {transfer.name}") for transfer in of_experts]

    def _among(self, holders: Holders, weights: Weights, compute_s: float) -> list[Transfer]:
        layout, count, a_gradient = self.layout, self._micro_batches, BYTES[self._precision.reduce]
        by_block, by_step = weights.cut, weights.whole.trained  # FSDP gathers frozen weights too
        shards, groups = layout.size_of(holders.shard), layout.groups_over(holders.shard)

        def among_shards(name: str, size: float, cover_s: float = 0) -> Transfer:
            return self._collective(name, size * (1 - 1 / shards), groups, cover_s)

        if not self.passes.backward:
            blocks = among_shards("weights, by block", count * by_block.nbytes, compute_s)
            if self.backend != "jax":
                return [blocks]
            # Only its training pass gathers a block ahead, and each call begins with the masters alone.
            return [blocks._replace(cover_s=0), among_shards("weights, all-gather", count * by_step.nbytes)]
        overlaps = self.backend == "torch" and self.config.parallel.overlap_reduce
        last_backward_s = 2 / 3 * compute_s / count if overlaps else 0
        for_blocks = count * (2 * by_block.nbytes + a_gradient * by_block.trained.elements)
        across = 2 * a_gradient * weights.trained.elements / shards * (1 - 1 / layout.size_of(holders.replica))
        replicas = layout.groups_over(holders.replica)
        return [
            among_shards("weights and gradients, by block", for_blocks, compute_s),
            among_shards("gradients, reduce-scatter", a_gradient * by_step.elements, last_backward_s),
            self._collective("gradients, among replicas", across, replicas, last_backward_s if shards == 1 else 0),
            among_shards("weights, all-gather", by_step.nbytes),
        ]

    def of_stream(self) -> Transfer:
        """In a full pipeline, a micro-batch's way there and its gradient's way back both lie on the critical path."""
        config, layout = self.config, self.layout
        tokens = (1 + self.passes.backward) * config.train.global_batch_tokens / layout.stage_size
        sent = tokens * config.model.d_model * self._wide if layout.pp > 1 else 0
        return self._direct("the stream, between stages", sent, layout.groups_along("pp"))

    def of_tied_ends(self) -> Transfer:
        first = stages_of(self.config)[0]
        sent = weights_of(self.config, self.layout, first).trained.where(first.shares).sharded * self._wide
        return self._direct("tied gradients, between the ends", sent, self.layout.groups_along("pp"))

    def of_muon(self, elements: int) -> Transfer:
        layout, size = self.layout, elements * BYTES[self._precision.muon]
        sent = size / layout.pp * (1 / layout.stage_size + 1 / layout.shard_size) * (1 - 1 / layout.stage_size)
        return self._direct("Muon's matrices", sent, layout.stage_groups())

    def of_offloads(self, compute_s: float) -> list[Transfer]:
        activations, sums, state = offloaded(self.config, self.layout, self.backend)
        rate = 1e9 * LINK_EFFICIENCY * self.card.host_link_gb_s
        is_jax, is_torch = self.backend == "jax", self.backend == "torch"

        # The way out must hide behind the forward pass, which is at most a third of the compute.
        one_way = activations * self._micro_batches
        cover_s = min(one_way / rate, compute_s / 3)
        if is_jax or fetches_ahead(self.config):
            cover_s += min(one_way / rate, 2 * compute_s / 3)

        adding = 2 * sums * self._micro_batches
        adding_cover_s = min(compute_s / 3, adding / rate / (1 if is_torch else 2))  # XLA hides only their way back

        # The update needs the gradients' norm, so it follows the backward pass, and only the update itself covers it.
        fetched = state + 2 * sums  # the sums come for their norm, and again for the update
        if is_jax:
            fetched += state / 3  # it rounds the masters as a step begins
        update_s = (fetched if is_torch else fetched + state) / rate  # PyTorch sends a piece back as the next comes
        return [
            Transfer("activations, to the host and back", 2 * one_way, 2 * one_way / rate, cover_s),
            Transfer("gradient sums, to the host and back", adding, adding / rate, adding_cover_s),
            Transfer("masters and moments, from the host and back", fetched + state, update_s, 0),
        ]

    def _collective(self, name: str, sent: float, groups: list[list[int]], cover_s: float = 0) -> Transfer:
        """NCCL runs a gather or a reduction as several rings, which leave a node through all of its members' links."""
        links = min(min(Counter(rank // self.card.per_node for rank in group).values()) for group in groups)
        return self._direct(name, sent, groups, cover_s, links)

    def _direct(self, name: str, sent: float, groups: list[list[int]], cover_s: float = 0, links: int = 1) -> Transfer:
        """A hop of our ring, or an all-to-all, leaves a node through the sender's own link alone."""
        card, rate = self.card, self.card.link_gb_s
        if any(min(group) // card.per_node != max(group) // card.per_node for group in groups):
            rate = min(max(rate, card.network_gb_s), links * card.network_gb_s)
        return Transfer(name, sent, sent / (1e9 * LINK_EFFICIENCY * rate), cover_s)
