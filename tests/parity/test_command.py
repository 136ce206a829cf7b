"""`python -m parity_tests`, as far as it goes without starting a backend."""

import json
import re
from functools import partial

import pytest

from common.config.build import load_config
from common.config.sources import preset_names, read_config
from common.errors import InputError, exit_status
from parity_tests import __main__ as command
from parity_tests.case import LEVELS
from parity_tests.cases import cpu_cases, gpu_cases
from parity_tests.own_config import cases_for


@pytest.fixture
def parity(capsys, tmp_path):
    def run(*arguments, status):
        assert exit_status(partial(command.main, [f"--out={tmp_path / 'out'}", *arguments])) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def plenty_of_memory(monkeypatch):
    monkeypatch.setattr("parity_tests.own_config.free_bytes", lambda: 10**13)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--config=missing.toml"], "neither a file nor a preset"),
        (["--config="], "--config needs"),
        (["--parallel.cp=2"], "give --config too"),
        (["--only", "rnig*"], "matches no case"),
        (["--config=demo", "--model.dmodel=3"], "did you mean model.d_model"),
        (["--config=demo", "--data.train=shards"], "parity makes its own data"),
        (["--config=demo", "--train.steps=1"], "--train.steps=2"),
        (["--config=demo", "--model.d_model=100_000", "--model.ffn_hidden=100_000"], "lower --model.n_layers"),
        (["--out=/dev/null/report"], "cannot write to --out"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(parity, arguments, words):
    assert words in parity(*arguments, status=2)


def test_a_length_that_the_ring_cannot_split_is_refused_with_lengths_that_work(parity):
    said = parity("--config=demo", "--data.seq_len=100", "--parallel.cp=4", status=2)
    assert "try 96 or 104" in said
    for length in (96, 104):
        load_config("demo", {"data.seq_len": length, "parallel.cp": 4, "train.global_batch_tokens": 4 * length})
    with pytest.raises(InputError, match="try 96 or 104"):  # the trainers' own path
        load_config("demo", {"data.seq_len": 100, "parallel.cp": 4, "train.global_batch_tokens": 400})


@pytest.mark.slow
def test_each_backend_is_asked_for_its_gpus(monkeypatch):
    ask = command.ask_python
    monkeypatch.setattr(command, "ask_python", lambda program: ask(program) + "7")
    assert command.count_gpus() == {"torch": 7, "jax": 7}


@pytest.mark.slow
def test_without_a_gpu_the_gpu_cases_are_not_run_and_the_command_fails(parity, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "count_gpus", lambda: {"torch": 1, "jax": 0})
    assert "jax finds 0" in parity("--gpu", status=2)
    report = json.loads((tmp_path / "out/parity.json").read_text())
    assert {report["status"], *(case["status"] for case in report["cases"].values())} == {"not run"}


@pytest.mark.slow
def test_work_left_at_the_time_limit_fails_the_command(parity, tmp_path, monkeypatch):
    monkeypatch.setattr("parity_tests.suite.prepare_server", str)  # no job starts, so no server needs its imports
    assert "time limit" in parity("--only", "rope_1m", "--time_limit=1e-9", status=1)
    findings = json.loads(next(tmp_path.rglob("parity.json")).read_text())["findings"]
    assert [finding["timed_out"] for finding in findings] == [True, True]
    assert json.loads((tmp_path / "out/parity.json").read_text())["first_failure"]["case"] == "rope_1m"


def test_choosing_a_case_brings_the_one_that_it_is_compared_with(parity):
    assert re.findall(r"^\w+", parity("--list", "--only", "ring8_bf16", status=0), re.M) == ["ring2_bf16", "ring8_bf16"]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_becomes_small_cases_with_its_own_heads_and_mesh(plenty_of_memory, preset, on_gpu):
    asked = load_config(preset)
    cases, _ = cases_for(read_config(preset), {}, on_gpu)
    config = cases[0].config
    left_out = {"ring", "block"} if asked.parallel.tp > 1 else {"block"} if asked.model.n_experts else set()
    left_out |= {"rope", "linear", "ring", "block"} if asked.parallel.pp > 1 else set()
    assert (cases[0].precision, cases[0].levels) == ("fp64", tuple(level for level in LEVELS if level not in left_out))
    assert config.data.seq_len <= 256 and config.train.steps <= 20
    for name in ("model.d_model", "model.n_kv_heads", "parallel.cp", "parallel.cp_mode", "parallel.sharding"):
        section, key = name.split(".")
        assert getattr(getattr(config, section), key) == getattr(getattr(asked, section), key)
    assert all(case.config.rope == asked.rope for case in cases)


def test_what_was_made_smaller_is_told_and_a_flag_is_never_changed(plenty_of_memory):
    flags = {"model.n_layers": 5, "data.seq_len": 512}
    cases, changes = cases_for(read_config("llama_1b_32k") | flags, flags, on_gpu=False)
    assert [case.precision for case in cases] == ["fp64", "bf16"]
    assert (cases[1].config.model.n_layers, cases[1].config.data.seq_len) == (5, 512)
    assert "model.vocab_size: 50304 -> 1024" in changes


def test_a_model_made_smaller_keeps_both_kinds_of_layer_and_the_oracle_takes_any_mix_of_parts(plenty_of_memory):
    parts = {"model.windows": (1024,) * 5 + (0,), "model.sinks": True, "model.norms": "post", "model.logit_divisor": 2}
    parts |= {"model.delta_layers": (True, True, True, False), "model.attention_gate": True, "lora.rank": 2}
    case = cases_for(read_config("llama_1b_32k") | parts, {}, on_gpu=False)[0][0]
    assert case.config.model.delta_layers == (True, False)
    assert {"q", "in_qkv", "in_z", "out"} < set(case.config.lora.targets)
    assert (case.config.model.n_layers, case.config.model.windows, case.config.data.seq_len) == (2, (85, 0), 256)
    assert case.beyond_oracle is None


def test_a_model_made_smaller_keeps_a_layer_for_each_stage_and_its_rope_is_checked_on_one(plenty_of_memory):
    cases, _ = cases_for(read_config("llama_1b_32k") | {"parallel.pp": 3}, {}, on_gpu=False)
    assert (cases[0].config.parallel.pp, cases[0].config.model.n_layers) == (3, 3)
    assert cases[0].levels == ("norm", "kernel", "start", "loss", "gradients", "update", "training", "handover")
    assert (cases[-1].config.parallel.pp, cases[-1].levels) == (1, ("rope",))


def test_a_config_that_starts_from_a_model_checks_that_model(plenty_of_memory, tmp_path):
    sizes = {"hidden_size": 40, "num_hidden_layers": 3, "num_attention_heads": 5, "intermediate_size": 24}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 99, **sizes}))
    cases, _ = cases_for({"checkpoint.init_from": str(tmp_path)}, {}, on_gpu=False)
    assert (cases[0].config.model.n_heads, cases[0].config.checkpoint.init_from) == (5, None)


def test_a_config_on_pairs_checks_its_objective_and_under_a_window_has_the_prompt_twice(plenty_of_memory):
    given = read_config("demo") | {"preference.kind": "ipo"}
    config = cases_for(given, {}, on_gpu=False)[0][0].config
    assert config.data.pairs and config.data.share_prompts and config.preference.kind == "ipo"
    assert not cases_for(given | {"model.windows": (8,)}, {}, on_gpu=False)[0][0].config.data.share_prompts
    assert not cases_for(given | {"data.pairs": False}, {}, on_gpu=False)[0][0].config.data.pairs


def test_a_large_teacher_keeps_its_width_and_its_larger_vocabulary(plenty_of_memory, tmp_path):
    sizes = {"hidden_size": 640, "num_hidden_layers": 30, "num_attention_heads": 5, "intermediate_size": 24}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 60_000, **sizes}))
    cases, changes = cases_for(read_config("llama_1b_32k") | {"distill.teacher": str(tmp_path)}, {}, on_gpu=False)
    teacher = cases[0].teacher.model
    assert (teacher.d_model, teacher.n_layers, teacher.vocab_size) == (640, 2, 1032)
    assert "distill.model's n_layers: 30 -> 2" in changes


def test_every_gpu_case_is_a_valid_config_and_every_name_is_its_own():
    cases = [*cpu_cases(), *gpu_cases()]
    assert len({case.name for case in cases}) == len(cases)
    assert {case.gpus for case in gpu_cases()} == {1, 2, 4}


def test_the_default_run_has_every_level_in_every_type_and_every_mode_with_documents():
    cases = cpu_cases()
    assert {(level, case.precision) for case in cases for level in case.levels} >= {
        (level, precision) for level in LEVELS for precision in ("fp64", "fp32", "bf16")
    }
    assert {case.config.parallel.cp for case in cases if "ring" in case.levels} >= {1, 2, 3, 4, 8}
    trained = [case.config for case in cases if "gradients" in case.levels]
    assert len({config.parallel.cp_mode for config in trained if config.data.document_mask}) == 4
    assert len({config.parallel.sharding for config in trained}) == len({c.speed.recompute for c in trained}) == 3
