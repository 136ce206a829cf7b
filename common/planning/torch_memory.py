"""The memory of PyTorch's step. Its allocator frees a tensor at once, so the peak is the fullest of a few moments:

    a teacher's pass         one block's tensors, before the student has any
    the loss                 every block's activations, a chunk of logits, and the head's gradient
    a block's backward pass  in its MLP or in its attention, with whatever was recomputed for it
    the reduction            of a block under FSDP, or of all gradients through gloo
    the update               Muon's matrices on their way between ranks, and what is fetched from the host

The tensors of each moment are read from the allocator's trace over the mock CUDA runtime.
"""

import math
from dataclasses import replace

from common.config.schema import Config
from common.mesh.layout import Layout
from common.mesh.pieces import piece_count
from common.mesh.pipeline import Stage
from common.mesh.window import Chain
from common.model.layers import layer_kinds, narrow_windows
from common.model.parameters import rule_for
from common.model.precision import BYTES
from common.planning.tensors import NO_TEACHER, RankMemory, Teaching
from common.step import choices

PLANNED_EXPERT_LOAD = 1.25  # the rows that the fullest rank of `parallel.ep` gets, over the mean
_CUBLAS_WORKSPACE = 2**25
_CORES = 132  # of an H100
_PAGES = 2**27  # a segment grows by 20 MiB at a time, and there is one for each stream and size class


class TorchMemory(RankMemory):
    BLOCKS_THAT_STAY = 1  # under offload, the last one

    def __init__(self, config: Config, layout: Layout, stage: Stage, device: str) -> None:
        super().__init__(config, layout, stage, device)
        x, r = self._tensors, self._recurrence
        self._compiled = choices.compiles(config, device)
        self._in_halves = choices.compiles_chunks_apart(config)
        self._load = PLANNED_EXPERT_LOAD if layout.ep > 1 else 1
        self._dropped = set(config.lora.targets) if config.lora.rank and config.lora.dropout else set()
        if layout.shard_size == 1:  # FSDP has nothing to cut
            self._trained, self._frozen = (replace(one, is_fsdp=False) for one in (self._trained, self._frozen))
        self._block_gradients = self._trained.largest_block.nbytes
        # Under FSDP: a block's gathered weights, and its gradients as they are reduced.
        self._gathered = self._trained.cut.largest_block.nbytes + self._frozen.cut.largest_block.nbytes
        self._leaving = BYTES[self._precision.reduce] * self._trained.cut.largest_block.elements

        into_chunks = x.from_wo if self._compiled and not self._in_halves else x.stream
        self._whole_block = self._of_attention() + (into_chunks if config.speed.mlp_chunk_tokens else self._of_mlp())
        self._recurrent_block = self._whole_block - self._of_attention() + self._of_recurrence()
        self.kept = x.kept(config.speed.recompute, self._whole_block - self._inputs_computed_again())
        # Outside a compiled graph, selective recomputation holds attention's output where offload cannot see it.
        is_one_graph = self._compiled and not self._in_halves and not x.dispatched
        is_unseen = config.speed.offload and config.speed.recompute == "selective" and not is_one_graph
        self._staying = x.attended if is_unseen and self._on_gpu else 0
        of_recurrent = self._recurrent_block if config.speed.recompute == "none" else x.stream
        self.kept, self._staying = r.mean(self.kept - self._staying, of_recurrent), r.mean(self._staying, 0)

    def state(self) -> tuple[float, float, float]:
        """The weights, the gradients, and the masters with their moments."""
        precision, wide, cut, whole = self._precision, self._wide, self._trained.cut, self._trained.whole
        wire = BYTES[precision.reduce] if precision.reduce != precision.wide and self._layout.stage_size > 1 else 0
        gradients = (wide + wire) * whole.elements + wide * cut.sharded
        if not self._offloads_state:
            optimizer = wide * (2 * whole.sharded + whole.narrow.sharded + 3 * cut.sharded)
            return whole.nbytes + self._frozen.resting_bytes, gradients, optimizer
        if choices.sums_on_host(self._config):  # those of a block are on their way
            gradients = self._block_gradients
        return self._trained.resting_bytes + self._frozen.resting_bytes, gradients, 0

    def in_a_step(self, teacher: Teaching = NO_TEACHER) -> tuple[float, float, float]:
        """The activations, the working space, and the allocator's gaps."""
        layers = self._in_flight * len(self._stage.layers)  # each counts once for each micro-batch
        offloads = self._config.speed.offload and self._on_gpu
        # Under offload the last block stays for the loss, and each fetches the one before it.
        at_loss, at_block = (1, min(1 + choices.fetches_ahead(self._config), layers)) if offloads else (layers, layers)
        in_block = max(self._in_mlp(), self._in_attention(), self._in_recurrence())
        if self._config.model.tie_embeddings and self._stage.count == 1:
            in_block += self._wide * self._tensors.trained_head  # the head's gradient waits for the embedding's
        in_loss = self._in_loss(teacher) if self._stage.is_last else 0
        peak = max(
            (layers - len(self._stage.layers)) * self.kept + teacher.forward,
            at_loss * self.kept + in_loss,
            (at_block - 1) * self.kept + self._with_fsdp(in_block, at_block < layers),
            self._in_reduction(at_block - 1),
            self._in_muon() + self._from_the_host(),
        )
        activations = min(peak, at_block * self.kept)
        working = peak - activations + self._on_gpu * _CUBLAS_WORKSPACE + self._throughout() + teacher.throughout
        working += self._between_stages()
        activations += (layers - 1) * self._staying
        return activations, working, self._gaps(max(in_block, in_loss, teacher.forward)) if self._on_gpu else 0

    def as_teacher(self) -> Teaching:
        """No tensor outlives its use, so a block needs what its MLP or its attention does at one time."""
        x, r, tp = self._tensors, self._recurrence, self._layout.tp
        attended, hidden = (x.from_wo, 3 * x.hidden) if self._compiled else (x.stream, 4 * x.hidden)
        if x.dispatched:
            attended = 2 * x.stream + x.into_mlp
        of_tp = tp * x.into_mlp if tp > 1 else 0
        in_mlp = x.stream + attended + x.chunked * (of_tp + self._load * (hidden + 2 * x.dispatched))
        in_attention = x.stream + x.projected + x.rotated + (1 + x.widening) * x.queries
        in_attention = max(in_attention, x.stream + r.convolved + 3 * r.values + 2 * r.read + r.group / 2)
        forward = max(in_mlp, in_attention) + 2 * self._gathered
        return Teaching(forward, tp * x.into_head, x.logits * self._logit_bytes, self._throughout())

    def _between_stages(self) -> float:
        """Towards each neighbour, a message that leaves and one that comes; and each micro-batch's last stream."""
        stage = self._stage
        return (2 * (not stage.is_first) + (1 + self._in_flight) * (not stage.is_last)) * self._tensors.stream

    def _of_attention(self) -> float:
        """What the first half of a block keeps, the block's input included."""
        x, has_norms = self._tensors, self._config.model.qk_norm
        exchanged = (self._layout.all_to_all_size > 1) * x.queries  # the output, once by heads and once by tokens
        total = x.stream + x.into_qkv + x.rotated + x.attended + exchanged + 2 * x.gate
        if self._compiled:  # if the MLP is in the same graph, it counts what a norm after `wo` needs
            is_apart = self._in_halves or x.dispatched
            return total + has_norms * (x.projected - x.gate) + (x.from_wo if x.from_mlp and is_apart else 0)
        total += self._second_norm()
        widened = x.widening * (x.queries + x.keys)
        if self._on_gpu:
            return total + has_norms * widened
        return total + x.stream + has_norms * (2 * widened + x.keys)  # a CPU's norm keeps its result too

    def _of_recurrence(self) -> float:
        """The same for DeltaNet: its projections, a state a group, the maps, and its output before and after a gate."""
        x, r = self._tensors, self._recurrence
        if not r.share:
            return 0
        of_output = (2 if self._compiled else 2 + 3 * x.widening) * r.values + (r.read if r.gathered else 0)
        return x.stream + x.into_qkv + r.convolved + r.values + r.states + 2 * r.gathered + of_output

    def _in_recurrence(self) -> float:
        """The fuller of its two halves' backward passes. The first has one group's tensors, and the gradients."""
        x, r = self._tensors, self._recurrence
        if not r.share:
            return 0
        in_mlp = self._recurrent_block + x.stream + x.chunked * self._mlp_gradients() + self._block_gradients / 3
        in_groups = self._of_recurrence() + x.stream + r.convolved + r.group + self._block_gradients
        return max(in_mlp, in_groups)

    def _of_mlp(self) -> float:
        x = self._tensors
        if self._compiled and not x.dispatched:
            return x.from_wo + x.into_mlp + 3 * x.hidden + x.from_mlp
        streams = 1 if self._on_gpu and not x.dispatched else 2
        hidden = 4  # the gate, the up projection, the activation and the product
        if self._config.model.activation == "clamped":  # two clamps and a sigmoid more, unless it is compiled
            hidden = 3 if self._compiled else 7
        of_stream = streams * x.stream + self._second_norm() + x.into_mlp
        return of_stream + hidden * self._load * x.hidden + (1 + self._load) * x.dispatched

    def _second_norm(self) -> float:
        """An eager norm keeps its widened input, before a branch or after it. A CPU's keeps its result too."""
        return (self._config.model.norms == "both") * (1 if self._on_gpu else 2) * self._tensors.stream

    def _inputs_computed_again(self) -> float:
        """Compiled, a Linear's input is not kept if the backward pass has to round it to FP8, or to mask it."""
        x, fp8 = self._tensors, self._precision.fp8_groups
        if not self._compiled:
            return 0
        is_plain_mlp = not (x.dispatched or self._config.speed.mlp_chunk_tokens)
        of_attention = x.into_qkv if self._dropped or "qkv" in fp8 else 0
        return of_attention + (x.into_mlp + x.hidden if is_plain_mlp and (self._dropped or "mlp" in fp8) else 0)

    def _mlp_gradients(self) -> float:
        """Two of the MLP's width. In eager mode, drawing the mask of `down` takes more."""
        x = self._tensors
        if self._compiled or "down" not in self._dropped:
            return 2 * x.hidden
        drawing = 2 * (4 if self._on_gpu else 8) + 1  # two integers and the mask
        return drawing * x.hidden / BYTES[self._precision.dtype("mlp")]

    def _in_loss(self, teacher: Teaching) -> float:
        x, wide, narrow = self._tensors, self._wide, self._logit_bytes
        model, tp = self._config.model, self._layout.tp
        cast = narrow if narrow < wide else 0
        a_logit = 2 * narrow if self._compiled else narrow + 3 * wide + cast
        if not self._compiled and tp > 1:
            a_logit = narrow + 5 * wide
        elif not self._compiled and self._config.loss.z_weight:
            a_logit = narrow + 6 * wide
        if teacher.logits:  # both log-softmaxes and a product of them; in eager mode the cross-entropy's and more
            copies = (3 if self._compiled else 7) - (tp > 1)
            a_logit = max(a_logit, (2 * narrow if self._compiled else narrow) + copies * wide)
        in_products = x.logits * narrow + x.trained_head * cast
        if "head" in self._precision.fp8_groups:  # the head, and the logits' gradient by rows and by columns
            in_products += model.vocab_size * model.d_model / tp + 2 * x.logits
        in_chunk = max(x.logits * a_logit, in_products) + teacher.logits + teacher.hidden
        tied_head = model.tie_embeddings * cast * model.vocab_size * model.d_model / tp
        return x.stream + 2 * tp * x.into_head + tied_head + wide * x.trained_head + in_chunk

    def _in_mlp(self) -> float:
        x, tp = self._tensors, self._layout.tp
        block = self._whole_block + x.stream + self._block_gradients / 3
        if x.dispatched:  # the copies as they leave and arrive, and their results before and after they are sorted
            copies = (1 + 3 * self._load if self._layout.ep > 1 else 2) * x.dispatched
            at_a_time = x.chunked * x.tokens * tp
            if self._layout.ep > 1 and piece_count(self._config.parallel.pieces, round(at_a_time)) > 1:
                copies = (1 + self._load) * x.dispatched  # only one piece is being sorted
            if self._config.speed.mlp_chunk_tokens:
                return block + 3 * x.stream + x.chunked * (self._of_mlp() + copies)
            return block + copies
        gathered = 0.0
        if tp > 1:  # the output's gradient for all tokens; or later the input and its gradient, and both weights'
            gathered = max(tp * x.into_mlp - x.hidden, 2 * tp * x.into_mlp - 3 * x.hidden, 0)
            block += 2 / 3 * self._block_gradients
        if self._config.speed.mlp_chunk_tokens:
            return block + x.stream + x.chunked * (self._of_mlp() + self._mlp_gradients() + gathered)
        if self._compiled and self._config.speed.recompute != "none":  # it recomputes attention's inputs later
            block -= self._of_attention() - x.stream - x.attended
        return block + self._mlp_gradients() + self._adapters_outputs() + gathered

    def _adapters_outputs(self) -> float:
        """A recomputed MLP has them beside the frozen matrices' own, and their sums beside both."""
        lora = self._config.lora
        if not lora.rank or self._config.speed.recompute == "none" or not {"gate", "up"} & set(lora.targets):
            return 0
        return (5 if self._compiled else 1) * self._tensors.hidden

    def _in_attention(self) -> float:
        x, layout = self._tensors, self._layout
        gradients = x.rotated
        if layout.ring_size > 1:
            gradients += x.queries + (2 * x.widening * x.queries if layout.sums_over_hops else 4 * x.sent_keys)
        if layout.shares_prompts:  # the answers give the prompt more dK and dV, in pieces and joined; dQ has more terms
            gradients += 6 * x.sent_keys + x.widening * x.queries
        if self._config.parallel.cp_mode == "allgather":
            gradients += layout.ring_size * 2 * x.sent_keys * (1 + x.widening)
        if self._on_gpu and self._config.speed.deterministic:  # flash sums dQ apart for each group of cores
            rows, _, heads, _ = layout.attention_shapes(self._config)[0]
            gradients += math.ceil(_CORES / (rows * heads)) * x.widening * x.queries
        gathered = layout.tp * x.into_qkv if layout.tp > 1 and self._compiled else 0
        of_stream = x.stream + (3 * x.into_qkv if self._compiled else 0)
        if self._in_halves and self._on_gpu:  # the kernel's sum of dQ; an output that was exchanged is gone by then
            of_stream = x.stream + (x.widening - (layout.all_to_all_size > 1)) * x.queries
        return self._of_attention() + of_stream + x.queries + gradients + gathered + self._block_gradients

    def _with_fsdp(self, in_block: float, is_offloaded: bool) -> float:
        """The running block's weights and the next one's are whole, and the gradients of the one before are leaving."""
        in_last = in_block + 2 * self._gathered
        if len(self._stage.layers) == 1:
            return in_last
        in_second_last = in_last + self._leaving - (0 if is_offloaded else self.kept)
        return max(in_last, in_second_last - (self._gathered if len(self._stage.layers) == 2 else 0))

    def _in_reduction(self, blocks_kept: int) -> float:
        """gloo reduces a copy of each bucket, and all are in flight at the end of the backward pass."""
        uses_gloo = not self._on_gpu and self._layout.shard_size > 1
        copies = uses_gloo * BYTES[self._precision.reduce] * self._trained.whole.elements
        return max(copies, blocks_kept * self.kept + 2 * self._gathered + 2 * self._leaving)

    def _in_muon(self) -> float:
        """A rank's share, twice on the way out and twice on the way back; and the matrix that it is working on."""
        matrices = self._trained.where(lambda row: rule_for(row, self._config.optim) == "muon")
        largest = max((max(row.part_rows) * row.shape[1] for row in matrices.rows), default=0)
        return 4 * BYTES[self._precision.muon] * matrices.sharded + 3 * self._wide * largest

    def _from_the_host(self) -> float:
        """Three batches of masters, moments and gradients: one comes, one is updated and one goes."""
        if not self._offloads_state:
            return 0
        piece = self._wide * max((row.size for row in self._trained.cut.rows), default=0) / self._layout.shard_size
        return 3 * 4 * min(max(choices.HOST_BATCH_BYTES, piece), self._wide * self._trained.sharded)

    def _throughout(self) -> float:
        """The RoPE tables, weights in FP8, and the buffers that the ring and the windows keep."""
        config, layout, x = self._config, self._layout, self._tensors
        positions = layout.seq_len if layout.has_moving_positions else layout.local_length
        tables = 2 if config.model.window_rope_theta else 1
        total: float = tables * positions * config.model.head_dim * self._wide
        total += 2 * self._trained.where(lambda row: choices.rounded_once(config, row)).elements
        if layout.ring_size == 1:
            return total
        keys_and_values = 2 * x.sent_keys
        has_ring = any(not kind.recurrent and kind.window not in layout.windows for kind in layer_kinds(config.model))
        if has_ring and config.parallel.cp_mode != "allgather":  # in a longer ring the sums travel with the keys
            total += 3 * keys_and_values * {2: 1, 3: x.widening}.get(layout.ring_size, 1 + x.widening)
        for window in narrow_windows(config.model, layout.seq_len):
            chain = Chain(layout, window)
            total += 2 * chain.slots * keys_and_values * chain.edge_length / layout.ring_length
        return total

    def _gaps(self, passing: float) -> float:
        """Tensors that come and go leave holes, and FSDP's streams each reuse only their own."""
        holes = passing  # under symmetric memory, whose segments cannot grow
        if not self._config.parallel.symmetric_memory:
            is_regular = self._in_halves and not choices.fetches_ahead(self._config)  # nearly all multiples of one size
            holes *= 0.3 if is_regular else 0.6
        return _PAGES + holes + 2 * self._gathered + self._leaving / self._layout.shard_size
