"""The batch script's decisions, with stand-ins for srun and scontrol."""

import os
import subprocess

import pytest

from common.errors import InputError
from common.tools.cli import sbatch
from common.training.stop import END_TIME, TIME_LIMIT
from tests.support import ROOT

SCRIPT = ROOT / "configs/slurm/train.sbatch"
WARNED = 'kill -USR1 $PPID; until [ -e "$RUN/STOP" ]; do sleep 0.01; done'
HUNG = 'touch "$RUN/hang_report.json"; exit 1'


def state(name, reason=""):
    return f"""echo '{{"state": "{name}", "reason": "{reason}"}}' > "$RUN/status.json\""""


@pytest.fixture
def submit(tmp_path):
    """Runs the script with `step` as the job. Returns its status, whether it requeued, and srun's arguments."""

    def submit(step, launcher="torch", *flags, shown="node1", script=None, **slurm):
        stand_ins = {"srun": f'printf "%s\\n" "$@" > called; {step}', "scontrol": f'echo "$@" >> asked; echo {shown}'}
        for name, body in stand_ins.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "my run").mkdir(exist_ok=True)
        for name in ("asked", "called"):
            (tmp_path / name).write_text("")
        job = {"JOB_ID": "7", "NTASKS_PER_NODE": "4", "JOB_NUM_NODES": "2", "JOB_NODELIST": "node[1-2]"}
        variables = {f"SLURM_{name}": value for name, value in (job | slurm).items()}
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RUN": "my run", "MAX_RESTARTS": "2"}
        command = ["bash", "-c", script] if script else ["bash", SCRIPT, launcher, "my run", *flags]
        status = subprocess.run(command, cwd=tmp_path, env=variables, timeout=60).returncode
        return status, "requeue 7" in (tmp_path / "asked").read_text(), (tmp_path / "called").read_text().splitlines()

    return submit


@pytest.mark.parametrize(
    ("step", "status", "requeues"),
    [
        pytest.param(state("finished"), 0, False, id="finished"),
        pytest.param(state("stopped"), 0, False, id="stopped by its user"),
        pytest.param(f"{WARNED}; {state('stopped')}", 0, True, id="out of time"),
        pytest.param(f"{WARNED}; {state('finished')}", 0, False, id="finished just in time"),
        pytest.param(f"kill -TERM $PPID; sleep 0.1; {HUNG}", 1, False, id="cancelled"),
        pytest.param("exit 2", 2, False, id="bad input"),
        pytest.param("exit 1", 1, False, id="gave up"),
    ],
)
def test_it_requeues_only_a_run_that_can_go_on(step, status, requeues, submit, tmp_path):
    assert submit(step)[:2] == (status, requeues)
    assert not (tmp_path / "my run/STOP").exists()


def test_a_run_that_stopped_itself_in_time_is_requeued_but_not_for_an_earlier_starts_reason(submit):
    assert submit(state("stopped", TIME_LIMIT))[:2] == (0, True)
    assert submit("exit 2")[:2] == (2, False)


@pytest.mark.parametrize(("every", "requeues"), [(0, False), (250, True)])
def test_a_run_that_saves_nothing_is_not_begun_again_for_ever(every, requeues, submit, tmp_path):
    (tmp_path / "my run").mkdir()
    (tmp_path / "my run/config.toml").write_text(f"[eval]\nevery = 0\n\n[checkpoint]\nevery = {every}\n")
    assert submit(state("stopped", TIME_LIMIT))[1] == requeues


@pytest.mark.parametrize(
    ("slurm", "told"),
    [
        ({"JOB_END_TIME": "1800000000"}, "1800000000"),
        ({"shown": "StartTime=1700000000 EndTime=1800000001"}, "1800000001"),
        ({"shown": "StartTime=1700000000 EndTime=Unknown"}, ""),
    ],
)
def test_the_trainer_is_told_when_the_job_ends(slurm, told, submit, tmp_path):
    submit(f'printf %s "${END_TIME}" > told', **slurm)
    assert (tmp_path / "told").read_text() == told


def test_a_second_run_folder_is_refused(submit):
    assert submit("true", "torch", "--run.dir=elsewhere") == (2, False, [])


def test_a_fault_is_requeued_a_bounded_number_of_times(submit):
    assert [submit(HUNG)[1] for _ in range(3)] == [True, True, False]


def test_flags_reach_the_trainer_as_they_were_typed(submit):
    called = submit("true", "jax", "--data.train=a b/*.bin")[2]
    assert called[-4:] == ["-m", "jax_impl.train", "--run.dir=my run", "--data.train=a b/*.bin"]


@pytest.mark.parametrize("launcher", ["torch", "jax", "torchrun"])
def test_the_ranks_get_the_scripts_environment_whatever_sbatch_was_told_to_export(submit, launcher):
    assert "--export=ALL" in submit("true", launcher, EXPORT_ENV="NONE")[2]


def test_torchrun_gets_one_task_a_node_and_the_restarts(submit):
    _, requeued, called = submit(HUNG, "torchrun")
    assert {"--ntasks=2", "--nproc-per-node=4", "--max-restarts=2", "--rdzv-endpoint=node1:29007"} <= set(called)
    assert not requeued


def test_an_unknown_launcher_is_refused(submit):
    assert submit("true", "tensorflow") == (2, False, [])


@pytest.mark.parametrize(
    ("when", "ended", "requeues"), [("2026", "stopped", 1), ("None", "stopped", 0), ("2026", "finished", 0)]
)
def test_a_job_that_saved_for_a_preemption_requeues_itself(when, ended, requeues, submit):
    assert submit(state(ended), shown=f"PreemptTime={when}")[1] == requeues


def test_a_task_of_an_array_requeues_itself_alone(submit, tmp_path):
    submit(f"{WARNED}; {state('stopped')}", ARRAY_JOB_ID="7", ARRAY_TASK_ID="3")
    assert (tmp_path / "asked").read_text().endswith("requeue 7_3\n")


def test_with_no_flags_the_command_prints_the_script_as_it_is(capsys):
    sbatch.run([])
    assert capsys.readouterr().out == SCRIPT.read_text()


def test_the_printed_script_asks_for_the_resources_and_gives_the_trainer_the_users_words(submit, capsys):
    words = ["--config", "demo", "--data.train=it's $(echo a) `echo b` \\1 *;\n#c", "--train.stop-at", "5"]
    resources = ["--nodes=2", "--gpus-per-node", "4", "--time=1-12:00:00", "--mem=500G"]
    sbatch.run([*resources, "--", "twinring", "train", "--run.dir", "my run", *words, "--backend=jax"])
    script = capsys.readouterr().out
    asked = [line.removeprefix("#SBATCH --") for line in script.partition("\nset ")[0].splitlines()]
    assert {"nodes=2", "ntasks-per-node=4", "gpus-per-node=4", "time=1-12:00:00", "mem=500G"} <= set(asked)
    assert not {"ntasks-per-node=8", "gpus-per-node=8", "time=24:00:00"} & set(asked)
    status, _, called = submit(state("finished"), script=script)
    assert status == 0 and "\n".join(called).endswith("\n".join(["jax_impl.train", "--run.dir=my run", *words]))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nodes=0", "--nodes=0 must be above 0"),
        ("--time=2h", "HOURS:MM:SS"),
        ("--time=5\n", "HOURS:MM:SS"),
        ("--mem=500", "such as 500G"),
        ("--gpus=16", "--gpus_per_node"),
        ("twinring train", "then -- twinring train"),
        ("-- python train.py", "begins with python train.py"),
        ("-- twinring train --config demo", "no --run.dir"),
        ("-- twinring train --run.dir=a --train.stepz=1", "train.steps"),
        ("-- twinring train --run.dir=a --backend=tf", "use torch or jax"),
    ],
)
def test_a_bad_request_gets_an_error_and_no_script(words, message, capsys):
    with pytest.raises(InputError, match=message):
        sbatch.run(words.split(" "))
    assert not capsys.readouterr().out
