"""Brings up a backend on the ranks that a config needs, for tools that have no run folder."""

import os
from collections.abc import Callable
from dataclasses import replace

from common.cluster.entry import run_as_rank, told_by_first_rank
from common.cluster.job import find_job
from common.cluster.launch import own_command, run_local_ranks
from common.cluster.peers import Peers
from common.cluster.preflight import load_agreed_plugins
from common.cluster.progress import Progress
from common.config.schema import Config
from common.mesh.layout import Layout
from common.planning.limits import require_local_ranks
from common.step.backend import Engine, Setup
from common.step.choices import objective_of
from common.training.console import Console
from common.training.start.fitting import config_for_job, fit_to_job, share_of_node
from common.training.start.origin import Origin
from common.training.start.planned import handed_down, handing_down, plan_here, plan_in_job


def at_any_length(config: Config) -> Config:
    """For a tool that pads each text as the mesh needs, so that `data.seq_len` must not refuse a mesh."""
    length = config.data.seq_len + -config.data.seq_len % (2 * config.parallel.cp * config.parallel.tp)
    return replace(config, data=replace(config.data, seq_len=length, document_mask=False, pairs=False))


def on_every_rank(
    engine: Engine,
    config: Config,
    work: Callable[[Setup], int | None],
    origin: Origin | None = None,
    reads_input: bool = False,
) -> int:
    """On a plain start of several ranks this runs the current command again, once for each.

    With the config's `origin`, it gets the layout that a run from there would get. Without, it keeps its own.
    With `reads_input`, rank 0 gets this process's standard input.
    """
    job, planned = find_job(os.environ), handed_down()
    with told_by_first_rank(job):
        if job and (ranks := share_of_node(config, config.parallel.dp, job, engine)) > 1:
            return run_local_ranks(own_command(), ranks, task=job, first_reads_input=reads_input)
        if origin is None:
            config = fit_to_job(config, job.world if job else None, engine.count_gpus)
        elif job is None:
            planned = plan_here(origin, engine)
            config = config_for_job(origin.with_planned(planned), None, engine.count_gpus)
    if job is None:
        require_local_ranks(config, engine.process_per_rank, engine.count_gpus)
    if job is None and engine.process_per_rank and config.parallel.ranks > 1:
        return run_local_ranks(
            own_command(), config.parallel.ranks, variables=handing_down(planned), first_reads_input=reads_input
        )

    def rank_main(peers: Peers, progress: Progress) -> int | None:
        load_agreed_plugins(peers, config.run.plugins, engine.name)
        final = config
        if origin and job:
            chosen = origin.with_planned(planned or plan_in_job(origin, engine, peers))
            final = peers.agree("the config", lambda: config_for_job(chosen, job.world, engine.count_gpus))
        layout = Layout.of(final, peers.ranks_per_node)
        return work(Setup(final, objective_of(final), layout, peers, progress, Console(speaks=peers.rank == 0).warn))

    return run_as_rank(job, config.watchdog.timeout_s, rank_main)
