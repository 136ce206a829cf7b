"""Puts a run through random kills, freezes and preemptions. It must name each culprit, and end as if undisturbed."""

import random
import shutil
import signal
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from common.checkpoints.catalog import list_checkpoints, step_of
from common.cluster.fork_server import ForkServer
from common.cluster.job import free_port, torchrun_variables
from common.config.flags import ToolParser
from common.errors import FAULT, exit_status
from common.files import read_json, require_new_folder, write_json
from common.runs.run_folder import read_events, read_status
from common.runs.tables import METRICS, read_rows
from common.step.backend import BACKENDS
from common.tools.display import RESULTS, table
from common.watchdog.hang_report import REPORT
from experiments.helpers.harness import flags
from experiments.helpers.ranks import Ranks, server_for

SIGNALS = {"kill": [signal.SIGKILL], "freeze": [signal.SIGSTOP], "preempt": [signal.SIGTERM, signal.SIGUSR1]}
_VERDICTS = {"kill": "dead", "freeze": "frozen"}
_STEPS_A_FAULT, _SPARE_STEPS = 8, 40
_COMPARED = ("step", "loss", "lr", "grad_norm", "tokens")
_SETTINGS = {
    "config": "demo",
    "run.device": "cpu",
    "model.d_model": 32,
    "model.n_layers": 2,
    "model.head_dim": 8,
    "model.ffn_hidden": 48,
    "data.val": "none",
    "train.micro_batch_size": 2,
    "checkpoint.every": 5,  # so that many faults land on a save in flight
    "watchdog.poll_s": 0.25,
}


@dataclass(frozen=True)
class Injection:
    kind: str
    signal: str
    rank: int
    step: int  # or the first that the restarted job completes, if that is later
    delay_s: float  # so that it lands anywhere in a step


@dataclass(frozen=True)
class Training:
    backend: str
    server: ForkServer
    ranks: int
    steps: int
    timeout_s: float

    def start(self, job: Ranks, run: Path) -> None:
        shape = {"parallel.cp": self.ranks, "data.seq_len": 16 * self.ranks, "train.steps": self.steps}
        rest = {"train.global_batch_tokens": 32 * self.ranks, "watchdog.timeout_s": self.timeout_s, "run.dir": run}
        arguments, port = [f"{self.backend}_impl.train", *flags(_SETTINGS | shape | rest)], free_port()
        for rank in range(self.ranks):
            job.fork(self.server, arguments, torchrun_variables(rank, self.ranks, port))

    def finish(self, run: Path) -> list[list[str]]:
        with Ranks(run.with_name(f"logs_{run.name}")) as job:
            self.start(job, run)
            job.statuses(timeout_s=300 + self.steps)
        return [[row[name] for name in _COMPARED] for row in read_rows(run / METRICS)]


def plan_faults(count: int, ranks: int, seed: int) -> list[Injection]:
    """The kinds and the victims are dealt evenly, then shuffled."""
    generator = random.Random(seed)
    pairs = [(list(SIGNALS)[index % 3], (index + index // 3) % ranks) for index in range(count)]
    generator.shuffle(pairs)
    steps = sorted(generator.sample(range(count * _STEPS_A_FAULT), count))
    return [
        Injection(kind, generator.choice(SIGNALS[kind]).name, rank, step, generator.uniform(0, 0.05))
        for (kind, rank), step in zip(pairs, steps, strict=True)
    ]


def inject(training: Training, run: Path, logs: Path, fault: Injection) -> dict[str, object]:
    """Starts the job, or starts it again, injects the fault, and judges what the ranks then do."""
    earlier_events = len(read_events(run))

    def is_due() -> bool:
        starts = [event["step"] for event in read_events(run)[earlier_events:] if event["kind"] in ("fresh", "resume")]
        return bool(starts) and len(read_rows(run / METRICS)) > max(starts[0], fault.step)

    with Ranks(logs) as job:
        training.start(job, run)
        job.wait_until(is_due)
        time.sleep(fault.delay_s)
        job.processes[fault.rank].send_signal(signal.Signals[fault.signal])
        signalled = time.monotonic()
        statuses = job.statuses(but=None if fault.kind == "preempt" else fault.rank)
        seconds = time.monotonic() - signalled
    steps, state = len(read_rows(run / METRICS)), read_status(run).get("state")
    if fault.kind == "preempt":
        saved = max(map(step_of, list_checkpoints(run)), default=None)
        outcome, right = f"saved step {saved}", set(statuses) == {0} and saved == steps and state == "stopped"
    else:
        report = read_json(run / REPORT) if (run / REPORT).exists() else {"kind": "no verdict", "suspect_ranks": []}
        outcome = f"{report['kind']}: {report['suspect_ranks']}"
        right = outcome == f"{_VERDICTS[fault.kind]}: {[fault.rank]}" and set(statuses) == {FAULT} and state == "failed"
    return asdict(fault) | {"step": steps, "outcome": outcome, "right": right, "seconds": round(seconds, 1)}


def run_trial(training: Training, faults: list[Injection], folder: Path) -> bool:
    backend, run, rows = training.backend, folder / "disturbed", []
    for number, fault in enumerate(faults, start=1):
        rows.append(inject(training, run, folder / f"logs_fault_{number}", fault))
        print(f"{backend} {number}/{len(faults)}: {fault.kind} rank {fault.rank}: {rows[-1]['outcome']}", flush=True)
    disturbed, undisturbed = training.finish(run), training.finish(folder / "undisturbed")
    identical = disturbed == undisturbed and len(disturbed) == training.steps
    result = {"ranks": training.ranks, "steps": training.steps, "identical": identical, "faults": rows}
    write_json(folder / "result.json", result)
    columns = ("step", "signal", "rank", "outcome", "seconds", "right")
    print(table(columns, ([row[name] for name in columns] for row in rows)))
    right = sum(row["right"] is True for row in rows)
    print(
        f"{backend}: {right} of {len(rows)} faults were handled right; the {training.steps} losses and gradient "
        f"norms {'equal' if identical else 'DIFFER FROM'} the undisturbed run's, bit for bit"
    )
    return identical and right == len(rows)


def main() -> int:
    parser = ToolParser("python -m experiments.chaos", __doc__)
    parser.flag("--backend", BACKENDS, help="both by default")
    parser.flag("--faults", int, 20, at_least=1, at_most=1000)
    parser.flag("--ranks", int, 3, at_least=2, at_most=16)
    parser.flag("--seed", int, 0)
    parser.flag("--timeout_s", float, 5, "the watchdog's", at_least=1, at_most=120)
    parser.flag("--out", Path, RESULTS / "chaos", "gets a folder for each backend")
    options = parser.options()
    steps = options.faults * _STEPS_A_FAULT + _SPARE_STEPS
    faults, passed = plan_faults(options.faults, options.ranks, options.seed), []
    for backend in [options.backend] if options.backend else BACKENDS:
        folder = options.out.absolute() / backend
        if (folder / "logs_fault_1").is_dir():  # an earlier trial's
            shutil.rmtree(folder)
        require_new_folder(folder)
        with server_for(backend) as server:
            passed.append(run_trial(Training(backend, server, options.ranks, steps, options.timeout_s), faults, folder))
    return 0 if all(passed) else FAULT


if __name__ == "__main__":
    sys.exit(exit_status(main))
