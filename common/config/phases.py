"""`train.phases`: from some step on, another mixture, another batch size, or both."""

from collections.abc import Iterator
from typing import NamedTuple

from common.config.schema import Config, Phase, TrainConfig
from common.errors import InputError


class Stretch(NamedTuple):
    """Steps that are alike."""

    first: int
    stop: int
    batch_tokens: int
    weights: tuple[float, ...]

    @property
    def tokens(self) -> int:
        return (self.stop - self.first) * self.batch_tokens


def stretches(phases: tuple[Phase, ...], whole: Stretch) -> Iterator[Stretch]:
    """Cuts `whole`, which has the settings from before any phase. What a phase leaves out stays as it was."""
    now = whole
    for phase in phases:
        if phase["step"] >= whole.stop:
            break
        if phase["step"] > now.first:
            yield now._replace(stop=phase["step"])
        batch_tokens = phase.get("global_batch_tokens", now.batch_tokens)
        now = Stretch(max(now.first, phase["step"]), whole.stop, batch_tokens, phase.get("weights", now.weights))
    yield now


def stretches_of(config: Config, first: int = 0, stop: int | None = None) -> list[Stretch]:
    train = config.train
    whole = Stretch(first, train.steps if stop is None else stop, train.global_batch_tokens, config.data.weights)
    return list(stretches(train.phases, whole))


def batch_tokens_at(train: TrainConfig, step: int) -> int:
    return next(stretches(train.phases, Stretch(step, step + 1, train.global_batch_tokens, ()))).batch_tokens


def planned_tokens(config: Config) -> int:
    return sum(stretch.tokens for stretch in stretches_of(config))


def check_phases(config: Config) -> None:
    sources = len(config.data.weights)
    last = -1
    for phase in config.train.phases:
        if phase["step"] <= last:
            raise InputError(f"train.phases has step {phase['step']} after step {last}; list them by rising step")
        last = phase["step"]
        if "weights" not in phase:
            continue
        if len(phase["weights"]) != sources:
            raise InputError(
                f"train.phases has {len(phase['weights'])} weights at step {last}, and data.weights has {sources}; "
                "give both one weight for each entry of data.train"
            )
        if not any(phase["weights"]):
            raise InputError(f"the weights of train.phases at step {last} are all 0; raise one")
