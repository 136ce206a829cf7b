"""A Slurm of the tests' own, on two hosts that reach nothing else."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from common.runs.run_folder import read_events, read_status
from experiments.helpers.harness import flags
from tests.hosts import ADDRESSES, on_host, require_programs, two_hosts
from tests.jobs import PAIR, QUICK_COMPILE, steps_done
from tests.support import ROOT, TINY, column, environment, train

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("slurm")]
CONFIG = """ClusterName=test
SlurmctldHost=alder
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool_%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=alder,birch CPUs=2 Gres=gpu:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
BOTH_NODES = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=2", "--cpus-per-task=2"]


class Slurm:
    def __init__(self, home):
        self.home = home
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.variables = environment(SLURM_CONF=home / "slurm.conf", PATH=path, **QUICK_COMPILE)

    def __call__(self, *command, cwd=None, typed=None):
        command = [*on_host("alder", self.home), *map(str, command)]
        options = {"env": self.variables, "cwd": cwd, "input": typed or "", "timeout": 300}
        done = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def wait_until(self, condition, folder):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline, [path.read_text()[-3000:] for path in folder.glob("*.out")]
            time.sleep(0.2)

    def wait_for_all_jobs(self, folder):
        self.wait_until(lambda: not self("squeue", "--noheader"), folder)


def end(daemon):
    for process in [*daemon.children(recursive=True), daemon]:
        process.kill()
    daemon.wait()


@pytest.fixture(scope="module")
def slurm():
    require_programs("slurmctld", "slurmd", "munged")
    with two_hosts(), tempfile.TemporaryDirectory() as name, ExitStack() as daemons:  # a socket's path must be short
        cluster = Slurm(home := Path(name))
        (home / "slurm.conf").write_text(CONFIG.format(home=home))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "munge.key").write_bytes(secrets.token_bytes(64))
        (home / "munge.key").chmod(0o600)

        def start(host, *command):
            with (home / f"{command[0]}_{host}.out").open("w") as log:
                daemon = psutil.Popen([*on_host(host, home), *command], env=cluster.variables, stdout=log, stderr=log)
            daemons.callback(end, daemon)

        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        start("alder", "munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        cluster.wait_until((home / "munge.socket").exists, home)
        start("alder", "slurmctld", "-D")
        for host in ADDRESSES:
            start(host, "slurmd", "-D")
        cluster.wait_until(lambda: cluster("sinfo", "--noheader", "--format=%t").split() == ["idle"], home)
        yield cluster
        cluster("scancel", "--me")
        cluster.wait_for_all_jobs(home)


@pytest.mark.parametrize("launcher", ["torch", "jax", "torchrun"])
def test_a_preempted_job_comes_back_by_itself_with_the_same_losses(launcher, slurm, tmp_path):
    """JAX's job is the last task of an array, whose job id is also the whole array's."""
    settings = PAIR | {"train.steps": 600 if launcher == "jax" else 200, "checkpoint.every": 10_000}
    array, run = (["--array=3"], tmp_path / "run_3") if launcher == "jax" else ([], tmp_path / "run_%a")
    script = [ROOT / "configs/slurm/train.sbatch", launcher]
    slurm("sbatch", *BOTH_NODES, *array, *script, tmp_path / "run_%a", *flags(settings), cwd=tmp_path)
    slurm.wait_until(lambda: steps_done(run) > 2, tmp_path)
    slurm("sbatch", "--partition=high", *BOTH_NODES, "--wrap=true", cwd=tmp_path)
    slurm.wait_for_all_jobs(tmp_path)
    said = "".join(path.read_text() for path in tmp_path.glob("*.out"))
    resumed = [event["step"] for event in read_events(run) if event["kind"] == "resume"]
    assert read_status(run)["state"] == "finished" and len(resumed) == 1, said[-3000:]
    assert re.search(rf"stopped after {resumed[0]} steps?, for SIGTERM", said) and "preempted; requeueing" in said
    slurm("sbatch", *BOTH_NODES, *script, tmp_path / "whole", *flags(settings), cwd=tmp_path)
    slurm.wait_for_all_jobs(tmp_path)
    assert column(run) == column(tmp_path / "whole")


def trainer(settings):
    return " ".join(["python -m torch_impl.train", *flags(settings)])


def test_two_runs_of_one_script_get_a_folder_each_and_find_it_again(slurm, tmp_path):
    first, second = trainer(TINY | {"run.seed": 1}), trainer(PAIR)
    script = f"{first} --train.stop_at=2; {second} --train.stop_at=3; {second}; {first}"
    slurm("sbatch", f"--wrap={script}", cwd=tmp_path)
    slurm.wait_for_all_jobs(tmp_path)
    runs = sorted(tmp_path.glob("runs/slurm_*"))
    assert [[event["step"] for event in read_events(run) if event["kind"] == "resume"] for run in runs] == [[2], [3]]


def test_one_task_for_each_node_starts_that_nodes_ranks(slurm, tmp_path):
    settings = PAIR | {"parallel.dp": 2}
    said = slurm("srun", *BOTH_NODES, *trainer(settings | {"run.dir": "run"}).split(), cwd=tmp_path)
    train("torch", tmp_path / "plain", settings)
    assert said.count("4 ranks, dp=2 x cp=2") == 1 and column(tmp_path / "run") == column(tmp_path / "plain")


def test_a_command_typed_in_a_shell_of_srun_is_a_plain_start_and_its_own_srun_is_a_job(slurm, tmp_path):
    typed = [trainer(TINY | {"run.dir": "plain"}), f"srun --overlap {trainer(PAIR | {'run.dir': 'job'})}", "exit", ""]
    in_a_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    shell = ["srun", *BOTH_NODES, "--pty", "bash", "--norc"]
    said = slurm(*in_a_terminal, *shell, cwd=tmp_path, typed="\n".join(["; ".join(typed[:3]), ""]))
    assert steps_done(tmp_path / "plain") == steps_done(tmp_path / "job") == 6, said[-3000:]


def test_the_guide(slurm, tmp_path):
    """With these nodes and a small model in place of its own."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/slurm.md").read_text(), re.DOTALL)
    for block in blocks:
        block = re.sub(r"--nodes=2( --ntasks-per-node=8 --gpus-per-node=8)?", " ".join(BOTH_NODES), block)
        block = block.replace("--config llama_1b_32k --data.train=data/web", " ".join(flags(PAIR)))
        said = slurm("bash", "-ec", block, cwd=tmp_path)
        slurm.wait_for_all_jobs(tmp_path)
    assert "finished" in said and steps_done(tmp_path / "runs/a") == 6 and (tmp_path / "report/report.html").exists()
