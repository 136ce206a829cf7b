"""Expected values are those of the plain formula in NumPy."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import twinring
from common.config.schema import ModelConfig
from common.kernels.check import make_case, plain_attention
from tests.support import server

CP = 3
MODEL = ModelConfig(n_heads=6, n_kv_heads=2, head_dim=8)
HELD = [twinring.positions(48, CP, rank) for rank in range(CP)]


def labels(case):
    """Labels that come back mean another document."""
    return None if case.documents is None else 7 - case.documents % 2


SINKS = np.linspace(-1, 2, 6)


def with_window_and_sinks(case, sinks=SINKS):
    """The output, with the sink as one more key whose value is zero; and its gradient, by central differences."""
    plain = plain_attention(replace(case, window=11))

    def output(sinks):
        return plain.out * (1 / (1 + np.exp(sinks[:, None] - plain.lse))).swapaxes(1, 2)[..., None]

    return output(sinks), ((output(sinks + 1e-5) - output(sinks - 1e-5)) * case.dout).sum(axis=(0, 1, 3)) / 2e-5


def test_a_rank_holds_an_early_chunk_and_a_late_one():
    assert twinring.positions(8, 2, 0).tolist() == [0, 1, 6, 7] and twinring.positions(3, 1, 0).tolist() == [0, 1, 2]
    for arguments, words in (((10, 2, 0), "multiple of 2 x 2"), ((8, 2, 2), "from 0 to")):
        with pytest.raises(twinring.InputError, match=words):
            twinring.positions(*arguments)


def in_torch(store, rank):
    import torch
    import torch.distributed as dist

    import twinring.torch

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=CP + 1)
    group = dist.new_group(range(1, CP + 1))  # whose ranks are not the job's
    for masked in (False, True) if rank else ():
        case, mine = make_case(MODEL, masked, 48), HELD[rank - 1]
        q, k, v, dout = (torch.tensor(x[:, mine]).transpose(1, 2).contiguous().transpose(1, 2) for x in case.inputs())
        heads = [x.requires_grad_() for x in (q, k, v)]
        documents = torch.tensor(labels(case)[:, mine]) if masked else None
        out = twinring.torch.ring_attention(*heads, group, documents=documents)
        expected = plain_attention(case)
        for found, wanted in zip(
            (out, *torch.autograd.grad(out, heads, dout)), (expected.out, *expected[2:]), strict=True
        ):
            np.testing.assert_allclose(found.detach(), wanted[:, mine], atol=1e-12)
        sinks = torch.tensor(SINKS, requires_grad=True)
        out = twinring.torch.ring_attention(*heads, group, documents=documents, window=11, sinks=sinks)
        out.backward(dout)
        dist.all_reduce(sinks.grad, group=group)
        wanted, dsinks = with_window_and_sinks(case)
        np.testing.assert_allclose(out.detach(), wanted[:, mine], atol=1e-12)
        np.testing.assert_allclose(sinks.grad, dsinks, rtol=1e-6)
    dist.barrier()


def in_jax(check_vma):
    import jax

    import twinring.jax

    jax.config.update("jax_num_cpu_devices", CP)
    order, spec = np.concatenate(HELD), jax.sharding.PartitionSpec(None, "ring")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("ring",))

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
    def ring(documents, q, k, v):
        return twinring.jax.ring_attention(q, k, v, "ring", documents=documents)

    @jax.jit
    def both_ways(documents, q, k, v, dout):
        out, backward = jax.vjp(partial(ring, documents), q, k, v)
        return out, *backward(dout)

    case = make_case(MODEL, True, 48)
    found = both_ways(labels(case)[:, order], *(x[:, order].astype(np.float32) for x in case.inputs()))
    expected = plain_attention(case)
    for ours, wanted in zip(found, (expected.out, *expected[2:]), strict=True):
        np.testing.assert_allclose(ours, wanted[:, order], atol=2e-5)

    @jax.shard_map(mesh=mesh, in_specs=(*[spec] * 4, jax.sharding.PartitionSpec()), out_specs=spec, check_vma=check_vma)
    def windowed(documents, q, k, v, sinks):
        return twinring.jax.ring_attention(q, k, v, "ring", documents=documents, window=11, sinks=sinks)

    *heads, dout = (x[:, order].astype(np.float32) for x in case.inputs())
    out, backward = jax.vjp(jax.jit(partial(windowed, labels(case)[:, order], *heads)), SINKS.astype(np.float32))
    wanted, dsinks = with_window_and_sinks(case)
    np.testing.assert_allclose(out, wanted[:, order], atol=2e-5)
    np.testing.assert_allclose(*backward(dout), dsinks, rtol=1e-4)


def all_pass(works, folder):
    forks = [server().fork(work, folder / "log") for work in works]
    assert [fork.wait() for fork in forks] == [0] * len(works), (folder / "log").read_text()


@pytest.mark.slow
def test_the_ring_alone_in_pytorch(tmp_path):
    all_pass([partial(in_torch, tmp_path / "store", rank) for rank in range(CP + 1)], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_the_ring_alone_in_jax(tmp_path, check_vma):
    all_pass([partial(in_jax, check_vma)], tmp_path)


def test_shapes_and_types_that_cannot_work_are_named():
    import torch

    import twinring.torch

    q = torch.zeros(1, 8, 3, 4)
    for heads, words in (((q, q[:, :, :2], q[:, :, :2]), "divides"), ((q.half(),) * 3, "float16; cast")):
        with pytest.raises(twinring.InputError, match=words):
            twinring.torch.ring_attention(*heads)


@pytest.mark.parametrize(
    ("cp", "masked", "packs"), [(1, False, True), (2, False, True), (4, True, True), (4, True, False)]
)
def test_jaxs_ring_with_cudnn_keeps_shard_maps_types_on_a_mesh_with_another_axis(cp, masked, packs, monkeypatch):
    import jax

    import twinring.jax
    from jax_impl.attention.kernels.cudnn import Cudnn

    monkeypatch.setattr(twinring.jax, "_kernel", lambda *_: Cudnn(packs=packs))
    spec = jax.sharding.PartitionSpec("data", "ring")
    mesh = jax.sharding.AbstractMesh((2, cp), ("data", "ring"), axis_types=(jax.sharding.AxisType.Auto,) * 2)

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)
    def ring(q, documents):
        attend = partial(twinring.jax.ring_attention, axis_name="ring", documents=documents if masked else None)
        return attend(q, q, q) + attend(q, q, q, window=100, sinks=jax.numpy.zeros(4))

    q, documents = jax.ShapeDtypeStruct((4, 512, 4, 64), "bfloat16"), jax.ShapeDtypeStruct((4, 512), "int32")
    assert jax.eval_shape(jax.grad(lambda *x: ring(*x).sum()), q, documents).shape == q.shape
