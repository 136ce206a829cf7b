"""The command line of both trainers."""

import os
import sys
from dataclasses import replace
from functools import cache
from typing import NoReturn

from common.backend.interface import Engine
from common.checkpoints.catalog import manifest_only
from common.cluster.entry import exit_after, run_as_rank, told_by_first_rank
from common.cluster.job import Job, find_job
from common.cluster.launch import run_local_ranks
from common.cluster.peers import Peers
from common.cluster.progress import Progress
from common.config.reference import help_text
from common.config.schema import WatchdogConfig
from common.config.sources import Request, parse_request
from common.context.layout import Layout
from common.planning.limits import require_local_ranks, require_room
from common.training.banner import banner
from common.training.console import Console
from common.training.session import run_session
from common.training.start.folder import named_folder
from common.training.start.origin import find_origin
from common.training.start.resume import starting_state
from common.training.start.run import fit_to_job, open_data, prepare_run, share_of_node
from common.training.stop import StopRequests


def main(engine: Engine) -> NoReturn:
    exit_after(lambda: train(engine, sys.argv[1:]))


def train(engine: Engine, arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        usage = (
            f"usage: python -m {engine.name}_impl.train [--config NAME_OR_TOML] [--section.key=VALUE ...] [--dry_run]"
        )
        print(help_text(usage))
        return 0
    job = find_job(os.environ)
    with told_by_first_rank(job):
        request = parse_request(arguments)
        if request.dry_run:
            return _dry_run(request, engine, job)
    engine = replace(engine, count_gpus=cache(engine.count_gpus))
    command = ["-m", f"{engine.name}_impl.train", *arguments]
    if job is None and (mesh := _local_mesh(request, engine)):
        dp, cp = mesh
        if folder := named_folder(request, engine.name, claim=True):  # the two flags below would make it another run
            command.append(f"--run.dir={folder}")
        return run_local_ranks([*command, f"--parallel.dp={dp}", f"--parallel.cp={cp}"], dp * cp)
    with told_by_first_rank(job):
        ranks = _ranks_on_this_node(request, engine, job)
    if ranks > 1:
        return run_local_ranks(command, ranks, task=job)

    def rank_main(peers: Peers, progress: Progress) -> None:
        console, stop = Console(speaks=peers.rank == 0), StopRequests()
        stop.listen()
        run = prepare_run(request, engine.name, peers, progress, job.world if job else None, engine.count_gpus)
        run_session(run, engine, console, stop)

    return run_as_rank(job, request.settings.get("watchdog.timeout_s", WatchdogConfig.timeout_s), rank_main)


def _dry_run(request: Request, engine: Engine, job: Job | None) -> int:
    origin = find_origin(
        request, named_folder(request, engine.name), engine.name, job.world if job else None, manifest_only
    )
    config = fit_to_job(origin.config(), job.world if job else None, lambda: 0)
    facts = {
        "start": [str(origin.source), *origin.stored.notices] if origin.stored else [],
        "changed": origin.overridden(config),
    }
    if config.run.device == "auto" and config.precision.compute == "auto":
        facts["device"] = ["not looked for; the figures above are for GPUs"]
    Console(speaks=not job or job.rank == 0).say(
        banner(config, Layout.of(config), engine.name, config.run.device, facts)
    )
    return 0


def _local_mesh(request: Request, engine: Engine) -> tuple[int, int] | None:
    """dp and cp, if they need more than this process. What can be refused is refused before any rank starts."""
    origin = find_origin(request, named_folder(request, engine.name), engine.name, None, manifest_only)
    config = fit_to_job(origin.config(), None, engine.count_gpus)
    layout = Layout.of(config)
    require_local_ranks(config, engine.process_per_rank, engine.count_gpus)
    if layout.world == 1 or not engine.process_per_rank:
        return None
    require_room(config, engine.name, layout.world, engine.count_gpus)
    starting_state(origin, config, open_data(origin, config), lambda warning: None)
    return layout.dp, layout.cp


def _ranks_on_this_node(request: Request, engine: Engine, task: Job | None) -> int:
    if not (task and task.has_node_alone):
        return 1
    origin = find_origin(request, named_folder(request, engine.name), engine.name, None, manifest_only)
    return share_of_node(origin.config(), request.settings.get("parallel.dp"), task, engine)
