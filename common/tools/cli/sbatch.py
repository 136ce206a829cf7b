"""Print the Slurm batch script that trains, saves before the time limit and requeues itself. Keep it in a file."""

import argparse
import re
import shlex

from common.backend.choice import backend_named
from common.config.flags import ToolParser, parse_request
from common.errors import InputError
from common.files import user_path
from common.tools.sweep.slurm import BATCH_SCRIPT

_EXAMPLE = "-- twinring train --config NAME --run.dir=runs/a"
_FIRST_COMMAND = "set -uo pipefail\n"  # Slurm reads no #SBATCH line after it
# What Slurm takes, except for a size with no unit, which it would read as MiB.
_FORMS = {
    "time": (r"(\d+-)?\d+(:\d+){0,2}", "minutes, HOURS:MM:SS or DAYS-HH:MM:SS, such as 12:00:00"),
    "mem": (r"0|\d+[KMGT]B?", "a whole number with K, M, G or T, such as 500G, or 0 for all of a node's"),
}


def run(arguments: list[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    script = BATCH_SCRIPT.read_text(encoding="utf-8")
    for name, value in _directives(_options(arguments[:end])).items():
        line = f"#SBATCH --{name}={value}\n"
        script, replaced = re.subn(rf"(?m)^#SBATCH --{name}=.*\n", line, script)
        if not replaced:
            script = script.replace(_FIRST_COMMAND, line + _FIRST_COMMAND)
    if command := arguments[end + 1 :]:
        default = f"[[ $# -gt 0 ]] || set -- {shlex.join(_script_arguments(command))}"
        script = script.replace(
            _FIRST_COMMAND, f"{_FIRST_COMMAND}\n# The run, unless arguments name another.\n{default}\n"
        )
    print(script, end="")


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = ToolParser("twinring sbatch", __doc__, epilog=f"The training command comes last: {_EXAMPLE}")
    parser.flag("--nodes", int, help="how many (1)", above=0)
    parser.flag("--gpus_per_node", int, help="each gets a task (8)", above=0)
    parser.flag("--time", help=f"the limit of each start: {_FORMS['time'][1]} (24:00:00)")
    parser.flag("--mem", help=f"host memory of each node: {_FORMS['mem'][1]} (the site's default)")
    options, others = parser.parse_known(arguments)  # with no abbreviations: to Slurm, --gpus is the whole job's
    if others:
        parser.error(
            f"unexpected argument {others[0][:200]!r}; give --nodes, --gpus_per_node, --time or --mem, then {_EXAMPLE}"
        )
    for name, (pattern, expected) in _FORMS.items():
        value = getattr(options, name)
        if value is not None and not re.fullmatch(pattern, value, re.ASCII | re.IGNORECASE):
            raise InputError(f"--{name}={value[:200]!r} must be {expected}")
    return options


def _directives(options: argparse.Namespace) -> dict[str, int | str]:
    asked = {
        "nodes": options.nodes,
        "ntasks-per-node": options.gpus_per_node,
        "gpus-per-node": options.gpus_per_node,
        "time": options.time,
        "mem": options.mem,
    }
    return {name: value for name, value in asked.items() if value is not None}


def _script_arguments(command: list[str]) -> list[str]:
    """The launcher, the run folder and the trainer's other flags. A mistyped key is refused before the queue."""
    if command[:2] != ["twinring", "train"]:
        raise InputError(f"the command begins with {shlex.join(command[:2])[:200]}; write it as {_EXAMPLE}")
    parser = ToolParser("twinring train", None, add_help=False)
    parser.flag("--backend")
    parser.flag("--run.dir", dest="folder")
    options, flags = parser.parse_known_args(command[2:])
    folder_flag = [] if options.folder is None else [f"--run.dir={options.folder}"]
    if not (folder := parse_request([*flags, *folder_flag]).settings.get("run.dir")):
        raise InputError("the training command has no --run.dir; give one, so that each start finds the same run")
    return [backend_named(options.backend), str(user_path(folder)), *flags]
