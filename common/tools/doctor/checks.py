"""The doctor's checks. Every process runs each of them, and all get the same findings."""

import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from common.checkpoints.catalog import list_checkpoints
from common.cluster.peers import name_ranks
from common.cluster.preflight import common_versions, compare_ranks, prove_shared_folder
from common.cluster.site import warning_of_short_grace, warnings_of_nccl, warnings_of_slurm
from common.config.schema import WatchdogConfig
from common.data.corpus import open_corpus
from common.files import sync, writing
from common.model.parameters import KINDS
from common.model.precision import BYTES, SHORT_NAMES, Precision
from common.model.table import trained
from common.runs.lock import LOCK, try_lock
from common.step.backend import Setup
from common.tools.doctor.collectives import Collective, link_collectives, training_collectives
from common.tools.doctor.hardware import Hardware
from common.wording import count_of

_MATMUL = {"cpu": (512, "float32"), "cuda": (4096, "bfloat16")}
_SLOW_DEVICE, _SLOW_LINK = 2 / 3, 1 / 2  # of the median of its kind
_WRITTEN_BYTES = 16 * 2**20


class Finding(NamedTuple):
    status: Literal["ok", "warn", "FAIL"]
    text: str


def check_versions(setup: Setup, hardware: Hardware) -> Iterator[Finding]:
    versions = common_versions() | hardware.versions
    compare_ranks(setup.peers, {"run.device": hardware.device, **versions})
    yield Finding("ok", ", ".join(f"{name} {version}" for name, version in versions.items()))


def check_devices(setup: Setup, hardware: Hardware) -> Iterator[Finding]:
    size, dtype = _MATMUL[hardware.device]
    matrix = np.random.default_rng(0).integers(-1, 2, (size, size), dtype=np.int8).astype(np.float32)
    mine = []
    for rank in hardware.ranks:
        row, seconds = hardware.square(rank, matrix, dtype)
        is_right = np.allclose(row, matrix[0] @ matrix, rtol=0.01)
        mine.append([hardware.describe(rank), 2 * size**3 / seconds / 1e12, bool(is_right)])
    devices = [device for theirs in setup.peers.gather("the devices", mine) for device in theirs]
    median = statistics.median_high(tflops for _, tflops, _ in devices)
    for rank, (name, tflops, is_right) in enumerate(devices):
        text = f"{_who(setup, rank)}: {name}, {tflops:.3g} TFLOP/s in {SHORT_NAMES[dtype]}"
        if not is_right:
            yield Finding("FAIL", f"{text}, but the product is wrong; take this device out of service")
        elif tflops < _SLOW_DEVICE * median:
            yield Finding("warn", f"{text}, against a median of {median:.3g}; look for other jobs, clocks and cooling")
        else:
            yield Finding("ok", text)


def check_kernel(hardware: Hardware) -> Iterator[Finding]:
    yield Finding("ok", f"{hardware.pick_kernel()} agrees with the plain formula on every rank, forward and backward")


def check_data(setup: Setup) -> Iterator[Finding]:
    config = setup.config
    corpus = setup.peers.agree("the data", lambda: open_corpus(config.data, config.model.vocab_size))
    compare_ranks(setup.peers, {"the data's fingerprint": corpus.fingerprint})
    yield Finding("ok", f"every rank opens data.train, and finds the fingerprint {corpus.fingerprint}")


def check_disk(setup: Setup, hardware: Hardware, run: Path, scratch: Path) -> Iterator[Finding]:
    """`scratch` is on the file system that `run` is on, or will be."""
    config, peers = setup.config, setup.peers
    prove_shared_folder(peers, scratch, shown_as=run)
    rate = sum(peers.gather("the disk", peers.agree("the disk", lambda: _write_rate(scratch / str(peers.rank)))))
    yield Finding("ok", f"every rank sees {run}, and together they write {_bytes(rate)}/s there")
    if config.checkpoint.every:
        weights = sum(parameter.size for parameter in trained(config.model))
        size = weights * len(KINDS) * BYTES[Precision.of(config.precision, hardware.device).wide]
        free = peers.from_first("the free space", lambda: shutil.disk_usage(scratch).free)
        saved = peers.from_first("the checkpoints", lambda: len(list_checkpoints(run)))
        save_s = size / rate
        scheduled = config.train.steps // config.checkpoint.every + 1
        count = max(1, min(scheduled, (config.checkpoint.keep or scheduled) + 1) - saved)
        text = f"{_bytes(free)} free for {count} x {_bytes(size)} of checkpoints, each written in {save_s:.2g} s"
        enough = free >= count * size
        yield Finding("ok", text) if enough else Finding("FAIL", f"{text}; free some space, or lower checkpoint.keep")
        said = peers.from_first("the grace", lambda: [warning_of_short_grace(save_s), *warnings_of_slurm(save_s)])
        yield from (Finding("warn", text) for text in said if text)
    yield from _check_locks(setup, scratch)


def _check_locks(setup: Setup, scratch: Path) -> Iterator[Finding]:
    """Rank 0 takes a lock, and the others must then be unable to."""
    peers = setup.peers
    with peers.agree("a lock", lambda: (scratch / LOCK).open("a")) as file:
        works = peers.from_first("a lock", lambda: try_lock(file.fileno()))
        intrudes = peers.gather("a lock", bool(works and peers.rank and try_lock(file.fileno()) is not False))
    if not works or any(intrudes):
        reach = "do not reach other hosts" if works else "do not work"
        yield Finding(
            "warn", f"file locks {reach} there, so a second job in one run folder takes seconds to be noticed"
        )


def check_launch(
    setup: Setup, hardware: Hardware, count_gpus: Callable[[], int], watchdog: WatchdogConfig
) -> Iterator[Finding]:
    """`watchdog` is the run's own."""
    peers = setup.peers
    on_host = peers.ranks_on_host * len(hardware.ranks)
    mine = list(warnings_of_nccl(watchdog))
    if hardware.device == "cuda" and (gpus := count_gpus()) > on_host:
        shown, started = count_of(gpus, "GPU"), count_of(on_host, "rank")
        mine.append(f"{peers.host} shows {shown} but has {started}; start one for each")
    warnings = dict.fromkeys(text for theirs in peers.gather("the launch", mine) for text in theirs)
    yield from (Finding("warn", text) for text in warnings)
    if not warnings:
        job = f"{count_of(peers.world, 'process')} on {count_of(len(set(peers.hosts)), 'host')}"
        yield Finding("ok", f"{job}, with no setting in the way")


def check_links(setup: Setup, hardware: Hardware) -> Iterator[Finding]:
    """Both ways at once. One process has one clock, so it must try its links one at a time."""
    measured, by_kind = [], defaultdict(list)
    for collective in link_collectives(setup.layout, hardware.device, one_at_a_time=len(hardware.ranks) > 1):
        outcomes = _try(setup, hardware, collective)
        for pair in collective.groups:
            rate = collective.wire_bytes / max(outcomes[rank][0] for rank in pair)
            crosses_hosts = _host(setup, pair[0]) != _host(setup, pair[1])
            measured.append((pair, rate, all(outcomes[rank][1] for rank in pair), crosses_hosts))
            by_kind[crosses_hosts].append(rate)
    for (first, second), rate, is_intact, crosses_hosts in sorted(measured):
        text = f"{_who(setup, first)} <-> {_who(setup, second)}: {_bytes(rate)}/s each way"
        median = statistics.median_high(by_kind[crosses_hosts])
        if not is_intact:
            yield Finding("FAIL", f"{text}, but the data arrived changed")
        elif rate < _SLOW_LINK * median:
            yield Finding("warn", f"{text}, against a median of {_bytes(median)}/s for such links")
        else:
            yield Finding("ok", text)


def check_exchanges(setup: Setup, hardware: Hardware) -> Iterator[Finding]:
    for collective in training_collectives(setup.config, setup.layout, hardware.device):
        outcomes = _try(setup, hardware, collective)
        seconds = max(seconds for seconds, _ in outcomes)
        text = f"{collective.name}, {SHORT_NAMES[collective.dtype]}, in groups of {len(collective.groups[0])}"
        if wrong := [rank for rank, (_, is_intact) in enumerate(outcomes) if not is_intact]:
            yield Finding("FAIL", f"{text}: the result is wrong on {name_ranks(wrong)}")
        else:
            sent, rate = _bytes(collective.wire_bytes), _bytes(collective.wire_bytes / seconds)
            yield Finding("ok", f"{text}: {sent} a rank in {1e3 * seconds:.1f} ms, {rate}/s")


def _try(setup: Setup, hardware: Hardware, collective: Collective) -> list[tuple[float, bool]]:
    """By rank: the seconds, and whether the right data arrived."""
    received, seconds = hardware.exchange(collective)
    mine = [(seconds, collective.arrived_intact(rank, got)) for rank, got in zip(hardware.ranks, received, strict=True)]
    return [outcome for theirs in setup.peers.gather("the results", mine) for outcome in theirs]


def _write_rate(path: Path) -> float:
    content, started = os.urandom(_WRITTEN_BYTES), time.perf_counter()
    with writing(path):
        path.write_bytes(content)
        sync(path)
        seconds = time.perf_counter() - started
        path.unlink()
    return _WRITTEN_BYTES / seconds


def _host(setup: Setup, rank: int) -> str:
    return setup.peers.hosts[rank * setup.peers.world // setup.layout.world]


def _who(setup: Setup, rank: int) -> str:
    return f"rank {rank} ({_host(setup, rank)})"


def _bytes(count: float) -> str:
    units = ("B", "kB", "MB", "GB", "TB", "PB")
    power = sum(count >= 999.5 * 1000**power for power in range(len(units) - 1))
    return f"{count / 1000**power:.3g} {units[power]}"
