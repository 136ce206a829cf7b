"""The built-in cases. A JAX program takes seconds to compile, so each case combines several options."""

from typing import get_args

from common.config.keys import Settings
from common.config.schema import Target
from common.step.backend import BACKENDS
from parity_tests.case import Case, between

# No two sizes are equal, and few are multiples of a mesh's size, so that a swap or a ragged shard shows.
SMALL: Settings = {
    "run.device": "cpu",
    "model.d_model": 22,
    "model.n_layers": 2,
    "model.n_heads": 6,
    "model.n_kv_heads": 2,
    "model.head_dim": 8,
    "model.ffn_hidden": 35,
    "model.vocab_size": 67,
    "model.qk_norm": True,
    "rope.theta": 1000,
    "data.seq_len": 48,
    "data.eod_id": 3,
    "train.steps": 200,
    "train.micro_batch_size": 2,
    "optim.grad_clip": 100,
    "schedule.max_lr": 2e-3,
    "schedule.warmup_steps": 20,
    "schedule.decay_fraction": 0.6,
    "parallel.bucket_mb": 0.02,  # five or six buckets in fp64, three in fp32
    "speed.loss_chunk_tokens": 20,
}

DOCUMENTS = {"data.document_mask": True, "parallel.load_balance": "headtail"}
LLAMA = {"model.qk_norm": False}
ONE_KV_HEAD = {"model.n_kv_heads": 1}
TIED = {"model.tie_embeddings": True}
BY_DOCUMENTS = DOCUMENTS | {"parallel.load_balance": "documents"}
UNBALANCED = {"parallel.load_balance": "none"}
FSDP, UNSHARDED = {"parallel.sharding": "fsdp"}, {"parallel.sharding": "none"}
IN_PAIRS = {"parallel.shard_size": 2}
SELECTIVE, FULL = {"speed.recompute": "selective"}, {"speed.recompute": "full"}
MLP_CHUNKS = {"speed.mlp_chunk_tokens": 5}
PIECES = {"parallel.pieces": 2}
UNROLLED = {"speed.unroll": True}
FP8 = {"precision.fp8_layers": ("qkv", "wo", "mlp", "head")}
ALLGATHER, ULYSSES = {"parallel.cp_mode": "allgather"}, {"parallel.cp_mode": "ulysses"}
HYBRID = {"parallel.cp_mode": "hybrid", "parallel.all_to_all_size": 2}
# The tokens are out of order, one is given twice, and each rank of tp=2 has some.
LORA = {"lora.rank": 3, "lora.alpha": 5, "lora.dropout": 0.3, "lora.tokens": (66, 3, 0, 34, 3, 33)}
OFFLOADS = {"speed.offload": True, "speed.offload_optimizer": True}
MUON = {"optim.kind": "muon"}
FOUR_ROWS = {"train.micro_batch_size": 4}
EXPERTS = {"model.n_experts": 4, "model.expert_hidden": 13, "loss.balance_weight": 0.1}
ALL_CHOSEN = {"model.experts_per_token": 4}  # or a rounding could tip a choice
BITING_CLIP = {"optim.grad_clip": 0.25}
YARN = {"rope.scaling": "yarn", "rope.factor": 2, "rope.original_context": 16384, "rope.theta": 500_000}
SINKS = {"model.sinks": True}
BIASES = {"model.biases": ("qkv", "wo", "mlp")}
TWO_ROPES = YARN | {"model.window_rope_theta": 300}
GEMMA = TWO_ROPES | {"model.norms": "both", "model.activation": "geglu"}
OLMO = {"model.norms": "post", "model.qk_norm_across_heads": True}
GRANITE = {
    "model.embedding_scale": 3.3,
    "model.attention_scale": 0.27,
    "model.residual_scale": 0.6,
    "model.logit_divisor": 1.7,
}
CLAMPED = {"model.activation": "clamped", "model.clamp_limit": 1.5}
GPT_OSS = SINKS | CLAMPED | {"model.biases": ("qkv", "wo", "mlp", "experts")}
QWEN3_5 = {
    "model.delta_layers": (True, False),
    "model.delta_key_heads": 4,
    "model.delta_value_heads": 8,
    "model.delta_key_dim": 5,
    "model.delta_value_dim": 3,
    "model.attention_gate": True,
    "model.rope_dim": 6,
}
BY_HEAD = {"model.delta_packing": "by_head"}
SHARED_EXPERT = {"model.shared_expert_hidden": 17, "model.shared_expert_gate": True}
LATENT = LLAMA | {"model.n_kv_heads": 6, "model.kv_latent": 9, "model.rope_dim": 6, "model.value_dim": 5}
GROUPED = EXPERTS | {
    "model.routing": "sigmoid",
    "model.n_experts": 12,
    "model.expert_groups": 4,
    "model.groups_per_token": 2,
    "model.experts_per_token": 3,
    "model.routed_scale": 2.5,
}
DEEPSEEK = LATENT | GROUPED | YARN | {"model.q_latent": 11, "rope.mscale": 1.5, "rope.mscale_all_dim": 0.7}
EVERY_PROJECTION = {"lora.targets": tuple(name for name in get_args(Target) if name != "experts")}
ON_EXPERTS_TOO = LORA | {"lora.targets": get_args(Target), "lora.dropout": 0}
TWO_STAGES = {"parallel.pp": 2}

STEP = between("ring", "update")
BACKWARD = ("gradients", "update")
WHOLE_RUN = ("training", "handover")
_REFERENCE_HEADS = {"model.n_heads": 12, "model.n_kv_heads": 4, "model.head_dim": 128, **YARN}
_KERNELS = {"cudnn": BACKENDS, **dict.fromkeys(("aten_flash", "flash2", "flash3", "flash4"), ("torch",))}
_MODEL_STEP = between("block", "update")


def settings(precision: str, *options: Settings, dp: int = 1, cp: int = 1, micro_batches: int = 1) -> Settings:
    merged: Settings = SMALL | {"precision.compute": precision, "parallel.dp": dp, "parallel.cp": cp}
    for option in options:
        merged |= option
    rows = dp * micro_batches * merged["train.micro_batch_size"]
    return merged | {"train.global_batch_tokens": rows * merged["data.seq_len"]}


def _rope_cases() -> list[Case]:
    million = {"data.seq_len": 2**20, "model.head_dim": 16, "rope.theta": 500_000}
    stretched = million | {"rope.factor": 8, "rope.original_context": 2**17}
    reference = YARN | {"data.seq_len": 32768, "model.head_dim": 128}
    yarn_options = {"rope.mscale": 1.5, "rope.mscale_all_dim": 0.7, "rope.truncate": False}
    return [
        Case("rope_1m", settings("fp32", million, cp=2), ("rope",)),
        Case("rope_1m_yarn", settings("fp64", stretched, {"rope.scaling": "yarn"}), ("rope",)),
        Case("rope_yarn_options", settings("fp64", reference, yarn_options), ("rope",)),
        Case("rope_1m_llama3", settings("fp64", stretched, {"rope.scaling": "llama3"}), ("rope",)),
        Case("rope_1m_linear", settings("fp64", stretched, {"rope.scaling": "linear"}), ("rope",)),
        Case("rope_32k_bf16", settings("bf16", reference, cp=2), ("rope",)),
    ]


def _attention_cases() -> list[Case]:
    # Longer than any kernel's tile, and a multiple of none.
    long = {"data.seq_len": 1100, "train.micro_batch_size": 1, "model.n_heads": 4}
    packed = long | DOCUMENTS | {"data.seq_len": 600}
    wide = {"data.seq_len": 128, "model.head_dim": 16}
    balanced = settings("fp64", packed, BY_DOCUMENTS, FOUR_ROWS, {"data.seq_len": 1104}, cp=4)
    return [
        Case("kernels_fp64", settings("fp64", packed), between("norm", "kernel")),
        Case("kernels_fp32", settings("fp32", long, SINKS), between("norm", "ring"), loopback=2),
        Case("kernels_bf16", settings("bf16", packed), between("norm", "kernel")),
        Case("ring8_documents", settings("fp64", DOCUMENTS, FOUR_ROWS, cp=8), ("ring",)),
        Case("ring4_balanced_documents", balanced, ("ring",)),
        Case("fp8_in_fp32", settings("fp32", {"precision.fp8_layers": ("qkv", "mlp")}), ("linear",)),
        Case("ring4_huge_scores", settings("fp64", cp=4), ("ring",), huge_scores=True),
        Case("ring2_bf16", settings("bf16", wide, cp=2), ("ring",)),
        Case("ring8_bf16", settings("bf16", wide, cp=8), ("ring",), smaller_ring="ring2_bf16"),
        Case("allgather4_unbalanced", settings("fp32", ALLGATHER, UNBALANCED, cp=4), ("ring",)),
        Case("hybrid6_unbalanced", settings("fp64", HYBRID, UNBALANCED, SINKS, cp=6), ("ring",)),
    ]


def _step_cases() -> list[Case]:
    ring3 = settings("fp64", DOCUMENTS, ONE_KV_HEAD, SELECTIVE, cp=3, micro_batches=4)
    ring4 = settings("fp64", DOCUMENTS, UNBALANCED, UNSHARDED, FULL, TIED, cp=4)
    allgather = settings("fp64", ALLGATHER, DOCUMENTS, SINKS, MLP_CHUNKS, IN_PAIRS, dp=2, cp=2, micro_batches=2)
    ulysses = settings("fp64", ULYSSES, PIECES, DOCUMENTS, SINKS, FSDP, FULL, TIED, cp=3)
    hybrid = settings("fp64", HYBRID, PIECES, ONE_KV_HEAD, DOCUMENTS, FSDP, IN_PAIRS, SELECTIVE, cp=4, micro_batches=2)
    balanced = settings("fp64", BY_DOCUMENTS, UNROLLED, cp=3, micro_batches=2)
    balanced_hybrid = settings("fp64", QWEN3_5, BY_DOCUMENTS, HYBRID, FSDP, UNROLLED, SELECTIVE, cp=4, micro_batches=2)
    fp8 = settings("bf16", FP8, FSDP, SELECTIVE, cp=2, micro_batches=2)
    many_sums = settings("bf16", {"speed.loss_chunk_tokens": None}, micro_batches=64)
    mixed = {"precision.bf16_layers": ("qkv", "mlp"), "precision.reduce": "bf16"}
    return [
        Case("ring3", ring3, ("ring", "start", *BACKWARD)),
        Case("ring4_unsharded", ring4, ("ring", "gradients")),
        Case("allgather_dp2_cp2", allgather, ("ring", *BACKWARD)),
        Case("ulysses3_fsdp", ulysses, ("ring", "start", *BACKWARD)),
        Case("hybrid4_fsdp", hybrid, ("ring", "start", "block", *BACKWARD)),
        Case("balanced_documents_ring3", balanced, ("rope", "ring", "block", "loss", *BACKWARD)),
        Case("balanced_documents_hybrid", balanced_hybrid, ("rope", "block", "gradients")),
        Case("balanced_documents_allgather", settings("fp32", BY_DOCUMENTS, ALLGATHER, cp=2), ("ring", "gradients")),
        Case("fp8_fsdp", fp8, ("linear", *_MODEL_STEP)),
        Case("fp32_dp2_cp2", settings("fp32", DOCUMENTS, dp=2, cp=2), STEP),
        Case("one_device", settings("fp64", {"optim.grad_clip": 0}), ("ring", *BACKWARD), sharpness=2),
        Case("dp2_clip", settings("fp64", BITING_CLIP, dp=2), ("update",)),
        Case("dp2_zero_gradients", settings("fp64", BITING_CLIP, dp=2), ("update",), zero_gradients=True),
        Case("bf16_64_micro_batches", many_sums, ("gradients",), sharpness=0.25),
        Case("bf16_mixed_fsdp", settings("bf16", QWEN3_5, mixed, FSDP, MLP_CHUNKS, cp=2, micro_batches=2), BACKWARD),
    ]


def _tuning_cases() -> list[Case]:
    some = LORA | {"lora.targets": ("q", "v", "up")}
    by_name = {"train.freeze": ("embed", "layers.0.qkv", "*_norm")}
    lora_ring = settings("fp64", LORA, BY_DOCUMENTS, {"speed.loss_chunk_tokens": 5}, dp=2, cp=2, micro_batches=2)
    lora_fsdp = settings("bf16", some, FSDP, SELECTIVE, ULYSSES, cp=2, micro_batches=2)
    frozen = settings("fp64", by_name, FSDP, FULL, ALLGATHER, {"speed.loss_chunk_tokens": 5}, cp=2)
    short = {"train.steps": 6, "schedule.warmup_steps": 2}
    run = settings("fp64", some, FSDP, TIED, TWO_STAGES, short, cp=2, micro_batches=2)
    return [
        Case("lora_few_targets_dp2_cp2", lora_ring, between("start", "update"), few_targets=True),
        Case("lora_bf16_fsdp", lora_fsdp, ("gradients",), few_targets=True),
        Case("frozen_by_name_fsdp", frozen, ("loss", *BACKWARD), few_targets=True),
        Case("run_lora_pp2", run, WHOLE_RUN, takeover={"parallel.cp": 1, "parallel.pp": 1}),
    ]


def _window_cases() -> list[Case]:
    """The ring level has the first layer's window. At cp=4 a chunk has 6 tokens."""

    def windows(*by_layer: int) -> Settings:
        return {"model.windows": by_layer}

    parts = LLAMA | BIASES | GEMMA | GRANITE | SINKS
    other_parts = GEMMA | OLMO | GRANITE | SINKS | {"model.biases": ("qkv",)}
    mixed = settings("fp64", windows(5, 0), parts, BY_DOCUMENTS, FSDP, SELECTIVE, dp=2, cp=2)
    hybrid = settings("bf16", windows(9), other_parts, HYBRID, ONE_KV_HEAD, FULL, cp=4)
    return [
        Case("windows_gemma_sinks_fsdp", mixed, ("rope", *STEP)),
        Case("window_olmo_sinks_bf16_hybrid", hybrid, ("ring", "gradients")),
        Case("window_of_one", settings("fp64", windows(1), DOCUMENTS, ALLGATHER, cp=2), ("loss",)),
        Case("window_of_a_chunk", settings("fp64", windows(6), BY_DOCUMENTS, FOUR_ROWS, cp=4), ("ring",)),
        Case("window_over_chunks", settings("fp64", windows(15), DOCUMENTS, FOUR_ROWS, cp=4), ("ring",)),
        Case("window_unbalanced", settings("fp32", windows(20), UNBALANCED, cp=3), ("kernel", "ring")),
    ]


def _recipe_cases() -> list[Case]:
    z_loss, offload = {"loss.z_weight": 0.05}, OFFLOADS | {"model.n_layers": 4}
    scaled = {"model.init_std": 0.05, "model.init_depth_scaling": True}
    short = {"train.steps": 4, "schedule.warmup_steps": 1}
    run = settings("fp64", MUON, TIED, {"parallel.pp": 3, "model.n_layers": 3}, short, micro_batches=4)
    ring3 = settings("fp64", QWEN3_5, {"model.delta_conv": 2}, MUON, z_loss, scaled, cp=3)
    return [
        Case("muon_z_loss_ring3", ring3, ("start", *BACKWARD), few_targets=True),
        Case("muon_offload_fsdp", settings("fp64", MUON, offload, FSDP, IN_PAIRS, dp=2, cp=2), BACKWARD),
        Case("offload_alone", settings("fp64", offload), BACKWARD),  # the gradients' sums are on the host too
        Case("muon_bf16", settings("bf16", MUON), ("update",)),
        Case("run_muon_pp3", run, WHOLE_RUN, takeover=TWO_STAGES),
    ]


def _split_cases() -> list[Case]:
    """Tensor and expert parallelism. No tp here divides the vocabulary or the MLP's width."""
    tp2, tp3 = {"parallel.tp": 2}, {"parallel.tp": 3}
    ep2, ep4 = {"parallel.ep": 2}, {"parallel.ep": 4}
    extras = BIASES | {"model.windows": (9, 0), "model.rope_layers": (True, False), "loss.z_weight": 0.05}
    some_dense = {"model.expert_layers": (False, True), "model.normalize_choices": False}
    aligned = {"model.d_model": 24, "model.expert_hidden": 12}  # as PyTorch's grouped kernel needs
    one_layer = {"model.n_layers": 1, "model.shared_expert_hidden": 17}
    deepseek = settings("fp64", DEEPSEEK, one_layer, ON_EXPERTS_TOO, MUON, ep2, tp2, MLP_CHUNKS, SELECTIVE, cp=2)
    fsdp = settings("fp32", LATENT, GROUPED, aligned, FSDP, FULL, cp=2, micro_batches=2)
    whole = ("start", "loss", *BACKWARD)
    adapted = QWEN3_5 | LORA | EVERY_PROJECTION
    two_groups = {"data.seq_len": 1040, "train.micro_batch_size": 1, "speed.loss_chunk_tokens": None}  # on each rank
    qwen3_next = settings("fp64", adapted, BY_HEAD, EXPERTS, SHARED_EXPERT, two_groups, DOCUMENTS, tp2, cp=2)
    ep4_muon = settings("fp64", DEEPSEEK, SHARED_EXPERT, ep4, PIECES, MUON, IN_PAIRS, SELECTIVE, dp=2, cp=2)
    lora = settings("fp64", tp2, PIECES, adapted, MUON, ONE_KV_HEAD, BY_DOCUMENTS, UNSHARDED, MLP_CHUNKS, FULL, cp=2)
    olmo = settings("fp64", OLMO, GRANITE, SINKS, tp3, ULYSSES, FSDP, SELECTIVE, DOCUMENTS, cp=2)  # 2 KV heads
    both = settings(
        "fp64", EXPERTS, GPT_OSS, some_dense, {"model.d_model": 23}, ep2, tp2, PIECES, MUON, UNSHARDED, dp=2
    )
    run = settings("fp64", EXPERTS, ep2, tp2, FSDP, {"train.steps": 12, "schedule.warmup_steps": 2}, cp=2)
    return [
        Case("tp3_muon_biases", settings("fp64", tp3, PIECES, MUON, extras, TIED, MLP_CHUNKS), whole, few_targets=True),
        Case("tp3_olmo_ulysses_fsdp", olmo, BACKWARD),
        Case("tp2_lora_ring", lora, BACKWARD),
        Case("qwen3_next_lora_long", qwen3_next, ("gradients",)),
        Case("tp2_fp8", settings("bf16", tp2, PIECES, FP8), ("gradients",)),
        Case("experts_fsdp", fsdp, whole, padded=True),
        Case("experts_ep4_muon", ep4_muon, whole),
        Case("gpt_oss_ep2_tp2", both, BACKWARD, padded=True),
        Case("deepseek_lora_ep2_tp2", deepseek, BACKWARD, padded=True),
        Case("experts_fp8", settings("bf16", EXPERTS, ALL_CHOSEN, FP8, ep2, dp=2), ("gradients",)),
        Case("run_experts", run, WHOLE_RUN, takeover={"parallel.cp": 1, "parallel.tp": 1, "parallel.ep": 1}),
    ]


def _objective_cases() -> list[Case]:
    """Each teacher differs from its student in family, width, depth, heads, RoPE and vocabulary."""
    dpo = DOCUMENTS | {"data.pairs": True, "preference.beta": 0.3}
    ipo, adapters = dpo | {"preference.kind": "ipo"}, LORA | {"lora.dropout": 0}
    prompts_twice = {"model.windows": (5,), "data.share_prompts": False}
    z_loss, tp2, small_chunks = {"loss.z_weight": 0.05}, {"parallel.tp": 2}, {"speed.loss_chunk_tokens": 5}
    short_run = {"train.steps": 4, "schedule.warmup_steps": 1, "model.n_layers": 1}

    def distilling(**teacher: object) -> Settings:
        shape = {"d_model": 20, "n_layers": 3, "n_heads": 4, "n_kv_heads": 2, "head_dim": 6, "ffn_hidden": 27}
        described = {"distill.model": shape | {"biases": ("qkv",)} | teacher, "distill.rope": {"theta": 300}}
        return described | {"distill.teacher": "seeded", "distill.weight": 0.7, "distill.temperature": 2}

    balanced = settings("fp64", dpo, BY_DOCUMENTS, z_loss, small_chunks, cp=3, micro_batches=3)
    larger = distilling(vocab_size=73, windows=(0, 7)) | {"distill.context": 19}
    smaller = distilling(vocab_size=59, tie_embeddings=True)
    uneven = TWO_STAGES | TIED | {"model.n_layers": 3}
    taught_in_ring = settings("fp64", larger, BY_DOCUMENTS, z_loss, uneven, BITING_CLIP, cp=2, micro_batches=3)
    taught_under_tp = settings("fp64", smaller, tp2, FSDP, small_chunks, dp=2)
    gathered = settings("fp64", ipo, adapters, tp2, ALLGATHER, FOUR_ROWS, cp=2)
    run = settings("fp64", dpo, adapters, {"lora.targets": ("v", "up")}, short_run, cp=2)
    return [
        Case("dpo_balanced_ring3", balanced, ("loss", *BACKWARD)),
        Case("ipo_lora_tp2_allgather", gathered, ("gradients",)),
        Case("dpo_windows_pp2", settings("fp64", dpo, prompts_twice, FSDP, TWO_STAGES, dp=2), ("loss", "gradients")),
        Case("distill_ring2_pp2", taught_in_ring, BACKWARD),
        Case("distill_tp2_fsdp", taught_under_tp, ("gradients",), few_targets=True),
        Case("run_dpo_lora", run, WHOLE_RUN, takeover={"parallel.cp": 1}),
        Case("run_distill", settings("fp64", smaller, short_run), ("training",)),
    ]


def _run_cases() -> list[Case]:
    """Each chunk, bucket, layer and rank costs 200 times here, so there are few."""
    lean = {"optim.grad_clip": 1, "speed.loss_chunk_tokens": None, "parallel.bucket_mb": 1}  # this clip bites at times
    shallow = lean | {"model.n_layers": 1}
    fp64 = settings("fp64", lean, LLAMA, cp=2)
    fp32 = settings("fp32", shallow, BY_DOCUMENTS, {"schedule.kind": "cosine"}, dp=2)
    one_device = {"parallel.dp": 1, "parallel.cp": 1}
    return [
        Case("long_run_fp64_cp2", fp64, (*STEP, *WHOLE_RUN), sharpness=2, takeover=one_device),
        Case("long_run_fp32_dp2", fp32, WHOLE_RUN, jax_processes=True),
        Case("run_fp8", settings("bf16", shallow, FP8, {"train.steps": 50}), WHOLE_RUN),
        Case("long_run_bf16", settings("bf16", shallow), (*STEP, *WHOLE_RUN)),
    ]


def cpu_cases() -> list[Case]:
    """The slowest first, so that no core is left waiting at the end."""
    features = [*_split_cases(), *_tuning_cases(), *_objective_cases(), *_recipe_cases(), *_window_cases()]
    return [*_run_cases(), *features, *_step_cases(), *_attention_cases(), *_rope_cases()]


def gpu_cases(device: str = "cuda", longest: int = 32768) -> list[Case]:
    """The same levels, with each GPU kernel. The arguments give the same cases, smaller, for the CPU."""
    base: Settings = _REFERENCE_HEADS | {
        "run.device": device,
        "model.d_model": longest // 128,
        "model.ffn_hidden": longest // 64,
        "data.seq_len": longest // 32,
        "train.steps": 50,
        "optim.grad_clip": 1,
        "schedule.max_lr": 5e-4,
        "schedule.warmup_steps": 5,
        "parallel.bucket_mb": 1,
        "speed.compile": False,
    }
    long = base | {"data.seq_len": longest, "train.micro_batch_size": 1}
    middling = long | {"data.seq_len": longest // 8}
    compiled = {"speed.compile": device == "cuda"}
    attention = ("kernel", "ring")
    window = {"model.windows": (longest // 8,)}
    experts = EXPERTS | {"model.expert_hidden": longest // 256}
    parts = GEMMA | OLMO | GRANITE | GPT_OSS | {"model.windows": (longest // 128, 0)}
    # A rounding can tip a value over the clamp. At these widths enough do for the plain error to be a steady yardstick.
    parts |= {"model.d_model": 256, "model.expert_hidden": 128}
    qwen = QWEN3_5 | {"model.delta_key_dim": 128, "model.delta_value_dim": 128, "model.rope_dim": 32}
    qwen |= experts | ALL_CHOSEN | SHARED_EXPERT | {"model.shared_expert_hidden": longest // 256}
    two_groups = {"data.seq_len": longest // 8}
    deepseek = DEEPSEEK | ON_EXPERTS_TOO | {"model.expert_hidden": longest // 256, "model.n_kv_heads": 12}
    deepseek |= {"model.head_dim": 192, "model.rope_dim": 64, "model.value_dim": 128}
    deepseek |= {"model.kv_latent": 64, "model.q_latent": 96}
    deepseek |= {"model.n_experts": 4, "model.expert_groups": 2} | ALL_CHOSEN
    sizes = {"d_model": 256, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "ffn_hidden": 512, "vocab_size": 73}
    teacher: Settings = {"distill.teacher": "seeded", "distill.model": sizes}
    return [
        Case("gpu_run_bf16", settings("bf16", base, compiled), (*_MODEL_STEP, *WHOLE_RUN)),
        Case("gpu_32k_ring8", settings("bf16", long), ("rope", *attention), loopback=8, smaller_ring="gpu_32k_ring2"),
        Case("gpu_32k_ring2", settings("bf16", long), ("ring",), loopback=2),
        Case("gpu_32k_documents", settings("bf16", long, DOCUMENTS), attention, loopback=4),
        Case("gpu_32k_balanced", settings("bf16", long, BY_DOCUMENTS, SINKS), ("ring",), loopback=4),
        Case("gpu_fp8", settings("bf16", base, FP8, compiled), ("linear", *_MODEL_STEP)),
        Case("gpu_deterministic", settings("bf16", base, {"speed.deterministic": True}), ("gradients",)),
        Case("gpu_window", settings("bf16", long, DOCUMENTS, window, SINKS), attention, loopback=4),
        Case("gpu_experts", settings("bf16", base, experts, compiled), ("gradients",)),
        Case("gpu_families", settings("bf16", base, experts, ALL_CHOSEN, parts, compiled), ("gradients",)),
        Case("gpu_delta_net", settings("bf16", base, qwen, two_groups, DOCUMENTS, compiled), ("gradients",)),
        Case("gpu_deepseek_lora", settings("bf16", base, deepseek, compiled), ("gradients",)),
        Case("gpu_muon_offload", settings("bf16", base, MUON, OFFLOADS, compiled), ("gradients", "update")),
        Case("gpu_pairs", settings("bf16", base, DOCUMENTS, {"data.pairs": True}, compiled), ("gradients",)),
        Case("gpu_teacher", settings("bf16", base, teacher, compiled), ("gradients",)),
        Case("gpu_fp32", settings("fp32", middling, DOCUMENTS), between("rope", "update"), loopback=4),
        Case("gpu_fp64", settings("fp64", base, micro_batches=2), ("gradients", "update")),
        *(
            Case(f"gpu_{name}", settings("bf16", base, _by_name(name), SELECTIVE), _MODEL_STEP, backends)
            for name, backends in _KERNELS.items()
        ),
        Case("gpu_flash3_dense", settings("bf16", base, {"speed.attention": "flash3"}, SELECTIVE), _MODEL_STEP),
        Case("nccl_ring", settings("bf16", base, BY_DOCUMENTS, cp=2, micro_batches=2), STEP),
        Case("nccl_ulysses_fsdp", settings("bf16", base, ULYSSES, PIECES, FSDP, cp=2), ("ring", "gradients", "update")),
        Case("nccl_allgather", settings("fp32", base, ALLGATHER, cp=2), ("ring", "gradients")),
        Case("nccl_tp2", settings("bf16", base, PIECES, {"parallel.tp": 2}), ("gradients",)),
        Case("nccl_ep2", settings("fp32", base, experts, PIECES, {"parallel.ep": 2}, cp=2), ("gradients",)),
        Case("nccl_pp2", settings("bf16", base, TWO_STAGES, TIED, micro_batches=4), ("loss", *BACKWARD)),
        Case("nccl_dp2_cp2", settings("fp32", base, dp=2, cp=2), ("ring", "gradients", "update")),
    ]


def _by_name(kernel: str) -> Settings:
    """With documents, except for cuDNN, which takes them in the cases at 32K."""
    return {"speed.attention": kernel, "data.document_mask": kernel != "cudnn"}
