"""The JAX trainer's own step, with its own flags, compiled for a card that need not be there."""

from dataclasses import dataclass

import jax
from jax.experimental.topologies import get_topology_desc

from common.config.schema import Config
from common.errors import InputError
from common.kernels.choice import Unavailable
from common.kernels.workspace import attention_workspace_bytes
from common.mesh.layout import Layout
from common.model.fp8 import require_fp8
from common.model.precision import Precision
from experiments.counting.hlo import Program, Schedule
from experiments.counting.in_jax import trace_step
from experiments.counting.targets import Target, xla_description
from jax_impl import fp8
from jax_impl.attention.kernels.choice import KERNELS
from jax_impl.attention.kernels.cudnn import PACKS_FROM, Cudnn
from jax_impl.attention.kernels.flash3 import Flash3
from jax_impl.attention.kernels.interface import Kernel
from jax_impl.attention.kernels.tiled import GPU_TILE, Tiled
from jax_impl.parallel.mesh import capability_of, configure_compiler

_PURPOSES = {
    "collective-permute": "the ring",
    "all-gather": "all-gathers",
    "reduce-scatter": "reduce-scatters",
    "all-reduce": "all-reduces",
    "all-to-all": "all-to-alls",
    "copy": "to and from the host",
}


@dataclass(frozen=True)
class Compiled:
    text: str
    schedule: Schedule
    state_bytes: int
    peak_bytes: int  # with `workspace_bytes`
    workspace_bytes: int  # cuDNN's, by our formula: XLA learns it only from a card
    host_bytes: int

    def describe(self) -> str:
        found = self.schedule
        rows = [
            (_PURPOSES.get(kind, kind), f"{found.exposed[kind] / 1e9:,.1f} of {size / 1e9:,.1f} GB exposed")
            for kind, size in found.sent.items()
        ]
        memory = f"{self.peak_bytes / 1e9:.1f} GB, of which the state is {self.state_bytes / 1e9:.1f}"
        rows += [
            ("matmuls and attention", ", ".join(f"{count:,} x {name}" for name, count in found.kernels.items())),
            ("all other kernels", f"{found.moved / 1e12:.2f} TB read and written"),
            ("peak memory", f"{memory} and cuDNN's workspace, by formula, {self.workspace_bytes / 1e9:.1f}"),
        ]
        if self.host_bytes:
            rows.append(("host memory", f"{self.host_bytes / 1e9:.1f} GB"))
        return "\n".join(f"{label:<24}{text}" for label, text in rows)


def compile_for(config: Config, target: Target, stage: int = 0) -> Compiled:
    """Call it before JAX is first used, and after `find_compiler`."""
    configure_compiler(config)
    jax.config.update("jax_platforms", "cpu")
    layout, uses_cudnn = Layout.of(config), _uses_cudnn(config)
    shape = f"1x1x{layout.stage_size}"
    topology = get_topology_desc(platform="cuda", target_config=xla_description(target), topology=shape)
    capability = capability_of(topology.devices[0])
    require_fp8(config, f"NVIDIA {target.name}", capability)
    kernel: Kernel = Cudnn(packs=(capability or ()) >= PACKS_FROM) if uses_cudnn else Tiled(GPU_TILE)
    try:
        if config.speed.attention == "flash3":  # it takes no more workspace than cuDNN
            kernel = Flash3(capability)
        traced = trace_step(config, kernel, devices=topology.devices, stage=stage)
        compiled = [program.lower().compile() for program in traced.programs]
    except Unavailable as reason:
        raise InputError(f"speed.attention=flash3 {reason}; use speed.attention=auto") from None
    texts, schedule = [program.as_text() for program in compiled], Schedule()
    for text in texts:
        schedule.repeat(Program(text).schedule(), traced.calls)
    text = "\n".join(texts)
    fp8.require_kernels(text)
    *_, last = analyses = [program.memory_analysis() for program in compiled]
    held = traced.held_bytes or last.argument_size_in_bytes
    results = last.output_size_in_bytes - last.alias_size_in_bytes
    workspace = attention_workspace_bytes(config, layout) if uses_cudnn else 0
    return Compiled(
        text,
        schedule,
        state_bytes=traced.state_bytes or last.argument_size_in_bytes,
        peak_bytes=held + results + max(one.temp_size_in_bytes for one in analyses) + workspace,
        workspace_bytes=workspace,
        host_bytes=last.host_temp_size_in_bytes + last.host_argument_size_in_bytes,
    )


def _uses_cudnn(config: Config) -> bool:
    asked = config.speed.attention
    can_serve = Precision.of(config.precision, "cuda").attention == "bfloat16" and not config.speed.deterministic
    if asked not in ("auto", *KERNELS) or (asked in ("cudnn", "flash3") and not can_serve):
        raise InputError(f"speed.attention={asked} cannot serve this config in JAX; use speed.attention=auto")
    return can_serve and asked != "tiled"
