import re
from dataclasses import replace

import pytest

from common.config.build import assemble, load_config
from common.config.flags import parse_request
from common.errors import InputError
from common.mesh.cards import CARDS, peak_tflops
from common.mesh.layout import Layout
from common.model.table import parameters
from common.planning.advice import advice
from common.planning.choice import choose
from common.planning.estimate import estimate
from common.planning.memory import footprint
from common.planning.plan import make_plan
from common.planning.space import LAYOUT_KEYS
from common.planning.timing import step_time
from common.step.backend import BACKENDS
from common.tools.cli import plan

H100 = CARDS["h100"]


def with_flags(preset, flags):
    return assemble(parse_request([f"--config={preset}", *flags.split()]).settings)


@pytest.mark.parametrize(
    ("preset", "published"), [("gpt_oss_20b_128k", 20.91e9), ("gemma3_27b_128k", 27.01e9), ("qwen3_5_9b_256k", 8.95e9)]
)
def test_the_presets_of_published_models_have_their_size_and_fit(preset, published):
    config = with_flags(preset, "")
    assert sum(row.size for row in parameters(config.model)) == pytest.approx(published, abs=0.005e9)
    assert all(footprint(config, Layout.of(config), backend).fits(H100) for backend in BACKENDS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_deepseek_r1_has_its_published_size_and_fits_as_its_preset_says(backend):
    config, in_four = with_flags("deepseek_r1_lora", ""), with_flags("deepseek_r1_lora", "--parallel.pp=4")
    assert sum(row.size for row in parameters(config.model) if not row.trains) == pytest.approx(671e9, abs=0.5e9)
    assert [estimate(config, backend, card).fits(card) for card in (CARDS["h200"], H100)] == [True, False]
    assert estimate(in_four, backend, H100).fits(H100)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stage_holds_its_own_layers_for_as_many_micro_batches_as_stages_are_left(backend):
    whole, staged = (
        estimate(with_flags("llama_1b_32k", f"--parallel.dp=1 --parallel.pp={pp}"), backend, H100) for pp in (1, 4)
    )
    for (stage, memory), kept in zip(staged.stages.items(), (4, 3, 2, 1), strict=True):
        assert memory.activations == pytest.approx(kept * len(stage.layers) / 36 * whole.memory.activations)
    assert sum(memory.optimizer for memory in staged.stages.values()) == pytest.approx(whole.memory.optimizer)
    assert staged.memory.total == max(memory.total for memory in staged.stages.values())
    stream = next(one for one in staged.time.transfers if "stages" in one.name)
    assert stream.sent_bytes == 2 * 16 * 16384 * 1536 * 4 and stream.exposed_s == stream.seconds
    assert 19 / 16 < staged.time.total_s / (whole.time.compute_s / 4) < 1.1 * 19 / 16


def test_stages_are_chosen_only_across_a_slow_network():
    config = with_flags("llama_8b_128k", "--data.seq_len=8192 --parallel.cp=1 --train.global_batch_tokens=262144")
    cards = (replace(H100, network_gb_s=rate) for rate in (50, 0.5))
    assert [choose(config, "torch", card, 16, LAYOUT_KEYS).layout.pp for card in cards] == [1, 2]


def test_deltanet_sends_only_states_and_hides_no_ring():
    def transfers(flags):
        time = estimate(with_flags("qwen3_5_9b_256k", f"--parallel.dp=1 {flags}"), "torch", H100).time
        return {one.name: one for one in time.transfers}, time.total_s

    hybrid, step_s = transfers("")
    a_slot = 32 * 128 * 256 * 4 + 3 * 8192 * 2
    states = hybrid["DeltaNet's states"]  # of 16 rows and 24 layers, thrice, from 2 slots of 15 other ranks
    assert states.sent_bytes == 16 * 24 * 3 * 2 * 15 * a_slot and states.exposed_s < 0.01 * step_s
    only_attention, _ = transfers("--model.delta_layers=false --model.n_layers=8")
    assert hybrid["keys, round the ring"][1:] == pytest.approx(only_attention["keys, round the ring"][1:])
    assert not any("keys" in name for name in transfers("--model.delta_layers=true")[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_without_any_attention_there_is_a_plan_whose_tp_divides_the_key_heads(backend):
    config = with_flags("qwen3_5_9b_256k", "--model.delta_layers=true --model.delta_key_heads=1 --model.n_layers=2")
    ranked = make_plan(config, backend, H100, 4, 0.45).ranked
    assert ranked and {found.layout.tp for found in ranked} == {1}


def test_the_plan_is_labelled_and_its_flags_give_the_layouts_that_it_ranked(capsys):
    plan.run(["--config", "llama_1b_32k", "--gpu", "A100-40", "--gpus", "4", "--tokens", "10e9"])
    printed = capsys.readouterr().out
    assert printed.startswith("An estimate") and "DOES NOT FIT" in printed
    rows = re.findall(r"^ +([\d.]+) +([\d,]+) +([\d.]+)  (--.*)", printed, re.MULTILINE)
    assert len(rows) == 3
    for gigabytes, rate, days, flags in rows:
        found = estimate(with_flags("llama_1b_32k", flags), "torch", CARDS["a100-40"])
        assert found.layout.world == 4 and found.memory.total / 1e9 == pytest.approx(float(gigabytes), abs=0.05)
        assert float(gigabytes) < 36
        assert float(days) == pytest.approx(10e9 / int(rate.replace(",", "")) / 86400, rel=0.01)


def test_the_logged_mfu_gives_the_logged_step_time():
    assert estimate(load_config("llama_1b_32k"), "torch", CARDS["h200"], 0.307).time.total_s == pytest.approx(
        14.47, 0.01
    )


def test_a_ring_is_exposed_where_the_network_is_slow():
    config = load_config("llama_1b_32k", {"parallel.cp": 16})
    exposed = [estimate(config, "torch", replace(H100, per_node=size)).time.transfers[0].exposed_s for size in (16, 8)]
    assert exposed[0] == 0 < exposed[1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("preset", "dp"), [("llama_1b_32k", 1), ("llama_8b_128k", 1), ("llama_1b_1m", 1)])
def test_the_presets_fit_80_gb_cards(preset, dp, backend):
    assert estimate(load_config(preset, {"parallel.dp": dp}), backend, H100).memory.total < H100.usable_bytes


@pytest.mark.parametrize("capacity", [80e9, 24e9, 12e9])
def test_the_advice_after_running_out_names_a_layout_that_needs_less(capacity):
    config = load_config("llama_1b_32k", {"parallel.dp": 1})
    flags = advice(config, Layout.of(config), "torch", "cuda", capacity).partition(", try ")[2]
    before, after = (estimate(c, "torch", H100).memory.total for c in (config, with_flags("llama_1b_32k", flags)))
    assert after < 0.9 * min(capacity, before)


def test_too_few_cards_get_the_number_that_would_do(capsys):
    plan.run(["--config=llama_8b_128k", "--gpus=1", "--host_gb=1"])
    assert re.search(r"No layout fits\..*On 4 cards", capsys.readouterr().out, re.DOTALL)


def test_fp8_is_planned_only_for_a_card_that_has_it(capsys):
    flags = ["--config=llama_1b_32k", "--precision.fp8_layers=qkv,wo,mlp"]
    with pytest.raises(InputError, match=r"this is A100 80 GB; use --precision\.fp8_layers=none"):
        plan.run([*flags, "--gpu=a100"])
    plan.run(flags)
    assert "assuming that FP8 makes a Linear" in capsys.readouterr().out


def test_jax_is_planned_with_the_workspace_of_its_packed_calls():
    """Ten documents a call in place of one, each with 8 bytes for every element of 16,384 x 12 x 128 queries."""
    configs = (load_config("llama_1b_32k", {"data.document_mask": masked}) for masked in (False, True))
    plain, packed = (estimate(config, "jax", H100).memory.total for config in configs)
    assert packed - plain == pytest.approx(9 * 8 * 16384 * 12 * 128)


def test_a_plan_needs_a_config():
    with pytest.raises(InputError, match="give --config"):
        plan.run(["--gpus=8"])


def test_a_reduction_over_whole_nodes_uses_all_of_their_links_and_a_rings_hop_only_one():
    config = load_config("llama_1b_32k", {"parallel.dp": 1, "parallel.cp": 16})
    transfers = step_time(config, Layout.of(config), "torch", CARDS["h100"]).transfers
    assert [round(transfer.sent_bytes / transfer.seconds / 0.7e9) for transfer in transfers] == [50, 400, 400]


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H800", 989),
        ("NVIDIA H800 PCIe", 756),
        ("NVIDIA H800 NVL", 835),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 312 * 3 / 7),
        ("NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb", 989 / 7),
        ("AMD Instinct MI250X / MI250", 191.5),
    ],
)
def test_a_part_of_a_card_and_a_slower_sibling_have_their_own_peak(name, tflops):
    assert peak_tflops(name) == pytest.approx(tflops)


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_lora_saves_10_gb_a_card_at_128k_and_fits_two_cards_at_32k(backend):
    def gigabytes(flags):
        return estimate(with_flags("llama_8b_128k", flags), backend, CARDS["h100"]).memory.total / 1e9

    assert gigabytes("--lora.rank=16") < gigabytes("") - 10
    assert gigabytes("--lora.rank=16 --data.seq_len=32768 --parallel.cp=2 --parallel.sharding=zero1") < 72
