"""What a run is about to do."""

from collections.abc import Mapping, Sequence

from common.config.keys import show
from common.config.models import shared_ids, teacher_of
from common.config.schedule import Stretch, decay_steps, learning_rate, min_lr, planned_tokens, stretches_of
from common.config.schema import Config, ModelConfig, RopeConfig
from common.data.loader import windows_of_epochs
from common.data.validation import window_budget, windows_by_source
from common.mesh.cards import peak_tflops
from common.mesh.layout import USUAL, Layout, kv_heads_of_rank
from common.mesh.pipeline import bubble, stages_of
from common.model.buckets import flat_groups, state_bytes_per_element
from common.model.families import FAMILIES, beyond_transformers, family_of
from common.model.families.base import Wrapper
from common.model.flops import active_size, attention_flops_per_token, step_flops_per_token
from common.model.layers import layer_kinds, layers_by_part
from common.model.parameters import rule_for
from common.model.precision import SHORT_NAMES, Precision
from common.model.rope import magnitude, rotated_size, yarn_ramp
from common.model.table import parameters, trained
from common.planning.choice import short_names
from common.step.backend import Platform
from common.training.data_banner import describe_corpus
from common.training.start.origin import Origin
from common.training.start.run import Run
from common.wording import count_of

Rows = Mapping[str, Sequence[str]]

_ACTIVATIONS = {"swiglu": "SwiGLU", "geglu": "GeGLU", "clamped": "clamped SwiGLU"}
_SCALES = ("embedding_scale", "attention_scale", "residual_scale", "logit_divisor")
# These are named where they are not as in a Llama.
_OF_ATTENTION = ("qk_norm_across_heads", "sinks", "attention_gate", "rope_dim", "q_latent", "value_dim")
_OF_ROUTING = ("routing", "expert_groups", "groups_per_token", "routed_scale")
_VARIANTS = ("norms", *_OF_ATTENTION, *_SCALES, *_OF_ROUTING)


def banner(config: Config, layout: Layout, backend: str, device: str, extra: Rows, anchor: int | None = None) -> str:
    """The rows that follow from the config alone, and then `extra`."""
    precision = Precision.of(config.precision, device)
    rows: Rows = {
        "model": _model(config, precision),
        "plugins": config.run.plugins,
        "rope": [describe_rope(config.rope, config.model)],
        "objective": _objective(config),
        "mesh": [_mesh(config, layout)],
        "stages": _stages(config, layout),
        "batch": _batch(config, layout),
        "phases": [*map(_phase, stretches_of(config))] if config.train.phases else [],
        "precision": [_precision(precision)],
        "schedule": _schedule(config, anchor),
        "optimizer": [_optimizer(config)],
        "sharding": _sharding(config, layout, precision, backend),
        "checkpoints": [_checkpoints(config)],
        "watchdog": [_watchdog(config)],
        **extra,
    }
    lines = [f"{label if i == 0 else '':<12}{text}" for label, texts in rows.items() for i, text in enumerate(texts)]
    return "\n".join([f"Twinring, {backend} backend", *lines])


def banner_of_run(run: Run, backend: str, platform: Platform) -> str:
    config, origin, corpus, state = run.config, run.start.origin, run.start.corpus, run.start.state
    peak = config.run.peak_tflops or peak_tflops(platform.device_name)
    versions = ", ".join(f"{name} {version}" for name, version in platform.versions.items())
    val_windows = windows_by_source(corpus, config.data, window_budget(config))
    start = f"random weights, seed {config.run.seed}"
    if origin.stored:
        verb = {"init": "weights from", "branch": "a branch of", "resume": "resuming"}[origin.kind]
        start = f"{verb} {origin.source}, at step {state.step} with {state.tokens:,} tokens read"
    tokens, phases = planned_tokens(config), stretches_of(config)
    if config.train.epochs and not config.train.phases:  # the last step may be short
        tokens, phases = windows_of_epochs(corpus, config.data, config.train.epochs) * config.data.seq_len, []
    facts = {
        "data": describe_corpus(corpus, config.data.seq_len, tokens, val_windows, phases),
        "device": [
            f"{platform.device_name}, {f'peak {peak:g} TFLOP/s' if peak else 'peak unknown, so no MFU'}; "
            f"attention kernel {platform.kernel}; {versions}"
        ],
        "planner": _planner(origin),
        "start": [start],
        "changed": origin.overridden(config),
        "run folder": [str(run.path)],
    }
    return banner(config, run.layout, backend, platform.device, facts, state.rewarmup_anchor)


def _planner(origin: Origin) -> list[str]:
    if origin.planned:
        return origin.planned.account
    kept = short_names(origin.planned_keys)
    return [f"the run keeps its earlier choice of {kept}"] if kept else []


def _model(config: Config, precision: Precision) -> list[str]:
    model, table = config.model, parameters(config.model)
    total = sum(entry.size for entry in table)
    narrow = sum(entry.size for entry in table if precision.dtype(entry.group) == "bfloat16")
    return [
        f"width {model.d_model}, {count_of(model.n_layers, 'layer')}, "
        f"{model.n_heads} query and {count_of(model.n_kv_heads, 'KV head')} of "
        f"{model.head_dim}, {_ACTIVATIONS[model.activation]} {model.ffn_hidden}, vocabulary {model.vocab_size}, "
        f"{'tied' if model.tie_embeddings else 'untied'}, QK-norm {'on' if model.qk_norm else 'off'}",
        f"{total:,} parameters: {narrow:,} in bf16, {total - narrow:,} in {SHORT_NAMES[precision.wide]}",
        *_layers(model),
        *_tuning(config, total),
        _export(model),
    ]


def _layers(model: ModelConfig) -> list[str]:
    kinds = layer_kinds(model)
    described = ((part.describe(model), layers) for part, layers in layers_by_part(model).items())
    facts = [f"{text} in {count_of(layers, 'layer')}" for text, layers in described if text]
    if model.n_experts:
        facts.append(f"{sum(active_size(entry, model) for entry in parameters(model)):,} parameters are active")
    if without_rope := sum(not kind.rope for kind in kinds):
        facts.append(f"no RoPE in {count_of(without_rope, 'layer')}")
    changed = (name for name in _VARIANTS if getattr(model, name) != getattr(ModelConfig, name))
    facts += [f"{name}={show(getattr(model, name))}" for name in changed]
    if model.biases:
        facts.append(f"biases in {', '.join(model.biases)}")
    return ["; ".join(facts)] if facts else []


def _export(model: ModelConfig) -> str:
    if addition := beyond_transformers(model):
        return f"CANNOT BE EXPORTED: no family of transformers has {addition}"
    family = family_of(model)
    assert family is not None
    asked = FAMILIES.get(model.family or family.name, family)
    reason = "" if asked is family else f", since {asked.name} cannot express this {asked.lacks(model)}"
    carried = f", with {family.carried} unchanged" if isinstance(family, Wrapper) else ""
    return f"exports as {family.architecture}{carried}{reason}"


def _tuning(config: Config, total: int) -> list[str]:
    lora = config.lora
    learnt = sum(entry.size for entry in trained(config.model))
    adapters = f"LoRA of rank {lora.rank}, scale {lora.scale:g}, on {', '.join(lora.targets)}; " if lora.rank else ""
    adapters += f"the rows of tokens {', '.join(map(str, lora.tokens))} too; " if lora.rank and lora.tokens else ""
    if lora.rank and config.model.n_experts and "experts" not in lora.targets:
        adapters += "experts get no adapter, since lora.targets lacks them; "
    return [f"{adapters}{learnt:,} parameters train, and {total - learnt:,} are frozen"] if learnt < total else []


def describe_rope(rope: RopeConfig, model: ModelConfig) -> str:
    text = _one_rope(rope, rotated_size(model))
    if (theta := model.window_rope_theta) and any(kind.window for kind in layer_kinds(model)):
        text += f" in the full-attention layers; the windowed ones keep base {theta:.10g}, unstretched"
    return text


def _one_rope(rope: RopeConfig, head_dim: int) -> str:
    text = f"base {rope.theta:.10g}"
    if rope.scaling == "none":
        return text + (f" (rope.factor={rope.factor} has no effect without rope.scaling)" if rope.factor != 1 else "")
    text += f", {'YaRN' if rope.scaling == 'yarn' else rope.scaling} factor {rope.factor}"
    if rope.scaling != "linear":
        text += f" from {rope.original_context} tokens"
    if rope.scaling == "yarn":
        text += ", ramp {:.4g} to {:.4g}, magnitude {:.4f}".format(*yarn_ramp(rope, head_dim), magnitude(rope))
    return text


def _objective(config: Config) -> list[str]:
    preference, distill = config.preference, config.distill
    if config.data.pairs:
        prompt = "once" if config.data.share_prompts else "before each answer"
        return [f"{preference.kind.upper()} with beta {preference.beta:g}; a pair's prompt stands {prompt}"]
    if not (teacher := teacher_of(config)):
        return []
    model, size = teacher.model, sum(entry.size for entry in parameters(teacher.model))
    return [
        f"distillation with weight {distill.weight:g} and temperature {distill.temperature:g}, over "
        f"{count_of(shared_ids(config), 'id', ',')}"
        + (f" and a document's first {count_of(distill.context, 'token', ',')}" if distill.context else ""),
        f"teacher {distill.teacher}: width {model.d_model}, {count_of(model.n_layers, 'layer')}, "
        f"{size:,} frozen parameters; RoPE {describe_rope(teacher.rope, model)}",
    ]


def _mesh(config: Config, layout: Layout) -> str:
    text = f"{count_of(layout.world, 'rank')}, {layout}"
    if layout.cp > 1:
        text += f", {config.parallel.cp_mode} attention"
    if config.parallel.cp_mode == "hybrid":
        text += f" (all-to-all over {layout.all_to_all_size}, ring of {layout.ring_size})"
    if layout.ring_size > 1:
        balance = "per-document" if layout.moves_with_documents else "head-tail" if layout.headtail else "no"
        text += f", {balance} balance, transfers overlapped forward and backward"
    if layout.by_documents and layout.dp > 1:
        text += ", sequences dealt by cost"
    repeats = layout.kv_repeats(kv_heads_of_rank(config.model.n_kv_heads, layout.tp))
    return text + (f", each KV head sent {repeats} times" if repeats > 1 else "")


def _stages(config: Config, layout: Layout) -> list[str]:
    if layout.pp == 1:
        return []
    spans = ((stage.layers[0], stage.layers[-1]) for stage in stages_of(config))
    layers = " | ".join(f"{first} to {last}" if first < last else str(first) for first, last in spans)
    idle = bubble(layout.pp, layout.micro_batches(config.train))
    return [f"layers {layers}; stages of equal cost would each be idle for {idle:.0%} of a step"]


def _batch(config: Config, layout: Layout) -> list[str]:
    train, length = config.train, config.data.seq_len
    count = count_of(layout.micro_batches(config.train), "micro-batch")
    flops = step_flops_per_token(config, length)
    return [
        f"{train.global_batch_tokens:,} tokens a step: {count} of {train.micro_batch_size} x {length} "
        f"for each dp rank; {planned_tokens(config):,} tokens in all",
        f"{flops / 1e9:.4g} GFLOP a token, {attention_flops_per_token(config.model, length) / flops:.0%} in attention"
        + ("; less under the document mask" if config.data.document_mask else ""),
    ]


def _phase(phase: Stretch) -> str:
    text = f"steps {phase.first} to {phase.stop - 1}: {phase.batch_tokens:,} tokens a step, {phase.tokens:,} in all"
    by_source = [f"{phase.tokens * weight / sum(phase.weights):,.0f}" for weight in phase.weights]
    return f"{text}; by source {' + '.join(by_source)}" if by_source else text


def _optimizer(config: Config) -> str:
    by_muon = [entry for entry in trained(config.model) if rule_for(entry, config.optim) == "muon"]
    text = f"Muon for {sum(entry.size for entry in by_muon):,} parameters, AdamW for the rest" if by_muon else "AdamW"
    text += f"; balance loss of weight {config.loss.balance_weight:g}" if config.model.n_experts else ""
    return text + (f"; z-loss of weight {config.loss.z_weight:g}" if config.loss.z_weight else "")


def _precision(precision: Precision) -> str:
    wide, reduce = SHORT_NAMES[precision.wide], SHORT_NAMES[precision.reduce]
    text = f"{wide} throughout"
    if precision.bf16_groups:
        text = f"bf16 {', '.join(precision.bf16_groups)}; {wide} norms, residual stream, logits and master weights"
    if precision.fp8_groups:
        text = f"FP8 products in {', '.join(precision.fp8_groups)} (e4m3, gradients e5m2); otherwise {text}"
    return f"{text}; gradients reduced in {reduce}"


def _schedule(config: Config, anchor: int | None) -> list[str]:
    schedule, steps = config.schedule, config.train.steps
    decay = decay_steps(schedule, steps)
    rest = steps - schedule.warmup_steps - decay
    phases = f"{rest} stable, {decay} decay" if schedule.kind == "wsd" else f"{rest} {schedule.kind}"
    floor = "" if schedule.kind == "constant" else f" down to {min_lr(schedule):g}"
    name = "WSD" if schedule.kind == "wsd" else schedule.kind
    lines = [
        f"{name} over {count_of(steps, 'step')}: {schedule.warmup_steps} warm-up, {phases}; "
        f"lr {schedule.max_lr:g}{floor}"
    ]
    if schedule.rewarmup_steps:
        start = (
            "the resume" if anchor is None else f"step {anchor} (lr {learning_rate(schedule, steps, anchor, anchor):g})"
        )
        lines.append(
            f"re-warm-up from {start}: {count_of(schedule.rewarmup_steps, 'step')} "
            f"up to {schedule.rewarmup_peak:g} x max_lr, then cosine to {min_lr(schedule):g}"
        )
    return lines


def _sharding(config: Config, layout: Layout, precision: Precision, backend: str) -> list[str]:
    parallel, ranks = config.parallel, layout.shard_size
    name = {"zero1": "ZeRO-1", "fsdp": "FSDP", "none": "none"}[parallel.sharding]
    lines = [name if parallel.sharding == "none" else f"{name} over {count_of(ranks, 'rank')}"]
    lines[0] += f"; recompute {config.speed.recompute}" + (", symmetric memory" if parallel.symmetric_memory else "")
    lines[0] += ", activations offloaded to the host" if config.speed.offload else ""
    lines[0] += ", master weights and moments on the host" if config.speed.offload_optimizer else ""
    if layout.ep > 1:
        lines.append(f"each rank has {config.model.n_experts // layout.ep} of a layer's experts, which FSDP never cuts")
    if parallel.sharding == "fsdp":
        return lines
    of_stage = filter(stages_of(config)[0].holds, trained(config.model))
    table = [entry for entry in layout.slices_at(0, of_stage) if layout.holders(entry) == USUAL]
    for group in flat_groups(table, precision, parallel.bucket_mb, ranks):
        # JAX stores master weights only, so there even the fp32 group has them beside its gathered copy.
        width = state_bytes_per_element(group.dtype if backend == "torch" else "bfloat16", precision)
        buckets = count_of(len(group.buckets), "bucket")
        buckets += f" of {parallel.bucket_mb:g} MiB ({len(group.buckets[0]) // ranks:,} a rank); "
        lines.append(
            f"{SHORT_NAMES[group.dtype]} group{' of the first stage' if layout.pp > 1 else ''}: "
            f"shard {group.shard_size:,}; {buckets if backend == 'torch' else ''}"
            f"state {group.shard_size * width / 2**20:.6g} MiB a rank against {group.size * width / 2**20:.6g}"
        )
    return lines


def _checkpoints(config: Config) -> str:
    saving = config.checkpoint
    if not saving.every:
        return "none"
    text = f"every {count_of(saving.every, 'step')}, keep {saving.keep or 'all'}"
    text += f" and multiples of {saving.keep_every}" if saving.keep_every else ""
    return text + (" and the best" if saving.best else "") + "; the newest is resumed unasked"


def _watchdog(config: Config) -> str:
    watchdog = config.watchdog
    return (
        f"no progress for {watchdog.timeout_s:g} s, polled every {watchdog.poll_s:g} s" if watchdog.timeout_s else "off"
    )
