"""PyTorch's CUDA path, over the mock runtime: the presets with a few layers, every feature, and each objective."""

import re
from itertools import pairwise
from pathlib import Path

import pytest

import configs
from common.config.build import load_config
from common.mesh.cards import CARDS
from common.mesh.layout import Layout
from common.planning.estimate import estimate
from common.planning.memory import footprint, offloaded
from tests.backends.golden import MANUALS_HOOKS, MANUALS_PLUGIN
from tests.mock_cuda import on_mock

pytestmark = pytest.mark.mock_cuda

REFERENCE = "llama_1b_32k"
BALANCED = {"data.document_mask": True, "parallel.load_balance": "documents"}
TEACHER = {"d_model": 1024, "n_layers": 2, "n_heads": 8, "n_kv_heads": 2, "ffn_hidden": 4096}
READS_OF_SIZES = ("torch_impl/experts.py:rows_by_rank", "torch_impl/grouped.py:group_ends")
PLUGIN = """
def torch_loss_terms(terms, logits, targets):
    return terms | {"spread_loss": 1e-4 * logits.square().mean(dim=-1)}
"""
# These presets take minutes, so other cases carry their parts.
FOLDED = ("deepseek_r1_lora", "gemma3_27b_128k", "gpt_oss_20b_128k", "qwen3_5_9b_256k")
CLAMPED_EXPERTS = {"model.activation": "clamped", "model.biases": ("experts",)}
HYBRID = {"model.delta_layers": (True, False), "model.attention_gate": True, "model.rope_dim": 16}
FEATURES = {
    "documents": BALANCED | {"parallel.cp": 4, "speed.recompute": "selective", "loss.z_weight": 1e-4},
    "a window as long as a chunk, with documents, sinks and Gemma's parts": {
        "model.windows": (4096, 0),
        "data.document_mask": True,
        "parallel.cp": 4,
        "model.biases": ("qkv",),
        "model.sinks": True,
        "model.norms": "both",
        "model.activation": "geglu",
        "model.window_rope_theta": 1e4,
        "model.attention_scale": 0.08,
    },
    "FP8, Ulysses and offload": {
        "model.n_layers": 4,
        "precision.fp8_layers": ("qkv", "wo", "mlp", "head"),
        "parallel.cp": 4,
        "parallel.cp_mode": "ulysses",
        "speed.offload": True,
    },
    "LoRA under FSDP with replicas": {
        "lora.rank": 8,
        "lora.dropout": 0.05,
        "lora.tokens": (1, 2, 1000),
        "parallel.dp": 2,
        "parallel.sharding": "fsdp",
        "parallel.shard_size": 2,
        "speed.offload_optimizer": True,
    },
    "Muon, all-gather and chunks": {
        "optim.kind": "muon",
        "parallel.cp": 4,
        "parallel.cp_mode": "allgather",
        "speed.mlp_chunk_tokens": 2048,
        "precision.reduce": "bf16",
        "speed.offload_optimizer": True,
    },
    "tp, hybrid and determinism": {
        "parallel.tp": 2,
        "parallel.cp": 4,
        "parallel.cp_mode": "hybrid",
        "parallel.symmetric_memory": True,
        "model.tie_embeddings": True,
        "speed.deterministic": True,
        "speed.recompute": "full",
    },
}
OBJECTIVES = {
    "dpo_32k": {},
    "distill_32k": {"distill.teacher": "absent", "distill.model": TEACHER},
}
PRESETS = sorted(path.stem for path in Path(configs.__file__).parent.glob("*.toml"))
CASES = {preset: (preset, {}) for preset in PRESETS if preset not in (*OBJECTIVES, *FOLDED)}
CASES["benchmark"] = ("benchmark", BALANCED | HYBRID | {"parallel.cp": 2})
CASES |= {name: (REFERENCE, settings) for name, settings in FEATURES.items()}
# They would compile another case's blocks again, at most at another length.
ONLY_EAGER = ("chat_32k", "demo_stage1", "demo_stage2", "llama_1b_stage1_16k", "llama_1b_stage2_32k")
# These are compiled at their full depth only.
LARGE = ("llama_8b_128k", "llama_70b_128k", "moe_30b_32k")
# Each rank is a process. These meshes keep every axis of their preset's, which the compiled cases have whole.
FEWER_RANKS = {
    "llama_70b_128k": {"parallel.cp": 2, "parallel.tp": 4, "data.seq_len": 65536},
    "llama_1b_1m": {"parallel.cp": 4, "data.seq_len": 2**18},
    "moe_30b_32k": {"parallel.cp": 2, "parallel.ep": 4, "data.seq_len": 16384},
}
# A rank of the reference model has one KV head at cp=4, which must arrive before any attention and leave after it all.
MOST_EXPOSED = {
    REFERENCE: {"key": 0},
    "FP8, Ulysses and offload": {"heads": 0.5},
    "llama_70b_128k": {"tp's tokens": 0.25},
    "moe_30b_32k": {"experts' tokens": 0.26, "experts' gradients": 0.26},
}


def exposed_share(counts, exchange):
    sent, exposed = (
        sum(size for name, size in counts[f"{which}_by_exchange"].items() if exchange in name)
        for which in ("bytes", "exposed")
    )
    return exposed / sent


def shallow(preset, settings):
    """Two micro-batches, since the second meets what the first has left, through one period of the layers."""
    config = load_config(preset, {"parallel.dp": load_config(preset).parallel.dp or 1} | settings)
    tokens = 2 * config.parallel.dp * config.train.micro_batch_size * config.data.seq_len
    layers = max(2, len(config.model.windows))
    return {"parallel.dp": config.parallel.dp, "train.global_batch_tokens": tokens, "model.n_layers": layers} | settings


def assert_a_card_would_take_it(counts, preset, settings):
    config = load_config(preset, settings)
    planned = footprint(config, Layout.of(config), "torch")
    for rank in counts.get("ranks", [counts]):
        split_sizes = sum(rank["waits_by_line"].get(line, 0) for line in READS_OF_SIZES)
        assert (rank["host_waits"] - split_sizes, rank["compilations"]) == (1, 0)
        assert rank["launches"] > 50
        for event, following in pairwise(rank["order"]):
            assert following == "kernel" or not re.match("post .*edge", event), "nothing hides a window's transfer"
    fullest = max(counts.get("ranks", [counts]), key=lambda rank: rank["peak_gb"])
    assert planned.total / 1e9 == pytest.approx(fullest["peak_gb"], rel=0.05)
    assert fullest["reserved_gb"] <= planned.reserved / 1e9


def assert_it_is_compiled_and_hides_its_exchanges(counts, case):
    assert counts["graphs"] >= 2
    for exchange, most in MOST_EXPOSED.get(case, {}).items():
        assert exposed_share(counts, exchange) <= most


@pytest.mark.parametrize("case", [case for case in CASES if case not in (*ONLY_EAGER, *LARGE)])
def test_compiled_the_host_waits_once_nothing_compiles_again_and_the_plan_holds(case):
    preset, settings = CASES[case]
    settings = shallow(preset, settings) | {"speed.compile": True}
    counts = on_mock(preset, settings, f"--rank={load_config(preset, settings).parallel.ranks - 1}")
    assert_it_is_compiled_and_hides_its_exchanges(counts, case)
    assert_a_card_would_take_it(counts, preset, settings)


@pytest.mark.parametrize("case", CASES)
def test_eager_the_same_holds_on_every_rank_and_their_nccl_calls_match(case):
    preset, settings = CASES[case]
    settings = shallow(preset, settings | FEWER_RANKS.get(case, {})) | {"speed.compile": False}
    counts = on_mock(preset, settings, "--all_ranks")
    assert len(counts["ranks"]) == load_config(preset, settings).parallel.ranks
    assert_a_card_would_take_it(counts, preset, settings)


@pytest.mark.parametrize("preset", OBJECTIVES)
def test_each_objective_compiles_alike_on_all_ranks_hides_its_ring_and_never_has_whole_logits(preset):
    """The pairs of the counted step have other lengths than those that were compiled with."""
    settings = shallow(preset, OBJECTIVES[preset] | {"speed.loss_chunk_tokens": 1024})
    counts = on_mock(preset, settings, "--all_ranks")
    assert_a_card_would_take_it(counts, preset, settings)
    for rank in counts["ranks"]:
        assert rank["graphs"] >= 2
        assert exposed_share(rank, "key") == exposed_share(rank, "a block's weights") == 0
        assert rank["peak_bytes"] - rank["state_bytes"] < 16384 * 50304 * 2
    if preset == "distill_32k":  # 2 micro-batches and 2 layers of 16,384 keys and values in bf16
        assert counts["bytes_by_exchange"]["forward keys"] == 2 * 2 * 16384 * 2 * 2 * (8 * 64 + 2 * 128)


def test_deepseeks_stages_match_their_sends_and_receives_and_each_has_the_memory_planned():
    """The middle stage has two neighbours, and only the last knows of the z-loss."""
    model = {"model.n_layers": 3, "model.expert_layers": (True,), "model.n_experts": 16, "model.vocab_size": 1024}
    mesh = {"parallel.dp": 1, "parallel.ep": 1, "parallel.pp": 3, "train.global_batch_tokens": 4 * 4096}
    settings = model | mesh | {"speed.compile": False, "loss.z_weight": 1e-4}
    ranks = on_mock("deepseek_r1_lora", settings, "--all_ranks")["ranks"]
    planned = estimate(load_config("deepseek_r1_lora", settings), "torch", CARDS["h100"]).stages.values()
    first, *others = (rank["peak_gb"] * 1e9 / stage.total for rank, stage in zip(ranks, planned, strict=True))
    assert others == pytest.approx([1, 1], rel=0.1)
    assert first < 1  # nothing trains before its only attention, which so has no backward pass
    assert [rank["host_waits"] for rank in ranks] == [1, 1, 1]
    for name in ("the stages' activations", "the stages' gradients"):
        assert ranks[1]["bytes_by_exchange"][name] == 4 * 4096 * 7168 * 4


def test_a_plugins_logits_and_loss_compile_with_the_head(tmp_path):
    (tmp_path / "spread.py").write_text(PLUGIN + MANUALS_HOOKS)
    counts = on_mock(REFERENCE, shallow(REFERENCE, {"run.plugins": (str(tmp_path / "spread.py"),)}))
    assert (counts["host_waits"], counts["compilations"]) == (1, 0)


@pytest.mark.parametrize(
    "changes",
    [{}, {"data.seq_len": 2**19, "speed.recompute": "full", "speed.mlp_chunk_tokens": 8192}],
    ids=["128K", "512K"],
)
def test_with_both_offloads_all_weights_of_the_8b_model_train_on_one_card(changes):
    """Beyond four layers only the weights grow, by the 436 MB that a block has in bf16."""
    alone = {"parallel.cp": 1, "speed.offload": True, "speed.offload_optimizer": True, "model.n_layers": 4}
    settings = shallow("llama_8b_128k", alone | changes)
    counts, config = on_mock("llama_8b_128k", settings), load_config("llama_8b_128k", settings)
    assert_a_card_would_take_it(counts, "llama_8b_128k", settings)
    assert counts["peak_gb"] + 28 * 0.4363 <= 72
    assert counts["host_bytes"] == pytest.approx(sum(offloaded(config, Layout.of(config), "torch")), rel=0.05)


def test_clamped_experts_take_fp8_and_chunks_in_the_memory_planned():
    changes = {"precision.fp8_layers": ("mlp",), "speed.mlp_chunk_tokens": 4096}
    settings = shallow("moe_30b_32k", changes | CLAMPED_EXPERTS | {"model.vocab_size": 1024})
    counts = on_mock("moe_30b_32k", settings)
    assert counts["waits_by_line"]["torch_impl/grouped.py:group_ends"]
    assert_a_card_would_take_it(counts, "moe_30b_32k", settings)


def test_the_manuals_plugin_compiles_under_tp_with_adapters(tmp_path):
    (tmp_path / "relu2.py").write_text(MANUALS_PLUGIN + MANUALS_HOOKS)
    changes = {"run.plugins": (str(tmp_path / "relu2.py"),), "parallel.tp": 2, "lora.rank": 8, "lora.dropout": 0.1}
    counts = on_mock(REFERENCE, shallow(REFERENCE, changes))
    assert (counts["host_waits"], counts["compilations"]) == (1, 0)
    assert counts["planned_gb"] == pytest.approx(counts["peak_gb"], rel=0.1)


def test_a_rank_whose_experts_get_no_token_makes_every_call_and_waits_only_for_sizes():
    mesh = {"parallel.dp": 1, "parallel.cp": 4, "parallel.ep": 4, "speed.compile": False, "speed.recompute": "none"}
    settings = shallow("moe_30b_32k", mesh | CLAMPED_EXPERTS)
    first, *_, last = on_mock("moe_30b_32k", settings, "--all_ranks", "--expert_load=2")["ranks"]
    assert first["host_waits"] == last["host_waits"] == 1 + 2 * 2  # for each layer and micro-batch
    assert first["peak_gb"] > last["peak_gb"] + 1


@pytest.mark.parametrize(("target", "kernel"), [("a100", "aten_flash"), ("h200", "cudnn"), ("b200", "cudnn")])
def test_the_other_cards_take_the_step(target, kernel):
    settings = shallow(REFERENCE, BALANCED | {"speed.compile": False, "speed.attention": kernel})
    counts = on_mock(REFERENCE, settings, f"--target={target}", forked=False)
    assert counts["kernel"] == kernel
    assert_a_card_would_take_it(counts, REFERENCE, settings)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        (REFERENCE, {"precision.fp8_layers": ("qkv", "wo", "mlp")}),
        ("llama_8b_128k", {"lora.rank": 16}),
        *((preset, {}) for preset in LARGE),
    ],
    ids=str,
)
def test_at_full_depth_the_plan_holds_and_the_allocator_reserves_little_more(preset, changes):
    settings = shallow(preset, {"model.n_layers": load_config(preset).model.n_layers} | changes)
    counts = on_mock(preset, settings)
    assert_a_card_would_take_it(counts, preset, settings)
    assert counts["reserved_gb"] <= min(1.2 * counts["peak_gb"], 72)
    if preset in LARGE:
        assert_it_is_compiled_and_hides_its_exchanges(counts, preset)
