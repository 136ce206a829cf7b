"""The search against trying every layout."""

import json
from dataclasses import replace
from itertools import product

import pytest

import twinring
from common.config.build import assemble, load_config
from common.config.checks import check_config, divisors
from common.config.keys import settings_of
from common.errors import InputError
from common.mesh.cards import CARDS
from common.planning.estimate import estimate
from common.planning.search import Search
from common.step.backend import BACKENDS
from common.tools.cli import plan

SHALLOW = {"model.n_layers": 4, "parallel.cp": 1, "train.global_batch_tokens": 131072}
EXPERTS = {"model.n_experts": 8, "model.expert_hidden": 2048, "data.document_mask": True}

# Its heads refuse tp=4 and Ulysses at cp=4, which the student's allow.
TEACHER = {"d_model": 3072, "n_layers": 4, "n_heads": 6, "head_dim": 128, "ffn_hidden": 16384, "windows": [4096, 0]}
TAUGHT = {"distill.teacher": "absent", "distill.model": TEACHER}


def every_layout(config, backend, card, count):
    choices = {
        "parallel.cp": divisors(count),
        "parallel.tp": divisors(card.per_node),
        "parallel.pp": divisors(count),
        "parallel.cp_mode": ["ring", "allgather", "ulysses", "hybrid"],
        "parallel.ep": divisors(count) if config.model.n_experts else [1],
        "parallel.sharding": ["zero1", "fsdp"],
        "parallel.shard_size": [None, "a node"] if count > card.per_node else [None],
        "speed.recompute": ["none", "selective", "full"],
        "speed.mlp_chunk_tokens": [0, 4096],
        "speed.offload": [False, True],
        "speed.offload_optimizer": [False, True],
    }
    base = settings_of(config)
    for values in product(*choices.values()):
        settings = base | dict(zip(choices, values, strict=True))
        cp, tp, pp = (settings[f"parallel.{axis}"] for axis in ("cp", "tp", "pp"))
        if cp * tp * pp > count or (cp == 1 and settings["parallel.cp_mode"] != "ring"):
            continue
        settings["parallel.dp"] = count // (cp * tp * pp)
        if settings["parallel.shard_size"]:
            settings["parallel.shard_size"] = card.per_node // tp
        if settings["parallel.shard_size"] == 1:  # which is no sharding
            continue
        try:
            check_config(variant := assemble(settings))
        except InputError:
            continue
        yield estimate(variant, backend, card)


@pytest.mark.parametrize(
    ("backend", "changes", "count", "per_node"),
    [("torch", {}, 4, 2), ("jax", {}, 4, 4), ("torch", TAUGHT, 4, 4), ("torch", EXPERTS, 2, 2)],
)
@pytest.mark.thorough
def test_the_ranking_is_that_of_trying_every_layout(backend, changes, count, per_node):
    config, card = load_config("llama_1b_32k", SHALLOW | changes), replace(CARDS["h100"], per_node=per_node)
    everything = list(every_layout(config, backend, card, count))
    sizes = sorted(found.memory.total / 0.9e9 for found in everything)
    shares = (0, 0.01, 0.1, 0.3, 0.6, 0.99)
    for memory_gb, host_gb in product([sizes[0] / 2, *(sizes[int(x * len(sizes))] * 1.01 for x in shares)], (1, 1024)):
        small = replace(card, memory_gb=memory_gb, host_gb=host_gb)
        fitting = [found for found in everything if found.fits(small)]
        best = {cp: min((x.time.total_s for x in fitting if x.layout.cp == cp), default=0) for cp in divisors(count)}
        ranked = Search(config, backend, small, count).ranked()
        assert [found.time.total_s for found in ranked] == pytest.approx(sorted(filter(None, best.values())), rel=1e-5)
        assert all(found.fits(small) for found in ranked)
        if not fitting:
            least = min(found.excess(small) for found in everything)
            assert Search(config, backend, small, count).nearest().excess(small) == pytest.approx(least)


def test_offloading_activations_wins_where_recomputing_attention_would_fit_too():
    config = load_config("llama_8b_128k", {"data.seq_len": 2**20, "parallel.cp": 32})
    small = replace(CARDS["h100"], memory_gb=45)
    recomputing = estimate(replace(config, speed=replace(config.speed, recompute="full")), "torch", small)
    best = Search(config, "torch", small, 32).fastest()
    assert recomputing.fits(small) and best.config.speed.offload
    assert best.tokens_per_s > 1.25 * recomputing.tokens_per_s


def test_under_the_mask_attention_is_not_trusted_to_hide_an_offload():
    asked = {"speed.recompute": "none", "speed.offload": True, "data.seq_len": 2**20, "parallel.cp": 32}
    configs = (load_config("llama_8b_128k", asked | {"data.document_mask": masked}) for masked in (False, True))
    plain, packed = (estimate(config, "torch", CARDS["h100"]).time for config in configs)
    copies = [next(one for one in time.transfers if "activations" in one.name) for time in (plain, packed)]
    assert plain.compute_s == packed.compute_s and copies[0].exposed_s == 0 < copies[1].exposed_s


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_8b_model_fits_one_card_at_128k_unless_the_host_is_small(backend):
    config = twinring.load_config("llama_8b_128k")
    best = twinring.plan(config, gpus=1, backend=backend)[0]
    assert best.memory_gb <= 72 and best.overrides["speed.offload_optimizer"]
    with pytest.warns(UserWarning, match=r"no layout fits; one does on \d+ cards.* GB more than"):
        assert twinring.plan(config, gpus=1, backend=backend, host_gb=64) == []


def test_the_plan_says_what_does_not_fit_and_by_how_much(capsys):
    flags = ["--config=llama_8b_128k", "--gpus=1", "--host_gb=160"]
    plan.run([*flags, "--json"])
    found = json.loads(capsys.readouterr().out)
    nearest, room = found["nearest"], found["assumptions"]["pinnable_gb"]
    plan.run(flags)
    text = capsys.readouterr().out
    assert not nearest["fits"] and " ".join(nearest["flags"]) in text
    assert f"host needs {nearest['host_gb'] - room:.1f} GB more" in text and "master weights and moments 96.4" in text


def test_the_usual_batch_is_planned_as_the_trainer_rounds_it(capsys):
    """One sequence for each of the eight ranks, and not the single one that 65,536 tokens come to."""
    plan.run(["--data.seq_len=65536", "--gpus=8", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["configured"]["dp"] == 8
    assert {one["overrides"]["train.global_batch_tokens"] for one in found["layouts"]} == {8 * 65536}
    options = twinring.plan(twinring.load_config("/dev/null", {"data.seq_len": 65536}), gpus=8)
    assert [option.overrides for option in options] == [one["overrides"] for one in found["layouts"]]


def test_an_offload_that_is_set_does_not_hide_the_layouts_that_recompute():
    config = load_config("llama_1b_32k", {"speed.offload": True, "parallel.dp": 4})
    search = Search(config, "torch", CARDS["h100"], 8, free=["speed.recompute"])
    modes = [replace(config, speed=replace(config.speed, recompute=mode)) for mode in ("none", "selective", "full")]
    least = min(estimate(one, "torch", CARDS["h100"]).time.total_s for one in modes)
    assert search.plainest_within(1.001 * least).time.total_s == pytest.approx(least)
