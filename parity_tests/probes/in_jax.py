"""The probe of the JAX backend, for one process that drives every device."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
from jax import Array

from common.config.schema import Group
from common.kernels.check import Attended
from common.kernels.check import Case as KernelCase
from common.model.layers import layer_kinds
from common.model.parameters import Parameter
from common.model.precision import Precision
from common.model.rope import pairs_for
from common.plugins import through_plugins
from common.step.backend import Setup
from common.step.batch import Batch
from common.step.inputs import Inputs
from jax_impl import model
from jax_impl.attention import op
from jax_impl.attention.kernels import choice
from jax_impl.attention.sinks import sink_gradients
from jax_impl.backend import JaxBackend
from jax_impl.linear import Arrays, Weights
from jax_impl.loops import Layer, Stack
from jax_impl.products import widen
from jax_impl.step import BY_RANK, Programs, first_of
from parity_tests.records import Tensors


class Probe:
    kernels = choice.KERNELS

    def __init__(self, backend: JaxBackend, setup: Setup) -> None:
        self._backend, self._config, self._layout = backend, setup.config, setup.layout
        self._precision = Precision.of(setup.config.precision, backend.platform.device)

    @property
    def _programs(self) -> Programs:
        """Under `parallel.pp` each stage has its own, so the levels that need them are left out."""
        return self._backend.programs

    def _on_every_rank(self, rank_main: Callable[..., Any], *by_rank: Any, masters: Any = None) -> Any:
        """`rank_main` is given this rank's part of each array, after its shard of `masters` if there are any."""

        def program(shards: Any, arrays: Any) -> Any:
            mine = jax.tree.map(lambda x: x[0], arrays)
            results = rank_main(*mine) if shards is None else rank_main(shards, *mine)
            return jax.tree.map(lambda x: widen(x)[None], results)

        specs = {"in_specs": (masters and self._backend.programs.weight_specs, BY_RANK), "out_specs": BY_RANK}
        on_mesh = jax.shard_map(program, mesh=self._backend._mesh, check_vma=False, **specs)  # type: ignore[call-overload]
        return jax.device_get(jax.jit(on_mesh)(masters, by_rank))

    def _whole(self, sinks: np.ndarray | None) -> Array | None:
        return None if sinks is None else jax.numpy.asarray(sinks, self._precision.wide)

    def matmul_precision(self) -> str:
        return str(jax.default_matmul_precision.value)

    def rotate(self, x: np.ndarray, places: np.ndarray, window: int) -> np.ndarray:
        def rank_main(rope: Array, rows: Array) -> Array:
            context = model.Context(rope[0][rows], rope[1][rows], None)  # type: ignore[arg-type]
            heads = jax.numpy.asarray(x, self._precision.attention)
            return model.rotate(heads, context, pairs_for(self._config.model, window))

        return self._on_every_rank(rank_main, self._backend._rope, places)

    def norm(self, x: np.ndarray, gain: np.ndarray, dout: np.ndarray) -> Sequence[np.ndarray]:
        def program(x: Array, gain: Array, dout: Array) -> list[Array]:
            out, backward = jax.vjp(partial(model.rms_norm, eps=self._config.model.norm_eps), x, gain)
            return [out, *backward(dout)]

        return jax.device_get(jax.jit(program)(*(values.astype(self._precision.wide) for values in (x, gain, dout))))

    def linear(self, group: Group, x: np.ndarray, weight: np.ndarray, dout: np.ndarray) -> Sequence[np.ndarray]:
        def multiply(x: Array, weight: Array) -> Array:
            row = Parameter("weight", weight.shape, group)
            return Weights(self._programs.model.runtime, {"weight": row}, {"weight": weight}).linear(x, "weight")

        def program(x: Array, weight: Array, dout: Array) -> list[Array]:
            out, backward = jax.vjp(multiply, x, weight)
            return [*map(widen, (out, *backward(dout)))]

        return jax.device_get(jax.jit(program)(*(a.astype(self._precision.dtype(group)) for a in (x, weight, dout))))

    def loopback(self, kernel: str, heads: KernelCase, size: int, sinks: np.ndarray | None) -> Attended:
        made = choice.make_kernel(kernel, jax.local_devices()[0], self._precision.attention)
        balance = (self._layout.headtail, self._layout.by_documents)
        return choice.run_case(made, heads, self._precision.attention, size, *balance, sinks=self._whole(sinks))

    def sink_gradients(self, sinks: np.ndarray, attended: Attended, dout: np.ndarray) -> np.ndarray:
        wide, narrow = self._precision.wide, self._precision.attention
        types = ((sinks, wide), (attended.out, narrow), (attended.lse, wide), (dout, narrow))
        return jax.device_get(jax.jit(sink_gradients)(*(x.astype(dtype) for x, dtype in types)))

    def attend(
        self, batch: Batch, q: np.ndarray, k: np.ndarray, v: np.ndarray, dout: np.ndarray, sinks: np.ndarray | None
    ) -> Tensors:
        window = layer_kinds(self._config.model)[0].window
        attention = self._programs.attention

        def rank_main(documents: Array | None, q: Array, k: Array, v: Array, dout: Array) -> dict[str, Array]:
            documents = None if documents is None else documents[0]
            scores = self._whole(sinks)
            if self._layout.all_to_all_size == 1:
                windowed = attention.with_window(window)
                out, saved = op._forward(windowed, q, k, v, scores, (documents, None))
                found = {"out": out, "lse": saved[-1][-1].swapaxes(1, 2)}
                gradients = op._backward(windowed, saved, dout)[:-1]
            else:
                attend = partial(attention, documents=documents)
                out, backward = jax.vjp(lambda q, k, v, sinks: attend(q, k, v, window, sinks), q, k, v, scores)
                found, gradients = {"out": out}, backward(dout)
            named = zip(("dq", "dk", "dv", "dsinks"), gradients, strict=True)
            return found | {name: x for name, x in named if x is not None}

        heads = (x.astype(self._precision.attention) for x in (q, k, v, dout))
        found = self._on_every_rank(rank_main, self._inputs(batch).documents, *heads)
        return {name: found[name] for name in (*Attended._fields, "dsinks") if name in found}

    def blocks(self, batch: Batch, x: np.ndarray) -> Tensors:
        config, programs = self._config, self._programs
        layers = tuple(range(config.model.n_layers))

        def rank_main(masters: Arrays, inputs: Inputs, rope: Array, x: Array) -> Array:
            context = programs.context(first_of(inputs), rope)

            def visit(layer: Layer, weights: Weights, found: Stack) -> Stack:
                block = through_plugins("jax_block", model.Block)(programs.model.kinds[layer.like], weights)
                branches = block._attention_branch(x, context), block._mlp_branch(x), block(x, context)
                return found.put(layer, jax.numpy.stack([widen(y) for y in branches]))

            empty = Stack(jax.numpy.zeros((len(layers), 3, *x.shape), x.dtype), layers)
            return programs.model.over_blocks(programs.sharding.gather(masters), visit, empty).values

        inputs = (self._inputs(batch), self._backend._rope, x.astype(self._precision.wide))
        found = self._on_every_rank(rank_main, *inputs, masters=self._backend._masters)
        names = enumerate(("attention", "mlp", "output"))
        return {f"layers.{layer}.{name}": found[:, layer, place] for layer, (place, name) in product(layers, names)}

    def _inputs(self, batch: Batch) -> Inputs:
        return self._backend._on_devices(self._backend.splitter.for_scoring, batch)
