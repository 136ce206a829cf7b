"""FP8 products against a stand-in that enforces what Hopper's kernel demands. A CPU checks none of that."""

import pytest
import torch

from torch_impl import fp8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture
def products(monkeypatch):
    """The operands' types in each call."""
    calls = []

    def scaled_mm(a, b, scale_a, scale_b, *, out_dtype):
        assert a.ndim == b.ndim == 2 and a.is_contiguous() and b.T.is_contiguous()
        assert a.shape[1] % 16 == b.shape[1] % 16 == 0 and (a.dtype, b.dtype) != (E5M2, E5M2)
        assert all(scale.dtype == torch.float32 and scale.numel() == 1 for scale in (scale_a, scale_b))
        torch.ops.aten._scaled_mm(*(x.to("meta") for x in (a, b, scale_a, scale_b)), out_dtype=out_dtype)
        calls.append((a.dtype, b.dtype))
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    return calls


def linear_and_gradients(multiply, tokens, inputs, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(2, tokens, inputs).bfloat16(), torch.randn(outputs, inputs).bfloat16()
    out = multiply(x.requires_grad_(), weight.requires_grad_())
    return out, *torch.autograd.grad(out, (x, weight), 1e-6 * torch.randn(out.shape).bfloat16())


@pytest.mark.parametrize("sizes", [(16, 32, 48), (5, 22, 35), (1, 16, 16)])
def test_all_three_products_keep_hoppers_layouts_at_any_size(products, sizes):
    found, plain = (linear_and_gradients(multiply, *sizes) for multiply in (fp8.linear, torch.nn.functional.linear))
    assert products == [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)]
    for ours, theirs in zip(found, plain, strict=True):
        assert ours.dtype == torch.bfloat16 and 0.01 < (ours - theirs).norm() / theirs.norm() < 0.1


@pytest.mark.slow
@pytest.mark.thorough
def test_the_compiled_linear_gives_the_eager_ones_results():
    compiled = linear_and_gradients(torch.compile(fp8.linear, fullgraph=True), 5, 22, 35)
    torch.testing.assert_close(compiled, linear_and_gradients(fp8.linear, 5, 22, 35), rtol=2**-7, atol=0)
