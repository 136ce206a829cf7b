"""The sizes of a DeltaNet layer's tensors, from which both backends' memory is added up."""

from dataclasses import dataclass

from common.config.schema import Config
from common.mesh.layout import Layout
from common.mesh.spans import slot_count
from common.model.layers import recurrent_layers
from common.model.parts.delta_net import CHUNK, DeltaHeads
from common.model.precision import BYTES, Precision
from common.step.choices import delta_group_tokens


@dataclass(frozen=True)
class Recurrence:
    """In bytes, for one rank's share of a micro-batch. All are 0 in a model without such layers."""

    share: float = 0  # of the layers
    convolved: float = 0  # q, k and v, before the convolution
    values: float = 0  # the output; its gate is as large
    read: float = 0  # the output of the wider state, where there is one
    states: float = 0  # one for each group
    gathered: float = 0  # what leaves all ranks' slots
    group: float = 0  # what one group's backward pass needs

    @classmethod
    def of(cls, config: Config, layout: Layout, precision: Precision, device: str) -> "Recurrence":
        if not (layers := recurrent_layers(config.model)):
            return cls()
        heads, rows = DeltaHeads.of(config.model, layout.tp), config.train.micro_batch_size
        narrow, wide = rows * layout.local_length * BYTES[precision.attention], rows * BYTES[precision.wide]
        groups = -(-layout.local_length // delta_group_tokens(device))
        columns = heads.value_heads * heads.state_width(layout.cp)
        # The chunks' states thrice; and values, writes, outputs, keys and triangles, with their gradients.
        a_token = 3 * columns * heads.key_dim / CHUNK + 6 * columns + 3 * sum(heads.convolved)
        a_token += heads.value_heads * (3 * heads.key_dim + 8 * CHUNK)
        return cls(
            share=layers / config.model.n_layers,
            convolved=sum(heads.convolved) * narrow,
            values=heads.values * narrow,
            read=columns * narrow,
            states=groups * columns * heads.key_dim * wide,
            gathered=layout.cp * leaving_bytes(config, layout, precision) if layout.cp > 1 else 0,
            group=layout.local_length / groups * a_token * wide,
        )

    def mean(self, with_attention: float, with_recurrence: float) -> float:
        return (1 - self.share) * with_attention + self.share * with_recurrence


def leaving_bytes(config: Config, layout: Layout, precision: Precision) -> int:
    """From one rank in one layer and micro-batch: for each slot, a map of the state and the convolution's inputs."""
    heads = DeltaHeads.of(config.model, layout.tp)
    a_map = heads.value_heads * heads.key_dim * heads.state_width(layout.cp) * BYTES[precision.wide]
    a_halo = layout.reach * sum(heads.convolved) * BYTES[precision.attention]
    return config.train.micro_batch_size * slot_count(layout) * (a_map + a_halo)
