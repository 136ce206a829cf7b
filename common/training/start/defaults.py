"""What the user has left unsaid follows from the run. The result is recorded, so a stored run keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from common.checkpoints.stored import Stored
from common.config.build import assemble
from common.config.checks import divisors, key_against_shared_prompts
from common.config.keys import KEYS, Settings
from common.config.schedule import decay_steps
from common.config.schema import PROJECTIONS, Config, LossConfig, ScheduleConfig
from common.data.corpus import holds_conversations, holds_pairs
from common.files import read_json
from common.model.families import about_the_text_model
from common.model.lora import own_projections

BATCH, WARMUP, DECAY = "train.global_batch_tokens", "schedule.warmup_steps", "schedule.decay_steps"
_MOST_INHERITED_BALANCE = 0.1
_STEPS_AN_EPOCH = 16  # at least, where the data is so small that the usual batch would hold much of it


def defaults_for(settings: Settings, stored: Stored | None, is_init: bool) -> Settings:
    """Those that follow from what the run starts from, and from what it reads, once `data.pairs` is settled."""
    has_pairs, has_lora = settings.get("data.pairs"), settings.get("lora.rank")
    defaults: Settings = {}
    if stored and is_init:  # the rate of pre-training would undo what the model knows within a few steps
        for_all_weights, for_lora = (1e-6, 1e-5) if has_pairs else (2e-5, 2e-4)
        defaults["schedule.max_lr"] = for_lora if has_lora else for_all_weights
        if stored.settings.get("model.n_experts"):
            defaults["loss.balance_weight"] = _balance_weight(stored)
    if has_lora and "lora.targets" not in settings:
        of_plugins = ["plugins"] if settings.get("run.plugins") else []
        if others := [*own_projections(assemble(settings).model), *of_plugins]:
            defaults["lora.targets"] = (*PROJECTIONS, *others)
    has_length = "train.steps" in settings or "train.epochs" in settings
    if not has_length and holds_conversations(settings.get("data.train", ())):
        defaults["train.epochs"] = 1 if has_pairs else 3
    return {name: value for name, value in defaults.items() if name not in settings}


def following_the_data(patterns: Sequence[str], settings: Settings) -> Settings:
    """How to read this data. A plugin may mix tokens, and so let one answer see the other."""
    if not holds_conversations(patterns):
        return {"data.pairs": False}
    if not holds_pairs(patterns):
        return {"data.document_mask": True, "data.pairs": False}
    config = assemble(settings)
    is_apart = (
        not config.data.share_prompts
        or config.run.plugins
        or key_against_shared_prompts(config.model, config.data.seq_len)
    )
    return {"data.document_mask": True, "data.pairs": True, "data.share_prompts": not is_apart}


def _balance_weight(source: Stored) -> float:
    if source.manifest:
        return source.manifest.saved_config().loss.balance_weight
    stated = about_the_text_model(read_json(source.path / "config.json")).get("router_aux_loss_coef")
    weight = KEYS["loss.balance_weight"].parse(0.001 if stated is None else stated)  # as transformers has it
    # gpt-oss states 0.9, which transformers leaves switched off. Such a term would outweigh a fine-tuning's own loss.
    return weight if weight <= _MOST_INHERITED_BALANCE else LossConfig.balance_weight


@dataclass(frozen=True)
class Leeway:
    """Which of the batch and the schedule may give way to the rest of the config.

    A value that nobody gave follows the run. One from a preset gives way only where the user's flags leave it no
    room. One that the user gave stands, and is refused if it cannot work.
    """

    settings: Settings
    by_user: Settings  # in flags, or in a file of their own
    by_preset: Settings  # or by a checkpoint
    is_new: bool  # the schedule of a run that has begun stands too
    replicas: int | None = None  # the dp that the batch follows, if that is not the config's

    def apply(self, config: Config, windows: int | None = None) -> Config:
        """`windows` is the size of an epoch, where the run goes by epochs. Apply it again as more is known."""
        train = replace(config.train, global_batch_tokens=self._batch(config, windows))
        return replace(config, train=train, schedule=self._schedule(config))

    def on_ranks(self, config: Config, ranks: int) -> Config:
        """With the batch of a job of that size, whatever mesh the planner may go on to choose."""
        return replace(self, replicas=max(1, ranks // config.parallel.ranks_per_replica)).apply(config)

    def _batch(self, config: Config, windows: int | None) -> int:
        length = config.data.seq_len
        unit = length * config.train.micro_batch_size * (self.replicas or config.parallel.dp or 1)
        tokens = self.settings.get(BATCH, KEYS[BATCH].default)
        if BATCH in self.settings:
            has_new_length = length != self.by_preset.get("data.seq_len", KEYS["data.seq_len"].default)
            if BATCH in self.by_user or not has_new_length:
                return config.train.global_batch_tokens
        elif windows:
            tokens = min(tokens, windows * length // _STEPS_AN_EPOCH)
        return _rounded_up(tokens, unit)

    def _schedule(self, config: Config) -> ScheduleConfig:
        schedule, steps = config.schedule, config.train.steps
        if not self.is_new:
            return schedule
        given = {name: self.settings.get(name, KEYS[name].default) for name in (WARMUP, DECAY)}
        schedule = replace(schedule, warmup_steps=given[WARMUP], decay_steps=given[DECAY])
        fits = schedule.warmup_steps + decay_steps(schedule, steps) <= steps
        if not fits and DECAY not in self.by_user:
            schedule = replace(schedule, decay_steps=None)
        if WARMUP not in self.settings or not (fits or WARMUP in self.by_user):
            room = max(0, steps - decay_steps(schedule, steps))
            schedule = replace(schedule, warmup_steps=min(schedule.warmup_steps, steps // 10, room))
        return schedule


def _rounded_up(tokens: int, unit: int) -> int:
    return max(1, -(-tokens // unit)) * unit


def gave_way(preset: Settings, stored: Config) -> list[str]:
    """The preset's keys that cannot have held in this stored run, and so must not return when its command repeats."""
    names = []
    asked, micro_batch = preset.get(BATCH, 0), stored.data.seq_len * stored.train.micro_batch_size
    # It was rounded for the dp of the keys that were set, which the planner may have lowered since.
    roundings = {_rounded_up(asked, micro_batch * dp) for dp in divisors(stored.parallel.ranks)} - {asked}
    if asked % (micro_batch * (stored.parallel.dp or 1)) or stored.train.global_batch_tokens in roundings:
        names.append(BATCH)
    schedule = replace(stored.schedule, decay_steps=preset.get(DECAY, stored.schedule.decay_steps))
    if preset.get(WARMUP, schedule.warmup_steps) + decay_steps(schedule, stored.train.steps) > stored.train.steps:
        names += [WARMUP, DECAY]
    return [name for name in names if name in preset]
