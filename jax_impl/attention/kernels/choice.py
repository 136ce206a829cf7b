"""The kernels by name, and the trials that decide between them."""

import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap

from common.kernels.check import Attended, Case
from common.kernels.choice import Unavailable, choose_kernel
from common.kernels.limits import CUDNN
from common.mesh.layout import Layout
from common.mesh.ring_plan import ring_documents
from common.step.backend import Setup
from jax_impl.attention.kernels.flash3 import Flash3, is_installed
from jax_impl.attention.kernels.interface import Gradients, Kernel
from jax_impl.attention.kernels.tiled import GPU_TILE, Tiled
from jax_impl.attention.op import Attention
from jax_impl.attention.sinks import with_sinks
from jax_impl.attention.transport import Transport
from jax_impl.parallel.mesh import capability_of

KERNELS = ("cudnn", "flash3", "tiled")


def make_kernel(name: str, device: Any, dtype: str, deterministic: bool = False) -> Kernel:
    if name == "tiled":
        return Tiled() if device.platform == "cpu" else Tiled(GPU_TILE)
    if "cuda" not in device.client.platform_version.lower():
        raise Unavailable("needs an NVIDIA GPU")
    if dtype != "bfloat16":
        raise Unavailable("needs bf16 attention")
    if name == "flash3":
        if deterministic:
            raise Unavailable("does not serve speed.deterministic in JAX")
        return Flash3(capability_of(device))
    if deterministic:
        raise Unavailable(
            "does not serve speed.deterministic: its repeatable backward pass needs a workspace of length x length "
            "for each head"
        )
    try:  # it needs a private module of JAX, which another version may lack
        from jax_impl.attention.kernels.cudnn import PACKS_FROM, Cudnn
    except ImportError as error:
        raise Unavailable(f"does not work with this version of jax ({error})") from None
    return Cudnn(packs=(capability_of(device) or ()) >= PACKS_FROM)


@dataclass(frozen=True)
class _RankByRank:
    """Under the loopback's `vmap`, gives a kernel the very shapes that it gets on a real ring."""

    kernel: Kernel

    def forward(self, *inputs: Any, causal: bool) -> Any:
        return sequential_vmap(lambda *one: self.kernel.forward(*one, causal=causal))(*inputs)

    def backward(self, *inputs: Any, causal: bool) -> Any:
        return sequential_vmap(lambda *one: self.kernel.backward(*one, causal=causal))(*inputs)


class _Loopback(Transport):
    def send(self, arrays: Any, moves: Sequence[tuple[int, int]], name: str, hop: int) -> Any:
        """`vmap` has no permutation that leaves a rank out."""
        everyone = jax.lax.all_gather(arrays, self.axes)
        senders, receivers = np.array(moves).T
        return jax.numpy.zeros_like(everyone).at[receivers].set(everyone[senders])[self.ring_rank()]


def loopback_ring(kernel: Kernel, layout: Layout, window: int = 0, sinks: Array | None = None) -> Any:
    """A whole ring on one device: (documents, q, k, v, dout), all but the first by rank, to (out, lse, dq, dk, dv)."""
    attention = Attention(_RankByRank(kernel), _Loopback(layout, ("ring",))).with_window(window)

    def rank_main(documents: Array | None, q: Array, k: Array, v: Array, dout: Array) -> list[Array]:
        ring = attention.exchange(documents)
        out, lse = with_sinks(*ring.forward(q, k, v), sinks)
        return [out, lse.swapaxes(1, 2), *ring.backward(q, k, v, out, lse, dout)]

    return jax.jit(jax.vmap(rank_main, in_axes=(None, 0, 0, 0, 0), axis_name="ring"))


def run_case(
    kernel: Kernel,
    case: Case,
    dtype: str,
    cp: int = 2,
    headtail: bool = True,
    by_documents: bool = False,
    sinks: Array | None = None,
) -> Attended:
    """The case through a ring on one device, put back in order. A case with a layout of its own keeps it."""
    layout = case.layout_for(cp, headtail, by_documents)
    documents = None if case.documents is None else ring_documents(layout, case.documents)
    ring = loopback_ring(kernel, layout, case.window, sinks)
    by_rank = ring(documents, *(x.astype(dtype) for x in case.split(layout)))
    return case.join(layout, [np.asarray(x, np.float64) for x in by_rank])


def time_kernel(kernel: Kernel, q: Array, k: Array) -> float:
    """Seconds for a causal block, forward and backward; the best of three, since the first compiles."""

    @jax.jit
    def both_passes(q: Array, k: Array) -> Gradients:
        return kernel.backward((q, k, k, *kernel.forward(q, k, k, None, causal=True), q), None, causal=True)

    return min(timeit.repeat(lambda: jax.block_until_ready(both_passes(q, k)), number=1, repeat=3))


def pick_kernel(setup: Setup, dtype: str) -> tuple[str, Kernel]:
    def make(name: str) -> Kernel:
        kernel = make_kernel(name, jax.local_devices()[0], dtype, setup.config.speed.deterministic)
        if name == "cudnn" and (reason := CUDNN.refusal(setup.layout.attention_shapes(setup.config)[0])):
            raise Unavailable(reason)
        return kernel

    def run(name: str, case: Case) -> Attended:
        # The tiled kernel leans on no private contract, and a ring of it takes seconds more to compile.
        cp = 1 if name == "tiled" else 2
        return run_case(make(name), case, dtype, cp, by_documents=setup.layout.moves_with_documents)

    def at_real_shape(name: str) -> float:
        shapes = setup.layout.attention_shapes(setup.config)
        q, k = (jax.random.normal(jax.random.key(0), shape, dtype) for shape in shapes)
        return time_kernel(make(name), q, k)

    # Without flash-attn 3, cuDNN has no rival to be timed against.
    name = choose_kernel(setup, KERNELS, dtype, run, at_real_shape if is_installed() else None)
    kernel = make(name)
    if not getattr(kernel, "packs", True) and setup.config.data.document_mask:
        setup.warn(
            "cuDNN takes packed documents only on Hopper or later, so here it gets them one at a time; "
            "with many short ones, time speed.attention=tiled or the PyTorch trainer against that"
        )
    return name, kernel
