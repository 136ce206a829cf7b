"""Turns a user's config into cases: the same width, heads, RoPE, mesh and options, on a small synthetic batch."""

import psutil

from common.checkpoints.catalog import manifest_only
from common.config.build import assemble
from common.config.checks import check_config, check_length, key_against_shared_prompts
from common.config.keys import Settings, show
from common.config.models import shared_ids
from common.config.schema import PROJECTIONS, Config, ModelConfig, Table
from common.config.sources import Request, overlay
from common.data.corpus import holds_pairs
from common.errors import InputError
from common.mesh.layout import Layout
from common.model.families import beyond_transformers
from common.model.lora import own_projections
from common.model.table import parameters
from common.plugins import load_plugins
from common.step.backend import BACKENDS
from common.training.start.find import find_origin
from common.training.start.teacher import TEACHER, described_teacher
from common.wording import count_of
from parity_tests.case import LEVELS, Case, teacher_in

_KEPT = {  # sections and keys
    *("model", "rope", "optim", "schedule", "parallel", "precision", "speed", "train", "lora"),
    *("loss", "preference", "distill", "data.pairs", "data.share_prompts"),
    *("run.seed", "run.plugins", "data.seq_len", "data.document_mask", "data.eod_id"),
}
_DROPPED_KEYS = {  # of those sections
    *("train.phases", "train.epochs", "train.stop_at", "train.max_minutes"),
    *("lora.init_from", "schedule.rewarmup_steps"),
}
_IN_FP64: Settings = {
    "precision.compute": "fp64",
    "precision.reduce": "fp32",
    "precision.fp8_layers": (),
    "speed.attention": "auto",
}
_STARTING_POINTS = ("checkpoint.init_from", "checkpoint.resume_from")
_SHARED_KERNELS = {False: ("auto", "tiled"), True: ("auto", "tiled", "cudnn")}  # of both backends, by on_gpu
_STEPS, _TOKENS, _MICRO_BATCHES, _ROWS = 20, 256, 2, 2
_LONGEST_ROPE = 2**20
_LARGE_MODEL, _LAYERS, _VOCABULARY = 5_000_000, 2, 1024
_MOST_UNSHARED_IDS = 8


def cases_for(given: Settings, flags: Settings, on_gpu: bool) -> tuple[list[Case], list[str]]:
    """The cases, and what was changed to make them. `given` includes the `flags`, and no flag is ever changed."""
    if unused := [name for name in flags if not _applies(name) and name not in _STARTING_POINTS]:
        raise InputError(f"--{unused[0]} does not apply: parity makes its own data, run folders and devices; drop it")
    kept = {name: value for name, value in _with_inherited(given, flags).items() if _applies(name)}
    kept |= {"run.device": "cuda" if on_gpu else "cpu", "parallel.dp": kept.get("parallel.dp") or 1}
    kept = _with_objective(kept, given)
    asked = assemble(kept)
    for backend in BACKENDS:
        load_plugins(asked.run.plugins, backend)
    if asked.lora.rank and (others := own_projections(asked.model)):  # as a start chooses them
        kept = {"lora.targets": (*PROJECTIONS, *others, *["plugins"] * bool(asked.run.plugins))} | kept
    check_length(asked.data.seq_len, asked.parallel)  # or a shorter length would hide what the trainers refuse
    changes = {name: value for name, value in _made_small(kept, flags, on_gpu).items() if name not in flags}
    settings = overlay(kept, changes)
    config = assemble(settings)
    check_config(config)
    teacher = teacher_in(config)
    _check_limits(config, teacher, on_gpu)
    precision, levels = config.precision.compute, _levels_for(config, teacher)
    if precision == "auto":
        precision = "bf16" if on_gpu else "fp32"
    cases = [Case("own_fp64", settings | _IN_FP64, levels)]
    if precision != "fp64":
        as_asked = settings | {"precision.compute": precision}
        cases.append(Case(f"own_{precision}", as_asked, levels, fp64_twin="own_fp64"))
    if config.data.seq_len < asked.data.seq_len or "rope" not in levels:
        cases.append(Case("own_rope_whole_length", settings | _IN_FP64 | _one_row(asked), ("rope",)))
    return cases, _told(kept, {name: value for name, value in changes.items() if "schedule." not in name})


def _levels_for(config: Config, teacher: Config | None) -> tuple[str, ...]:
    left_out = set()
    if config.parallel.tp > 1:  # a rank has neither whole heads nor whole blocks
        left_out |= {"ring", "block"}
    if config.model.n_experts:
        left_out |= {"block"}
    if config.parallel.pp > 1:  # these reach into one set of programs, and each stage has its own
        left_out |= {"rope", "linear", "ring", "block"}
    to_store = [one.model for one in (config if config.lora.rank else None, teacher) if one]
    if any(map(beyond_transformers, to_store)):  # a run reads its base and its teacher from folders
        left_out |= {"training", "handover"}
    return tuple(level for level in LEVELS if level not in left_out)


def _told(before: Settings, changes: Settings) -> list[str]:
    lines = []
    for name in (name for name in changes if name in before and before[name] != changes[name]):
        if isinstance(changes[name], Table):
            lines += [f"{name}'s {line}" for line in _told(before[name], changes[name])]
        else:
            lines.append(f"{name}: {show(before[name])} -> {show(changes[name])}")
    return lines


def _applies(name: str) -> bool:
    return (name.partition(".")[0] in _KEPT or name in _KEPT) and name not in _DROPPED_KEYS


def _with_inherited(given: Settings, flags: Settings) -> Settings:
    """A config that starts from a checkpoint may leave the model to it. Only the checkpoint's settings are read."""
    starts = [name for name in _STARTING_POINTS if given.get(name)]
    if not starts or ("model.d_model" in given and not set(starts) & set(flags)):
        return given
    return find_origin(Request(None, given, dry_run=True), None, "", None, manifest_only).settings


def _with_objective(kept: Settings, given: Settings) -> Settings:
    """What a start learns from the shards and from the teacher. The `preference` keys speak for absent shards."""
    if kept.get(TEACHER):
        kept = kept | described_teacher(kept, may_be_absent=True)
    means_pairs = kept.get("data.pairs") or any(name.startswith("preference.") for name in given)
    if not given.get("data.pairs", means_pairs or holds_pairs(given.get("data.train", ()))):
        return kept
    config = assemble(kept)
    is_apart = config.run.plugins or key_against_shared_prompts(config.model, config.data.seq_len)
    return {"data.share_prompts": not is_apart} | kept | {"data.pairs": True, "data.document_mask": True}


def _made_small(settings: Settings, flags: Settings, on_gpu: bool) -> Settings:
    config = assemble(settings)
    model, parallel, train = config.model, config.parallel, config.train
    unit = 2 * parallel.cp * parallel.tp
    fitting = max(unit, _TOKENS // unit * unit)
    length = flags.get("data.seq_len", min(config.data.seq_len, fitting))
    steps = flags.get("train.steps", min(train.steps, _STEPS))
    rows = flags.get("train.micro_batch_size", min(train.micro_batch_size, _ROWS))
    small: Settings = {
        "data.seq_len": length,
        "train.steps": max(2, steps),
        "train.micro_batch_size": rows,
        "train.global_batch_tokens": length * rows * (parallel.dp or 1) * _MICRO_BATCHES,
        "schedule.warmup_steps": min(config.schedule.warmup_steps, steps // 4),
        "speed.mlp_chunk_tokens": min(config.speed.mlp_chunk_tokens, max(1, length // parallel.cp // 2)),
    }
    if not {"schedule.decay_steps", "schedule.decay_fraction"} & set(flags):
        small["schedule.decay_steps"] = steps // 2
    if _size(model) > _LARGE_MODEL:
        small["model.n_layers"] = min(model.n_layers, max(_LAYERS, parallel.pp))
        small["model.vocab_size"] = min(model.vocab_size, _VOCABULARY)
    small |= _small_patterns(config, (small | flags).get("model.n_layers", model.n_layers), length)
    vocabulary = (small | flags).get("model.vocab_size", model.vocab_size)
    if teacher := teacher_in(config):
        small |= _small_teacher(config, teacher.model, vocabulary, length)
    small["data.eod_id"] = min(config.data.eod_id or 0, shared_ids(assemble(settings | small | flags)) - 1)
    if vocabulary < model.vocab_size:
        small["lora.tokens"] = tuple(token % vocabulary for token in config.lora.tokens)
    if config.speed.attention not in _SHARED_KERNELS[on_gpu]:
        small["speed.attention"] = "auto"  # the kernel level then tries every kernel, this one too
    if not on_gpu:
        small["parallel.symmetric_memory"] = False
    return small


def _small_patterns(config: Config, layers: int, length: int) -> Settings:
    """Fewer layers still have each value of a pattern, and a window that hid keys still hides some."""
    model, longest = config.model, config.data.seq_len
    windows = tuple(max(1, length // 3) if length <= window < longest else window for window in model.windows)
    patterns = {name: getattr(model, name) for name in ("rope_layers", "expert_layers", "delta_layers")}
    patterns["windows"] = windows
    if layers < model.n_layers:
        patterns = {name: tuple(dict.fromkeys(values[: model.n_layers])) for name, values in patterns.items()}
    return {f"model.{name}": values for name, values in patterns.items() if values}


def _small_teacher(config: Config, teacher: ModelConfig, vocabulary: int, length: int) -> Settings:
    """The larger of the two vocabularies stays the larger, and `distill.context` still cuts some documents."""
    distill, small = config.distill, Settings()
    if max(_size(config.model), _size(teacher)) > _LARGE_MODEL:
        more = min(max(teacher.vocab_size - config.model.vocab_size, -_MOST_UNSHARED_IDS), _MOST_UNSHARED_IDS)
        layers = min(teacher.n_layers, max(_LAYERS, config.parallel.pp))
        sizes = {"n_layers": layers, "vocab_size": max(2, vocabulary + more)}
        small["distill.model"] = Table((distill.model or {}) | sizes)
    if distill.context and length < config.data.seq_len:
        small["distill.context"] = max(1, distill.context * length // config.data.seq_len)
    return small


def _size(model: ModelConfig) -> int:
    return sum(entry.size for entry in parameters(model))


def _one_row(config: Config) -> Settings:
    length = min(config.data.seq_len, _LONGEST_ROPE)
    mesh = {"parallel.dp": 1, "parallel.cp": 1, "parallel.shard_size": None, "parallel.all_to_all_size": None}
    mesh |= {"parallel.tp": 1, "parallel.ep": 1, "parallel.pp": 1}
    return mesh | {"data.seq_len": length, "train.global_batch_tokens": length, "train.micro_batch_size": 1}


def free_bytes() -> int:
    return psutil.virtual_memory().available


def _check_limits(config: Config, teacher: Config | None, on_gpu: bool) -> None:
    if config.train.steps < 2:
        raise InputError(f"train.steps={config.train.steps} leaves no run to hand over; use --train.steps=2 or more")
    if config.data.seq_len < 8:
        raise InputError(f"data.seq_len={config.data.seq_len} is too short for parity's inputs; use 8 or more")
    model, ranks = config.model, Layout.of(config).world
    count, frozen = _size(model), _size(teacher.model) if teacher else _size(model) * config.data.pairs
    # In float64: the three parties' states and records, each rank's own copies, and the oracle's scores and logits.
    state = 8 * count * (24 + 4 * ranks) + 8 * frozen * (4 + 2 * ranks)  # a teacher or a reference has only weights
    oracle = 8 * config.data.seq_len * 4 * (model.n_layers * model.n_heads * config.data.seq_len + model.vocab_size)
    stream = 24 * config.train.steps * config.train.global_batch_tokens
    needed, free = state + oracle + stream + ranks * (10**9 if on_gpu else 10**8), free_bytes()
    if needed > free:
        raise InputError(
            f"{count:,} parameters at data.seq_len={config.data.seq_len} on {count_of(ranks, 'rank')} need about "
            f"{needed / 1e9:.0f} GB in float64, and {free / 1e9:.0f} GB are free; lower --model.n_layers, "
            "--model.d_model, --model.ffn_hidden, --data.seq_len or --parallel.dp"
            + (f", or give a smaller teacher than one of {frozen:,}" if teacher else "")
        )
