"""One layout's memory and time on one kind of card."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from common.config.keys import Settings, settings_of, show
from common.config.schema import Config
from common.mesh.cards import Card
from common.mesh.layout import Layout
from common.mesh.pipeline import Stage, stages_of
from common.planning.memory import Footprint, Offloaded, footprint, offloaded, stage_footprint
from common.planning.timing import DEFAULT_MFU, StepTime, forward_time, step_time

SHORT_DOCUMENT = 4096
_SECONDS_A_DAY = 86400


@dataclass(frozen=True)
class Need:
    memory: Footprint  # on the fullest card
    pinned: Offloaded  # by all the ranks of a node

    @property
    def host_bytes(self) -> float:
        return sum(self.pinned)

    def excess(self, card: Card) -> float:
        """What is too much on a card, plus what is on the host; each as a share of what may be used."""
        on_card = max(self.memory.total / card.usable_bytes, self.memory.reserved / card.reservable_bytes)
        return max(0, on_card - 1) + max(0, self.host_bytes / card.pinnable_bytes - 1)

    def fits(self, card: Card) -> bool:
        return not self.excess(card)


@dataclass(frozen=True)
class Estimate(Need):
    config: Config
    layout: Layout
    time: StepTime
    reference_s: float  # with pairs: to score those of a step, before training
    stages: dict[Stage, Footprint]

    @property
    def tokens_per_s(self) -> float:
        return self.config.train.global_batch_tokens / self.time.total_s

    def reference_days(self, tokens: float) -> float:
        """A pair is scored once, however many epochs come back to it."""
        train = self.config.train
        return tokens / max(1, train.epochs or 1) / train.global_batch_tokens * self.reference_s / _SECONDS_A_DAY

    def days(self, tokens: float) -> float:
        return tokens / self.tokens_per_s / _SECONDS_A_DAY + self.reference_days(tokens)

    def flags(self, base: Config) -> str:
        """Those that turn `base` into this layout."""
        return as_flags(self.changes(base))

    def changes(self, base: Config) -> Settings:
        before, now = settings_of(base), settings_of(self.config)
        return {name: now[name] for name in now if now[name] != before[name] or name in ("parallel.dp", "parallel.cp")}


def as_flags(settings: Settings) -> str:
    return " ".join(f"--{name}={show(value)}" for name, value in settings.items())


def estimate(config: Config, backend: str, card: Card, mfu: float = DEFAULT_MFU) -> Estimate:
    need, time = need_of(config, backend, card), time_of(config, backend, card, mfu)
    reference_s = time_of(config, backend, card, mfu, forward_time).total_s if config.data.pairs else 0
    layout = Layout.of(config, card.per_node)
    stages = {stage: stage_footprint(config, layout, backend, stage) for stage in stages_of(config)}
    return Estimate(need.memory, need.pinned, config, layout, time, reference_s, stages)


def need_of(config: Config, backend: str, card: Card, only_first_stage: bool = False) -> Need:
    layout = Layout.of(config, card.per_node)
    if only_first_stage:
        memory = stage_footprint(config, layout, backend, stages_of(config)[0])
    else:
        memory = footprint(config, layout, backend)
    on_a_node = min(layout.world, card.per_node)
    return Need(memory, Offloaded(*(on_a_node * size for size in offloaded(config, layout, backend))))


def time_of(
    config: Config, backend: str, card: Card, mfu: float, work: Callable[..., StepTime] = step_time
) -> StepTime:
    """The documents' lengths are unknown, so under their mask it errs on the slow side twice.

    Attention takes as long as over whole sequences, and hides no more than over short documents.
    """
    layout = Layout.of(config, card.per_node)
    whole = work(config, layout, backend, card, mfu)
    if not config.data.document_mask or layout.seq_len <= SHORT_DOCUMENT:
        return whole
    return replace(whole, transfers=work(config, layout, backend, card, mfu, SHORT_DOCUMENT).transfers)
