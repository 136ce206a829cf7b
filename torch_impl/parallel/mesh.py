"""Joins the job: picks this rank's device and makes its process groups."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from common.backend.devices import interface_of, resolve_device
from common.cluster.hub import listener
from common.cluster.launch import too_few_gpus
from common.cluster.limits import transport_timeout_s
from common.cluster.progress import LINK
from common.config.schema import Config
from common.mesh.layout import EP_AXES, OF_EXPERTS, UNCUT, Holders, Layout
from common.model.fp8 import require_fp8
from common.step.backend import Setup
from torch_impl.parallel.group import ALONE, Group


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    world: Group
    ring: Group
    all_to_all: Group
    shard: Group
    replica: Group
    tp: Group = ALONE
    ep: Group = ALONE
    sequence: Group = ALONE  # the ranks of cp, where experts, pairs or a recurrence need them
    other_holders: Mapping[Holders, tuple[Group, Group]] = field(default_factory=dict)
    peers_in_stage: Group | None = None  # these three only under pp
    links: Mapping[int, Group] = field(default_factory=dict)  # by a neighbouring stage, with this rank's like there
    ends: Group = ALONE  # between the first stage and the last, for a tied embedding

    @property
    def stage(self) -> Group:
        return self.peers_in_stage or self.world

    def of(self, holders: Holders) -> "Mesh":
        """With the shard and replica groups of the parameters that have these holders."""
        shard, replica = self.other_holders.get(holders, (self.shard, self.replica))
        return replace(self, shard=shard, replica=replica)

    def replicas(self, holders: Holders, at_both_ends: bool) -> Group:
        """The ranks that hold the same of a parameter. Only their number, and this one's place among them, matter."""
        ranks = self.of(holders).replica
        if not at_both_ends:
            return ranks
        both = [rank + end - self.world.index for end in self.ends.ranks for rank in ranks.ranks]
        return Group(f"{ranks.name} at both ends", both, both.index(self.world.index), None, ranks.progress)


def join(setup: Setup) -> Mesh:
    peers = setup.peers
    device = peers.agree("devices", lambda: _pick_device(setup))
    if device.type == "cuda":
        _require_own_gpus(setup, device)
    if peers.world > 1:
        _start_process_group(setup, device)
    return make_mesh(setup, device, peers.rank)


def make_mesh(setup: Setup, device: torch.device, rank: int) -> Mesh:
    layout = setup.layout
    timeout = timedelta(seconds=transport_timeout_s(setup.config.watchdog))
    has_fsdp = setup.config.parallel.sharding == "fsdp" or setup.config.distill.teacher

    def group(name: str, partition: list[list[int]]) -> Group:
        ranks = next(members for members in partition if rank in members)
        handle = None
        if layout.world > 1 and (max(map(len, partition)) > 1 or has_fsdp):
            # Each has its own communicator, so that the ring never queues behind a bucket of gradients.
            handle, _ = dist.new_subgroups_by_enumeration(partition, timeout=timeout)
        return Group(name, ranks, ranks.index(rank), handle, setup.progress)

    everyone = Group("world", list(range(layout.world)), rank, dist.group.WORLD, setup.progress)
    return mesh_of(setup.config, layout, device, everyone, group)


def mesh_of(
    config: Config, layout: Layout, device: torch.device, world: Group, group: Callable[[str, list[list[int]]], Group]
) -> Mesh:
    """`group` makes this rank's, from a name and all the groups of that kind."""
    mesh = Mesh(
        device,
        world,
        group("ring", layout.ring_groups()),
        group("all-to-all", layout.all_to_all_groups()),
        group("shard", layout.shard_groups()),
        group("replica", layout.replica_groups()),
    )
    others = {}
    if layout.tp > 1:
        mesh = replace(mesh, tp=group("tp", layout.groups_along("tp")))
        others[UNCUT] = mesh.shard, group("replica of what tp leaves whole", layout.groups_over(UNCUT.replica))
    if layout.ep > 1:
        mesh = replace(mesh, ep=group("ep", layout.groups_over(EP_AXES)))
        shard = group("shard of experts", layout.groups_over(OF_EXPERTS.shard))
        others[OF_EXPERTS] = shard, group("replica of experts", layout.groups_over(OF_EXPERTS.replica))
    if config.model.n_experts or config.data.pairs or layout.reach:
        mesh = replace(mesh, sequence=group("sequence", layout.sequence_groups()))
    if layout.pp > 1:
        mesh = _with_stages(mesh, layout, group, config.model.tie_embeddings)
    return replace(mesh, other_holders=others)


def _with_stages(mesh: Mesh, layout: Layout, group: Callable[[str, list[list[int]]], Group], tied: bool) -> Mesh:
    links, stage, last = {}, layout.index_along("pp", mesh.world.index), layout.pp - 1
    for parity in range(min(2, last)):  # a rank can be in only one group of a kind
        link = group(f"{LINK} {parity}", layout.pairs_between((one, one + 1) for one in range(parity, last, 2)))
        if link.size > 1:
            links[stage + (1 if link.index == 0 else -1)] = link
    ends = group("ends", layout.pairs_between([(0, last)])) if tied else ALONE
    return replace(mesh, peers_in_stage=group("stage", layout.stage_groups()), links=links, ends=ends)


def _pick_device(setup: Setup) -> torch.device:
    asked, local_rank = setup.config.run.device, setup.peers.job.local_rank
    gpus = 0 if asked == "cpu" else torch.cuda.device_count()
    if resolve_device(asked, gpus, "torch", setup.warn) == "cpu":
        return torch.device("cpu")
    if gpus == 1:
        local_rank = 0  # the launcher has bound one GPU to each task, or else `_require_own_gpus` refuses
    if local_rank >= gpus:
        raise too_few_gpus(setup.peers.ranks_on_host, gpus)
    torch.cuda.set_device(local_rank)
    capability = None if torch.version.hip else torch.cuda.get_device_capability()
    require_fp8(setup.config, torch.cuda.get_device_name(), capability)
    return torch.device("cuda", local_rank)


def _require_own_gpus(setup: Setup, device: torch.device) -> None:
    """A rank that sees only one GPU must not see the same one as another."""
    peers = setup.peers
    cards = peers.gather("the GPUs", str(torch.cuda.get_device_properties(device).uuid))

    def check() -> None:
        if device.index != peers.job.local_rank and cards.count(cards[peers.rank]) > 1:
            raise too_few_gpus(cards.count(cards[peers.rank]), 1)

    peers.agree("the GPUs", check)


def _start_process_group(setup: Setup, device: torch.device) -> None:
    peers = setup.peers
    timeout = timedelta(seconds=transport_timeout_s(setup.config.watchdog))
    # gloo would go by the host's name, which often resolves to loopback on a cluster and off it on a laptop.
    if interface := interface_of(peers.addresses[peers.rank]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the flight recorder, for a hang report
    # torch ends a process whose NCCL has been stuck for 480 s, which is before our watchdog could name it.
    os.environ.setdefault("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", f"{timeout.total_seconds():.0f}")
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or a transfer waits for the attention that should hide it
    if setup.progress.is_watched:  # or NCCL would end the survivors of a lost rank before they reach a verdict
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    listening = listener(peers.job) if peers.rank == 0 else None
    port = peers.gather("the framework's port", listening and listening.getsockname()[1])[0]
    store = dist.TCPStore(
        peers.job.address,
        port,
        peers.world,
        peers.rank == 0,
        timeout,
        master_listen_fd=listening.detach() if listening else None,
    )
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=peers.rank,
        world_size=peers.world,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
