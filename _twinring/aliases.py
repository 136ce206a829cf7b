"""Where released modules and names have moved. Each can still be imported from its old place."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

MODULES = {
    "common.checkpoints.summary": "common.cli.describe_saves",
    "common.cluster.devices": "common.backend.devices",
    "common.cluster.doctor": "common.doctor",
    "common.cluster.doctor.checks": "common.doctor.checks",
    "common.cluster.doctor.exchanges": "common.doctor.exchanges",
    "common.cluster.doctor.main": "common.doctor.main",
    "common.cluster.doctor.rig": "common.doctor.rig",
    "common.cluster.evidence": "common.watchdog.evidence",
    "common.cluster.heartbeats": "common.watchdog.heartbeats",
    "common.cluster.pace": "common.watchdog.pace",
    "common.cluster.probe": "common.watchdog.probe",
    "common.cluster.report": "common.watchdog.hang_report",
    "common.cluster.stacks": "common.watchdog.stacks",
    "common.cluster.stall": "common.watchdog.stall",
    "common.cluster.verdict": "common.watchdog.verdict",
    "common.cluster.watchdog": "common.watchdog.monitor",
    "common.context.kernel_choice": "common.backend.kernel_choice",
    "common.data.origin": "common.data.provenance",
    "common.data.summary": "common.cli.describe_shards",
    "common.profiling.window": "common.training.profile_window",
    "common.training.backend": "common.backend.interface",
    "common.training.origin": "common.training.start.origin",
    "common.training.recovery": "common.training.start.recovery",
    "common.training.resume": "common.training.start.resume",
    "common.training.run": "common.training.start.run",
    "common.training.run_folder": "common.runs.run_folder",
    "common.training.schedule": "common.config.schedule",
    "common.training.standalone": "common.standalone",
    "common.training.state": "common.checkpoints.state",
    "common.training.tables": "common.runs.tables",
    "experiments.baton": "experiments.helpers.lockstep",
    "experiments.harness": "experiments.helpers.harness",
    "experiments.lone_rank": "experiments.helpers.lone_rank",
    "experiments.peers": "experiments.helpers.peers",
    "experiments.ranks": "experiments.helpers.ranks",
    "experiments.spawner": "experiments.helpers.spawner",
    "experiments.study": "experiments.helpers.study",
    "experiments.turns": "experiments.helpers.turns",
    "jax_impl.attention.choice": "jax_impl.attention.kernels.choice",
    "jax_impl.attention.cudnn": "jax_impl.attention.kernels.cudnn",
    "jax_impl.attention.kernel": "jax_impl.attention.kernels.interface",
    "jax_impl.attention.tiled": "jax_impl.attention.kernels.tiled",
    "parity_tests.climb": "parity_tests.single_step",
    "torch_impl.attention.choice": "torch_impl.attention.kernels.choice",
    "torch_impl.attention.gpu_kernels": "torch_impl.attention.kernels.gpu",
    "torch_impl.attention.kernel": "torch_impl.attention.kernels.interface",
    "torch_impl.attention.onednn": "torch_impl.attention.kernels.onednn",
    "torch_impl.parallel.optimizer": "torch_impl.optimizer",
}

# By the present name of the module that used to hold them.
NAMES = {
    "torch_impl.optimizer": {"AdamW": "torch_impl.optimizer:Optimizer"},
    "common.backend.devices": {"too_few_gpus": "common.cluster.launch:too_few_gpus"},
    "common.runs.run_folder": {
        "claim_numbered_folder": "common.files:claim_numbered_folder",
        "RUNS": "common.files:RUNS",
    },
    "common.watchdog.heartbeats": {"RANKS": "common.cluster.preflight:RANKS"},
    "common.training.start.origin": {"named_folder": "common.training.start.folder:named_folder"},
    "experiments.helpers.lockstep": {"Baton": "experiments.helpers.lockstep:Lockstep"},
    "parity_tests.single_step": {
        "climb": "parity_tests.single_step:record_rungs",
        "Climber": "parity_tests.single_step:Recorder",
    },
    "torch_impl.attention.kernels.interface": {
        "FusedCpu": "torch_impl.attention.kernels.cpu:FusedCpu",
        "Tiled": "torch_impl.attention.kernels.tiled:Tiled",
    },
}


class _SameModule(Loader):
    """The old name is the new module itself and no copy, so a patch of one reaches the other."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        def find_old_name(name: str) -> Any:
            if name not in NAMES[self.name]:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return pkgutil.resolve_name(NAMES[self.name][name])

        super().exec_module(module)
        vars(module)["__getattr__"] = find_old_name


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _SameModule())
        spec = PathFinder.find_spec(name, path) if name in NAMES else None
        if spec and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
        return spec


def install_aliases() -> None:
    sys.meta_path.insert(0, _Finder())
