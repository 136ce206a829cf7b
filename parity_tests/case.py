"""A case is a config, the levels at which it is compared, and what is special about its inputs."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from common.config.build import assemble, load_config
from common.config.keys import Settings, settings_of
from common.config.schema import Config, Group, ModelConfig
from common.mesh.layout import Layout
from common.model.families import beyond_transformers
from common.plugins import plugin_name
from common.step.backend import BACKENDS
from common.step.preference import REWARDS

# Each level rests on those before it, so the first that fails is nearest the cause.
LEVELS = (
    "rope",
    "norm",
    "linear",
    "kernel",
    "ring",
    "start",
    "block",
    "loss",
    "gradients",
    "update",
    "training",
    "handover",
)

# A job is one start of a party's processes, which records these levels.
JOBS = {"step": LEVELS[:-2], "training": ("training",), "handover": ("handover",)}

BLOCK_GROUPS: tuple[Group, ...] = ("qkv", "wo", "mlp")  # the `linear` level has a Linear of each
BY_STEP = ("training", "handover")  # the first axis of their tensors counts steps
WHOLE_MODEL = LEVELS[LEVELS.index("block") :]  # the oracle needs `transformers` to know the model
WHOLE_OBJECTIVE = LEVELS[LEVELS.index("gradients") :]  # and here to know every loss term
_MOST_STEPS_HANDED_OVER = 20
# The keys of `model` that the oracle composes itself, so no one family needs to have them all.
_IN_ANY_COMBINATION = (
    *("family", "biases", "norms", "embedding_scale", "residual_scale", "logit_divisor"),
    *("windows", "rope_layers", "window_rope_theta", "qk_norm_across_heads", "sinks", "attention_scale"),
    *("activation", "clamp_limit", "n_experts", "expert_layers", "normalize_choices"),
    *("rope_dim", "attention_gate", "shared_expert_hidden", "shared_expert_gate", "delta_layers", "delta_packing"),
    *("delta_key_heads", "delta_value_heads", "delta_key_dim", "delta_value_dim", "delta_conv"),
    *("kv_latent", "q_latent", "value_dim", "routing", "expert_groups", "groups_per_token", "routed_scale"),
)


@dataclass(frozen=True)
class Case:
    name: str
    settings: Settings
    levels: tuple[str, ...]
    backends: tuple[str, ...] = BACKENDS
    sharpness: float = 1.0  # multiplies the q, k and v projections
    huge_scores: bool = False  # attention scores of 1e4
    zero_gradients: bool = False
    loopback: int = 0  # the ring level runs every kernel in a ring of this size on one device, in place of the mesh
    jax_processes: bool = False  # JAX trains with a process for each rank, as under a launcher
    takeover: Settings = field(default_factory=dict)  # what changes when the other backend takes the run over
    smaller_ring: str | None = None  # bf16: the case with the same inputs whose error this one may not outgrow
    fp64_twin: str | None = None  # bf16: the case with the same inputs that stands in where the oracle cannot
    few_targets: bool = False  # as in conversations: most do not count, and some ranks have none
    padded: bool = False  # rows end in padding, and one holds nothing else

    @cached_property
    def config(self) -> Config:
        return load_config(None, self.settings)

    @cached_property
    def teacher(self) -> Config | None:
        return teacher_in(self.config)

    @property
    def precision(self) -> str:
        """The narrowest type that the case asks for."""
        precision = self.config.precision
        if precision.fp8_layers:
            return "fp8"
        return "bf16" if precision.reduce == "bf16" else precision.compute

    @property
    def gpus(self) -> int:
        return Layout.of(self.config).world if self.config.run.device == "cuda" else 0

    @property
    def beyond_oracle(self) -> str | None:
        """Why `transformers` cannot stand for the whole model, if it cannot."""
        if plugins := self.config.run.plugins:
            return f"the oracle does not run the plugin {plugin_name(plugins[0])}"
        config = self.config
        if config.data.pairs and (config.model.n_experts or (config.lora.rank and config.lora.dropout)):
            return "dropout and the balance loss go by the trainers' rows, and the oracle runs each answer alone"
        addition = _addition(config.model) or (_addition(self.teacher.model) if self.teacher else None)
        return addition and f"transformers cannot represent {addition}"

    @property
    def oracle_terms(self) -> set[str]:
        """Those of the loss that the config asks for, and the objective's other columns."""
        config = self.config
        asked = {"loss": True, "z_loss": config.loss.z_weight, "balance_loss": config.model.n_experts}
        asked |= {"distill_loss": bool(self.teacher)} | dict.fromkeys(("pairs", *REWARDS), config.data.pairs)
        return {name for name, is_asked in asked.items() if is_asked}

    @property
    def refers_to(self) -> set[str]:
        return {name for name in (self.smaller_ring, self.fp64_twin) if name}

    @property
    def handover_step(self) -> int:
        steps = self.config.train.steps
        return max(steps - _MOST_STEPS_HANDED_OVER, -(-steps // 2))


def teacher_in(config: Config) -> Config | None:
    """As a model of its own. The trainers' `teacher_of` gives it the student's rows of vocabulary."""
    if not config.distill.teacher:
        return None
    of_student = ("model.", "rope.", "lora.", "distill.", "train.freeze", "precision.fp8_layers")
    own = {name: value for name, value in settings_of(config).items() if not name.startswith(of_student)}
    own |= {f"model.{name}": value for name, value in (config.distill.model or {}).items()}
    own |= {f"rope.{name}": value for name, value in (config.distill.rope or {}).items()}
    teacher = assemble(own)
    return replace(
        teacher, model=replace(teacher.model, takes_plugins=config.distill.plugins or not config.run.plugins)
    )


def _addition(model: ModelConfig) -> str | None:
    usual = ModelConfig()
    return beyond_transformers(replace(model, **{name: getattr(usual, name) for name in _IN_ANY_COMBINATION}))


def between(first: str, last: str) -> tuple[str, ...]:
    return LEVELS[LEVELS.index(first) : LEVELS.index(last) + 1]


def other(backend: str) -> str:
    return BACKENDS[1 - BACKENDS.index(backend)]
