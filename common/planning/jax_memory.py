"""The memory of JAX's step, as XLA lays it out. The formulas are fitted to its figures for an H100."""

from common.config.schema import Config
from common.kernels.workspace import attention_workspace_bytes
from common.mesh.layout import Layout
from common.mesh.pipeline import Stage
from common.model.precision import BYTES
from common.planning.tensors import NO_TEACHER, RankMemory, Teaching
from common.step.choices import sums_on_host, unrolls

_BLOCKS_ON_THE_DEVICE = 3  # under offload: the one that runs, one on its way, and one of slack


class JaxMemory(RankMemory):
    BLOCKS_THAT_STAY = 2  # under offload, the last ones

    def __init__(self, config: Config, layout: Layout, stage: Stage, device: str) -> None:
        super().__init__(config, layout, stage, device)
        x, r = self._tensors, self._recurrence
        exchanged = (layout.all_to_all_size > 1) * (x.rotated + x.queries)
        of_mlp = 0 if config.speed.mlp_chunk_tokens else 2 * x.hidden + 2 * x.dispatched + x.from_mlp
        whole_block = x.stream + x.projected + exchanged + x.attended + x.from_wo + of_mlp + self._inputs_in_fp8()
        results = x.stream + r.read + r.states
        recurrent_block = results + r.convolved + 2 * r.values + r.gathered + x.from_wo + of_mlp
        of_recurrent = {"none": recurrent_block, "selective": results, "full": x.stream}[config.speed.recompute]
        self.kept = r.mean(x.kept(config.speed.recompute, whole_block), of_recurrent)

    def state(self) -> tuple[float, float, float]:
        """The weights, the gradients, and the masters with their moments."""
        trained, wide = self._trained, self._wide
        # Under FSDP the running block and the next are whole, as are the gradients of the block that ran last.
        block = trained.cut.largest_block
        weights = 2 * block.nbytes + self._frozen_bytes()
        gradients = wide * (trained.whole.elements + trained.cut.sharded + block.elements)
        if not self._offloads_state:
            copied = trained.whole if self._layout.shard_size > 1 else trained.whole.narrow
            return weights + copied.nbytes, gradients, 3 * wide * trained.sharded
        if sums_on_host(self._config):
            gradients = wide * (trained.where(lambda row: row.layer is None).elements + trained.largest_block.elements)
        return weights + trained.resting_bytes, gradients, 0

    def in_a_step(self, teacher: Teaching = NO_TEACHER) -> tuple[float, float, float]:
        """The activations, the working space, and no gaps: XLA's figure includes them."""
        stage, layers = self._stage, len(self._stage.layers)
        in_loss = self._in_loss() + teacher.logits if stage.is_last else 0
        working = max(self._in_block(), in_loss) + self._beside_them(layers * self.kept) + teacher.hidden
        if stage.count > 1:  # a stream that comes, and one that leaves
            working += 2 * self._tensors.stream
        if not self._on_gpu:
            working += self.state()[1]  # measured: the peak is about one set of gradients higher
        elif self._config.speed.offload:
            layers = min(layers, _BLOCKS_ON_THE_DEVICE)
        if self._offloads_state:  # the weights and the activations are gone by then
            working = max(working, self._in_update() - self.state()[0] - layers * self.kept)
        free = layers * self.kept if unrolls(self._config, self._device) else 0  # a rolled loop's stacks always stand
        return self._in_flight * layers * self.kept, max(working, teacher.forward - free), 0

    def as_teacher(self) -> Teaching:
        """Its loop is rolled, and one block's weights are whole."""
        x, r, tp = self._tensors, self._recurrence, self._layout.tp
        of_tp = 2 * tp * x.into_mlp if tp > 1 else 0
        of_mlp = x.chunked * (of_tp + x.dispatched + max(3 * x.hidden, x.dispatched))
        of_recurrence = r.convolved + 2 * r.values + r.read + r.group / 2
        in_block = 2 * x.stream + max(of_mlp, of_recurrence, x.projected + x.rotated + x.widening * x.queries)
        return Teaching(in_block + self._frozen.largest_block.nbytes, tp * x.into_head, x.logits * self._logit_bytes)

    def _in_update(self) -> float:
        """The largest parameter's masters and moments, as they come from the host and as they go back."""
        trained = self._trained
        shares = (row.size / (trained.expert_shards if row.experts else trained.shards) for row in trained.rows)
        return 6 * self._wide * max(shares, default=0)

    def _inputs_in_fp8(self) -> float:
        """A Linear keeps its own for the weight's gradient."""
        config, x = self._config, self._tensors
        if config.lora.rank or self._layout.tp > 1 or config.speed.mlp_chunk_tokens:
            return 0
        inputs = {"qkv": x.into_qkv, "wo": x.queries, "mlp": 0 if x.dispatched else x.into_mlp + x.hidden, "head": 0}
        return sum(inputs[group] / BYTES[self._precision.dtype(group)] for group in self._precision.fp8_groups)

    def _frozen_bytes(self) -> float:
        running = 2 * self._frozen.cut.largest_block.nbytes if self._layout.shard_size > 1 else 0
        return self._frozen.resting_bytes + running

    def _in_block(self) -> float:
        """XLA reserves one region for a block: about each of its tensors and their gradients."""
        x, layout, model = self._tensors, self._layout, self._config.model
        is_reworked = model.qk_norm or model.kv_latent > 0  # so the projections stand beside what the kernel gets
        of_attention = x.stream + x.into_qkv + is_reworked * x.projected + x.rotated + x.attended
        of_attention += (layout.all_to_all_size > 1) * x.queries
        if (r := self._recurrence).share:
            of_recurrence = x.stream + x.into_qkv + r.convolved + 2 * r.values + r.read + r.gathered + r.group / 2
            of_attention = max(of_attention, of_recurrence)
        of_mlp = x.from_wo + x.into_mlp + 3 * x.hidden
        if x.dispatched:
            of_mlp = 2 * x.stream + x.into_mlp + 4 * x.hidden + 2 * x.dispatched
            if model.lora.rank and "experts" in model.lora.targets:  # the adapters' outputs
                of_mlp += 2 * x.hidden + x.dispatched
        elif sums_on_host(self._config) and x.chunked == 1 and self._config.speed.recompute != "none":
            of_mlp = 2 * x.hidden  # the rest shares their room
        of_tp = 4 * layout.tp * x.into_mlp if layout.tp > 1 else 0  # a branch's input and output, and their gradients
        return 2 * (of_attention + x.chunked * (of_mlp + x.from_mlp)) + of_tp + self._wide * x.trained_head

    def _in_loss(self) -> float:
        x, wide, narrow = self._tensors, self._wide, self._logit_bytes
        a_logit = 2 * narrow if self._on_gpu else 3 * wide  # XLA fuses less for a CPU
        head = x.trained_head * (wide + (narrow if narrow < wide else 0))
        return x.logits * a_logit + head + self._layout.tp * (x.stream + 2 * x.into_head)

    def _beside_them(self, activations: float) -> float:
        """What is taken beside the block or the loss that runs."""
        config, precision, speed = self._config, self._precision, self._config.speed
        total = 0.0
        if unrolls(config, self._device):
            total += self._frozen_bytes()  # each block's are copied out of their stack
            saves_memory = speed.recompute != "none" or speed.mlp_chunk_tokens or speed.offload
            if not saves_memory and "mlp" not in precision.fp8_groups:
                total += activations / 3  # XLA puts off some of the weights' gradients, and keeps their inputs
        else:  # the grouped kernel takes a copy of the running block's experts
            total += self._frozen.largest_block.experts.nbytes
        if self._on_gpu and precision.attention == "bfloat16" and speed.attention != "tiled":
            total += attention_workspace_bytes(config, self._layout)
        return total
