"""Mistakes that trainers have made, each planted by patching named functions in each rank's process."""

import sys
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest

from parity_tests.processes import import_party, run_task

FAULTS = {}
SHORT_RUN = {"train.steps": 12, "schedule.warmup_steps": 2, "schedule.decay_fraction": 0.5, "parallel.cp": 1}
ONE_LAYER = {"model.n_layers": 1}
ONE_RANK = ONE_LAYER | {"parallel.cp": 1, "parallel.tp": 1, "parallel.pp": 1}  # the least to compile


@dataclass(frozen=True)
class Fault:
    plant: Callable
    home: str  # torch, jax or common
    case: str  # of the default run
    level: str  # where the report must place it
    lowest: str  # the case starts here; JAX compiles a program for each level, so its cases have few
    backends: tuple
    tensor: str | None = None
    step: int = 0
    alike: bool = True  # on both backends, where it runs on both
    says: str = ""
    settings: dict = field(default_factory=dict)
    thorough: bool = False  # `make test` leaves it out


def fault(home, case, level, lowest="rope", backends=None, **expected):
    def register(plant):
        parties = backends or (("torch", "jax") if home == "common" else (home,))
        FAULTS[plant.__name__] = Fault(plant, home, case, level, lowest, parties, **expected)
        return plant

    return register


def run_with_fault(name, task):
    """A fault in `common` is planted in the oracle's process too, where it must have no effect."""
    import_party(task.party)
    with pytest.MonkeyPatch.context() as patch:
        if FAULTS[name].home in ("common", task.party):
            FAULTS[name].plant(patch)
        run_task(task)


def wrap(patch, target, wrapper):
    """`module:name` or `module:Class.method` becomes `wrapper(real, ...)`, also where the name has been imported."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    home = getattr(import_module(module), owner) if owner else import_module(module)
    real = getattr(home, name)

    def wrapped(*args, **kwargs):
        return wrapper(real, *args, **kwargs)

    patch.setattr(home, name, wrapped)
    users = () if owner or not module.startswith("common") else list(sys.modules.items())
    for user_name, user in users:
        if user_name.startswith(("common", "torch_impl", "jax_impl", "parity_tests")) and vars(user).get(name) is real:
            patch.setattr(user, name, wrapped)


# In common/: both backends go wrong alike, and only the oracle can tell.


@fault("common", "rope_32k_bf16", "rope", tensor="rotated")
def positions_in_bf16(patch):
    def tables(real, rope, model, positions):
        return real(rope, model, positions.astype(ml_dtypes.bfloat16))

    wrap(patch, "common.model.rope:rope_tables", tables)


@fault("common", "kernels_fp64", "kernel", lowest="norm")
def end_token_joins_the_next_document(patch):
    def batch_of(real, tokens, eod_id):
        return replace(real(tokens, eod_id), documents=np.cumsum(tokens[:, :-1] == eod_id, axis=1, dtype=np.int32))

    wrap(patch, "common.step.batch:Batch.of", batch_of)


@fault("common", "fp8_in_fp32", "linear", lowest="linear", tensor="qkv out")
def fp8_is_silently_off(patch):
    wrap(patch, "common.model.precision:Precision.of", lambda real, *args: replace(real(*args), fp8_groups=()))


@fault("common", "ring3", "start", lowest="start", tensor="embed", alike=False)
def initial_weights_depend_on_the_mesh(patch):
    def initial_state(real, seed):
        return lambda kind, parameter, start, stop: real(seed)(kind, parameter, 0, stop - start)

    wrap(patch, "common.model.initial:initial_state", initial_state)


@fault("common", "long_run_fp64_cp2", "loss", lowest="block", tensor="loss by token")
def targets_shifted_after_the_split(patch):
    def share(real, *args):
        inputs, _ = real(*args)
        return inputs, np.roll(inputs, -1, axis=-1)

    wrap(patch, "common.mesh.layout:Layout.share", share)


@fault("common", "long_run_fp64_cp2", "training", backends=("torch",), tensor="lr", step=6, settings=SHORT_RUN)
def decay_one_step_late(patch):
    def rate(real, schedule, steps, step, anchor=None):
        return real(schedule, steps, step - (step >= steps // 2), anchor)

    wrap(patch, "common.config.schedule:learning_rate", rate)


@fault("common", "long_run_fp64_cp2", "handover", lowest="training", tensor="embed", step=6, settings=SHORT_RUN)
def resume_restores_no_moments(patch):
    wrap(patch, "common.checkpoints.stored:Stored.reader", lambda real, stored, moments: real(stored, False))


# In the PyTorch backend.


def _local_positions(patch):
    wrap(patch, "torch_impl.backend:rope_tables", lambda real, rope, size, mine: real(rope, size, np.arange(len(mine))))


@fault("torch", "rope_1m", "rope", tensor="rotated")
def local_positions(patch):
    _local_positions(patch)


@fault("torch", "long_run_fp64_cp2", "block", lowest="ring", tensor="layers.0.attention")
def local_positions_seen_by_sharp_attention(patch):
    _local_positions(patch)


@fault("common", "balanced_documents_ring3", "block", lowest="ring", backends=("torch",), tensor="layers.0.attention")
def positions_ignore_the_balance(patch):
    def share(real, splitter, batch, rank):
        inputs = real(splitter, batch, rank)
        return inputs._replace(positions=0 * inputs.positions + splitter.layout.positions(rank))

    wrap(patch, "common.step.inputs:Splitter.for_scoring", share)


@fault("torch", "kernels_fp32", "norm", tensor="out")
def another_norm_epsilon(patch):
    wrap(patch, "torch_impl.model:rms_norm", lambda real, x, gain, eps: real(x, gain, 1e-6))


@fault("torch", "kernels_fp64", "kernel", tensor="tiled: out")
def kernel_groups_heads_in_the_wrong_order(patch):
    def forward(real, kernel, q, k, v, causal):
        return real(kernel, q, *(x.repeat(1, 1, q.shape[2] // k.shape[2], 1) for x in (k, v)), causal)

    wrap(patch, "torch_impl.attention.kernels.tiled:Tiled.forward", forward)


@fault("torch", "ulysses3_fsdp", "ring", lowest="kernel", tensor="out")
def kv_heads_replicated_in_the_wrong_order(patch):
    wrap(patch, "torch:Tensor.repeat_interleave", lambda real, x, copies, dim: x.repeat(1, 1, copies, 1))


@fault("torch", "ring3", "ring", lowest="kernel", tensor="dk")
def key_gradients_go_the_wrong_way(patch):
    """In a ring of two, both ways are the same."""

    def shift(real, group, tensors, name, hop, into):
        backwards = replace(group, ranks=group.ranks[::-1], index=group.size - 1 - group.index)
        return real(backwards if name == "key gradients" else group, tensors, name, hop, into)

    wrap(patch, "torch_impl.parallel.group:Group.shift", shift)


@fault("torch", "ring8_bf16", "ring", lowest="ring", tensor="out, growth with cp")
def ring_merges_in_bf16(patch):
    wrap(patch, "torch_impl.attention.blocks:widen", lambda real, x: x)


@fault("torch", "fp32_dp2_cp2", "ring", lowest="kernel", says="rank")
def group_ranks_used_as_global_ranks(patch):
    def shift(real, group, *args, into):
        return real(replace(group, ranks=list(range(group.size))), *args, into)

    wrap(patch, "torch_impl.parallel.group:Group.shift", shift)


@fault("torch", "fp32_dp2_cp2", "loss", lowest="loss", tensor="loss by token")
def mask_lost_with_cp(patch):
    def plan(real, layout, rank, documents, parts):
        return real(layout, rank, documents if layout.cp == 1 else None)

    wrap(patch, "torch_impl.attention.op:ring_plan", plan)


@fault("torch", "fp32_dp2_cp2", "block", lowest="start", tensor="layers.0.attention")
def matmuls_keep_ten_bits(patch):
    def product(real, runtime, x, *rest):
        return real(runtime, x.half().float(), *rest)  # fp16 has TF32's mantissa

    wrap(patch, "torch_impl.linear:Runtime.product", product)


@fault("common", "ring3", "gradients", backends=("torch",), tensor="loss")
def mean_of_means(patch):
    def token_weights(real, objective, batch):
        return real(objective, batch) * 4  # a mean over the ranks, but not over the micro-batches

    wrap(patch, "common.step.objective:Objective.token_weights", token_weights)


@fault("torch", "ring3", "gradients", lowest="loss", tensor="head")
def gradients_averaged_over_cp(patch):
    wrap(patch, "torch_impl.parallel.zero1:Zero1.reduce", lambda real, zero: [x.div_(3) for x in real(zero)])


@fault("torch", "ring3", "gradients", lowest="loss", tensor="layers.1.wo")  # where the third bucket ends
def padding_shifts_a_bucket(patch):
    def start_reduction(real, zero, bucket):
        if bucket is zero._buckets[-3]:
            bucket.gradients[-8:] = bucket.gradients[-8:].roll(1)
        return real(zero, bucket)

    wrap(patch, "torch_impl.parallel.zero1:Zero1._start_reduction", start_reduction)


@fault("torch", "bf16_64_micro_batches", "gradients", lowest="start")
def micro_batches_summed_in_bf16(patch):
    def accumulate(real, zero, parameter, total, weight):
        real(zero, parameter, total, weight)
        total.copy_(total.to(weight.dtype))

    wrap(patch, "torch_impl.parallel.zero1:Zero1._accumulate", accumulate)


@fault("torch", "dp2_clip", "update", lowest="loss", tensor="grad_norm")
def norm_covers_one_shard(patch):
    def squared_norm(real, optimizer, gradients):
        return real(optimizer, gradients) * (import_module("torch.distributed").get_rank() == 0)

    wrap(patch, "torch_impl.optimizer:Optimizer.squared_norms", squared_norm)


@fault("torch", "one_device", "update", tensor="change of embed")
def load_forgets_the_step_count(patch):
    wrap(patch, "torch_impl.optimizer:Optimizer.load", lambda real, optimizer, read, _: real(optimizer, read, 0))


@fault("torch", "long_run_bf16", "block", lowest="ring", tensor="layers.0.attention")
def load_leaves_stale_bf16_weights(patch):
    wrap(patch, "torch_impl.backend:TorchBackend.load", lambda real, backend, *args: backend._optimizer.load(*args))


@fault("torch", "long_run_fp64_cp2", "training", tensor="layers.1.down", step=9, settings=SHORT_RUN)
def one_late_update_misses_one_tensor(patch):
    def update(real, optimizer, gradients, *args):
        for piece, gradient in zip(optimizer.pieces, gradients, strict=True):
            if optimizer.steps == 9 and piece.parameter.name == "layers.1.down":
                gradient.zero_()
        return real(optimizer, gradients, *args)

    wrap(patch, "torch_impl.optimizer:Optimizer.update", update)


@fault("common", "muon_z_loss_ring3", "update", lowest="update", backends=("torch",))
def muon_orthogonalises_shards(patch):
    def by_halves(real, x, to_narrow):
        return import_module("torch").cat([real(half, to_narrow) for half in x.chunk(2)])

    wrap(patch, "common.model.muon:orthogonalised", by_halves)


@fault("common", "window_over_chunks", "ring", lowest="ring", backends=("torch",), says="with a window")
def window_is_one_key_too_wide(patch):
    patch.setattr("common.mesh.window.Chain.reach", property(lambda chain: chain.window))


@fault("torch", "tp3_muon_biases", "gradients", lowest="gradients", tensor="final_norm")
def gains_are_not_summed_over_tp(patch):
    def start_reduction(real, zero, bucket):
        return None if any(entry.leaf == "final_norm" for entry in bucket.members) else real(zero, bucket)

    wrap(patch, "torch_impl.parallel.zero1:Zero1._start_reduction", start_reduction)


@fault("torch", "experts_ep4_muon", "gradients", lowest="gradients", tensor="balance_loss")
def balance_counts_only_a_ranks_own_tokens(patch):
    def all_reduce(real, group, values, name):
        return (lambda: values.mul_(group.size)) if name == "the experts' counts" else real(group, values, name)

    wrap(patch, "torch_impl.parallel.group:Group.all_reduce", all_reduce)


@fault("common", "gpt_oss_ep2_tp2", "gradients", lowest="gradients", backends=("torch",), tensor="balance_loss")
def padding_counts_in_the_balance(patch):
    def share(real, splitter, batch, rank):
        return real(splitter, replace(batch, filled=None), rank)

    wrap(patch, "common.step.inputs:Splitter.for_training", share)


@fault("common", "lora_few_targets_dp2_cp2", "gradients", lowest="gradients", backends=("torch",), tensor="loss")
def dropout_follows_the_dealt_rows(patch):
    def for_step(real, batch, step, *args):
        return replace(real(batch, step, *args), origins=np.array([(step, row) for row in range(len(batch.tokens))]))

    wrap(patch, "common.training.workload:for_step", for_step)


@fault("torch", "tp2_lora_ring", "gradients", lowest="gradients", tensor="loss")
def every_rank_adds_every_trained_row(patch):
    def of(real, changes, *args):
        return real(changes, *args)._replace(changes_RD=changes)

    wrap(patch, "torch_impl.lora:HeadRows.of", of)


@fault("jax", "experts_ep4_muon", "loss", lowest="loss", tensor="loss by token")
def tokens_past_a_messages_room_are_dropped(patch):
    patch.setattr("jax_impl.experts._further_rounds", lambda *_: 0)


# In the JAX backend.


@fault("jax", "kernels_fp32", "norm", lowest="norm", says="TF32")
def matmul_precision_left_alone(patch):
    def join(real, setup):
        joined = real(setup)
        import_module("jax").config.update("jax_default_matmul_precision", None)
        return joined

    wrap(patch, "jax_impl.parallel.mesh:join", join)


@fault("jax", "fp8_in_fp32", "linear", lowest="linear", tensor="qkv dx")
def fp8_gradients_in_e4m3(patch):
    patch.setattr("jax_impl.fp8.GRADIENT", "float8_e4m3fn")


@fault("jax", "ring8_documents", "ring", lowest="kernel", tensor="out", says="nan")
def empty_rows_give_nan(patch):
    def forward(real, *args, causal):
        out, lse = real(*args, causal=causal)
        return out + 0 * lse.swapaxes(1, 2)[..., None], lse

    wrap(patch, "jax_impl.attention.kernels.tiled:Tiled.forward", forward)


@fault("jax", "ring4_huge_scores", "ring", lowest="kernel", tensor="out")
def merge_overflows(patch):
    jnp = import_module("jax.numpy")
    wrap(patch, "jax.numpy:logaddexp", lambda real, a, b: jnp.log(jnp.exp(a) + jnp.exp(b)))


@fault("jax", "ring3", "ring", lowest="ring", tensor="out")
def visiting_keys_lose_the_mask(patch):
    def documents(real, blocks, square, hop):
        return real(blocks, square, hop) if isinstance(hop, int) and hop == 0 else None

    wrap(patch, "jax_impl.attention.blocks:Blocks._documents", documents)


@fault("jax", "long_run_fp64_cp2", "gradients", lowest="loss", tensor="head")
def gradients_reduced_twice(patch):
    def reduce(real, sharding, gradients):
        return real(sharding, import_module("jax").lax.psum(gradients, "shard"))

    wrap(patch, "jax_impl.parallel.sharding:Sharding.reduce", reduce)


@fault("jax", "dp2_clip", "update", lowest="update", tensor="exp_avg of embed")
def another_clip_epsilon(patch):
    patch.setattr("jax_impl.optimizer.CLIP_EPSILON", 0.0)


@fault("jax", "dp2_zero_gradients", "update", lowest="gradients", tensor="change of layers.0.attn_norm")
def stacked_gains_decay(patch):
    def update(real, config, stacks, *args):
        def decaying(stack):
            return replace(stack, members=tuple(replace(entry, decays=True) for entry in stack.members))

        return real(config, {name: decaying(stack) for name, stack in stacks.items()}, *args)

    wrap(patch, "jax_impl.step:update", update)


# In the objectives and the parts of other families. What each backend does for itself is planted in both.


def fault_in_each(case, level, **expected):
    """The function that plants it is also given the backend's name."""

    def register(plant):
        for name in ("torch", "jax"):
            in_one = partial(plant, backend=name)
            FAULTS[f"{plant.__name__}_in_{name}"] = Fault(
                in_one, name, case, level, level, (name,), thorough=name == "jax", **expected
            )
        return plant

    return register


@fault_in_each("dpo_balanced_ring3", "loss", tensor="loss by token", settings=ONE_RANK)
def rejected_answer_sees_the_chosen(patch, backend):
    def without_parts(real, programs, inputs, rope):
        if backend == "jax":  # its documents come with each rejected answer apart
            inputs = inputs._replace(documents=inputs.parts // 3)
        return real(programs, inputs._replace(parts=None), rope)

    wrap(patch, f"{backend}_impl.step:Programs.context", without_parts)


@fault("common", "dpo_balanced_ring3", "loss", "loss", ("torch",), tensor="loss by token", settings=ONE_RANK)
def rejected_positions_go_on_from_the_chosen(patch):
    wrap(patch, "common.step.batch:Batch.positions", lambda real, batch: np.indices(batch.answers.shape, np.int32)[1])


@fault_in_each("dpo_balanced_ring3", "gradients", tensor="loss", settings=ONE_LAYER | {"parallel.cp": 2})
def answers_sum_misses_the_other_ranks(patch, backend):
    def own_sums(real, programs, values, groups):
        return (values[:, None] * (groups[:, None] == groups[..., None])).sum(-1)

    wrap(patch, f"{backend}_impl.step:Programs._group_sums", own_sums)


@fault("common", "ipo_lora_tp2_allgather", "gradients", "gradients", ("torch",), tensor="loss", settings=ONE_RANK)
def ipo_sums_over_an_answer(patch):
    wrap(patch, "common.step.preference:Preference.extras", lambda real, ipo, x: real(replace(ipo, kind="dpo"), x))


@fault_in_each("distill_ring2_pp2", "gradients", tensor="distill_loss", settings=ONE_RANK)
def divergence_is_the_wrong_way_round(patch, backend):
    def divergence(real, logits, teacher, *args):
        swapped = copy(logits)
        swapped._values_NV = teacher
        return real(swapped, logits._values_NV, *args)

    wrap(patch, f"{backend}_impl.loss:Logits.divergence", divergence)


@fault("common", "distill_ring2_pp2", "gradients", "gradients", ("torch",), tensor="distill_loss", settings=ONE_RANK)
def squared_temperature_is_missing(patch):
    def terms(real, objective, *args):
        found = real(objective, *args)
        return found | {"distill_loss": found["distill_loss"] / objective.temperature**2}

    wrap(patch, "common.step.distillation:Distillation.terms", terms)


@fault_in_each("distill_ring2_pp2", "gradients", tensor="distill_loss", settings=ONE_RANK)
def teacher_ignores_the_documents(patch, backend):
    def teach(real, programs, inputs, *args):
        return real(programs, inputs._replace(documents=None), *args)

    wrap(patch, f"{backend}_impl.step:Programs.teach", teach)


ONE_RING = {"model.windows": (), "parallel.dp": 1}


@fault_in_each("windows_gemma_sinks_fsdp", "ring", tensor="out", settings=ONE_RING)
def sink_is_merged_at_both_hops(patch, backend):
    def twice(real, out, lse, sinks):
        return real(*real(out, lse, sinks), sinks)

    wrap(patch, f"{backend}_impl.attention.op:with_sinks", twice)


@fault_in_each("windows_gemma_sinks_fsdp", "ring", tensor="dq", settings=ONE_RING)
def sink_is_left_out_of_the_backward_pass(patch, backend):
    def backward(real, ring, q, k, v, out, lse, dout):
        return real(ring, q, k, v, *ring.forward(q, k, v), dout)

    wrap(patch, f"{backend}_impl.attention.ring:Ring.backward", backward)


@fault(
    "common", "windows_gemma_sinks_fsdp", "rope", backends=("torch",), tensor="rotated in a window", settings=ONE_RING
)
def one_rope_table_for_both_kinds(patch):
    wrap(patch, "common.model.rope:pairs_for", lambda real, model, window: real(model, 0))


@fault(
    "torch", "tp3_olmo_ulysses_fsdp", "gradients", "gradients", tensor="loss", settings=ONE_RANK | {"parallel.tp": 2}
)
def qk_norm_is_not_summed_across_tp(patch):
    wrap(patch, "torch_impl.parallel.tensor:TensorParallel.mean", lambda real, tp, x: x)


NO_EP = ONE_LAYER | {"model.expert_layers": (), "parallel.dp": 1, "parallel.ep": 1}


@fault("torch", "gpt_oss_ep2_tp2", "gradients", "gradients", tensor="loss", settings=NO_EP)
def every_rank_of_tp_adds_the_experts_down_bias(patch):
    def whole(real, tp, mine, width):
        return tp.gather(mine, dim=-1)[..., :width]

    wrap(patch, "torch_impl.parallel.tensor:TensorParallel.among_zeros", whole)


@fault("torch", "gpt_oss_ep2_tp2", "gradients", "gradients", tensor="loss", settings=NO_EP | {"parallel.tp": 1})
def experts_are_not_clamped(patch):
    def gated(real, gate, up, model):
        return real(gate, up, replace(model, clamp_limit=np.inf))

    wrap(patch, "torch_impl.experts:gated", gated)


NO_SPLIT = {"parallel.cp": 1, "parallel.tp": 1, "parallel.ep": 1}


@fault("torch", "deepseek_lora_ep2_tp2", "gradients", "gradients", tensor="loss", settings=NO_SPLIT)
def correction_reaches_the_shares(patch):
    def route(real, logits, model, is_real, correction):
        choices, _, routing = real(logits, model, is_real, correction)
        shares = (logits.sigmoid() + correction).flatten(0, 1).gather(-1, choices)
        return choices, model.routed_scale * shares / shares.sum(dim=-1, keepdim=True), routing

    wrap(patch, "torch_impl.experts:route", route)


@fault("torch", "distill_ring2_pp2", "gradients", "gradients", tensor="embed", settings=NO_SPLIT)
def tied_gradients_are_not_summed_over_the_stages(patch):
    def all_reduce(real, group, values, name):
        return (lambda: values) if name == "the tied embedding" else real(group, values, name)

    wrap(patch, "torch_impl.parallel.group:Group.all_reduce", all_reduce)


A_LAYER_A_STAGE = NO_SPLIT | {"parallel.dp": 1, "parallel.pp": 2}


@fault("torch", "lora_few_targets_dp2_cp2", "gradients", "gradients", tensor="loss", settings=A_LAYER_A_STAGE)
def dropout_counts_layers_within_a_stage(patch):
    wrap(patch, "torch_impl.model:Context.in_layer", lambda real, context, layer: real(context, 0))


def fault_in_spans(change):
    """`change` stands in for `spans_of`, and is given that function and its arguments."""

    def plant(patch):
        wrap(patch, "common.mesh.spans:spans_of", change)

    plant.__name__ = change.__name__
    ring2 = ONE_LAYER | {"parallel.cp": 2, "parallel.cp_mode": "ring", "parallel.all_to_all_size": None}
    expected = {"tensor": "layers.0.attention", "settings": ring2 | {"parallel.load_balance": "headtail"}}
    return fault("common", "balanced_documents_hybrid", "block", "block", ("torch",), **expected)(plant)


def without(spans, table):
    return spans._replace(crossings=spans.crossings._replace(**{table: 0 * getattr(spans.crossings, table) - 1}))


@fault_in_spans
def state_is_lost_between_ranks(spans_of, *args):
    return without(spans_of(*args), "takes")


@fault_in_spans
def convolution_has_no_halo(spans_of, *args):
    return without(spans_of(*args), "halo")


@fault_in_spans
def state_is_carried_over_a_documents_end(spans_of, layout, rank, documents):
    return spans_of(layout, rank, 0 * documents)


def run_frozen(task):
    """Not among `FAULTS`: it needs a short timeout."""
    import_party(task.party)
    with pytest.MonkeyPatch.context() as patch:
        if task.party == "torch":
            wrap(patch, "torch_impl.model:rms_norm", lambda *_: time.sleep(600))
        run_task(task)
