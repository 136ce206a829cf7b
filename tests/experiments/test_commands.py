"""The demo, the GPU check and the benchmarks, each at its smallest."""

import csv
import fnmatch
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from common.config.build import load_config
from common.errors import Fault, InputError
from experiments import ablation, benchmark, demo, gpu_check
from experiments.helpers import scenarios, timing
from experiments.helpers.clock import Clock
from experiments.helpers.harness import TIMED_OUT, Outcome, flags, run_job
from experiments.helpers.lockstep import Lockstep
from parity_tests.cases import gpu_cases
from parity_tests.judge import Finding
from parity_tests.report import Report
from tests.support import TINY, run_forked, run_module

SMALL = flags({name: value for name, value in TINY.items() if name != "config"})


@pytest.mark.slow
@pytest.mark.thorough
def test_the_demo_ends_by_showing_that_the_curves_agree(tmp_path):
    printed = run_module("experiments.demo", *SMALL, cwd=tmp_path)
    assert printed.splitlines()[-1].startswith("The curves agree") and (tmp_path / "runs/0001/curves.png").exists()
    assert printed.count("step   0, loss ") == 2 and "grad norm" not in printed
    assert "grad norm" in (tmp_path / "runs/0001/jax.log").read_text()


@pytest.mark.slow
def test_the_demo_fails_where_they_do_not(tmp_path, capsys):
    assert demo.compare(np.ones(20), np.full(20, 1.001), tmp_path, {"torch": 1, "jax": 1}) == 1
    assert "DO NOT AGREE" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.thorough
def test_the_gpu_checks_cpu_mode_passes_and_claims_nothing_of_a_gpu(tmp_path):
    run_module("experiments.gpu_check", "--cpu", "--parts=kernels,fp8", f"--out={tmp_path}", timeout=900)
    report = json.loads((tmp_path / "report.json").read_text())
    status = {row["check"]: row["status"] for row in report["checks"]}
    assert {name: found for name, found in status.items() if "steps" in name} == {
        "torch steps of demo, fp8": "passed",
        "jax steps of demo, fp8": "passed",
    }
    for documents in ("documents", "balanced documents"):
        assert status[f"torch cpu, ring of 4, {documents}"] == status[f"jax tiled, ring of 4, {documents}"] == "passed"
    assert {found for name, found in status.items() if "cudnn" in name or "flash" in name} == {"not run"}
    assert "says nothing about any GPU" in report["machine"]


@pytest.mark.rehearsal
@pytest.mark.parametrize(("part", "checks"), [("job", 1), ("tools", 2), ("hang", 2), ("profile", 2)])
def test_a_part_of_the_gpu_check_passes_its_rehearsal(tmp_path, part, checks):
    run_module("experiments.gpu_check", "--cpu", f"--parts={part}", "--minutes=15", f"--out={tmp_path}", timeout=1000)
    rows = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert [row["status"] for row in rows] == ["passed"] * checks


def check_a_card(monkeypatch, out, outcome_of, *arguments, cards=1):
    """The exit status, the report's rows, and each job's module, flags and time limit."""
    jobs = []
    monkeypatch.setattr(gpu_check, "find_cards", lambda: [("NVIDIA H100", 80)] * cards)
    monkeypatch.setattr(gpu_check, "run_job", lambda *job: jobs.append(job) or outcome_of(job[0]))
    monkeypatch.setattr("sys.argv", ["gpu_check", f"--out={out}", *arguments])
    return gpu_check.main(), json.loads((out / "report.json").read_text())["checks"], jobs


@pytest.mark.parametrize(("cards", "peer"), [(1, "transformers"), (2, "torch_cp")])
def test_the_gpu_check_goes_on_after_a_failure(tmp_path, monkeypatch, cards, peer):
    status, rows, jobs = check_a_card(monkeypatch, tmp_path, lambda _: Outcome(None, "exit status 139"), cards=cards)
    assert status == 1 and [row["status"] for row in rows] == ["FAILED"] * 5 + ["not run", "FAILED"] + ["not run"] * 6
    steps = {job[0]: "--lone_rank" in job for module, job, _ in jobs if module == "experiments.measure"}
    peers = {f"--system={name}": False for name in (peer, "trl", "torchtitan", "olmo_core")}
    assert steps == {"--system=torch": cards == 1, "--system=jax": cards == 1, **peers}


def test_the_gpu_check_does_not_pass_what_it_had_no_time_for(tmp_path, monkeypatch):
    status, rows, jobs = check_a_card(monkeypatch, tmp_path, None, "--minutes=0.1")
    assert status == 1 and not jobs and [row["status"] for row in rows] == ["unfinished"] * 13
    assert all("--minutes" in row["detail"] for row in rows)


def test_the_remedy_for_an_unfinished_check_gives_it_more_time(tmp_path, monkeypatch):
    def hang_in_parity(module):
        return Outcome(None, TIMED_OUT if module == "parity_tests" else None)

    status, (row,), jobs = check_a_card(monkeypatch, tmp_path, hang_in_parity, "--parts=kernels,parity_runs")
    assert (status, row["status"]) == (1, "unfinished")
    remedy = row["detail"].split("'")[1].split()
    _, _, ((module, _, limit_s),) = check_a_card(monkeypatch, tmp_path, hang_in_parity, *remedy)
    assert module == "parity_tests" and limit_s > 2 * jobs[-1][2]


@pytest.mark.parametrize("problem", [TIMED_OUT, "exit status 1"])
@pytest.mark.parametrize(("also_wrong", "status"), [(False, "unfinished"), (True, "FAILED")])
def test_a_parity_case_that_failed_is_not_hidden_by_one_that_ran_out_of_time(
    tmp_path, monkeypatch, problem, also_wrong, status
):
    def parity(_module):
        findings = [Finding("slow", "bf16", "ring", "jax", "FAILED", timed_out=True)]
        findings += [Finding("wrong", "bf16", "ring", "torch", "FAILED")] * also_wrong
        (tmp_path / "parity_runs").mkdir()
        Report(findings).write_json(tmp_path / "parity_runs/parity.json")
        return Outcome(None, problem)

    exit_status, (row,), _ = check_a_card(monkeypatch, tmp_path, parity, "--parts=parity_runs")
    assert (exit_status, row["status"]) == (1, status) and str(tmp_path / "parity_runs") in row["detail"]
    assert ("in wrong;" in row["detail"]) == also_wrong


def test_the_parts_have_8_minutes_each_and_every_gpu_case_between_them(tmp_path, monkeypatch):
    _, _, jobs = check_a_card(monkeypatch, tmp_path, lambda _: Outcome(None, "exit status 139"), "--parts=all")
    assert all(120 < limit_s < 480 for *_, limit_s in jobs)
    patterns = [word for module, job, _ in jobs if module == "parity_tests" for word in job[job.index("--only") + 1 :]]
    names = [case.name for case in gpu_cases()]
    assert sorted(name for pattern in patterns for name in fnmatch.filter(names, pattern)) == sorted(names)


def test_only_ranks_that_must_share_a_card_pose_as_hosts():
    sharing, apart = ([scenarios.rank_variables(rank, 2, 1234, cards) for rank in range(2)] for cards in (1, 2))
    assert len({rank["NCCL_HOSTID"] for rank in sharing}) == 2 and {rank["LOCAL_RANK"] for rank in sharing} == {"0"}
    assert not any("NCCL_HOSTID" in rank for rank in apart) and [rank["LOCAL_RANK"] for rank in apart] == ["0", "1"]


@pytest.mark.parametrize("norm", [1.4, np.nan])
def test_a_mesh_whose_gradient_differs_fails(norm):
    alone = np.array([[5.0], [1.0]])
    assert "within 1.0e-03" in scenarios.judge_mesh(np.array([[5.0], [1.001]]), alone, "bf16")
    with pytest.raises(Fault):
        scenarios.judge_mesh(np.array([[5.0], [norm]]), alone, "bf16")


@pytest.mark.slow
def test_a_lone_rank_computes_the_same_on_both_backends(tmp_path):
    losses = {}
    for name, system, cp in (("torch", "torch", 2), ("jax", "jax", 2), ("whole", "torch", 1)):
        job = TINY | {"parallel.cp": cp, "system": system, "warmup": 0, "steps": 2, "out": tmp_path / name}
        run_forked("experiments.measure", *flags(job), *["--lone_rank"] * (cp > 1))
        losses[name] = json.loads((tmp_path / name).read_text())["losses"]
    assert losses["torch"] == pytest.approx(losses["jax"], rel=1e-5)
    assert losses["torch"] == pytest.approx(np.divide(losses["whole"], 2), rel=0.02)  # half of the tokens


@pytest.mark.slow
@pytest.mark.thorough
def test_the_benchmarks_peer_computes_the_same_loss(tmp_path):
    options = ["--shapes=1x2048+documents", "--systems=torch,transformers,torchtitan", "--rounds=1", "--steps=1"]
    options += ["--warmup=1"]
    run_module("experiments.benchmark", *options, *SMALL, f"--out={tmp_path}")
    with (tmp_path / "benchmark.csv").open() as file:
        ours, peer, absent = csv.DictReader(file)
    assert "needs a GPU" in absent["problem"] and not absent["tokens_per_s"]
    assert float(ours["first_loss"]) == pytest.approx(float(peer["first_loss"]), rel=1e-6)
    assert float(ours["over_best_peer"]) == float(ours["tokens_per_s"]) / float(peer["tokens_per_s"])


@pytest.mark.slow
def test_a_job_past_its_memory_cap_is_reported_as_out_of_memory():
    outcome = run_job("experiments.measure", ["--system=torch", "--config=benchmark"], cap_gb=0.05)
    assert outcome.problem == "out of memory"


def time_three_jobs(**options):
    timings = [timing.Timing({"system": name}, {"system": name}) for name in "abc"]
    return timing.time_in_rounds(timings, SimpleNamespace(steps=1, warmup=1, timeout_s=1, cap_gb=None, **options))


def test_jobs_alternate_and_one_that_fails_drops_out(monkeypatch):
    names = ("peak_mb", "idle_mb", "first_step_s", "flops_per_token", "ranks", "device", "kernel")
    order, facts = [], dict.fromkeys(names, 1)

    def run(_module, arguments, *_):
        order.append(arguments[-1][-1])
        result = facts | {"tokens_per_s": [len(order)], "losses": [1]}
        return Outcome(result, "timed out" if order[-1] == "b" else None)

    monkeypatch.setattr(timing, "run_job", run)
    first, second, _ = time_three_jobs(rounds=3, by_step=False)
    assert "".join(order) == "abcacac"
    assert [first[name] for name in ("slowest", "tokens_per_s", "fastest")] == [1, 4, 6]
    assert second == {"system": "b", "problem": "timed out"}


def take_steps(lockstep, steps, step):
    clock = Clock(lockstep)
    for _ in range(steps):
        clock.start()
        step()
        clock.stop()


def test_live_jobs_step_in_turn_and_go_on_without_one_that_has_left(tmp_path):
    order = []

    def job(lockstep, name, steps):
        take_steps(lockstep, steps, partial(order.append, name))
        lockstep.drop()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, Lockstep.for_jobs(tmp_path, 3)[::-1], "cba", (3, 1, 3)))
    assert "".join(order) == "abcacac"


def test_by_step_a_job_starts_only_once_the_one_before_has_taken_a_step(monkeypatch):
    order = []

    def run(_module, arguments, *_):
        lockstep, name = (word.partition("=")[2] for word in arguments[-2:])
        order.append(name.upper())
        take_steps(Lockstep(Path(lockstep)), 2, partial(order.append, name))
        return Outcome(None, "the end")

    monkeypatch.setattr(timing, "run_job", run)
    time_three_jobs(rounds=1, by_step=True)
    assert "".join(order) == "AaBbCcabc"


def test_a_shape_is_refused_with_the_form_that_works():
    with pytest.raises(InputError, match="ROWSxLENGTH"):
        benchmark.shape_settings("8*512")


def test_an_ablation_leaves_out_what_is_off_already():
    config = load_config("llama_1b_32k", {"parallel.load_balance": "none"})
    switches = ablation.switches(config, "torch", on_cpu=False)
    assert "head-tail balance" not in switches and switches["compiled blocks"] == {"speed.compile": False}
    for change in switches.values():
        assert load_config("llama_1b_32k", {"parallel.load_balance": "none"} | change) != config
