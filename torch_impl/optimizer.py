"""Clipping and the update, on whatever this rank owns under any sharding. jax_impl/optimizer.py matches it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from common.config.schema import OptimConfig
from common.model.muon import MOMENTUM
from common.model.parameters import KINDS, MOMENTS, Kind, Parameter, StateReader, rule_for
from torch_impl.host import Host
from torch_impl.parallel.muon import WholeMatrices


@dataclass(frozen=True)
class Piece:
    """A run of one flattened parameter that this rank updates."""

    parameter: Parameter
    start: int
    weights: Tensor  # on the device, where the model takes them from

    @property
    def stop(self) -> int:
        return self.start + len(self.weights)


class Sharding(Protocol):
    pieces: list[Piece]
    frozen: list[Piece]  # what this rank holds of the weights that do not train

    def before_backward(self, first: bool, last: bool) -> None:
        """Told where the coming micro-batch stands in its step."""

    def reduce(self) -> list[Tensor]:
        """The gradients, summed over micro-batches and ranks, one for each piece."""

    def gather(self) -> None:
        """Bring each piece's weights to the other ranks that compute with them."""


class Optimizer:
    def __init__(
        self,
        config: OptimConfig,
        pieces: list[Piece],
        host: Host,
        dtype: torch.dtype,
        offloads: bool,
        whole: WholeMatrices | None,
    ) -> None:
        """`dtype` is the state's, which lies on the `host` if it `offloads`. `whole` serves the pieces of Muon."""
        self._config = config
        self._whole = whole
        self._host = host
        self._device = host.device
        self.pieces = pieces
        self.steps = 0
        self._changes: dict[int, Tensor] | None = None
        if offloads:
            state = [host.empty([len(piece.weights) for piece in pieces], dtype) for _ in KINDS]
        else:
            masters = [piece.weights.to(dtype) for piece in pieces]  # the weights themselves, if they are wide enough
            state = [masters, *([torch.zeros_like(master) for master in masters] for _ in MOMENTS)]
        self.state: dict[Kind, list[Tensor]] = dict(zip(KINDS, state, strict=True))

    def load(self, read: StateReader, steps: int) -> None:
        self.steps = steps
        for kind, tensors in self.state.items():
            for piece, tensor in zip(self.pieces, tensors, strict=True):
                tensor.copy_(torch.tensor(read(kind, piece.parameter, piece.start, piece.stop)))

    def squared_norms(self, by_piece: list[Tensor]) -> Tensor:
        # The CPU adds squares one after another, which in fp32 loses digits on a large tensor; GPUs add in a tree.
        dtype = torch.float64 if self._device.type == "cpu" else None
        batches = self._host.batches(range(len(by_piece)), [], [by_piece])
        norms = [norm for _, (tensors,) in batches for norm in torch._foreach_norm(tensors, 2, dtype)]
        return torch.stack(norms).double().square() if norms else torch.zeros(0, device=self._device).double()

    def update(self, gradients: list[Tensor], lr: float, clip: Tensor | None, finite: Tensor, measured: bool) -> Tensor:
        """Changes nothing unless `finite`, and does not wait for the device to find out. The caller counts `steps`.

        `clip` scales the gradients. If `measured`, it returns the squared norms of each piece and of its change.
        """
        self._changes = {} if measured else None
        step = torch.full((), self.steps + 1, dtype=torch.float32, device=self._device)
        rules = [(rule_for(piece.parameter, self._config), piece.parameter.decays) for piece in self.pieces]
        for decays in (True, False):
            chosen = [index for index, rule in enumerate(rules) if rule == ("adamw", decays)]
            for batch, (*state, of_batch) in self._host.batches(chosen, [*self.state.values()], [gradients]):
                with self._changing(batch, state[0]):
                    adamw(self._config, state, _scaled(of_batch, clip), lr, decays, step, finite)
        if self._whole:  # also on a rank that holds none of them, since it may own some
            chosen = [index for index, (rule, _) in enumerate(rules) if rule == "muon"]
            self._muon(self._whole, chosen, gradients, lr, clip, finite)
        changes = [squares for _, squares in sorted((self._changes or {}).items())]
        return torch.stack(changes, dim=1) if changes else torch.zeros(2, 0, dtype=torch.float64, device=self._device)

    def _muon(
        self,
        whole: WholeMatrices,
        chosen: list[int],
        gradients: list[Tensor],
        lr: float,
        clip: Tensor | None,
        finite: Tensor,
    ) -> None:
        """common/model/muon.py explains it. Its momentum lies where AdamW's first moment would."""
        runs = []
        for _, (momenta, of_batch) in self._host.batches(chosen, [self.state["exp_avg"]], [gradients]):
            for momentum, gradient in zip(momenta, _scaled(of_batch, clip), strict=True):
                gradient = torch.where(finite, gradient, 0)
                torch.where(finite, gradient.add(momentum, alpha=MOMENTUM), momentum, out=momentum)
                runs.append(gradient.add_(momentum, alpha=MOMENTUM).to(whole.dtype))
        steps = defaultdict(list)
        for run, span, direction, size in whole.steps(runs):
            steps[chosen[run]].append((span, direction, size))
        rate = lr * finite.double()
        for batch, (masters,) in self._host.batches(chosen, [self.state["weights"]]):
            with self._changing(batch, masters):
                for index, master in zip(batch, masters, strict=True):
                    decay = self._config.weight_decay if self.pieces[index].parameter.decays else 0
                    for span, direction, size in steps[index]:
                        change = (decay * master[span]).add_(direction, alpha=size)
                        master[span].addcmul_(change, rate.to(master.dtype), value=-1)

    @contextmanager
    def _changing(self, batch: list[int], masters: list[Tensor]) -> Iterator[None]:
        """Afterwards the pieces' weights follow these masters, and a measured update notes how far they moved."""
        before = [] if self._changes is None else [master.clone() for master in masters]  # where the activations were
        yield
        for index, master in zip(batch, masters, strict=True):
            if master is not self.pieces[index].weights:
                self.pieces[index].weights.copy_(master)
        if self._changes is not None:
            squares = [self.squared_norms(before), self.squared_norms([*map(Tensor.sub_, before, masters)])]
            self._changes.update(zip(batch, torch.stack(squares, dim=1), strict=True))


def _scaled(gradients: list[Tensor], factor: Tensor | None) -> list[Tensor]:
    if factor is not None:
        torch._foreach_mul_(gradients, factor.to(gradients[0].dtype))
    return gradients


def adamw(
    config: OptimConfig,
    state: list[list[Tensor]],
    gradients: list[Tensor],
    lr: float,
    decays: bool,
    step: Tensor,
    finite: Tensor,
) -> None:
    masters, first_moments, second_moments = state
    torch._fused_adamw_(
        masters,
        gradients,
        first_moments,
        second_moments,
        [],
        [step] * len(gradients),
        lr=lr,
        beta1=config.beta1,
        beta2=config.beta2,
        weight_decay=config.weight_decay * decays,
        eps=config.eps,
        amsgrad=False,
        maximize=False,
        found_inf=(~finite).float(),
    )
