"""One rank's memory at the peak of a step, by part. experiments.memory holds these sums against real counts."""

from typing import NamedTuple

from common.config.models import teacher_of
from common.config.schema import Config
from common.mesh.cards import Card
from common.mesh.layout import Layout
from common.mesh.pipeline import Stage, stages_of
from common.model.precision import BYTES, Precision
from common.planning.jax_memory import JaxMemory
from common.planning.torch_memory import TorchMemory
from common.planning.weights import weights_of
from common.step.choices import sums_on_host


class Footprint(NamedTuple):
    """In bytes."""

    weights: float  # as the model computes with them
    gradients: float
    optimizer: float  # master weights and moments
    activations: float  # kept from the forward pass for the backward
    working: float  # the most that the loss, one block's backward pass or the update needs
    gaps: float  # between live tensors, in what the allocator has reserved
    teacher_weights: float = 0
    teacher_working: float = 0  # by how much its hidden states, its logits and its forward pass raise the peak

    @property
    def parts(self) -> dict[str, float]:
        """Of what is live."""
        has_teacher = self.teacher_weights + self.teacher_working > 0
        absent = ("gaps",) if has_teacher else ("gaps", "teacher_weights", "teacher_working")
        return {name: size for name, size in self._asdict().items() if name not in absent}

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def reserved(self) -> float:
        return self.total + self.gaps

    def fits(self, card: Card) -> bool:
        return self.total <= card.usable_bytes and self.reserved <= card.reservable_bytes


def footprint(config: Config, layout: Layout, backend: str, device: str = "cuda") -> Footprint:
    """Of the fullest stage, with gaps up to the most that any stage reserves."""
    by_stage = [stage_footprint(config, layout, backend, stage, device) for stage in stages_of(config)]
    fullest = max(by_stage, key=lambda one: one.total)
    return fullest._replace(gaps=fullest.gaps + (max(one.reserved for one in by_stage) - fullest.reserved))


def stage_footprint(config: Config, layout: Layout, backend: str, stage: Stage, device: str = "cuda") -> Footprint:
    memory = _memory(config, layout, backend, device, stage)
    alone = Footprint(*memory.state(), *memory.in_a_step())
    if not (teacher := teacher_of(config)):
        return alone
    of_teacher = stages_of(teacher)[stage.index]
    teaching = _memory(teacher, layout, backend, device, of_teacher).as_teacher()
    activations, working, gaps = memory.in_a_step(teaching)
    return alone._replace(
        gaps=gaps,
        teacher_weights=weights_of(teacher, layout, of_teacher, device).frozen.resting_bytes,
        teacher_working=activations + working - alone.activations - alone.working,
    )


class Offloaded(NamedTuple):
    """The bytes that one rank pins in host memory."""

    activations: float
    gradients: float
    optimizer: float  # master weights and moments


def offloaded(config: Config, layout: Layout, backend: str) -> Offloaded:
    """In the stage that pins the most."""
    speed, stages = config.speed, stages_of(config)
    activations = masters = 0.0
    if speed.offload:  # so there is one stage
        memory = _memory(config, layout, backend, "cuda", stages[0])
        activations = max(0, config.model.n_layers - memory.BLOCKS_THAT_STAY) * memory.kept
    if speed.offload_optimizer:
        most = max(weights_of(config, layout, stage).trained.sharded for stage in stages)
        masters = BYTES[Precision.of(config.precision, "cuda").wide] * most
    return Offloaded(activations, gradients=masters if sums_on_host(config) else 0, optimizer=3 * masters)


def _memory(config: Config, layout: Layout, backend: str, device: str, stage: Stage) -> TorchMemory | JaxMemory:
    return (JaxMemory if backend == "jax" else TorchMemory)(config, layout, stage, device)
