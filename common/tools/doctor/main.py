"""The command line of both doctors."""

import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from common.checkpoints.catalog import manifest_only
from common.cluster.entry import told_by_first_rank
from common.cluster.job import find_job
from common.cluster.peers import AgreedError, AgreedFault
from common.config.flags import parse_request
from common.config.schema import WatchdogConfig
from common.errors import InputError
from common.files import RUNS
from common.process import require
from common.step.backend import Engine, Setup
from common.tools.doctor import checks
from common.tools.standalone import on_every_rank
from common.training.console import Console
from common.training.start.find import find_origin
from common.training.start.folder import named_folder
from common.watchdog.monitor import Watchdog

_TIMEOUT_S = 30
_START_UP_TIMEOUTS = 4  # for imports and for joining, which training would give an hour
_USAGE = """usage: {0} [--config NAME_OR_TOML] [--section.key=VALUE ...]

Checks versions, the launch, devices, the attention kernel, the data, the disk, and each link and exchange of a run.
Start it as you would start that run, with the same flags (the trainer's --help lists them).
It gives a late or silent rank {1} s, unless you set --watchdog.timeout_s."""


def run(engine: Engine, program: str, arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(_USAGE.format(program, _TIMEOUT_S))
        return 0
    job = find_job(os.environ)
    with told_by_first_rank(job):
        request = parse_request(arguments)
        run = named_folder(request, engine.name)
        origin = find_origin(request, run, engine.name, job.world if job else None, manifest_only)
        runs_watchdog = origin.config().watchdog
    if "watchdog.timeout_s" not in request.flags:  # a file's is meant for training
        origin = replace(origin, asked=origin.asked | {"watchdog.timeout_s": _TIMEOUT_S})
    work = partial(_under_watch, engine, (run or RUNS).absolute(), runs_watchdog)
    return on_every_rank(engine, origin.config(), work, origin)


def _under_watch(engine: Engine, run: Path, runs_watchdog: WatchdogConfig, setup: Setup) -> None:
    """A link that hangs gets a verdict, as in training. Only then is the scratch folder left behind."""
    peers, watchdog = setup.peers, setup.config.watchdog
    scratch = Path(peers.from_first("a scratch folder", lambda: _scratch_near(run)))
    try:
        limit_s = _START_UP_TIMEOUTS * watchdog.timeout_s
        with Watchdog(watchdog, scratch, peers, setup.progress, engine, lambda _: None, limit_s):
            module = peers.agree("installed packages", lambda: require(f"{engine.name}_impl.hardware", engine.name))
            hardware = module.open_hardware(setup)
            findings = {
                "versions": checks.check_versions(setup, hardware),
                "launch": checks.check_launch(setup, hardware, engine.count_gpus, runs_watchdog),
                "device": checks.check_devices(setup, hardware),
                "kernel": checks.check_kernel(hardware),
                "data": checks.check_data(setup),
                "disk": checks.check_disk(setup, hardware, run, scratch),
                "link": checks.check_links(setup, hardware),
                "exchange": checks.check_exchanges(setup, hardware),
            }
            counts = _report(setup, findings)
    finally:
        if peers.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    hardware.close()
    seconds = time.time() - psutil.Process().create_time()
    tally = f"{counts['ok']} ok, {counts['warn']} with a warning, {counts['FAIL']} failed, in {seconds:.0f} s"
    if counts["FAIL"]:
        raise AgreedFault(f"not fit to train: {tally}; see the lines marked FAIL")
    Console(speaks=peers.rank == 0).say(f"fit to train on {str(setup.layout).replace('=', ' ')}: {tally}")


def _report(setup: Setup, by_check: dict[str, Iterator[checks.Finding]]) -> Counter[str]:
    """A check runs as its findings are read. This goes on after one that fails, and counts the findings by status."""
    console, counts = Console(speaks=setup.peers.rank == 0), Counter[str]()
    for name, findings in by_check.items():
        setup.progress.enter(f"{name} check")
        try:
            found = list(findings)
        except AgreedError as error:
            found = [checks.Finding("FAIL", str(error))]
        for status, text in found:
            console.say(f"{status:<5} {name:<9} {text}")
            counts[status] += 1
    return counts


def _scratch_near(run: Path) -> str:
    nearest = next(folder for folder in (run, *run.parents) if os.path.lexists(folder))
    try:
        return tempfile.mkdtemp(prefix="doctor_", dir=nearest)
    except OSError as error:
        raise InputError(f"cannot write in {nearest}: {error.strerror}; give another run.dir") from None
