"""One training step, and the scores of a micro-batch, for a single rank. jax_impl/step.py matches it.

A step has four parts. The host only queues them, and waits once, for the results.

    accumulate   forward, loss and backward for each micro-batch; the gradients add up in fp32
    reduce       the ranks sum their gradients, and each keeps the part that it updates
    clip         one all-reduce gives every rank the loss and the gradients' norm
    update       the optimizer changes this rank's part, unless something was not finite
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from common.model.parameters import rule_for
from common.model.precision import Precision
from common.model.table import parameters
from common.step.backend import CLIP_EPSILON, Outcome, Setup
from common.step.choices import loss_chunk_tokens, rounded_once
from common.step.inputs import Inputs
from common.step.objective import LookAhead, Terms, Tokens
from torch_impl.attention.kernels.interface import Kernel
from torch_impl.attention.op import Exchanges
from torch_impl.delta_rule import delta_rule
from torch_impl.fla_rule import fastest_rule
from torch_impl.fp8 import Rounded
from torch_impl.host import Host
from torch_impl.layers import block_runs
from torch_impl.linear import Runtime
from torch_impl.loss import Head, Loss, add_terms, with_gradients
from torch_impl.model import Context, Transformer
from torch_impl.optimizer import Optimizer
from torch_impl.parallel.mesh import Mesh
from torch_impl.parallel.muon import WholeMatrices
from torch_impl.parallel.sharding import shard
from torch_impl.parallel.tensor import TensorParallel
from torch_impl.timer import PhaseTimer

MUON_SHARDS = "Muon's shards"  # the topic on which the ranks tell each other what they hold
Taught = tuple[Tensor, Head]  # a teacher's last hidden states, and its head


class Programs:
    def __init__(
        self,
        setup: Setup,
        mesh: Mesh,
        precision: Precision,
        kernel: Kernel,
        compile: Callable,
        teach: Callable[[Inputs], Taught] | None = None,
    ) -> None:
        config, layout = setup.config, setup.layout
        self._objective = setup.objective
        self._teach = teach
        self._mesh = mesh
        self._grad_clip = config.optim.grad_clip
        tp = TensorParallel.over(mesh.tp, config.parallel.pieces)
        runtime = Runtime(config.model, precision, tp, mesh.ep, config.speed.mlp_chunk_tokens, compile)
        table = layout.slices_at(mesh.world.index, parameters(config.model))
        self.model = Transformer(runtime, table, block_runs(runtime, config, mesh.device))
        self.exchanges = Exchanges(config, layout, mesh, kernel, runtime)
        self.delta_rule = delta_rule(runtime, mesh)
        if config.model.is_recurrent and mesh.device.type == "cuda" and precision.attention == "bfloat16":
            self.delta_rule = fastest_rule(self.delta_rule, setup, mesh.device)
        self._loss = Loss(setup.objective, runtime, loss_chunk_tokens(config, mesh.device.type))
        self._rounded_once = [row for row in table if rounded_once(config, row)]
        self._round = compile(Rounded.of)
        self.timer = PhaseTimer(mesh.device, setup.progress)

        self.trained = [entry for entry in table if entry.trains]
        host = Host(mesh.device)
        self.sharding = shard(self.model, table, config, layout, mesh, host)
        pieces = self.sharding.pieces
        wide, offloads = getattr(torch, precision.wide), config.speed.offload_optimizer
        self.optimizer = Optimizer(config.optim, pieces, host, wide, offloads, self._for_muon(setup, precision))
        self.replicas = [mesh.of(layout.holders(piece.parameter)).replica for piece in pieces]
        places = {entry.name: place for place, entry in enumerate(self.trained)}
        self._places = torch.tensor([places[piece.parameter.name] for piece in pieces]).long().to(mesh.device)
        self._copies = torch.tensor([replicas.size for replicas in self.replicas], device=mesh.device)

    def step(self, micro_batches: list[Inputs], rope: Tensor, lr: float, measured: bool) -> Outcome:
        # A rank has one device. Autograd's own thread for it would only free tensors later, and hide from a stack dump.
        with torch.autograd.set_multithreading_enabled(False), self._with_rounded_weights():
            losses, counts = self._accumulate(micro_batches, rope)
        with self.timer("reduce"):
            gradients = self.sharding.reduce()
        with self.timer("clip"):
            mine = self._by_parameter(self.optimizer.squared_norms(gradients))
            sums = torch.cat([torch.stack(list(losses.values())), mine])
            self._mesh.world.all_reduce(sums, "the loss and the gradient norm")()
            terms, squares = sums[: len(losses)], sums[None, len(losses) :]
            if counts is not None:
                self._mesh.world.all_reduce(counts, "the experts' loads")()
            finite = sums.isfinite().all()
            clip = (self._grad_clip / (squares.sum().sqrt() + CLIP_EPSILON)).clamp(max=1) if self._grad_clip else None
        with self.timer("optimizer"):
            changes = self.optimizer.update(gradients, lr, clip, finite, measured)
            self.sharding.gather()
        if measured:
            more = torch.stack([self._by_parameter(row) for row in changes])
            self._mesh.world.all_reduce(more, "the layers' norms")()
            squares = torch.cat([squares, more])
        return Outcome(dict(zip(losses, terms, strict=True)), finite, squares, counts)

    @contextmanager
    def _with_rounded_weights(self) -> Iterator[None]:
        layers: Any = self.model.layers
        for row in self._rounded_once:
            layers[row.layer].rounded[row.leaf] = self._round(self.model.get_parameter(row.name).detach())
        yield
        for layer in layers:
            layer.rounded.clear()

    def _accumulate(self, micro_batches: list[Inputs], rope: Tensor) -> tuple[Terms, Tensor | None]:
        """Returns this rank's share of the loss terms, and of the tokens that each expert got."""
        self.exchanges.compile_sums()
        losses: Terms = {}
        counts = []
        for index, inputs in enumerate(micro_batches):
            context = self.context(inputs, rope)
            start, sums, routing = self._forward(inputs, context)
            with self.timer("backward"):
                self.sharding.before_backward(first=index == 0, last=index == len(micro_batches) - 1)
                start.backward()
            del context  # or its tables would lie beside the next one's
            losses = add_terms(losses, sums)
            if routing is not None:
                counts.append(routing[:, 0].sum(dim=1).double())
        return losses, torch.stack(counts).sum(dim=0) if counts else None

    def _forward(self, inputs: Inputs, context: Context) -> tuple[Tensor, Terms, Tensor | None]:
        """Returns where the backward pass starts, the loss terms, and the experts' routing."""
        with self.timer("forward"):
            taught = self._teach(inputs) if self._teach else None  # first, while no activations are kept
            hidden, routing = self.model(inputs.tokens, context)
            head = self.model.output_head()
        with self.timer("loss"):
            sums, dhidden, dhead = self._head_gradients(hidden.detach(), head, inputs, taught)
            drouting = None
            if routing is not None:
                sums["balance_loss"], drouting = self._balance(routing.detach(), inputs.balance_factors)
            start = with_gradients((hidden, dhidden.view_as(hidden)), (head.trained, dhead), (routing, drouting))
            return start, sums, None if routing is None else routing.detach()

    def _head_gradients(
        self, hidden: Tensor, head: Head, inputs: Inputs, taught: Taught | None
    ) -> tuple[Terms, Tensor, Tensor | None]:
        tokens = _flat(Tokens(hidden, inputs.targets, inputs.weights))

        def losses() -> Tensor:
            return self._loss.scores(tokens, head, inputs.counted, in_step=True)[0].view_as(inputs.weights)

        shares, by_token = self._objective.shares(inputs.extras, LookAhead(torch, losses, self._group_sums))
        teacher_hidden, teacher_head = taught or (None, None)
        tokens = _flat(Tokens(hidden, inputs.targets, inputs.weights, shares, teacher_hidden))
        sums, dhidden, dhead = self._loss.gradients(tokens, head, inputs.counted, teacher_head)
        is_first = self._mesh.tp.index == 0  # tp's ranks all have the same
        return sums | {name: values.sum() * is_first for name, values in by_token.items()}, dhidden, dhead

    def _group_sums(self, values_BT: Tensor, groups_BT: Tensor) -> Tensor:
        """A row has no more groups than tokens."""
        groups_BT, ranks = groups_BT.long(), self._mesh.sequence
        sums = values_BT.new_zeros((len(values_BT), values_BT.shape[1] * ranks.size))
        ranks.all_reduce(sums.scatter_add_(1, groups_BT, values_BT), "the answers' sums")()
        return sums.gather(1, groups_BT)

    def _balance(self, routing: Tensor, factors_B: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's term of the balance loss, and its gradient. common/model/experts.py explains it."""
        counts = routing[:, 0].clone(memory_format=torch.contiguous_format)
        self._mesh.sequence.all_reduce(counts, "the experts' counts")()
        gradient = torch.stack([torch.zeros_like(counts), factors_B[:, None] * counts], dim=1)
        return (gradient * routing).sum(), gradient

    def context(self, inputs: Inputs, rope: Tensor) -> Context:
        """`rope` is cosines over sines."""
        cos, sin = rope if inputs.positions is None else rope[:, inputs.positions]
        attend = self.exchanges.attention(inputs.documents, parts=inputs.parts)
        recur = partial(self.delta_rule, spans=inputs.spans) if self.model.runtime.model.is_recurrent else None
        return Context(cos, sin, attend, inputs.dropout_keys, inputs.is_real, recur)

    @torch.no_grad()
    def teach(self, inputs: Inputs, rope: Tensor) -> Taught:
        """As the teacher of another model, which has these inputs."""
        self.exchanges.compile_sums()
        hidden, _ = self.model(inputs.tokens, self.context(inputs._replace(dropout_keys=None), rope))
        return hidden, self.model.output_head()

    @torch.no_grad()
    def score(self, inputs: Inputs, rope: Tensor) -> list[Tensor]:
        """Each token's loss and likeliest successor, [ranks, rows, tokens]."""
        hidden, _ = self.model(inputs.tokens, self.context(inputs, rope))
        tokens = _flat(Tokens(hidden, inputs.targets, inputs.weights))
        mine = self._loss.scores(tokens, self.model.output_head(), inputs.counted)
        return [self._mesh.world.gather(values.view_as(inputs.targets), "scores")() for values in mine]

    @torch.no_grad()
    def finite_outputs(self, inputs: Inputs, rope: Tensor) -> Tensor:
        """Of the embedding and of each block, on all ranks."""
        faults = []

        def look_at(given: tuple[Any, ...]) -> None:
            faults.append(~given[0].isfinite().all())

        layers = self.model.layers
        hooks = [layers[0].register_forward_pre_hook(lambda _, inputs: look_at(inputs))]
        hooks += [layer.register_forward_hook(lambda _, __, outputs: look_at(outputs)) for layer in layers]
        self.model(inputs.tokens, self.context(inputs, rope))
        for hook in hooks:
            hook.remove()
        counts = torch.stack(faults).int()
        self._mesh.world.all_reduce(counts, "the layers' faults")()
        return counts == 0

    def _by_parameter(self, by_piece: Tensor) -> Tensor:
        """This rank's share of each parameter's squared norm. Replicas hold the same values, which must count once."""
        squares = by_piece / self._copies
        return squares.new_zeros(len(self.trained)).index_add_(0, self._places, squares)

    def _for_muon(self, setup: Setup, precision: Precision) -> WholeMatrices | None:
        optim = setup.config.optim
        table = [entry for entry in self.trained if rule_for(entry, optim) == "muon"]
        if not table:
            return None
        pieces = [piece for piece in self.sharding.pieces if rule_for(piece.parameter, optim) == "muon"]
        mine = [(one.parameter.name, one.parameter.slice_number, one.start, one.stop) for one in pieces]
        held = setup.peers.gather(MUON_SHARDS, mine)
        like = torch.empty(0, dtype=getattr(torch, precision.muon), device=self._mesh.device)
        return WholeMatrices(table, held, self._mesh.world, like)


def _flat(by_row: Tokens) -> Tokens:
    return Tokens(*(x if x is None else x.flatten(0, 1) for x in by_row))
