"""A network's losses and gradients: in float64 throughout, or in plain mixed precision with any FP8."""

from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch

from parity_tests.oracle.adapters import add_adapters, add_token_rows
from parity_tests.oracle.formulas import (
    RoundedProduct,
    Settings,
    balance_of_sequence,
    dropout_mask,
    softened_divergence,
    teachers_weight,
    visible,
)
from parity_tests.oracle.modules import InFloat64
from parity_tests.oracle.network import Network
from parity_tests.records import Tensors

_SCORES_AT_ONCE = 2**24
_PROJECTIONS = {"qkv": "q k v q_a q_b kv_b in_qkv in_z in_b in_a in_qkvz in_ba", "wo": "o out", "mlp": "gate up down"}
_GROUPS = {"head": "head"} | {f"{name}_proj": group for group, names in _PROJECTIONS.items() for name in names.split()}
_GROUPS |= {"kv_a_proj_with_mqa": "qkv"}


class Model:
    def __init__(self, settings: Settings, in_bf16: bool, teacher: "Model | None" = None) -> None:
        self._teacher = teacher
        self._settings, self._in_bf16, self._device = settings, in_bf16, settings["run.device"]
        self._dtype = torch.float32 if in_bf16 else torch.float64
        with InFloat64():
            network = Network(settings)
        self._training: tuple[int, range] | None = None  # the step, and the rows of it that are running
        self._leaves = network.leaves() | add_adapters(network, settings, self._dropped)
        self._leaves |= add_token_rows(network, settings)
        self._network = network.to(self._device, self._dtype)
        for name, module in network.named_modules():
            if in_bf16 and _GROUPS.get(name.rpartition(".")[2]) in settings["precision.fp8_layers"]:
                module.forward = partial(_linear_in_fp8, module)

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        self._parameters = {name: self._leaves[name] for name in weights}
        given = {id(part) for parts in self._parameters.values() for part in parts}
        if missing := [name for name, part in self._network.named_parameters() if id(part) not in given]:
            raise KeyError(f"the trainers have no parameter for {missing[0]}")
        for name, parts in self._parameters.items():
            flat = torch.tensor(weights[name]).flatten()
            for part, values in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
                part.copy_(values.view_as(part))

    def _dropped(self, name: str, x: torch.Tensor) -> torch.Tensor:
        if not (self._training and self._settings["lora.dropout"]):
            return x
        return x * torch.tensor(dropout_mask(name, *self._training, x.shape[1:], self._settings)).to(x)

    def _arithmetic(self) -> AbstractContextManager:
        return torch.autocast(self._device, torch.bfloat16) if self._in_bf16 else InFloat64()

    def _seen(self, inputs: torch.Tensor) -> torch.Tensor:
        return visible(inputs, range(inputs.shape[1]), self._settings)

    @torch.no_grad()
    def blocks(self, hidden: np.ndarray, tokens: np.ndarray) -> Tensors:
        x = torch.tensor(hidden).to(self._device, self._dtype)
        found, seen = {}, self._seen(torch.tensor(tokens[: len(x), :-1], device=self._device))
        with self._arithmetic():
            for index, layer in enumerate(self._network.layers):
                found[f"layers.{index}.attention"] = layer.attention(x, seen)
                found[f"layers.{index}.mlp"] = layer.mlp(x)
                found[f"layers.{index}.output"] = layer(x, seen)
        return {name: _to_numpy(values) for name, values in found.items()}

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        with self._arithmetic():
            return self._network(inputs, self._seen(inputs))

    def terms(self, windows: torch.Tensor) -> dict[str, torch.Tensor]:
        """By token: the cross-entropy as `loss`, the other terms, and what is `lowered`."""
        inputs, targets = windows[:, :-1], windows[:, 1:]
        logits = self.logits(inputs)
        entropy = -logits.log_softmax(dim=-1).gather(-1, targets[..., None])[..., 0]
        z_loss = self._settings["loss.z_weight"] * logits.logsumexp(dim=-1) ** 2
        terms = {"loss": entropy, "z_loss": z_loss}
        if self._teacher is None:
            return terms | {"lowered": entropy + z_loss}
        with torch.no_grad():
            taught = self._teacher.logits(inputs)
        weight = teachers_weight(inputs, self._settings).to(logits)
        distilled = weight * softened_divergence(taught, logits, self._settings["distill.temperature"])
        return terms | {"distill_loss": distilled, "lowered": (1 - weight) * entropy + distilled + z_loss}

    def _in_parts(self, tokens: np.ndarray) -> tuple[torch.Tensor, ...]:
        rows = max(1, _SCORES_AT_ONCE // (tokens.shape[1] ** 2 * self._settings["model.n_heads"]))
        return torch.tensor(tokens.astype(np.int64), device=self._device).split(rows)

    @torch.no_grad()
    def loss_by_token(self, tokens: np.ndarray) -> np.ndarray:
        return _to_numpy(torch.cat([self.terms(windows)["loss"] for windows in self._in_parts(tokens)]))

    def gradients(
        self, tokens: np.ndarray, step: int, counted: np.ndarray | None = None, filled: np.ndarray | None = None
    ) -> tuple[Tensors, Tensors]:
        """The step's columns, with the loss by token; and the gradients of what it lowers."""
        totals = {"z_loss": 0.0, "distill_loss": 0.0, "balance_loss": 0.0}
        losses: list[torch.Tensor] = []
        counted = np.ones(tokens[:, 1:].shape, bool) if counted is None else counted
        filled = np.full(len(tokens), counted.shape[1]) if filled is None else filled
        for windows in self._in_parts(tokens):
            first = sum(map(len, losses))
            self._training = step, range(first, first + len(windows))
            counts = torch.tensor(counted[first : first + len(windows)], device=self._device)
            terms = {name: term * counts for name, term in self.terms(windows).items()}
            self._training = None
            entropy, lowered = terms.pop("loss"), terms.pop("lowered")
            losses.append(entropy)
            for name, term in terms.items():
                totals[name] += term.sum().item() / counted.sum()
            balance = self._balance(filled[first:]) / max(1, int(np.count_nonzero(filled)))
            totals["balance_loss"] += balance.item()
            (lowered.sum() / counted.sum() + balance).backward()
        by_token = _to_numpy(torch.cat(losses))
        columns = {name: np.array(total) for name, total in totals.items()}
        return {"loss": by_token[counted].mean(), **columns, "loss by token": by_token}, self.take_gradients()

    def _balance(self, filled: np.ndarray) -> torch.Tensor:
        """Of the last forward pass: the sum over its rows, without their padding, and the mean over the routers."""
        routers, total = self._network.mixtures(), torch.zeros((), dtype=self._dtype, device=self._device)
        for router in routers:
            for choices, probabilities, length in zip(router.choices, router.probabilities, filled, strict=False):
                if length:
                    total = total + balance_of_sequence(choices[:length], probabilities[:length], self._settings)
        return total / max(1, len(routers))

    def take_gradients(self) -> Tensors:
        """Those that have added up since the last call, for the parameters that train."""
        learning = {name: parts for name, parts in self._parameters.items() if name not in self._settings["frozen"]}
        gradients = {name: [*map(_gradient_of, parts)] for name, parts in learning.items()}
        self._network.zero_grad()
        return {name: _to_numpy(torch.cat(parts)) for name, parts in gradients.items()}


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    """An expert that no token chose has none, and nor has a router's correction."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _linear_in_fp8(module: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    product = RoundedProduct.apply(x.bfloat16(), module.weight.bfloat16())
    return product if module.bias is None else (product + module.bias).bfloat16()


def _to_numpy(values: torch.Tensor) -> np.ndarray:
    return values.detach().double().cpu().numpy()
