"""What the GPU check asks of one backend, each scenario in a process of its own. They give the rows of its report."""

import importlib.util
import json
import math
import os
import signal
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from common.cluster.job import free_port, torchrun_variables
from common.cluster.launch import python_with_same_path
from common.config.build import load_config
from common.config.flags import ToolParser
from common.config.keys import Settings
from common.errors import FAULT, Fault, InputError, exit_status
from common.files import read_json, write_outputs
from common.kernels.check import Attended, Case, check_kernel, make_case
from common.kernels.choice import Unavailable
from common.model.parts.delta_net import DeltaHeads
from common.planning.choice import USUAL_LAYOUT
from common.profiling.summary import describe
from common.runs.run_folder import read_status
from common.runs.tables import EVAL, METRICS, read_rows
from common.step.backend import BACKENDS
from common.tools.report.records import Columns
from common.watchdog.hang_report import REPORT
from experiments.helpers.harness import Row, flags, run_logged
from experiments.helpers.ranks import Ranks

_REFERENCE: Settings = {"config": "llama_1b_32k", "run.device": "cuda", "train.global_batch_tokens": 65536}
_REHEARSED: Settings = {"config": "demo", "run.device": "cpu", "model.n_layers": 1, "train.global_batch_tokens": 1024}
_STEPS_EACH = 3
_SHORT_RUN: Settings = {
    **USUAL_LAYOUT,  # or the planner would choose what a scenario leaves out
    "config": "demo",
    "model.n_layers": 2,
    "train.micro_batch_size": 1,
    "train.steps": 3,
    "schedule.warmup_steps": 1,
    "schedule.max_lr": 3e-4,
    "eval.batches": 1,
    "parallel.dp": 1,
    "parallel.cp": 1,
    "parallel.bucket_mb": 0.25,
    "speed.compile": False,
}
_ON_CARDS = {"run.device": "cuda", "model.head_dim": 128, "data.seq_len": 1024, "train.global_batch_tokens": 4096}
_ON_CPU = {"run.device": "cpu", "data.seq_len": 64, "train.global_batch_tokens": 256}
_COMPILED, _FSDP = {"parallel.cp": 2, "speed.compile": None}, {"parallel.cp": 2, "parallel.sharding": "fsdp"}
_REPLICAS: Settings = {"parallel.dp": 2, "parallel.shard_size": 2}
_MESHES: dict[str, dict[str, Settings]] = {  # by precision; those in bf16 have the document mask
    "bf16": {
        "ring of 2 in bf16, balanced documents": _COMPILED | {"parallel.load_balance": "documents"},
        "FSDP with selective recompute": _COMPILED | _FSDP | {"speed.recompute": "selective"},
    },
    "fp32": {
        "ring of 4": {"parallel.cp": 4},
        "all-gather, dp=2": _REPLICAS | {"parallel.cp": 2, "parallel.cp_mode": "allgather"},
        "Ulysses with FSDP": _FSDP | {"parallel.cp_mode": "ulysses"},
    },
}
# On the loss and the gradient norm. A rank's gradient that is lost or counted twice moves the norm by over 0.1.
_TOLERANCES = {"bf16": 1e-2, "fp32": 1e-4}
Checks = Iterable[tuple[str, Callable[[], str]]]  # names, and functions that return what they found, or raise it


@dataclass(frozen=True)
class Scenarios:
    backend: str
    cards: int  # 0 for a rehearsal on the CPU
    folder: Path

    def kernels(self) -> Checks:
        """Every attention kernel against the plain formula: alone, and in a ring of 4 by loopback."""
        model = load_config("llama_1b_32k" if self.cards else "demo").model
        plain = [(1, ""), (4, "")] if self.cards or self.backend == "torch" else []
        for cp, documents in (*plain, (4, "documents"), (4, "balanced documents")):
            case = make_case(model, bool(documents), 1024 if self.cards else 64)
            attend = partial(self._attend, cp, documents == "balanced documents")
            for kernel in importlib.import_module(f"{self.backend}_impl.attention.kernels.choice").KERNELS:
                name = ", ".join(filter(None, (kernel, f"ring of {cp}", documents)))
                yield name, partial(_largest_error, attend, kernel, case)
        if self.backend == "torch":
            yield "flash-linear-attention", self._delta_kernels

    def _delta_kernels(self) -> str:
        import torch

        from torch_impl.delta_rule import plain_rule
        from torch_impl.fla_rule import check_rule, with_kernels

        if not (self.cards and importlib.util.find_spec("fla")):
            raise Unavailable("needs a GPU and the extra `fla`")
        device, heads = torch.device("cuda:0"), DeltaHeads.of(load_config("qwen3_5_9b_256k").model)
        return f"largest error {check_rule(with_kernels(plain_rule(heads, device)), device):.1e}"

    def _attend(self, cp: int, by_documents: bool, name: str, case: Case) -> Attended:
        if self.backend == "torch":
            import torch

            from torch_impl.attention.kernels import choice as in_torch

            device = torch.device("cuda:0" if self.cards else "cpu")
            kernel = in_torch.make_kernel(name, device, torch.bfloat16, case.documents is not None)
            return in_torch.run_case(kernel, case, device, torch.bfloat16, cp, by_documents=by_documents)
        import jax

        from jax_impl.attention.kernels import choice as in_jax

        jax_kernel = in_jax.make_kernel(name, jax.devices("gpu" if self.cards else "cpu")[0], "bfloat16")
        return in_jax.run_case(jax_kernel, case, "bfloat16", cp, by_documents=by_documents)

    def meshes(self) -> Checks:
        """Short runs on several ranks, in each mode, held against the same run on one rank."""
        alone: dict[str, np.ndarray] = {}

        def compare(precision: str, mesh: Settings) -> str:
            settings = {"precision.compute": precision, "data.document_mask": precision == "bf16"}
            if precision not in alone:
                alone[precision] = self._losses_and_norms(settings)
            return judge_mesh(self._losses_and_norms(settings | mesh), alone[precision], precision)

        for precision, meshes in _MESHES.items():
            for name, mesh in meshes.items():
                sharing = ", sharing a card" if 0 < self.cards < _world(mesh) else ""
                yield name + sharing, partial(compare, precision, mesh)

    def _losses_and_norms(self, settings: Settings) -> np.ndarray:
        """The run also validates, and saves a checkpoint."""
        with self._short_run(settings) as (ranks, run):
            statuses = ranks.statuses()
            _require(not any(statuses), f"exit statuses {statuses}: {ranks.log().strip()[-3000:]}")
            return np.array([Columns.read(run / METRICS)[name] for name in ("loss", "grad_norm")])

    def job(self) -> str:
        """Prepares text, trains on it with balanced documents, stops, and goes on in the other backend."""
        sources, shards, run = Path(sysconfig.get_path("stdlib"), "*.py"), self.folder / "text", self.folder / "run"
        split = [] if self.cards else ["--split=paragraph"]  # a file is a long document, but not for short rows
        self._run("common", "prepare", str(sources), "--format=text", "--tokenizer=bytes", f"--out={shards}", *split)
        settings = (_REFERENCE if self.cards else _REHEARSED) | {
            "run.dir": run,
            "data.train": shards,
            "data.val": "none",
            "data.document_mask": True,
            "parallel.dp": 1,
            "parallel.cp": 1 if self.cards == 1 else 2,
            "parallel.load_balance": "documents",
            "precision.compute": "bf16",
            "speed.compile": True,
            "speed.recompute": "selective",
            "schedule.max_lr": 1e-4,
            "schedule.warmup_steps": 2,
            "checkpoint.keep": 1,
        }
        order = sorted(BACKENDS, key=lambda name: name != self.backend)
        for count, backend in enumerate(order, start=1):
            self._run(f"{backend}_impl.train", *flags(settings | {"train.stop_at": count * _STEPS_EACH}))
        metrics = Columns.read(run / METRICS)
        losses, imbalance = metrics["loss"], metrics["attention_imbalance"].max()
        found = f"losses {', '.join(f'{loss:.3f}' for loss in losses)}; imbalance at most {imbalance:.2f}"
        goes_on = len(losses) == 2 * _STEPS_EACH and all(loss < losses[0] for loss in losses[_STEPS_EACH:])
        _require(goes_on and imbalance <= 1.1 and read_status(run)["state"] == "stopped", found)
        rates = metrics["tokens_per_s"][_STEPS_EACH - 1 :: _STEPS_EACH]
        return found + "".join(f"; {name} {rate:,.0f} tokens/s" for name, rate in zip(order, rates, strict=True))

    def profile(self) -> str:
        """A profiled run of four layers, which must also exit."""
        run, model = self.folder / "run", _REFERENCE if self.cards else _REHEARSED
        shape = {"data.train": "builtin:stdlib", "parallel.dp": 1, "parallel.cp": 1, "model.n_layers": 4}
        window = {"run.dir": run, "profile.start": 1, "profile.steps": 2, "train.stop_at": 4}
        self._run(f"{self.backend}_impl.train", *flags(model | shape | window))
        (path,) = run.glob("profile/*/summary.json")
        summary = read_json(path)
        longest = ", ".join(f"{name[:60]} {ms:.1f} ms" for name, ms in [*summary["longest_ms_a_step"].items()][:8])
        return _require(summary["ms_a_step"]["attention"] > 0, f"{describe(summary)}. The longest kernels: {longest}")

    def tools(self) -> str:
        """`doctor` passes, and `evaluate` gives the loss that the run gave."""
        run, out = self.folder / "run", self.folder / "evaluated"
        settings = _SHORT_RUN | (_ON_CARDS if self.cards else _ON_CPU) | {"run.dir": run}
        self._run(f"{self.backend}_impl.doctor", *flags(settings))
        self._run(f"{self.backend}_impl.train", *flags(settings))
        device = f"--run.device={settings['run.device']}"
        self._run(f"{self.backend}_impl.evaluate", str(run), f"--out={out}", device, "--parallel.dp=1")
        trained, evaluated = (Columns.read(folder / EVAL)["val_loss"][-1] for folder in (run, out))
        found = f"doctor passes; the validation loss is {trained:.4f} in the run and {evaluated:.4f} by evaluate"
        return _require(math.isclose(trained, evaluated, rel_tol=1e-3), found)

    def hang(self) -> str:
        """Freezes one rank of two. The other must name it, and leave."""
        watched = {"parallel.cp": 2, "train.steps": 100_000, "watchdog.timeout_s": 30 if self.cards else 10}
        with self._short_run(watched) as (ranks, run):
            ranks.wait_until(lambda: len(read_rows(run / METRICS)) > 2)
            ranks.processes[1].send_signal(signal.SIGSTOP)
            statuses = ranks.statuses(but=1)
            suspects = read_json(run / REPORT)["suspect_ranks"] if (run / REPORT).exists() else None
        found = f"rank 1 was frozen; the verdict names {suspects}, and rank 0 left with status {statuses[0]}"
        return _require(suspects == [1] and statuses == [FAULT], found)

    @contextmanager
    def _short_run(self, changes: Settings) -> Iterator[tuple[Ranks, Path]]:
        """Its ranks, started one by one, and its folder."""
        folder, world, port = Path(tempfile.mkdtemp(dir=self.folder)), _world(changes), free_port()
        settings = _SHORT_RUN | (_ON_CARDS if self.cards else _ON_CPU) | changes | {"run.dir": folder / "run"}
        with Ranks(folder / "logs") as ranks:
            for rank in range(world):
                environment = os.environ | rank_variables(rank, world, port, self.cards)
                ranks.start(*python_with_same_path(["-m", f"{self.backend}_impl.train", *flags(settings)], environment))
            yield ranks, folder / "run"

    def _run(self, module: str, *arguments: str) -> None:
        try:
            run_logged(module, arguments, self.folder / "log")
        except (InputError, Fault) as error:
            raise Fault(f"{module}: {error}") from None


def rank_variables(rank: int, world: int, port: int, cards: int) -> dict[str, str]:
    """Where cards are too few, the ranks share the first, which proves NCCL's calls but not their speed.

    NCCL refuses two ranks on one card of a host, so each is told that it has a host of its own.
    """
    variables = torchrun_variables(rank, world, port)
    variables |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1"}
    if 0 < cards < world:
        variables |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    return variables


def judge_mesh(found: np.ndarray, expected: np.ndarray, precision: str) -> str:
    gap = np.abs(found / expected - 1).max()
    return _require(gap <= _TOLERANCES[precision], f"loss and gradient norm within {gap:.1e} of one rank's")


def _largest_error(attend: Callable[[str, Case], Attended], kernel: str, case: Case) -> str:
    return f"largest error {max(check_kernel(attend, kernel, case, 'bfloat16').values()):.1e}"


def _world(mesh: Settings) -> int:
    return mesh.get("parallel.dp", 1) * mesh.get("parallel.cp", 1)


def _require(is_right: bool, found: str) -> str:
    if not is_right:
        raise Fault(found)
    return found


def _outcome_of(check: Callable[[], str]) -> Row:
    try:
        return {"status": "passed", "detail": check()}
    except Unavailable as reason:
        return {"status": "not run", "detail": str(reason)}
    except Exception as error:
        return {"status": "FAILED", "detail": f"{type(error).__name__}: {error}"[:3200]}


def main() -> None:
    parser = ToolParser("python -m experiments.helpers.scenarios", __doc__)
    parser.flag("--out", Path, required=True)
    parser.flag("--backend", BACKENDS, required=True)
    parser.flag("--cards", int, help="on this machine; 0 runs a small model on the CPU", required=True)
    parser.flag("--scenario", ("kernels", "meshes", "job", "profile", "tools", "hang"), required=True)
    options, rows = parser.options(), []
    if not options.cards:
        os.environ["JAX_PLATFORMS"] = "cpu"
    # Beside the results, which the caller clears even if it has to kill this process: checkpoints are large.
    with tempfile.TemporaryDirectory(dir=options.out.parent) as scratch:
        on = Scenarios(options.backend, options.cards, Path(scratch))
        single = {check.__name__: [(check.__name__, check)] for check in (on.job, on.profile, on.tools, on.hang)}
        for name, check in {"kernels": on.kernels(), "meshes": on.meshes(), **single}[options.scenario]:
            rows.append({"check": f"{options.backend} {name}"} | _outcome_of(check))
            write_outputs({options.out: json.dumps(rows)})  # after each, since a bad kernel can take the process down


if __name__ == "__main__":
    sys.exit(exit_status(main))
