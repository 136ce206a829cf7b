"""Checks that the PyTorch and JAX trainers compute the same run as an independent oracle. See docs/parity.md."""

import argparse
import fnmatch
import importlib.util
import math
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from common.cluster.launch import ask_python
from common.config.flags import ToolParser, parse_request
from common.errors import FAULT, InputError, exit_status, printable
from common.step.backend import BACKENDS
from parity_tests.case import JOBS, Case
from parity_tests.cases import cpu_cases, gpu_cases
from parity_tests.judge import Judge, not_run
from parity_tests.own_config import cases_for
from parity_tests.records import ORACLE, Records
from parity_tests.report import Report, status_of
from parity_tests.suite import DEFAULT_TIMEOUT_S, Suite


def parse_options(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    epilog = "With --config, any --section.key=VALUE overrides the file, as it does for the trainers."
    parser = ToolParser("python -m parity_tests", __doc__, epilog=epilog)
    parser.flag("--config", help="check this model and mesh in place of the built-in cases", metavar="NAME_OR_TOML")
    parser.flag("--gpu", bool, help="run the GPU cases, or --config on GPUs")
    parser.flag("--rehearse", bool, help="run the GPU cases small, on the CPU")
    parser.flag("--only", help="only the cases with such names, as in 'ring*'", metavar="PATTERN", nargs="+")
    parser.flag("--list", bool, help="show the cases and their levels, and run nothing")
    parser.flag("--dry_run", bool, help="the same", dest="list")
    parser.flag("--backends_only", bool, help="hold the whole model against the other backend, not the oracle")
    parser.flag("--out", Path, Path("results/parity"), "for the report", metavar="DIR")
    parser.flag("--timeout", float, DEFAULT_TIMEOUT_S, "for one job", above=0, metavar="S")
    parser.flag("--time_limit", float, math.inf, "for all; what is unfinished then fails", above=0, metavar="S")
    return parser.parse_known(arguments)


def choose_cases(options: argparse.Namespace, overrides: list[str], report: Report) -> list[Case]:
    flags = parse_request(overrides).settings
    if options.rehearse and (options.gpu or options.config):
        raise InputError("--rehearse runs the built-in GPU cases on the CPU; drop --gpu and --config")
    if options.config == "":
        raise InputError("--config needs a preset's name or a TOML file")
    if options.config:
        given = parse_request([f"--config={options.config}", *overrides]).settings
        cases, changes = cases_for(given, flags, options.gpu)
        if changes:
            report.notes.append(f"changed for this check, which a flag overrides: {'; '.join(changes)}")
    elif overrides:
        raise InputError(f"{overrides[0]} changes a config of your own; give --config too")
    elif options.rehearse:
        cases = gpu_cases("cpu", longest=1024)
    else:
        cases = gpu_cases() if options.gpu else [*cpu_cases(), *gpu_cases()]
    if not options.only:
        return cases
    for pattern in options.only:
        if not fnmatch.filter((case.name for case in cases), pattern):
            raise InputError(f"--only {pattern} matches no case; --list shows them")
    chosen = [case for case in cases if any(fnmatch.fnmatch(case.name, pattern) for pattern in options.only)]
    needed = {name for case in chosen for name in (case.name, *case.refers_to)}
    return [case for case in cases if case.name in needed]


def count_gpus() -> dict[str, int]:
    """0 for a backend that is not installed."""
    program = "from common.backend.choice import engine_of; print(engine_of({!r}).count_gpus())"
    return {backend: int(ask_python(program.format(backend)) or 0) for backend in BACKENDS}


def run_cases(cases: list[Case], options: argparse.Namespace, report: Report) -> None:
    suite = Suite(options.timeout, options.time_limit, options.gpu)
    with tempfile.TemporaryDirectory(prefix="parity_") as scratch, suite:
        for count, case in enumerate(suite.run(cases, Path(scratch)), start=1):
            judge, records = Judge(case, Path(scratch), options.backends_only), Records(Path(scratch, case.name))
            findings = judge.findings()
            report.findings += findings
            report.cases[case.name] = _facts(case, records)
            for reason in filter(None, map(judge.beyond_oracle, case.levels)):
                report.notes.append(f"{reason}, so the backends are compared with each other where it matters")
            if status_of(findings) == "FAILED":
                report.write_json(options.out / "parity.json")  # now, in case this process is not let finish
                for log in records.folder.glob("*.log"):
                    (options.out / "logs").mkdir(exist_ok=True)
                    shutil.copy(log, options.out / "logs" / f"{case.name}.{log.name}")
            print(f"[{count:>2}/{len(cases)}] {status_of(findings):<7} {case.name}", flush=True)


def _facts(case: Case, records: Records) -> dict[str, object]:
    notes = {party: [records.noted(party, job) for job in JOBS] for party in (*case.backends, ORACLE)}
    return {
        "settings": case.settings,
        "platforms": {backend: records.noted(backend, "platform") for backend in case.backends},
        "cpu_s": {party: round(sum(note.get("cpu_s", 0) for note in notes[party]), 2) for party in notes},
    }


def _open_folder(out: Path) -> None:
    """An earlier report goes now, so that a run which is cut short cannot seem to have passed."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
        logs = (log for job in JOBS for log in out.glob(f"logs/*.*.{job}.log"))
        for earlier in (*(out / f"parity.{kind}" for kind in ("txt", "json", "png")), *logs):
            earlier.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to --out={out}: {error.strerror}; give another folder") from None


def main(arguments: list[str]) -> int:
    options, overrides = parse_options(arguments)
    report, started = Report(), time.monotonic()
    cases = choose_cases(options, overrides, report)
    if options.list:
        print("\n".join(f"{case.name:<30}{case.precision:<6}{', '.join(case.levels)}" for case in cases))
        return 0
    if missing := [name for name in (*BACKENDS, "transformers") if importlib.util.find_spec(name) is None]:
        raise InputError(f"parity needs {', '.join(missing)}; in Twinring's checkout run: pip install '.[parity]'")
    _open_folder(options.out)
    cards = count_gpus() if options.gpu else dict.fromkeys(BACKENDS, 0)
    poorest = min(cards, key=lambda backend: cards[backend])
    for case in cases:
        if case.gpus > cards[poorest]:
            lack = f"too few GPUs: {poorest} finds {cards[poorest]}" if options.gpu else "needs --gpu"
            report.findings += not_run(case, lack)
    run_cases([case for case in cases if case.gpus <= cards[poorest]], options, report)

    from parity_tests.plot import write_plot  # matplotlib is slow to import

    text = printable(report.text())
    (options.out / "parity.txt").write_text(text + "\n")
    report.write_json(options.out / "parity.json")
    write_plot(report.findings, options.out / "parity.png")
    print(f"\n{text}\n{time.monotonic() - started:.0f} s. Report: {options.out / 'parity'}.txt, .json and .png")
    if (status := status_of(report.findings)) == "not run":
        remedy = "see docs/install.md, lower the mesh, or drop --gpu" if options.gpu else "add --gpu"
        raise InputError(f"no case could run, so nothing is proved; {remedy}")
    return FAULT if status == "FAILED" else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scratch folder goes too
    sys.exit(exit_status(lambda: main(sys.argv[1:])))
