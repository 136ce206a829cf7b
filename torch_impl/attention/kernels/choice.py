"""The kernels by name, and the trials that decide between them."""

import time

import torch
from torch import Tensor

from common.kernels.check import Attended, Case
from common.kernels.choice import Unavailable, choose_kernel
from common.mesh.ring_plan import ring_plan
from common.mesh.window import Chain, window_plan
from common.step.backend import Setup
from torch_impl.attention.kernels.cpu import FusedCpu
from torch_impl.attention.kernels.cudnn_documents import CudnnForDocuments
from torch_impl.attention.kernels.gpu import AtenFlash, Cudnn, Flash2, Flash3, Flash4
from torch_impl.attention.kernels.interface import Kernel
from torch_impl.attention.kernels.onednn import OneDnn, outruns_fused
from torch_impl.attention.kernels.tiled import Tiled
from torch_impl.attention.ring import Ring
from torch_impl.attention.sinks import with_sinks
from torch_impl.attention.transport import Loopback, run_loopback
from torch_impl.attention.window import Window

KERNELS: dict[str, type[Kernel]] = {
    "flash4": Flash4,
    "cudnn": Cudnn,
    "flash3": Flash3,
    "flash2": Flash2,
    "aten_flash": AtenFlash,
    "cpu": FusedCpu,
    "onednn": OneDnn,
    "tiled": Tiled,
}


def make_kernel(name: str, device: torch.device, dtype: torch.dtype, masked: bool) -> Kernel:
    kind = KERNELS[name]
    if kind.device not in (None, device.type):
        raise Unavailable(f"needs run.device={kind.device}")
    if dtype not in kind.dtypes:
        raise Unavailable(f"does not serve {str(dtype).removeprefix('torch.')} attention")
    kernel = CudnnForDocuments(Cudnn(), AtenFlash()) if masked and kind is Cudnn else kind()
    if masked and not kernel.serves_documents:
        raise Unavailable("does not serve data.document_mask")
    if torch.are_deterministic_algorithms_enabled() and not kernel.can_repeat:
        raise Unavailable("does not serve speed.deterministic")
    return kernel


def run_case(
    kernel: Kernel,
    case: Case,
    device: torch.device,
    dtype: torch.dtype,
    cp: int = 2,
    headtail: bool = True,
    by_documents: bool = False,
    sinks: Tensor | None = None,
) -> Attended:
    """The case through a ring on one device, put back in order. A case with a layout of its own keeps it."""
    layout = case.layout_for(cp, headtail, by_documents)
    inputs = case.split(layout)
    if not case.layout:  # a run's own small blocks must go where they go in the run
        kernel = kernel.for_check(layout.ring_length)

    def rank_main(rank: int, transport: Loopback) -> list[Tensor]:
        q, k, v, dout = (torch.tensor(x[rank]).to(device, dtype).contiguous() for x in inputs)
        ring: Ring | Window = Ring(kernel, transport, ring_plan(layout, rank, case.documents))
        if case.window:
            ring = Window(kernel, transport, window_plan(Chain(layout, case.window), rank, len(q), case.documents))
        out, lse = with_sinks(*ring.forward(q, k, v), sinks)
        return [out, lse.transpose(1, 2), *ring.backward(q, k, v, out, lse, dout)]

    by_rank = run_loopback(layout.cp, device, rank_main)
    return case.join(layout, [torch.stack(x).double().cpu().numpy() for x in zip(*by_rank, strict=True)])


def time_kernel(kernel: Kernel, q: Tensor, k: Tensor, bounds: tuple[int, ...] | None = None) -> float:
    """Seconds for a causal block, or packed ones, forward and backward; the best of three, since the first plans."""
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        if bounds:
            gradients = kernel.backward_packed(q, k, k, *kernel.forward_packed(q, k, k, bounds), q, bounds)
        else:
            gradients = kernel.backward(q, k, k, *kernel.forward(q, k, k, True), q, True)
        gradients[0][0, 0, 0, 0].item()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def pick_kernel(setup: Setup, device: torch.device, dtype_name: str) -> tuple[str, Kernel]:
    config, layout, dtype = setup.config, setup.layout, getattr(torch, dtype_name)

    def make(name: str) -> Kernel:
        kernel = make_kernel(name, device, dtype, config.data.document_mask)
        if reason := KERNELS[name].limits.refusal(layout.attention_shapes(config)[0]):
            raise Unavailable(reason)
        return kernel

    def at_real_shape(name: str) -> float:
        q, k = (torch.randn(shape, device=device, dtype=dtype) for shape in layout.attention_shapes(config))
        if not config.data.document_mask:
            return time_kernel(make(name), q, k)
        # Each document is 0.6 times as long as the one before: a long tail, and no round sizes.
        edges = {round(layout.ring_length * (1 - 0.6**count)) for count in range(10)} | {layout.ring_length}
        return time_kernel(make(name), q[:1], k[:1], tuple(sorted(edges)))

    def run(name: str, case: Case) -> Attended:
        return run_case(make(name), case, device, dtype, by_documents=layout.moves_with_documents)

    names = list(KERNELS)
    if device.type == "cpu" and setup.peers.from_first("the CPU's kernel", lambda: outruns_fused(layout.ring_length)):
        names.sort(key=lambda name: name != "onednn")
    name = choose_kernel(setup, names, dtype_name, run, None if device.type == "cpu" else at_real_shape)
    return name, make(name)
