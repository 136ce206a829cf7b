"""Rules that span several keys. Each refusal names values that work."""

import math
from dataclasses import replace

from common.config.models import teacher_of
from common.config.schedule import decay_steps, min_lr
from common.config.schema import Config, DataConfig, ModelConfig, ParallelConfig, RopeConfig, ScheduleConfig
from common.errors import InputError
from common.wording import count_of

MAX_RANKS = 4096
MAX_PARAMETERS = 2 * 10**12  # past this, even counting the memory would take minutes


def check_config(config: Config) -> None:
    check_model(config.model, config.rope)
    check_mesh(config.parallel, config.model)
    check_length(config.data.seq_len, config.parallel)
    _check_phases(config)
    _check_batch(config)
    if config.train.epochs is None:  # or else the data decides the steps
        check_schedule(config.schedule, config.train.steps)
    if config.lora.rank and not config.lora.targets:
        raise InputError("lora.targets is empty, so nothing would train; give some of q, k, v, o, gate, up, down")
    if config.lora.rank and config.lora.targets == ("experts",) and not config.model.n_experts:
        raise InputError("lora.targets=experts, but this model has none; give some of q, k, v, o, gate, up, down")
    if config.lora.rank and config.lora.dropout and "experts" in config.lora.targets:
        raise InputError("adapters on experts take no dropout, as in PEFT; use lora.dropout=0, or drop that target")
    if config.speed.offload and config.parallel.pp > 1:
        raise InputError("speed.offload serves one micro-batch at a time, so not parallel.pp; use speed.recompute=full")
    if config.data.eod_id is not None and config.data.eod_id >= config.model.vocab_size:
        raise InputError(f"data.eod_id={config.data.eod_id} must be below model.vocab_size={config.model.vocab_size}")
    check_sources(config.data)
    _check_pairs(config)
    _check_teacher(config)
    if config.checkpoint.reset_optimizer and not config.checkpoint.resume_from:
        raise InputError(
            "checkpoint.reset_optimizer applies to a branch; give checkpoint.resume_from and a new run.dir"
        )
    if config.precision.compute == "fp64" and config.precision.reduce == "bf16":
        raise InputError("precision.reduce=bf16 would undo precision.compute=fp64; use precision.reduce=fp32")
    if config.precision.compute == "fp64" and config.precision.fp8_layers:
        raise InputError("precision.fp8_layers would undo precision.compute=fp64; use precision.fp8_layers=none")


def check_model(model: ModelConfig, rope: RopeConfig) -> None:
    _require_divisor("model.n_kv_heads", model.n_kv_heads, f"model.n_heads={model.n_heads}", model.n_heads)
    if _rough_size(model) > MAX_PARAMETERS:
        raise InputError(
            f"the model's parameters are past the limit of {MAX_PARAMETERS:.0e}; lower "
            f"model.d_model={model.d_model}, model.ffn_hidden={model.ffn_hidden} or another of its sizes"
        )
    if model.experts_per_token > model.n_experts > 0:
        raise InputError(
            f"model.experts_per_token={model.experts_per_token} exceeds model.n_experts={model.n_experts}; lower it"
        )
    if model.n_experts and model.expert_layers and not any(model.expert_layers[: model.n_layers]):
        raise InputError("model.expert_layers gives no layer experts; change it, or use model.n_experts=0")
    if model.qk_norm_across_heads and not model.qk_norm:
        raise InputError("model.qk_norm_across_heads does nothing alone; add --model.qk_norm=true")
    if model.shared_expert_hidden and not model.n_experts:
        raise InputError("model.shared_expert_hidden stands beside other experts; give model.n_experts too")
    if model.shared_expert_gate and not model.shared_expert_hidden:
        raise InputError("model.shared_expert_gate does nothing alone; give model.shared_expert_hidden too")
    _check_latent_attention(model)
    _check_routing(model)
    key_heads = model.delta_key_heads or model.n_heads
    _require_multiple("model.delta_value_heads", model.delta_value_heads, key_heads, "model.delta_key_heads")
    _require_multiple("model.head_dim", model.head_dim, 2, "RoPE's pair size")
    _require_multiple("model.rope_dim", model.rope_dim, 2, "RoPE's pair size")
    if model.rope_dim > model.head_dim:
        raise InputError(f"model.rope_dim={model.rope_dim} exceeds model.head_dim={model.head_dim}; lower it")
    if rope.scaling in ("yarn", "llama3") and rope.original_context is None:
        raise InputError(f"rope.scaling={rope.scaling} needs rope.original_context, the length before the stretch")
    if rope.scaling == "yarn" and rope.beta_fast <= rope.beta_slow:
        raise InputError(f"rope.beta_fast={rope.beta_fast} must exceed rope.beta_slow={rope.beta_slow}; try 32 and 1")
    if rope.scaling == "llama3" and rope.high_freq_factor <= rope.low_freq_factor:
        raise InputError(
            f"rope.high_freq_factor={rope.high_freq_factor} must exceed "
            f"rope.low_freq_factor={rope.low_freq_factor}; try 4 and 1"
        )


def _check_latent_attention(model: ModelConfig) -> None:
    if not model.kv_latent:
        if name := next((name for name in ("q_latent", "value_dim") if getattr(model, name)), None):
            raise InputError(f"model.{name} is of latent attention; give model.kv_latent too")
        return
    if model.n_kv_heads != model.n_heads:
        raise InputError(f"latent attention gives each head its own keys; use model.n_kv_heads={model.n_heads}")
    if model.value_dim > model.head_dim or not 0 < model.rope_dim < model.head_dim:
        raise InputError(
            f"latent attention needs a model.rope_dim below model.head_dim={model.head_dim}, and a model.value_dim "
            "of at most that; DeepSeek has a third and two thirds of it"
        )
    plain = {
        "qk_norm": model.qk_norm,
        "attention_gate": model.attention_gate,
        "biases": {"qkv", "wo"} & {*model.biases},
    }
    plain |= {"window_rope_theta": model.window_rope_theta, "rope_layers": not all(model.rope_layers)}
    if name := next(filter(plain.get, plain), None):
        raise InputError(f"latent attention has no model.{name}; drop that key")


def _check_routing(model: ModelConfig) -> None:
    if model.expert_groups == model.groups_per_token == 1:
        return
    size = model.n_experts // model.expert_groups
    if model.routing != "sigmoid" or size < 2 or model.n_experts % model.expert_groups:
        raise InputError(
            f"model.expert_groups={model.expert_groups} needs model.routing=sigmoid, and must cut "
            f"model.n_experts={model.n_experts} into equal groups of two or more"
        )
    if not model.experts_per_token <= model.groups_per_token * size <= model.n_experts:
        raise InputError(
            f"model.groups_per_token={model.groups_per_token} must be from "
            f"{-(-model.experts_per_token // size)} to {model.expert_groups}, to hold model.experts_per_token"
        )


def check_mesh(parallel: ParallelConfig, model: ModelConfig) -> None:
    if parallel.ranks > MAX_RANKS:
        raise InputError(f"{mesh_keys(parallel)} = {parallel.ranks} ranks is past the limit of {MAX_RANKS}; lower one")
    _require_divisor("parallel.tp", parallel.tp, f"model.n_heads={model.n_heads}", model.n_heads)
    if model.is_recurrent:
        of_both = math.gcd(model.n_heads, model.delta_key_heads)
        _require_divisor("parallel.tp", parallel.tp, f"model.delta_key_heads={model.delta_key_heads}", of_both)
    if parallel.pp > model.n_layers:
        raise InputError(f"parallel.pp={parallel.pp} exceeds model.n_layers={model.n_layers}; give each stage a layer")
    if parallel.dp and parallel.shard_size:
        ranks = parallel.dp * parallel.cp
        _require_divisor("parallel.shard_size", parallel.shard_size, f"the {count_of(ranks, 'rank')}", ranks)
    _check_expert_ranks(parallel, model)
    heads = model.n_heads // parallel.tp
    of_heads = f"model.n_heads={model.n_heads}" + (f" / parallel.tp={parallel.tp}" if parallel.tp > 1 else "")
    if parallel.cp_mode == "ulysses" and heads % parallel.cp:
        raise InputError(
            f"parallel.cp_mode=ulysses needs parallel.cp={parallel.cp} to divide {of_heads}; "
            f"try parallel.cp={_listed(divisors(heads))}, or parallel.cp_mode=hybrid"
        )
    if parallel.cp_mode == "hybrid" and parallel.all_to_all_size:
        both = f"parallel.cp={parallel.cp} and {of_heads}"
        _require_divisor("parallel.all_to_all_size", parallel.all_to_all_size, both, math.gcd(parallel.cp, heads))
    if parallel.symmetric_memory and parallel.sharding == "fsdp":
        raise InputError("parallel.symmetric_memory applies to parallel.sharding=zero1; switch it off for fsdp")


def mesh_keys(parallel: ParallelConfig) -> str:
    others = (f" x parallel.{axis}" for axis in ("tp", "pp") if getattr(parallel, axis) > 1)
    return "parallel.dp x parallel.cp" + "".join(others)


def _check_expert_ranks(parallel: ParallelConfig, model: ModelConfig) -> None:
    ep = parallel.ep
    if ep > 1 and not model.n_experts:
        raise InputError(f"parallel.ep={ep} spreads experts, and this model has none; use parallel.ep=1")
    ranks = (parallel.dp or ep) * parallel.cp
    both = f"model.n_experts={model.n_experts} and parallel.dp x parallel.cp = {ranks}"
    _require_divisor("parallel.ep", ep, both, math.gcd(model.n_experts, ranks))
    if parallel.shard_size and parallel.shard_size % ep and ep % parallel.shard_size:
        raise InputError(
            f"of parallel.ep={ep} and parallel.shard_size={parallel.shard_size}, one must divide the other"
        )


def check_length(seq_len: int, parallel: ParallelConfig) -> None:
    unit, name = parallel.cp, "parallel.cp"
    if parallel.tp > 1:
        unit, name = unit * parallel.tp, f"{name} x parallel.tp"
    has_two_chunks = parallel.cp > 1 and parallel.load_balance != "none" and parallel.cp_mode != "ulysses"
    if has_two_chunks and parallel.tp % 2:
        unit, name = 2 * unit, f"2 x {name}"
    _require_multiple("data.seq_len", seq_len, unit, name)


def _rough_size(model: ModelConfig) -> int:
    mlp = max(model.ffn_hidden, model.n_experts * model.expert_width)
    in_block = 2 * (model.n_heads + model.n_kv_heads) * model.head_dim + 3 * mlp
    delta_heads = max(model.delta_value_heads, model.delta_key_heads, model.n_heads) * model.is_recurrent
    in_block += 3 * model.shared_expert_hidden + 5 * delta_heads * max(model.delta_key_dim, model.delta_value_dim)
    return model.d_model * (model.n_layers * in_block + 2 * model.vocab_size)


def _check_phases(config: Config) -> None:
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
                f"train.phases has {count_of(len(phase['weights']), 'weight')} at step {last}, "
                f"and data.weights has {sources}; give both one weight for each entry of data.train"
            )
        if not any(phase["weights"]):
            raise InputError(f"the weights of train.phases at step {last} are all 0; raise one")


def _check_batch(config: Config) -> None:
    unit = config.data.seq_len * config.train.micro_batch_size * (config.parallel.dp or 1)
    factors = "data.seq_len x train.micro_batch_size x parallel.dp"
    _require_multiple("train.global_batch_tokens", config.train.global_batch_tokens, unit, factors)
    for phase in config.train.phases:
        name = f"train.phases, at step {phase['step']}: global_batch_tokens"
        _require_multiple(name, phase.get("global_batch_tokens", 0), unit, factors)


def check_schedule(schedule: ScheduleConfig, steps: int) -> None:
    if min_lr(schedule) > schedule.max_lr and schedule.kind != "constant":
        raise InputError(
            f"schedule.min_lr={schedule.min_lr} exceeds schedule.max_lr={schedule.max_lr}; "
            "lower it, or give schedule.min_lr_ratio"
        )
    decay = decay_steps(schedule, steps)
    if schedule.warmup_steps + decay > steps:
        phases = f"schedule.warmup_steps={schedule.warmup_steps}"
        remedy = f"--schedule.warmup_steps={steps // 10}"
        if decay:
            phases += f" and schedule.decay_steps={decay}"
            remedy += f" --schedule.decay_steps={steps // 5}"
        raise InputError(f"train.steps={steps} is too few for {phases}; try {remedy}")


def key_against_shared_prompts(model: ModelConfig, seq_len: int) -> str | None:
    """Under these, the rejected answer would have to follow its prompt directly."""
    if model.is_recurrent:
        return "model.delta_layers"
    return "model.windows" if any(0 < window < seq_len for window in model.windows[: model.n_layers]) else None


def _check_pairs(config: Config) -> None:
    data = config.data
    if data.pairs and config.distill.teacher:
        raise InputError("distill.teacher needs text or conversations, and the data holds pairs; drop that key")
    if data.pairs and data.share_prompts and (key := key_against_shared_prompts(config.model, data.seq_len)):
        raise InputError(f"under {key} two answers cannot share their prompt; give --data.share_prompts=false")


def _check_teacher(config: Config) -> None:
    """It runs on the student's mesh."""
    if not (teacher := teacher_of(config)):
        return
    parallel = config.parallel if teacher.model.n_experts else replace(config.parallel, ep=1)
    try:
        check_model(teacher.model, teacher.rope)
        check_mesh(parallel, teacher.model)
        both_recur = teacher.model.is_recurrent and config.model.is_recurrent
        if both_recur and teacher.model.delta_conv != config.model.delta_conv:
            raise InputError(f"model.delta_conv must be the student's, {config.model.delta_conv}; take another teacher")
    except InputError as error:
        raise InputError(f"for distill.teacher, {error}") from None


def check_sources(data: DataConfig) -> None:
    if data.weights and data.train and len(data.weights) != len(data.train):
        raise InputError(
            f"data.weights has {count_of(len(data.weights), 'entry')} and data.train has {len(data.train)}; "
            "give one weight for each source, or --data.weights=none"
        )
    if data.weights and not any(data.weights):
        raise InputError("data.weights are all 0; raise one")
    if data.val and data.val_fraction:
        raise InputError("data.val and data.val_fraction are both set; give --data.val=none or --data.val_fraction=0")


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, min(number, MAX_RANKS) + 1) if number % candidate == 0]


def _listed(numbers: list[int]) -> str:
    return " or ".join(map(str, numbers))


def _require_divisor(name: str, value: int, whole_name: str, whole: int) -> None:
    if whole % value:
        raise InputError(f"{name}={value} must divide {whole_name}; try {_listed(divisors(whole))}")


def _require_multiple(name: str, value: int, unit: int, unit_name: str) -> None:
    if value % unit:
        below = value - value % unit
        nearest = [option for option in (below, below + unit) if option]
        raise InputError(f"{name}={value} must be a multiple of {unit_name} = {unit}; try {_listed(nearest)}")
