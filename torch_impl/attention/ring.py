"""Ring attention. Keys and values visit every rank; each transfer is posted before the compute that hides it."""

from dataclasses import dataclass

from torch import Tensor

from common.context.plan import RingPlan
from torch_impl.attention.blocks import Backward, Forward
from torch_impl.attention.kernel import Gradients, Kernel
from torch_impl.attention.transport import Transport
from torch_impl.tracing import named


@dataclass(frozen=True)
class Ring:
    kernel: Kernel
    transport: Transport
    plan: RingPlan

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        own, *visits = self.plan.hops
        if not visits:
            return Forward(self.kernel, q, k, v, own).result()
        arriving = self.transport.shift([k, v], "forward keys", 1)
        merged = Forward(self.kernel, q, k, v, own)
        for hop, blocks in enumerate(visits, start=1):
            visitor = arriving()
            if hop < len(visits):
                arriving = self.transport.shift(visitor, "forward keys", hop + 1)
            with named(f"ring hop {hop}"):
                merged.add(blocks, *visitor)
        return merged.result()

    def backward(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        """The sums of dK and dV follow their keys one hop behind, and their last hop brings them home."""
        own, *visits = self.plan.hops
        gradients = Backward(self.kernel, q, out, lse, dout)
        if not visits:
            return gradients.alone(own, k, v)
        arriving = self.transport.shift([k, v], "backward keys", 1)
        early = gradients.run(self.plan.own_early, k, v)
        arriving_sums = lambda: [gradients.new_sums(k)]  # noqa: E731
        for hop, blocks in enumerate(visits, start=1):
            visitor = arriving()
            if hop < len(visits):
                arriving = self.transport.shift(visitor, "backward keys", hop + 1)
            with named(f"ring hop {hop}"):
                parts = gradients.run(blocks, *visitor)
            arriving_sums = self.transport.shift([gradients.add_to(arriving_sums()[0], parts)], "key gradients", hop)
        late = gradients.run(self.plan.own_late, k, v)
        return gradients.result(gradients.add_to(arriving_sums()[0], early + late))
