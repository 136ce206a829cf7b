"""The probe of the PyTorch backend. Every rank calls it, and every rank gets all ranks' results."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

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
from parity_tests.records import Tensors
from torch_impl import model
from torch_impl.attention.kernels import choice
from torch_impl.attention.sinks import sink_gradients
from torch_impl.backend import TorchBackend
from torch_impl.linear import Weights
from torch_impl.products import widen


class Probe:
    kernels = tuple(choice.KERNELS)

    def __init__(self, backend: TorchBackend, setup: Setup) -> None:
        self._backend, self._config, self._layout = backend, setup.config, setup.layout
        self._programs = backend.programs
        self._device, self._world = backend._mesh.device, backend._mesh.world
        precision = Precision.of(setup.config.precision, self._device.type)
        self._wide, self._narrow = getattr(torch, precision.wide), getattr(torch, precision.attention)

    def _mine(self, by_rank: np.ndarray, dtype: torch.dtype) -> Tensor:
        return torch.tensor(by_rank[self._world.index]).to(self._device, dtype).contiguous()

    def _whole(self, sinks: np.ndarray | None) -> Tensor | None:
        return None if sinks is None else torch.tensor(sinks).to(self._device, self._wide)

    def _by_rank(self, mine: Tensor) -> np.ndarray:
        return self._world.gather(widen(mine.detach()).contiguous(), "a probe")().cpu().numpy()

    def matmul_precision(self) -> str:
        return torch.get_float32_matmul_precision()

    def rotate(self, x: np.ndarray, places: np.ndarray, window: int) -> np.ndarray:
        rows = self._mine(places, torch.int64)
        context = model.Context(*self._backend._rope[:, rows], None)  # type: ignore[call-arg]
        heads = torch.tensor(x).to(self._device, self._narrow)
        return self._by_rank(model.rotate(heads, context, pairs_for(self._config.model, window)))

    def norm(self, x: np.ndarray, gain: np.ndarray, dout: np.ndarray) -> Sequence[np.ndarray]:
        rows, gains, douts = (torch.tensor(values).to(self._device, self._wide) for values in (x, gain, dout))
        out = model.rms_norm(rows.requires_grad_(), gains.requires_grad_(), self._config.model.norm_eps)
        return [values.detach().cpu().numpy() for values in (out, *torch.autograd.grad(out, (rows, gains), douts))]

    def linear(self, group: Group, x: np.ndarray, weight: np.ndarray, dout: np.ndarray) -> Sequence[np.ndarray]:
        rows, weights = (torch.tensor(values).to(self._device, self._wide).requires_grad_() for values in (x, weight))
        row = Parameter("weight", weight.shape, group)
        out = Weights(self._programs.model.runtime, {"weight": row}, {"weight": weights}).linear(rows, "weight")
        gradients = torch.autograd.grad(out, (rows, weights), torch.tensor(dout).to(out))
        return [widen(values.detach()).cpu().numpy() for values in (out, *gradients)]

    def loopback(self, kernel: str, heads: KernelCase, size: int, sinks: np.ndarray | None) -> Attended:
        made = choice.make_kernel(kernel, self._device, self._narrow, heads.documents is not None)
        balance = (self._layout.headtail, self._layout.by_documents)
        return choice.run_case(made, heads, self._device, self._narrow, size, *balance, sinks=self._whole(sinks))

    def sink_gradients(self, sinks: np.ndarray, attended: Attended, dout: np.ndarray) -> np.ndarray:
        types = ((sinks, self._wide), (attended.out, self._narrow), (attended.lse, self._wide), (dout, self._narrow))
        return sink_gradients(*(torch.tensor(x).to(self._device, dtype) for x, dtype in types)).cpu().numpy()

    def attend(
        self, batch: Batch, q: np.ndarray, k: np.ndarray, v: np.ndarray, dout: np.ndarray, sinks: np.ndarray | None
    ) -> Tensors:
        attention = self._programs.exchanges.attention(self._backend._for_scoring(batch).documents)
        queries, keys, values = (self._mine(x, self._narrow).requires_grad_() for x in (q, k, v))
        window = layer_kinds(self._config.model)[0].window
        scores = self._whole(sinks)
        inputs = {"dq": queries, "dk": keys, "dv": values}
        if scores is not None:
            inputs["dsinks"] = scores.requires_grad_()
        found = {"out": attention(queries, keys, values, window, scores)}
        if self._layout.all_to_all_size == 1:
            with torch.no_grad():
                found["lse"] = attention.forward(queries, keys, values, scores, window)[1].transpose(1, 2)
        gradients = torch.autograd.grad(found["out"], [*inputs.values()], self._mine(dout, self._narrow))
        found |= zip(inputs, gradients, strict=True)
        return {name: self._by_rank(values) for name, values in found.items()}

    def blocks(self, batch: Batch, x: np.ndarray) -> Tensors:
        """From inside a real forward pass, where FSDP has gathered the block's weights."""
        found, mine = {}, self._mine(x, self._wide)
        kinds = layer_kinds(self._config.model)

        def visit(number: int, layer: model.Layer, arguments: tuple[Tensor, model.Context]) -> None:
            block = through_plugins("torch_block", model.Block)(kinds[number], layer.own_weights())
            found[f"layers.{number}.attention"] = block._attention_branch(mine, arguments[1])
            found[f"layers.{number}.mlp"] = block._mlp_branch(mine)
            found[f"layers.{number}.output"] = block(mine, arguments[1])

        layers = self._programs.model.own_layers.items()
        hooks = [layer.register_forward_pre_hook(partial(visit, number)) for number, layer in layers]
        self._backend.score(batch)
        for hook in hooks:
            hook.remove()
        return {name: self._by_rank(values) for name, values in found.items()}
