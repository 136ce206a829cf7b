"""What decides speed and memory on a GPU, counted at the real shape of the reference run."""

import json
from functools import cache

import numpy as np
import pytest

from common.config.build import load_config
from common.mesh.cards import CARDS
from common.mesh.layout import Layout
from common.planning.memory import footprint
from common.planning.timing import step_time
from common.step.backend import BACKENDS
from experiments.helpers.harness import flags
from tests.mock_cuda import on_mock
from tests.support import COUNT_TIMEOUT_S, run_forked

pytestmark = [pytest.mark.mock_cuda, pytest.mark.xdist_group("counting")]

TWO_MICRO_BATCHES = {"parallel.dp": 1, "train.global_batch_tokens": 65536}
CONFIG = load_config("llama_1b_32k", TWO_MICRO_BATCHES)
TOKENS = 32768  # on a rank, in a step
MATMUL_FLOPS, ATTENTION_FLOPS = 6 * 983_236_608 * TOKENS, 6 * 36 * 12 * 128 * 32768 * TOKENS
KEY_ELEMENTS = 36 * 2 * 4 * 128 * TOKENS
GRADIENT_BYTES, WEIGHT_BYTES = 4 * 1_060_624_896, 2 * 983_236_608 + 4 * 77_388_288


@cache
def in_torch(*options, **changes):
    settings = {name.replace("__", "."): value for name, value in changes.items()}
    return on_mock("llama_1b_32k", TWO_MICRO_BATCHES | settings, *options)


def ring_of_four():
    return in_torch("--all_ranks", model__n_layers=1, parallel__cp=4, speed__compile=False)


@pytest.fixture(scope="module")
def in_jax(tmp_path_factory):
    @cache
    def count(*settings):
        out = tmp_path_factory.mktemp("counts") / "jax.json"
        job = flags({"backend": "jax", "config": "llama_1b_32k", "out": out} | TWO_MICRO_BATCHES)
        run_forked("experiments.counting", *job, *settings, timeout=COUNT_TIMEOUT_S)
        return json.loads(out.read_text())

    return count


@pytest.fixture(params=BACKENDS)
def counted(request, in_jax):
    return request.param, in_torch() if request.param == "torch" else in_jax()


def test_no_more_arithmetic_runs_than_the_algorithm_needs(counted):
    assert counted[1]["matmul_flops"] == pytest.approx(MATMUL_FLOPS, rel=0.03)
    assert counted[1]["attention_flops"] == pytest.approx(ATTENTION_FLOPS, rel=0.03)


def test_pytorchs_reference_run_fits_54_gb_as_the_planner_says():
    assert in_torch()["peak_bytes"] <= 54e9
    assert footprint(CONFIG, Layout.of(CONFIG), "torch").total == pytest.approx(in_torch()["peak_bytes"], rel=0.1)


def test_a_step_has_one_reduction_and_one_gather_and_the_ring_sends_what_the_formula_says(counted):
    backend, tally = counted
    sent = tally["bytes_by_exchange"]
    if backend == "torch":
        ring = sent["forward keys"] + sent["backward keys"] + sent["key gradients"]
        reduced, gathered = sent["reduce-scatter of gradients"], sent["all-gather of weights"]
    else:
        ring, reduced, gathered = sent["ppermute"], sent["reduce_scatter"], sent["all_gather"]
    assert (ring, reduced, gathered) == (KEY_ELEMENTS * (2 + 2 + 2), GRADIENT_BYTES, WEIGHT_BYTES)
    planned = step_time(CONFIG, Layout.of(CONFIG), backend, CARDS["h100"]).transfers
    assert [transfer.sent_bytes for transfer in planned] == [ring, reduced / 2, gathered / 2]


def test_a_longer_ring_sends_its_sums_in_fp32_as_the_planner_says(in_jax):
    config = load_config("llama_1b_32k", TWO_MICRO_BATCHES | {"parallel.cp": 4, "model.n_layers": 1})
    sent = ring_of_four()["bytes_by_exchange"]
    found = {
        "torch": sum(size for name, size in sent.items() if "key" in name),
        "jax": in_jax("--parallel.cp=4")["bytes_by_exchange"]["ppermute"] / 36,
    }
    a_hop = KEY_ELEMENTS / 2 / 36
    assert found == dict.fromkeys(BACKENDS, a_hop * 3 * (2 + 2 + 4))
    for backend, size in found.items():
        assert step_time(config, Layout.of(config), backend, CARDS["h100"]).transfers[0].sent_bytes == size


def test_projections_that_share_an_input_are_one_matmul(counted):
    # qkv, wo, gate_up and down; 4 chunks of logits. Each has two more in the backward pass.
    assert counted[1]["matmuls"] == 2 * 3 * (36 * 4 + 4)


def test_every_rank_does_the_same_work():
    tallies = ring_of_four()["ranks"]
    assert len({(tally["matmul_flops"], tally["attention_flops"]) for tally in tallies}) == 1


def test_pytorch_runs_a_kernel_between_posting_each_transfer_and_waiting_for_it():
    order = ring_of_four()["order"]
    hops = {"forward keys": 3, "backward keys": 2, "backward keys and their gradients": 1, "key gradients": 2}
    for name, count in hops.items():
        posts, waits = ([i for i, event in enumerate(order) if event == f"{verb} {name}"] for verb in ("post", "wait"))
        assert len(posts) == 2 * count
        assert all("kernel" in order[post:wait] for post, wait in zip(posts, waits, strict=True))
    order = in_torch()["order"]
    assert "kernel" in order[order.index("post reduce-scatter of gradients") :]


def test_jax_has_a_kernel_that_is_independent_of_each_transfer_and_never_calls_the_host(in_jax):
    order = in_jax("--parallel.cp=4")["order"]
    assert "post ppermute" in order and "exposed ppermute" not in order and "host callback" not in order


def test_pytorch_compiles_five_whole_graphs_whatever_the_depth_or_the_documents():
    """A block, the loss, and the ring's merge and two sums."""
    masked = in_torch("--mean_document=1000", model__n_layers=2, data__document_mask=True)
    assert in_torch()["graphs"] == masked["graphs"] == 5


def test_the_ring_copies_nothing_but_its_messages_and_lone_terms():
    """The keys, forward and backward; a visitor's dK and dV; and the half of dQ that no visitor adds to."""
    assert in_torch()["elements_copied_in_attention"] == 3 * KEY_ELEMENTS + 36 * TOKENS // 2 * 12 * 128


@pytest.mark.parametrize("rank", [0, 1])
def test_the_ring_moves_under_25_gb_a_micro_batch_outside_its_kernels(rank):
    at_least = 36 * 3 * TOKENS / 2 * 12 * 128 * 2  # dQ's two parts, read, and their sum, written
    assert at_least < (in_torch("--rank=1") if rank else in_torch())["bytes_moved_in_attention"] / 2 <= 25e9


def test_fp8_does_the_same_products():
    plain, narrow = (
        in_torch(model__n_layers=1, speed__compile=False, precision__fp8_layers=groups)
        for groups in ("none", "qkv,wo,mlp,head")
    )
    assert (narrow["matmuls"], narrow["matmul_flops"]) == (plain["matmuls"], plain["matmul_flops"])


@pytest.mark.parametrize(("recompute", "forward_passes"), [("selective", 1), ("full", 2)])
def test_selective_recomputation_never_runs_the_ring_twice(recompute, forward_passes, in_jax):
    sent = in_torch(model__n_layers=1, speed__recompute=recompute)["bytes_by_exchange"]
    assert sent["forward keys"] == forward_passes * sent["backward keys"]
    sent = in_jax(f"--speed.recompute={recompute}")["bytes_by_exchange"]
    assert sent["ppermute"] == KEY_ELEMENTS * (2 * forward_passes + 2 + 2)


def test_activations_fall_with_cp_and_grow_linearly_with_the_length():
    def activations(cp, length):
        shape = {"parallel__cp": cp, "data__seq_len": length, "train__global_batch_tokens": length}
        tally = in_torch(model__n_layers=2, model__vocab_size=256, speed__compile=False, **shape)
        return tally["peak_bytes"] - tally["state_bytes"]

    ratios = np.array([activations(2, 327_680), activations(8, 32768)]) / activations(2, 32768)
    assert ratios == pytest.approx([10, 1 / 4], rel=0.1)


def test_short_documents_cost_a_small_part_of_one_long_one():
    masked = in_torch("--mean_document=1000", model__n_layers=2, data__document_mask=True)
    assert masked["attention_flops"] < 0.1 * ATTENTION_FLOPS * 2 / 36


def test_a_shared_prompt_of_32k_with_answers_of_1k_takes_at_most_0_6_of_the_flops_of_two_whole_sequences():
    def count(share_prompts, length):
        data = {"data__pairs": True, "data__document_mask": True, "data__share_prompts": share_prompts}
        shape = {"model__n_layers": 2, "data__seq_len": length, "train__global_batch_tokens": length}
        tally = in_torch("--all_ranks", "--prompt=32768", "--answer=1024", speed__compile=False, **data, **shape)
        return [sum(rank[name] for rank in tally["ranks"]) for name in ("attention_flops", "matmul_flops")]

    shared, apart = count(True, 32768 + 2 * 1024), count(False, 2 * (32768 + 1024))
    visible = 32768**2 / 2 + 2 * (32768 * 1024 + 1024**2 / 2), 33792**2
    assert [shared[0], apart[0]] == pytest.approx([2 * 12 * 12 * 128 * pairs for pairs in visible], rel=0.01)
    assert sum(shared) <= 0.6 * sum(apart)


LONG_RING = {"model__n_layers": 1, "parallel__cp": 8, "data__seq_len": 131072, "train__global_batch_tokens": 131072}


def test_a_window_of_4k_at_128k_computes_little_but_its_pairs_and_sends_under_a_third(in_jax):
    def is_of_attention(name):
        return "edge" in name or "key" in name or name == "ppermute"

    def ring_bytes(tally):
        return sum(size for name, size in tally["bytes_by_exchange"].items() if is_of_attention(name))

    pairs = 4096 * 131072 - 4096 * 4095 / 2
    needed = 12 * 12 * 128 * pairs / 8  # on the mean rank
    full_bytes = KEY_ELEMENTS / 36 / 2 * 7 * (2 + 2 + 4)
    settings = [f"--{name.replace('__', '.')}={value}" for name, value in LONG_RING.items()]
    tallies = in_torch("--all_ranks", model__windows=4096, speed__compile=False, **LONG_RING)["ranks"]
    for tally in (*tallies, in_jax(*settings, "--model.windows=4096")):
        assert 0.8 * needed < tally["attention_flops"] <= 1.3 * needed
        assert 0 < ring_bytes(tally) < full_bytes / 3


def test_muon_adds_under_2_percent_to_the_reference_step(in_jax):
    added = in_jax("--optim.kind=muon")["matmul_flops"] - MATMUL_FLOPS
    assert 0.002 < added / (8 * (MATMUL_FLOPS + ATTENTION_FLOPS)) < 0.02  # the preset has 8 times the micro-batches


def test_offload_frees_12_gb_of_pytorchs_step_at_1m():
    """A third of that, in a third of the layers."""
    step = {"parallel.dp": 1, "train.global_batch_tokens": 2**20, "model.n_layers": 12}
    kept, offloaded = (on_mock("llama_1b_1m", step | more) for more in ({}, {"speed.offload": True}))
    assert kept["peak_bytes"] - offloaded["peak_bytes"] >= 12e9 / 3 and offloaded["host_bytes"] >= 12e9 / 3
