"""`twinring COMMAND ...`"""

import importlib
import signal
import sys

from common.errors import FAULT, InputError, exit_status, printable
from common.process import guard_streams, heeded, leave_at_interrupt, output_error, output_is_the_result

# Each has `run(engine, program, arguments)`.
_MODULES = {
    "train": "common.training.main",
    "evaluate": "common.tools.evaluation.main",
    "generate": "common.tools.generation.main",
    "doctor": "common.tools.doctor.main",
}
ON_A_BACKEND = {
    "train": "train a model, or go on with a run",
    "evaluate": "score a stored model: loss, loss by position and long-context tasks",
    "generate": "continue a prompt with a stored model",
    "doctor": "check devices, kernels, links and disks before a run",
}
# Each is a module of this package with `run(arguments)`, imported only when asked for.
COMMANDS = {
    "prepare": "tokenize JSONL, JSON, Parquet, Arrow or plain text into shards",
    "plan": "estimate memory, traffic and days for a config, and rank the layouts that fit",
    "fetch": "stage a Hub model or tokenizer in a folder, for machines that are offline",
    "inspect": "describe and verify a checkpoint, a run folder or token shards",
    "batch": "show the text of any step of a run, with what counts in the loss marked",
    "export": "write a checkpoint as a Hugging Face folder",
    "diagnose": "name the rank at fault after a hang",
    "report": "chart one run, or several overlaid, as an HTML page and PNGs",
    "sweep": "train a grid of configs, here or as a Slurm array, and compare them",
    "sbatch": "print a Slurm batch script for your nodes and training command",
}
_ONLY_PRINT = ("plan", "inspect", "batch", "diagnose", "sbatch")


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    _run(name, arguments, backend=None)


def run_command(name: str, backend: str) -> None:
    """`python -m BACKEND_impl.NAME`"""
    _run(name, sys.argv[1:], backend)


def _run(name: str, arguments: list[str], backend: str | None) -> None:
    if name in ON_A_BACKEND:
        leave_at_interrupt()
        sys.exit(exit_status(lambda: _run_on_backend(name, arguments, backend)))
    guard_streams()
    if name in _ONLY_PRINT:
        output_is_the_result()
    for number in heeded(signal.SIGTERM, signal.SIGHUP):  # these tidy up and keep the progress, as Ctrl-C does
        signal.signal(number, signal.default_int_handler)
    status = exit_status(lambda: _run_tool(name, arguments))
    lost = output_error() if name in _ONLY_PRINT else None
    sys.exit(status or (FAULT if lost and not isinstance(lost, BrokenPipeError) else 0))


def _run_tool(name: str, arguments: list[str]) -> int | None:
    if name in ("-h", "--help"):
        print("usage: twinring COMMAND [--help]\n")
        print("\n".join(f"  {command:<10}{summary}" for command, summary in (ON_A_BACKEND | COMMANDS).items()))
        print("\nThe first four take --backend torch or jax; by default the first of those that is installed.")
        return 0
    if name not in COMMANDS:
        raise InputError(f"unknown command {name!r}; the commands are {', '.join(ON_A_BACKEND | COMMANDS)}")
    from common.config.repeats import repeated_flags  # here, a Ctrl-C during the import is caught

    single_flags = [word for word in arguments if word.partition("=")[0] != "--vary"]  # a sweep has one for each key
    for warning in repeated_flags(single_flags):
        print(printable(f"warning: {warning}"), file=sys.stderr)
    return importlib.import_module(f"common.tools.cli.{name}").run(arguments)


def _run_on_backend(name: str, arguments: list[str], backend: str | None) -> None:
    from common.backend.choice import backend_named, engine_of
    from common.cluster.entry import exit_after
    from common.config.flags import ToolParser

    program = f"python -m {backend}_impl.{name}" if backend else f"twinring {name}"
    if not backend:
        parser = ToolParser(program, None, add_help=False)
        parser.flag("--backend")
        options, arguments = parser.parse_known_args(arguments)
        backend = backend_named(options.backend)
        if {"-h", "--help"} & set(arguments):
            print(f"--backend is torch or jax; here {backend}.")
    exit_after(lambda: importlib.import_module(_MODULES[name]).run(engine_of(backend), program, arguments))
