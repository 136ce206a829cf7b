"""One training step, and the scores of a micro-batch, for a single rank. jax_impl/step.py matches it.

A step has four parts. The host only queues them, and waits once, for the results.

    accumulate   forward, loss and backward for each micro-batch, in the pipeline's order; gradients add up in fp32
    reduce       the ranks sum their gradients, and each keeps the part that it updates
    clip         one all-reduce gives every rank the loss and the gradients' norm
    update       the optimizer changes this rank's part, unless something was not finite
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.config.schema import Config
from common.mesh.layout import Layout
from common.mesh.pipeline import Backward, Forward, Trade, schedule, stages_of
from common.model.layers import layer_kinds
from common.model.parameters import rule_for
from common.model.precision import Precision
from common.model.table import parameters
from common.step.backend import CLIP_EPSILON, Outcome, Setup
from common.step.choices import loss_chunk_tokens, rounded_once
from common.step.inputs import Inputs
from common.step.objective import Likelihood, LookAhead, Terms, Tokens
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
from torch_impl.parallel.relay import Relay
from torch_impl.parallel.sharding import shard
from torch_impl.parallel.tensor import TensorParallel
from torch_impl.timer import PhaseTimer

MUON_SHARDS = "Muon's shards"  # the topic on which the ranks tell each other what they hold
LOSS_TERMS = "the loss terms"  # and the one on which the stages tell each other theirs


class Teacher(NamedTuple):
    run: Callable[[Inputs, Tensor | None], Tensor]  # its stage of the model, on what arrived from the one before
    model: Transformer


class _Pending(NamedTuple):
    """A micro-batch between its two passes."""

    context: Context
    start: Tensor  # of the backward pass, as far as this stage knows its gradients
    arrived: Tensor | None
    left: Tensor | None


class Programs:
    def __init__(
        self,
        setup: Setup,
        mesh: Mesh,
        precision: Precision,
        kernel: Kernel,
        compile: Callable,
        teacher: Teacher | None = None,
    ) -> None:
        config, layout = setup.config, setup.layout
        self._objective = setup.objective
        self._teacher = teacher
        self._peers = setup.peers
        self._terms: list[str] = []
        self._mesh = mesh
        self._grad_clip = config.optim.grad_clip
        compile = cache(compile)
        tp = TensorParallel.over(mesh.tp, config.parallel.pieces)
        runtime = Runtime(config.model, config.rope, precision, tp, mesh.ep, config.speed.mlp_chunk_tokens, compile)
        self._stage = stage = stages_of(config)[layout.index_along("pp", mesh.world.index)]
        self._schedule = cache(lambda micro_batches: schedule(stage.count, micro_batches)[stage.index])
        self._expert_layers = [layer for layer, kind in enumerate(layer_kinds(config.model)) if kind.experts]
        of_all_stages = layout.slices_at(mesh.world.index, parameters(config.model))
        table = [*filter(stage.holds, of_all_stages)]
        self.model = Transformer(runtime, stage, table, block_runs(runtime, config, mesh.device))
        self.exchanges = Exchanges(config, layout, mesh, kernel, runtime)
        self.delta_rule = delta_rule(runtime, mesh)
        if config.model.is_recurrent and mesh.device.type == "cuda" and precision.attention == "bfloat16":
            self.delta_rule = fastest_rule(self.delta_rule, setup, mesh.device)
        self._loss = Loss(setup.objective, runtime, loss_chunk_tokens(config, mesh.device.type))
        self._rounded_once = [row for row in table if rounded_once(config, row)]
        self._round = compile(Rounded.of)
        self.timer = PhaseTimer(mesh.device, setup.progress)

        self.trained = [entry for entry in of_all_stages if entry.trains]
        host = Host(mesh.device)
        self.sharding = shard(self.model, table, config, layout, mesh, host)
        pieces = self.sharding.pieces
        wide, offloads = getattr(torch, precision.wide), config.speed.offload_optimizer
        self.optimizer = Optimizer(config.optim, pieces, host, wide, offloads, self._for_muon(setup, precision))
        self.replicas = [mesh.replicas(layout.holders(one.parameter), stage.shares(one.parameter)) for one in pieces]
        places = {entry.name: place for place, entry in enumerate(self.trained)}
        self._places = torch.tensor([places[piece.parameter.name] for piece in pieces]).long().to(mesh.device)
        self._copies = torch.tensor([replicas.size for replicas in self.replicas], device=mesh.device)

    def for_likelihoods(self, config: Config, layout: Layout) -> "Programs":
        """The same model, to score batches of another shape."""
        other = copy(self)
        other.exchanges = self.exchanges.resized(config, layout)
        other._loss = Loss(Likelihood(), self.model.runtime, loss_chunk_tokens(config, self._mesh.device.type))
        return other

    def step(self, micro_batches: list[Inputs], rope: Tensor, lr: float, measured: bool) -> Outcome:
        # A rank has one device. Autograd's own thread for it would only free tensors later, and hide from a stack dump.
        with torch.autograd.set_multithreading_enabled(False), self._with_rounded_weights():
            losses, counts = self._accumulate(micro_batches, rope)
        if self._stage.count > 1:
            losses, counts = self._as_on_all_stages(losses, counts)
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
        layers: Any = self.model.own_layers
        for row in self._rounded_once:
            layers[row.layer].rounded[row.leaf] = self._round(self.model.get_parameter(row.name).detach())
        yield
        for layer in layers.values():
            layer.rounded.clear()

    def _accumulate(self, micro_batches: list[Inputs], rope: Tensor) -> tuple[Terms, Tensor | None]:
        """Returns this rank's share of the loss terms, and of the tokens that each expert of its stage got."""
        self.exchanges.compile_sums()
        relay = self._relay(micro_batches[0].tokens, self._teacher)
        losses: Terms = {}
        counts, pending = [], {}
        for op in self._schedule(len(micro_batches)):
            match op:
                case Trade():
                    relay.trade(op)
                case Forward(number):
                    pending[number], sums, routing = self._forward(micro_batches[number], rope, relay)
                    losses = add_terms(losses, sums)
                    if routing is not None:
                        counts.append(routing[:, 0].sum(dim=1).double())
                case Backward(number):
                    with self.timer("backward"):
                        self.sharding.before_backward(first=number == 0, last=number == len(micro_batches) - 1)
                        self._backward(pending.pop(number), relay)
        relay.finish()
        return losses, torch.stack(counts).sum(dim=0) if counts else None

    def _forward(self, inputs: Inputs, rope: Tensor, relay: Relay) -> tuple[_Pending, Terms, Tensor | None]:
        """Also returns the loss terms, and the experts' routing."""
        context, arrived, taught = self.context(inputs, rope), None, None
        with self.timer("forward"):
            if not self._stage.is_first:
                arrived, *of_teacher = relay.take(relay.before)
                arrived, taught = arrived.detach().requires_grad_(), next(iter(of_teacher), None)
            if self._teacher:  # first, while fewer activations are kept
                taught = self._teacher.run(inputs, taught)
            out, routing = self.model(inputs.tokens, context, arrived)
        sums: Terms = {}
        known: list[tuple[Tensor | None, Tensor | None]] = []
        with self.timer("loss"):
            if self._stage.is_last:
                head = self.model.output_head()
                sums, dhidden, dhead = self._head_gradients(out.detach(), head, inputs, taught)
                known += [(out, dhidden.view_as(out)), (head.trained, dhead)]
            else:
                relay.give(relay.after, [out] if taught is None else [out, taught])
            if routing is not None:
                sums["balance_loss"], drouting = self._balance(routing.detach(), inputs.balance_factors)
                known.append((routing, drouting))
            pending = _Pending(context, with_gradients(*known), arrived, None if self._stage.is_last else out)
        return pending, sums, None if routing is None else routing.detach()

    def _backward(self, pending: _Pending, relay: Relay) -> None:
        starts = [pending.start]  # not added up: one with nothing to train lies on the host, which would then wait
        if pending.left is not None:
            starts.append(with_gradients((pending.left, relay.take(relay.after)[0])))
        torch.autograd.backward(starts)
        if pending.arrived is not None and (gradient := pending.arrived.grad) is not None:
            relay.give(relay.before, [gradient])

    def _as_on_all_stages(self, losses: Terms, counts: Tensor | None) -> tuple[Terms, Tensor | None]:
        """With zeros for the other stages' terms and experts. Only the last stage knows what a plugin's are called."""
        if not self._terms:
            by_rank = self._peers.gather(LOSS_TERMS, list(losses))
            self._terms = list(dict.fromkeys(name for names in reversed(by_rank) for name in names))
        zero = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        everyones = zero.new_zeros((len(self._expert_layers), self.model.runtime.model.n_experts))
        if counts is not None:
            first = bisect_left(self._expert_layers, self._stage.layers.start)
            everyones[first : first + len(counts)] = counts
        return {name: losses.get(name, zero) for name in self._terms}, everyones if len(everyones) else None

    def _relay(self, tokens_BT: Tensor, teacher: Teacher | None = None) -> Relay:
        runtime = self.model.runtime
        widths = [one.runtime.model.d_model for one in (self.model, teacher and teacher.model) if one]
        shape = len(tokens_BT), tokens_BT.shape[1] // runtime.tp.size
        return Relay(self._mesh, self._stage, shape, widths, getattr(torch, runtime.precision.wide))

    def _head_gradients(
        self, hidden: Tensor, head: Head, inputs: Inputs, taught: Tensor | None
    ) -> tuple[Terms, Tensor, Tensor | None]:
        tokens = Tokens.of_rows(hidden, inputs.targets, inputs.weights)

        def losses() -> Tensor:
            return self._loss.scores(tokens, head, inputs.counted, in_step=True)[0].view_as(inputs.weights)

        shares, by_token = self._objective.shares(inputs.extras, LookAhead(torch, losses, self._group_sums))
        teacher_head = self._teacher.model.output_head() if self._teacher else None
        tokens = Tokens.of_rows(hidden, inputs.targets, inputs.weights, shares, taught)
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
    def teach(self, inputs: Inputs, rope: Tensor, arrived: Tensor | None) -> Tensor:
        """As the teacher of another model, which has these inputs."""
        self.exchanges.compile_sums()
        return self.model(inputs.tokens, self.context(inputs._replace(dropout_keys=None), rope), arrived)[0]

    @torch.no_grad()
    def last_hidden(self, tokens_BT: Tensor, context: Context) -> Tensor | None:
        """One pass forward through all stages, of which only the last has a result."""
        relay, arrived = self._relay(tokens_BT), None
        if not self._stage.is_first:
            relay.trade(Trade(relay.before, receives=0))
            (arrived,) = relay.take(relay.before)
        out, _ = self.model(tokens_BT, context, arrived)
        if self._stage.is_last:
            return out
        relay.give(relay.after, [out])
        relay.trade(Trade(relay.after, sends=0))
        relay.finish()
        return None

    def of_last_stage(self, mine: Tensor, name: str) -> Tensor:
        """Stacked by rank. The other stages give anything of that shape."""
        return self._mesh.world.gather(mine, name)()[-self._mesh.stage.size :]

    @torch.no_grad()
    def score(self, inputs: Inputs, rope: Tensor) -> list[Tensor]:
        """Each token's loss and likeliest successor, [ranks, rows, tokens]."""
        mine = [rope.new_zeros(inputs.targets.shape), inputs.targets]
        if (hidden := self.last_hidden(inputs.tokens, self.context(inputs, rope))) is not None:
            tokens = Tokens.of_rows(hidden, inputs.targets, inputs.weights)
            mine = self._loss.scores(tokens, self.model.output_head(), inputs.counted)
        return [
            self.of_last_stage(x.view_as(inputs.targets).to(like), "scores")
            for x, like in zip(mine, (rope.dtype, torch.int64), strict=True)
        ]

    @torch.no_grad()
    def finite_outputs(self, inputs: Inputs, rope: Tensor) -> Tensor:
        """Of the embedding and of each block, on all ranks."""
        faults = torch.zeros(self.model.runtime.model.n_layers + 1, dtype=torch.int32, device=rope.device)

        def look_at(number: int, _layer: Any, given: tuple[Any, ...], results: tuple[Any, ...]) -> None:
            faults[number : number + 2] += torch.stack([~x[0].isfinite().all() for x in (given, results)])

        layers = self.model.own_layers.items()
        hooks = [layer.register_forward_hook(partial(look_at, number)) for number, layer in layers]
        self.last_hidden(inputs.tokens, self.context(inputs, rope))
        for hook in hooks:
            hook.remove()
        self._mesh.world.all_reduce(faults, "the layers' faults")()
        return faults == 0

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
        ranks, table = self._mesh.stage, [*filter(self._stage.holds, table)]
        return WholeMatrices(table, [held[rank] for rank in ranks.ranks], ranks, like) if table else None
