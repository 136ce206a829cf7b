"""On GPUs the planner chooses the layout that nobody has set. The GPUs are stand-ins."""

import json
import sys
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from common.backend import devices
from common.backend.choice import engine_of
from common.checkpoints.catalog import manifest_only
from common.cluster.job import free_port, torchrun_variables
from common.config.flags import parse_request
from common.config.keys import settings_of
from common.errors import InputError
from common.planning.machine import weakest_card
from common.planning.space import LAYOUT_KEYS
from common.plugins import load_plugins
from common.step.backend import BACKENDS, Gpu
from common.training.start import planned
from common.training.start.find import find_origin
from common.training.start.fitting import config_for_job
from experiments.helpers.harness import flags
from experiments.helpers.ranks import Ranks
from tests.jobs import server
from tests.support import column, run_forked

H100 = Gpu("NVIDIA H100 80GB HBM3", 84.9e9)
EIGHT_B = (
    "--config=/dev/null --model.d_model=4096 --model.n_layers=32 --model.n_heads=32 --model.n_kv_heads=8 "
    "--model.ffn_hidden=14336 --model.vocab_size=128256 --data.seq_len=131072"
)
# Its activations take about 0.2 GB, and a small card has room for half of them.
DEEP = {
    "config": "/dev/null",
    "model.d_model": 32,
    "model.n_layers": 32,
    "model.n_heads": 4,
    "model.ffn_hidden": 64,
    "model.vocab_size": 272,
    "data.train": "builtin:stdlib",
    "data.seq_len": 8192,
    "train.steps": 4,
    "train.global_batch_tokens": 16384,
}
SMALL = Gpu("Acme 9000", 0.35e9)


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(planned, "granted_memory", lambda: 1024e9)


def plain_start(words, gpus, backend="torch"):
    """The config, and the planner's lines of the banner."""
    engine = replace(engine_of(backend), count_gpus=lambda: len(gpus), find_gpus=lambda: gpus)
    origin = find_origin(parse_request(words.split()), None, backend, None, manifest_only)
    choice = planned.plan_here(origin, engine)
    config = config_for_job(origin.with_planned(choice), None, engine.count_gpus)
    return config, " ".join(choice.account) if choice else ""


def layout_of(run):
    sections = tomllib.loads((run / "config.toml").read_text())
    return {name: sections[name.split(".")[0]].get(name.split(".")[1]) for name in LAYOUT_KEYS}


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_would_not_fit_gets_a_layout_that_does_and_the_batch_that_it_had(backend):
    config, account = plain_start(EIGHT_B, [H100] * 8, backend)
    assert config.parallel.ranks == 8 and config.parallel.dp < 8
    assert config.train.global_batch_tokens == 8 * 131072
    assert "8 x H100" in account and "the defaults alone would take" in account


@pytest.mark.parametrize(
    ("given", "ranks"),
    [
        ({"parallel.cp": 4}, 8),
        ({"parallel.sharding": "zero1", "speed.offload": False, "parallel.tp": 2}, 8),
        ({"speed.recompute": "full", "parallel.cp_mode": "ulysses"}, 8),
        ({"parallel.dp": 1}, 1),
    ],
)
def test_a_key_that_is_set_stands(given, ranks):
    config, _ = plain_start(" ".join([EIGHT_B, *flags(given)]), [H100] * 8)
    assert settings_of(config) | given == settings_of(config) and config.parallel.ranks == ranks


@pytest.mark.parametrize("preset", ["demo", "llama_1b_32k", "fineweb_10bt"])
def test_a_preset_that_fits_and_waits_for_nothing_keeps_the_defaults(preset):
    on_gpus, _ = plain_start(f"--config={preset}", [H100] * 2)
    without, account = plain_start(f"--config={preset} --parallel.dp={on_gpus.parallel.dp}", [])
    assert on_gpus == without and on_gpus.parallel.ranks == 2 and not account


def test_a_cpu_run_is_not_planned_beside_gpus():
    config, account = plain_start(f"{EIGHT_B} --run.device=cpu", [H100] * 8)
    assert config.parallel.ranks == 1 and not account


def test_a_batch_of_few_sequences_is_spread_by_cp_or_tp():
    config, account = plain_start("--config=/dev/null --train.global_batch_tokens=4096", [H100] * 8)
    assert config.parallel.ranks == 8 and config.train.global_batch_tokens == 4096 and "would be refused" in account


def test_a_length_that_no_mesh_divides_gets_the_checks_own_refusal():
    with pytest.raises(InputError, match=r"data\.seq_len=2047 must be a multiple"):
        plain_start("--config=/dev/null --data.seq_len=2047 --parallel.cp=2", [H100] * 8)


def test_a_plugins_block_keeps_its_whole_sequence(tmp_path, request):
    request.addfinalizer(lambda: load_plugins(()))
    (tmp_path / "mixer.py").write_text("def torch_block(block): return block")
    config, _ = plain_start(f"{EIGHT_B} --data.seq_len=32768 --run.plugins={tmp_path}/mixer.py", [H100] * 8)
    assert config.parallel.dp == 8 and config.parallel.sharding == "fsdp"


def test_what_cannot_fit_is_refused_and_what_may_is_tried():
    """The reference run needs 46 GB on each of two cards."""
    fixed = (
        "--config=llama_1b_32k --speed.recompute=none --speed.mlp_chunk_tokens=0 --speed.offload=false "
        "--speed.offload_optimizer=false --parallel.sharding=zero1"
    )
    assert "MAY NOT FIT" in plain_start(fixed, [Gpu("Acme", 48e9)] * 2)[1]
    with pytest.raises(InputError, match=r"A card needs \d+\.\d GB more than the 22 .*: activations .* try --parallel"):
        plain_start(fixed, [Gpu("Acme", 24e9)] * 2)
    with pytest.raises(InputError, match=r"no layout fits 1 x H100.*use more GPUs"):
        plain_start(f"{EIGHT_B} --data.seq_len=4194304", [H100])


@pytest.mark.parametrize(
    ("gpus", "memory_gb", "tflops", "link_gb_s"),
    [
        ([H100], 80, 989, 450),
        ([H100, Gpu("NVIDIA A100-SXM4-40GB", 42.4e9)], 40, 312, 300),
        ([Gpu("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 10.2e9)], 10.2, 989 / 7, 450),
        ([Gpu("NVIDIA A100 80GB PCIe", 85.1e9)], 80, 312, 32),
        ([Gpu("NVIDIA A100-PCIE-40GB", 42.4e9)], 40, 312, 32),
        ([Gpu("NVIDIA GeForce RTX 4090", 25.3e9)], 25.3, 312, 32),
    ],
)
def test_the_weakest_card_counts(gpus, memory_gb, tflops, link_gb_s):
    card = weakest_card(gpus, None)
    assert (card.memory_gb, card.tflops, card.link_gb_s) == pytest.approx((memory_gb, tflops, link_gb_s))


def test_the_host_has_only_what_slurm_or_a_container_grants(tmp_path, monkeypatch):
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(total=2**40))
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert devices.granted_memory(tmp_path) == 2**40
    (tmp_path / "memory.max").write_text(f"{2**36}\n")
    assert devices.granted_memory(tmp_path) == 2**36
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1024")
    assert devices.granted_memory(tmp_path) == 2**30
    monkeypatch.setenv("SLURM_MEM_PER_GPU", "128")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    assert devices.granted_memory(tmp_path) == 2**28


FRAMEWORKS = {
    "torch": "cuda = N(device_count=lambda: 2, get_device_properties=lambda i: N(name='Acme', total_memory=10**9))",
    "jax": """
import os
limit = 10**9 * float(os.environ["XLA_CLIENT_MEM_FRACTION"])
local_devices = lambda: [N(platform="gpu", device_kind="Acme", memory_stats=lambda: {"bytes_limit": limit})] * 2
""",
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_reads_its_cards_in_another_process(backend, tmp_path, monkeypatch):
    (tmp_path / f"{backend}.py").write_text(f"from types import SimpleNamespace as N\n{FRAMEWORKS[backend]}")
    (tmp_path / "jax_plugins.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 2)))
    find = engine_of(backend).find_gpus
    assert getattr(find, "__wrapped__", find)() == [Gpu("Acme", pytest.approx(1e9))] * 2


@pytest.fixture
def start(monkeypatch):
    def on_gpus(run, gpus, settings, status=0):
        monkeypatch.setenv("STAND_IN_GPUS", json.dumps(gpus))
        return run_forked("tests.numpy_impl.train", *flags(settings | {"run.dir": run}), status=status)

    return on_gpus


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_keeps_its_layout_until_its_ranks_change_and_computes_the_same(start, tmp_path):
    run, sure = tmp_path / "run", DEEP | {"speed.offload": False, "parallel.cp": 1, "parallel.tp": 1}
    assert "planner " not in start(tmp_path / "cpu", [], DEEP)
    assert "planner     chose" in start(run, [SMALL] * 2, sure | {"train.stop_at": 1})
    first = layout_of(run)
    assert first["speed.recompute"] != "none" or first["speed.mlp_chunk_tokens"]

    assert "keeps its earlier choice" in start(run, [H100] * 4, sure | {"train.stop_at": 2})
    assert layout_of(run) == first
    start(tmp_path / "copy", [H100] * 2, {"config": run / "config.toml", "train.stop_at": 1})
    assert layout_of(tmp_path / "copy") == first

    start(tmp_path / "branch", [H100], {"checkpoint.resume_from": run, "train.stop_at": 3})
    assert "planner     chose" in start(run, [H100], sure)
    assert layout_of(run) == layout_of(tmp_path / "branch") == layout_of(tmp_path / "cpu")
    assert column(run) == column(tmp_path / "cpu")


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_that_was_never_planned_keeps_all_but_its_mesh(start, tmp_path):
    start(tmp_path / "run", [], DEEP | {"speed.recompute": "full", "train.stop_at": 1})
    start(tmp_path / "branch", [H100] * 2, {"checkpoint.resume_from": tmp_path / "run", "train.stop_at": 2})
    assert layout_of(tmp_path / "branch") == layout_of(tmp_path / "run") | {"parallel.dp": 2}


@pytest.mark.slow
@pytest.mark.thorough
def test_a_presets_batch_that_was_rounded_stays_so_when_the_planner_has_lowered_dp(start, tmp_path):
    """The preset's 524,288 tokens are one sequence of this length, and were rounded to one for each of two ranks."""
    shape = {name: value for name, value in DEEP.items() if name.startswith(("model.", "data.train"))}
    asked = shape | {"config": "fineweb_10bt", "data.val": "none", "data.eod_id": "auto", "model.n_kv_heads": 4}
    asked |= {"data.seq_len": 2**16, "model.head_dim": 8, "model.vocab_size": 257, "train.stop_at": 0}
    asked |= {"speed.recompute": "none", "speed.mlp_chunk_tokens": 0, "speed.offload": False}
    for _ in range(2):
        printed = start(tmp_path, [Gpu("Acme", 12e9)] * 2, asked)
        assert layout_of(tmp_path)["parallel.dp"] == 1 and "global_batch_tokens" not in printed
    assert "global_batch_tokens = 1048576" in (tmp_path / "config.toml").read_text()


@pytest.mark.slow
@pytest.mark.thorough
def test_hosts_with_unlike_cards_agree_on_a_layout_for_the_smaller(tmp_path):
    port, arguments = free_port(), flags(DEEP | {"run.dir": tmp_path / "run", "train.stop_at": 1})
    with Ranks(tmp_path / "logs") as ranks:
        for rank, gpu in enumerate((H100, SMALL)):
            variables = torchrun_variables(rank, 2, port) | {"STAND_IN_GPUS": json.dumps([gpu])}
            ranks.fork(
                server("torch"), ["tests.saboteur", "on_own_host", "tests.numpy_impl.train", *arguments], variables
            )
        assert set(ranks.statuses()) == {0}, ranks.log()
        assert "2 x Acme 9000 (speed and links guessed) and H100" in ranks.log()
        assert "the defaults alone would take" in ranks.log()
