"""Starting plainly, and joining a launcher's job."""

import signal
import socket
import subprocess
import sys

import psutil
import pytest

from common.cluster.job import LOOPBACK, Job, find_job, first_host, slurm_folder_name, torchrun_variables
from common.cluster.launch import ranks_of_task
from common.errors import InputError
from experiments.helpers.harness import flags
from tests.jobs import ENDLESS, PAIR, finish, read, steps_done, under_srun
from tests.support import TINY, column, environment

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
BATCH = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "gpu[03-04]"}


def test_torchruns_variables_outrank_slurms():
    assert find_job(SRUN | TORCHRUN) == Job(5, 8, 1, "head", 29500)


def test_under_srun_rank_0_is_on_the_first_node_and_steps_get_different_ports():
    job = find_job(SRUN | {"SLURM_PROCID": "3", "SLURM_LOCALID": "1"})
    assert (job.rank, job.world, job.local_rank, job.address) == (3, 4, 1, "gpu03")
    assert job.port == find_job(SRUN).port != find_job(SRUN | {"SLURM_STEP_ID": "1"}).port


@pytest.mark.parametrize("variables", [{}, BATCH, SRUN | {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_batch_script_and_a_one_task_step_are_plain_starts(variables):
    assert find_job(variables) is None


@pytest.mark.parametrize("variables", [SRUN | {"SLURM_STEP_NUM_NODES": "1"}, TORCHRUN | {"LOCAL_WORLD_SIZE": "8"}])
def test_a_job_on_one_host_stays_on_loopback(variables):
    assert find_job(variables).address == LOOPBACK


@pytest.mark.parametrize("change", [{"RANK": "8"}, {"RANK": "x"}, {"MASTER_ADDR": ""}, {"MASTER_PORT": "70000"}])
def test_an_impossible_job_is_refused(change):
    with pytest.raises(InputError):
        find_job(TORCHRUN | change)


@pytest.mark.parametrize(("nodes", "first"), [("a,b", "a"), ("gpu[03-06,09],x", "gpu03"), ("r[1-2]n[07,9]", "r1n07")])
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_each_task_of_an_array_has_its_own_folder():
    assert slurm_folder_name(BATCH) == "slurm_77"
    assert slurm_folder_name(BATCH | {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "3"}) == "slurm_70_3"


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_a_job_gives_the_same_losses_under_either_launcher(tmp_path):
    """JAX joins under torchrun's variables in most tests, and under Slurm's in the tests of stopping."""
    settings = PAIR | {"checkpoint.every": 0}
    finish("torch", tmp_path / "srun", settings, variables=under_srun)
    with socket.create_server((LOOPBACK, 0)) as store:  # torchrun's agent holds MASTER_PORT

        def under_torchrun(rank, world, _port):
            return torchrun_variables(rank, world, store.getsockname()[1]) | {"TORCHELASTIC_USE_AGENT_STORE": "True"}

        log = finish("torch", tmp_path / "torchrun", settings, variables=under_torchrun)
    assert log.count("2 ranks, dp=1 x cp=2") == 1
    assert len(column(tmp_path / "srun")) == 6 and column(tmp_path / "srun") == column(tmp_path / "torchrun")


@pytest.mark.slow
def test_a_restart_by_torchrun_refuses_to_begin_again_in_a_new_folder(tmp_path):
    command = [sys.executable, "-m", "torch_impl.train", *flags(TINY)]
    variables = environment(RANK=0, WORLD_SIZE=1, TORCHELASTIC_RESTART_COUNT=1)
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 2 and "give --run.dir" in done.stderr
    assert not list(tmp_path.iterdir())


def start_plainly(*arguments):
    """In a process group of its own, as a shell's foreground job is."""
    return psutil.Popen(
        [sys.executable, *arguments],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def press_ctrl_c(family):
    for process in family:
        process.send_signal(signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "processes"), [("torch", 3), ("jax", 1)])
def test_ctrl_c_saves_a_plain_start_and_leaves_no_process(backend, processes, tmp_path):
    mesh = PAIR if backend == "torch" else TINY  # JAX is one process either way, and has compiled this already
    trainer = start_plainly("-m", f"{backend}_impl.train", *flags(mesh | ENDLESS | {"run.dir": tmp_path}))
    try:
        assert any(line.startswith("step ") for line in trainer.stdout)
        family = [trainer, *trainer.children(recursive=True)]
        press_ctrl_c(family)
        output = trainer.communicate(timeout=300)[0]
    finally:
        if trainer.poll() is None:
            trainer.kill()
    assert (trainer.returncode, len(family)) == (0, processes), output
    assert output.count("a second Ctrl-C") == 1 and "Traceback" not in output
    assert read(tmp_path, "status.json")["last_checkpoint"] == steps_done(tmp_path)
    assert not any(process.is_running() for process in family)


DEAF_RANK = """
import signal, time
from common.cluster.launch import follow_supervisor
signal.signal(signal.SIGTERM, signal.SIG_IGN)
follow_supervisor()
print("up\\n", end="", flush=True)
time.sleep(300)
"""
SUPERVISOR = f"""
from common.cluster.entry import exit_after
from common.cluster.launch import run_local_ranks
exit_after(lambda: run_local_ranks(["-c", {DEAF_RANK!r}], 2, grace_s=0.1))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("two Ctrl-Cs", 130), ("launcher killed", -9), ("rank killed", 1)])
def test_ranks_that_do_not_listen_are_not_left_behind(ending, status):
    launcher = start_plainly("-c", SUPERVISOR)
    assert [launcher.stdout.readline() for _ in range(2)] == ["up\n"] * 2
    ranks = launcher.children()
    if ending == "two Ctrl-Cs":
        press_ctrl_c([launcher, *ranks])
        assert any("a second Ctrl-C" in line for line in launcher.stdout)
        press_ctrl_c([launcher])
    else:
        (launcher if ending == "launcher killed" else ranks[1]).kill()
    output = launcher.communicate(timeout=120)[0]  # the pipe ends only once every rank has gone
    assert launcher.returncode == status, output
    assert ending != "rank killed" or "was ended by SIGKILL" in output


@pytest.mark.parametrize(
    "names",
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ],
)
def test_a_rank_under_mpirun_joins_its_job_or_is_refused_but_never_trains_alone(names):
    environ = dict(zip(names, ("5", "8", "1"), strict=True)) | {"SLURM_STEP_NUM_TASKS": "2"}
    assert find_job(environ | {"MASTER_ADDR": "gpu03", "MASTER_PORT": "29500"}) == Job(5, 8, 1, "gpu03", 29500)
    with pytest.raises(InputError, match="mpirun started 8 ranks"):
        find_job(environ)


@pytest.mark.parametrize(("dp", "gpus", "ranks"), [(None, 8, 8), (None, 1, 1), (2, 8, 2), (None, 0, 1), (4, 0, 4)])
def test_a_task_with_a_node_to_itself_stands_for_its_gpus(dp, gpus, ranks):
    alone, among_others = (find_job(SRUN | {"SLURM_STEP_NUM_NODES": nodes}) for nodes in "42")
    assert [ranks_of_task(task, dp, 4, lambda: gpus) for task in (alone, among_others)] == [ranks, 1]


def test_a_launcher_that_does_not_give_the_size_is_refused():
    with pytest.raises(InputError, match="does not say how many ranks"):
        find_job({"PMIX_RANK": "0"})
