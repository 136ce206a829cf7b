"""The speed goals that show without a card: the JAX trainer's step, as XLA compiles it for one."""

import json
import math
import re

import pytest

from common.config.build import load_config
from common.mesh.layout import Layout
from common.planning.memory import footprint
from experiments.helpers.harness import flags
from tests.support import COUNT_TIMEOUT_S, run_module

pytestmark = pytest.mark.gpu_compiler

RING, GATHERS, REDUCTIONS, ALL_TO_ALL = "collective-permute", "all-gather", "reduce-scatter", "all-to-all"
BALANCED = {"data.document_mask": True}
DOCUMENTS = BALANCED | {"parallel.load_balance": "headtail"}
TEACHER = {"d_model": 4096, "n_layers": 3, "n_heads": 32, "n_kv_heads": 8, "ffn_hidden": 14336}
HYBRID = {"model.n_layers": 2, "model.delta_layers": (True, False), "model.attention_gate": True, "model.rope_dim": 32}
SHALLOW = {"model.n_layers": 3}  # every block is scheduled alike
# The counts come from the schedule, which is fixed before any machine code is made.
PLAIN_MACHINE_CODE = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"


@pytest.fixture
def compiled(tmp_path):
    def compile_step(preset, settings, target="h100", xla_flags=PLAIN_MACHINE_CODE):
        out, hlo = tmp_path / "counts.json", tmp_path / "step.hlo"
        arguments = flags({"config": preset, "target": target, "out": out, "hlo": hlo} | settings)
        printed = run_module("experiments.counting", *arguments, timeout=COUNT_TIMEOUT_S, XLA_FLAGS=xla_flags)
        assert "Counted, not timed" in printed and "is_scheduled=true" in hlo.read_text()
        counts, config = json.loads(out.read_text()), load_config(preset, settings)
        counts["planned_bytes"] = footprint(config, Layout.of(config), "jax").total
        return counts

    return compile_step


def exposed_share(counts, kind):
    return counts["exposed"][kind] / counts["sent"][kind]


@pytest.mark.parametrize(
    ("layers", "settings", "most_moved"),
    [(36, {}, 3.55e12), (12, BALANCED, 1.4e12)],
    ids=["plain", "documents"],
)
def test_the_reference_step_hides_its_ring_moves_little_and_fits_its_plan(compiled, layers, settings, most_moved):
    counts = compiled("llama_1b_32k", settings | {"model.n_layers": layers})
    assert counts["sent"][RING] == 16 * layers * 3 * (2 * 16384 * 4 * 128 * 2)
    assert exposed_share(counts, RING) <= 0.02 and most_moved / 2 < counts["moved"] <= most_moved
    assert counts["peak_bytes"] <= 54e9 and counts["planned_bytes"] == pytest.approx(counts["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("preset", "settings", "teachers_keys"),
    [("dpo_32k", {}, 0), ("distill_32k", {"distill.teacher": "absent", "distill.model": TEACHER}, 3 * 8 * 128)],
    ids=["pairs", "teacher"],
)
def test_each_objective_hides_its_ring_and_never_has_whole_logits(compiled, tmp_path, preset, settings, teachers_keys):
    counts = compiled(preset, settings | {"train.global_batch_tokens": 65536})
    assert counts["sent"][RING] == 2 * 16384 * 2 * 2 * (3 * 8 * 512 + teachers_keys)
    assert exposed_share(counts, RING) <= 0.02
    shapes = set(re.findall(r"\w\[([\d,]+)\]", (tmp_path / "step.hlo").read_text()))
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < 16384 * 50304
    assert counts["planned_bytes"] == pytest.approx(counts["peak_bytes"], rel=0.1)


def test_xla_takes_the_real_library_of_flash_attn_3_and_hides_the_ring_under_it(compiled):
    counts = compiled("llama_1b_32k", {"model.n_layers": 2, "speed.attention": "flash3"})
    calls = {name: count for name, count in counts["kernels"].items() if "cublas" not in name}
    assert calls.keys() == {"flash_mha_fwd", "flash_mha_bwd"} and exposed_share(counts, RING) <= 0.02


@pytest.mark.parametrize(
    "settings",
    [{}, BALANCED, {"speed.recompute": "full", "parallel.dp": 2, "parallel.shard_size": 8}],
    ids=["plain", "documents", "replicas"],
)
def test_the_8b_step_hides_its_ring_and_fsdps_transfers(compiled, settings):
    counts = compiled("llama_8b_128k", settings)
    assert exposed_share(counts, RING) <= 0.02
    assert exposed_share(counts, GATHERS) <= 0.08 and exposed_share(counts, REDUCTIONS) <= 0.08
    assert counts["planned_bytes"] == pytest.approx(counts["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("h200", DOCUMENTS | HYBRID | {"parallel.cp": 4, "parallel.dp": 2, "speed.recompute": "full"}),
        ("b200", {"parallel.cp": 8, "parallel.cp_mode": "hybrid", "parallel.pieces": 1}),
        ("a100", {"parallel.cp": 4, "parallel.load_balance": "none"}),
        ("a100", BALANCED),
    ],
)
def test_the_ring_is_hidden_on_other_cards_and_meshes(compiled, target, settings):
    assert exposed_share(compiled("llama_1b_32k", SHALLOW | settings, target), RING) <= 0.02


def test_a_windows_edges_are_hidden_and_no_longer_than_the_window(compiled):
    """With sinks, and with Gemma's parts."""
    parts = {"model.sinks": True, "model.norms": "both", "model.activation": "geglu", "model.window_rope_theta": 1e4}
    counts = compiled("llama_1b_32k_windows", BALANCED | parts | {"model.n_layers": 2, "model.windows": (4096, 0)})
    assert counts["sent"][RING] == 16 * 3 * 2 * (4095 + 16384) * 4 * 128 * 2
    assert exposed_share(counts, RING) <= 0.02


def test_windows_leave_fsdp_the_compute_that_hides_its_transfers(compiled):
    counts = compiled("llama_8b_128k", {"model.n_layers": 4, "model.windows": (4096, 4096, 4096, 0)})
    assert exposed_share(counts, RING) <= 0.02
    assert exposed_share(counts, GATHERS) <= 0.08 and exposed_share(counts, REDUCTIONS) <= 0.08


def test_lora_on_an_8b_model_hides_its_ring_and_fits_two_cards_at_32k(compiled):
    mesh = {"data.seq_len": 32768, "parallel.cp": 2, "parallel.sharding": "zero1"}
    counts = compiled("llama_8b_128k", BALANCED | mesh | {"lora.rank": 16, "data.packing": "whole"})
    assert exposed_share(counts, RING) <= 0.02 and counts["peak_bytes"] < 72e9
    assert counts["planned_bytes"] == pytest.approx(counts["peak_bytes"], rel=0.1)


def test_fp8_reaches_the_fp8_kernel_in_every_product_and_moves_little_more(compiled):
    counts = compiled("llama_1b_32k", {"precision.fp8_layers": ("qkv", "wo", "mlp")})
    kernels = counts["kernels"]
    assert (kernels["cublas$lt$matmul$f8"], kernels["cublas$lt$matmul"]) == (16 * 36 * 3 * 4, 16 * 3 * 4)
    assert counts["moved"] <= 4.2e12 and counts["planned_bytes"] == pytest.approx(counts["peak_bytes"], rel=0.1)


@pytest.mark.parametrize(("cp", "mode"), [(4, "ulysses"), (8, "hybrid")])
def test_most_of_the_all_to_all_of_heads_is_hidden(compiled, cp, mode):
    counts = compiled("llama_1b_32k", SHALLOW | {"parallel.cp": cp, "parallel.cp_mode": mode})
    assert exposed_share(counts, ALL_TO_ALL) <= 0.35
    assert mode == "ulysses" or exposed_share(counts, RING) <= 0.02


def test_fp8_is_refused_for_a_card_without_it():
    arguments = ("--config=demo", "--target=a100", "--precision.fp8_layers=wo")
    printed = run_module("experiments.counting", *arguments, status=2, timeout=COUNT_TIMEOUT_S)
    assert "this is NVIDIA A100" in printed


@pytest.mark.parametrize(("preset", "most"), [("llama_70b_128k", 0.25), ("moe_30b_32k", 0.58)])
def test_the_large_presets_fit_80_gb_as_planned_and_hide_most_of_their_transfers(compiled, preset, most):
    """The experts' spare round, which is whole and seldom runs, counts as half of their bytes."""
    counts = compiled(preset, {})
    assert sum(counts["exposed"].values()) <= most * sum(counts["sent"].values())
    assert counts["peak_bytes"] < 72e9 and counts["planned_bytes"] == pytest.approx(counts["peak_bytes"], rel=0.1)


def test_the_experts_run_in_the_grouped_kernel_with_little_padding(compiled, tmp_path):
    """On one rank, where each expert has the fewest rows."""
    one_rank = {f"parallel.{axis}": 1 for axis in ("dp", "cp", "ep")} | {"parallel.sharding": "zero1"}
    one_pass = {"model.n_layers": 1, "train.global_batch_tokens": 32768, "speed.recompute": "none"}
    assert compiled("moe_30b_32k", one_rank | one_pass, xla_flags="")["kernels"]["the experts' grouped matmul"] == 2 * 3
    lines = [line for line in (tmp_path / "step.hlo").read_text().splitlines() if "grouped_matmul" in line]
    rows = {int(found[1]) for line in lines if (found := re.search(r"= bf16\[(\d+),\d+\]\S* custom-call", line))}
    assert len(rows) == 1 and 32768 * 8 <= rows.pop() <= 1.15 * 32768 * 8


def test_experts_in_fp8_and_in_chunks_give_the_grouped_kernel_fp8_operands(compiled, tmp_path):
    """gpt-oss's are clamped and have biases, and the kernel's blocks do not divide their width."""
    changes = {"model.n_layers": 1, "precision.fp8_layers": ("mlp",), "speed.mlp_chunk_tokens": 4096}
    compiled("gpt_oss_20b_128k", changes)
    lines = (tmp_path / "step.hlo").read_text().splitlines()
    calls = [line for line in lines if "grouped_matmul" in line and " custom-call(" in line]
    assert len(calls) >= 6 and all("f8e4m3fn[" in line for line in calls)


def test_a_stage_of_deepseek_computes_gradients_for_the_adapters_and_none_for_the_experts(compiled, tmp_path):
    model = {"model.n_layers": 2, "model.expert_layers": (True,), "model.n_experts": 16, "model.vocab_size": 1024}
    counts = compiled("deepseek_r1_lora", model | {"parallel.dp": 1, "parallel.ep": 1})
    lines = [line for line in (tmp_path / "step.hlo").read_text().splitlines() if "grouped_matmul" in line]
    by_expert = {found[1] for line in lines if (found := re.search(r"= bf16\[16,(\d+,\d+)\]\S* custom-call", line))}
    assert by_expert == {"16,7168", "4096,16", "16,2048", "7168,16"}
    assert counts["kernels"]["cudnn$fmhaSoftmax"] == 2 * 256  # each micro-batch's, and its recomputation


def test_offload_frees_12_gb_at_1m_and_hides_the_copies(compiled):
    """A third of that, in a third of the layers."""
    counts = compiled("llama_1b_1m", {"speed.offload": True, "model.n_layers": 12})
    plain = load_config("llama_1b_1m", {"model.n_layers": 12})
    assert counts["peak_bytes"] + 12e9 / 3 <= footprint(plain, Layout.of(plain), "jax").total
    assert counts["host_bytes"] >= 12e9 / 3 and exposed_share(counts, "copy") <= 0.02
    assert counts["planned_bytes"] == pytest.approx(counts["peak_bytes"], rel=0.1)


def test_with_both_offloads_all_weights_of_the_8b_model_train_at_128k_on_one_card(compiled):
    """Beyond four layers only the weights grow, by the 436 MB that a block has in bf16."""
    alone = {"parallel.cp": 1, "speed.offload": True, "speed.offload_optimizer": True, "model.n_layers": 4}
    counts = compiled("llama_8b_128k", alone)
    assert counts["peak_bytes"] + 28 * 0.4363e9 <= 72e9 and counts["state_bytes"] < 0.2e9
    assert counts["host_bytes"] >= 12 * 1.92e9  # three numbers in fp32 for each parameter
    assert counts["planned_bytes"] == pytest.approx(counts["peak_bytes"], rel=0.1)
