"""The command line of both trainers: from flags to one process for each rank."""

import os
import sys
from dataclasses import replace
from functools import cache

from common.caller import tell_caller
from common.checkpoints.catalog import manifest_only
from common.cluster.entry import run_as_rank, told_by_first_rank
from common.cluster.job import Job, find_job
from common.cluster.launch import own_command, run_local_ranks
from common.cluster.peers import Peers
from common.cluster.progress import Progress
from common.config.flags import parse_request
from common.config.reference import help_text
from common.config.schedule import planned_tokens, stretches_of
from common.config.schema import WatchdogConfig
from common.config.sources import Request
from common.errors import InputError
from common.mesh.layout import Layout
from common.model.table import check_frozen
from common.planning.choice import open_keys, short_names
from common.planning.limits import require_local_ranks
from common.plugins import load_plugins
from common.step.backend import Engine
from common.training.banner import banner
from common.training.console import Console
from common.training.data_banner import describe_corpus
from common.training.session import run_session
from common.training.start.find import find_origin
from common.training.start.fitting import config_for_job, share_of_node, with_planned_timeout
from common.training.start.folder import named_folder
from common.training.start.origin import Origin, Planned
from common.training.start.planned import handed_down, handing_down, plan_here
from common.training.start.resolve import open_data, resolve
from common.training.start.resume import with_steps_of_epochs
from common.training.start.run import prepare_run
from common.training.stop import StopRequests


def run(engine: Engine, program: str, arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(help_text(f"usage: {program} [--config NAME_OR_TOML] [--section.key=VALUE ...] [--dry_run]"))
        return 0
    engine = replace(engine, count_gpus=cache(engine.count_gpus))
    job = find_job(os.environ)
    with told_by_first_rank(job):
        request = parse_request(arguments)
        if request.dry_run:
            return _dry_run(request, engine, job)
        ranks, flags, planned = _ranks_to_start(request, engine, job)
    if ranks > 1:
        command = [*_rank_command(engine, arguments), *flags]
        return run_local_ranks(command, ranks, task=job, variables=handing_down(planned))

    def rank_main(peers: Peers, progress: Progress) -> None:
        stop = StopRequests()
        stop.listen()
        with prepare_run(request, engine, peers, progress, job.world if job else None, planned) as prepared:
            tell_caller("run_dir", str(prepared.path.absolute()))
            run_session(prepared, engine, stop)

    return run_as_rank(job, request.settings.get("watchdog.timeout_s", WatchdogConfig.timeout_s), rank_main)


def _rank_command(engine: Engine, arguments: list[str]) -> list[str]:
    """Where a script has started this with its own flags, every rank runs that script, and so gets what it changed."""
    typed = own_command()
    is_script = sys.argv[0].endswith(".py") and hasattr(sys.modules["__main__"], "__file__")
    if is_script and typed[len(typed) - len(arguments) :] == arguments:
        return typed
    return ["-m", f"{engine.name}_impl.train", *arguments]


def _dry_run(request: Request, engine: Engine, job: Job | None) -> int:
    job_size = job.world if job else None
    origin = _unverified_origin(request, engine, job_size)
    config = config_for_job(origin, job_size, lambda: 0)
    load_plugins(config.run.plugins, engine.name)
    check_frozen(config.model)
    facts = {"start": [str(origin.source), *origin.stored.notices] if origin.stored else []}
    if config.lora.rank and not origin.stored:
        facts["start"] = ["LoRA needs checkpoint.init_from, the model to adapt"]
    shows_data = config.train.phases or config.data.weights
    if config.train.epochs or shows_data:
        try:
            corpus = open_data(origin, config)
        except InputError as error:
            if config.train.epochs:
                facts["epochs"] = [f"the steps are unknown, and those above stand in: {error}"]
            else:
                facts["data"] = [f"not opened, so its epochs are unknown: {error}"]
        else:
            config = with_steps_of_epochs(origin, config, corpus)
            if shows_data:
                facts["data"] = describe_corpus(
                    corpus, config.data.seq_len, planned_tokens(config), phases=stretches_of(config)
                )
    config = with_planned_timeout(origin, config, engine.name)
    facts["changed"] = origin.overridden(config)
    if config.run.device == "auto" and config.precision.compute == "auto":
        facts["device"] = ["not looked for; the figures above are for GPUs"]
    if config.run.device != "cpu" and not origin.keeps_layout and (free := open_keys(origin.settings, engine.name)):
        facts["planner"] = [f"on GPUs it chooses {short_names(free)}; `twinring plan` shows its choice"]
    console = Console(speaks=not job or job.rank == 0)
    console.say(banner(config, Layout.of(config), engine.name, config.run.device, facts))
    return 0


def _ranks_to_start(request: Request, engine: Engine, job: Job | None) -> tuple[int, list[str], Planned | None]:
    """How many processes this one stands for, and the flags and layout that they need. With 1, it is a rank itself."""
    if job and not job.has_node_alone:
        return 1, [], handed_down()
    origin = _unverified_origin(request, engine, None)
    if job:
        return share_of_node(origin.config(), request.settings.get("parallel.dp"), job, engine), [], None
    planned = plan_here(origin, engine)
    origin = origin.with_planned(planned)
    config = config_for_job(origin, None, engine.count_gpus)
    parallel = config.parallel
    require_local_ranks(config, engine.process_per_rank, engine.count_gpus)
    if parallel.ranks == 1 or not engine.process_per_rank:
        return 1, [], planned
    resolve(origin, engine)  # the ranks would refuse the same, but only after all of them had started
    axes = () if planned else ("dp", "cp", "tp", "ep", "pp")
    flags = [f"--parallel.{axis}={getattr(parallel, axis)}" for axis in axes]
    if folder := named_folder(request, engine.name, claim=True):  # under Slurm, those would make it another run
        flags.append(f"--run.dir={folder}")
    return parallel.ranks, flags, planned


def _unverified_origin(request: Request, engine: Engine, job_size: int | None) -> Origin:
    return find_origin(request, named_folder(request, engine.name), engine.name, job_size, manifest_only)
