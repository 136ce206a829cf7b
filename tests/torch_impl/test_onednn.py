"""The Linear for AMD's CPUs, on any CPU."""

import pytest
import torch
import torch.nn.functional as F

from torch_impl import onednn
from torch_impl.loss import Head

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


def drawn(*shapes):
    dice = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=dice, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("inputs", "outputs"), [(24, 70), (70, 24), (24, 24)])
def test_a_linear_and_its_gradients_are_torchs(inputs, outputs):
    x, weight, dy = drawn((3, 11, inputs), (outputs, inputs), (3, 11, outputs))
    found, wanted = (
        (y, *torch.autograd.grad(y, (x, weight), dy)) for y in (onednn.linear(x, weight), F.linear(x, weight))
    )
    torch.testing.assert_close(found, wanted)


def test_the_head_is_the_same_on_either_library(monkeypatch):
    hidden, weight, dlogits = (x.detach() for x in drawn((1100, 64), (90, 64), (1100, 90)))
    results = []
    for is_faster in (False, True):
        monkeypatch.setattr(onednn, "OUTRUNS_MKL", is_faster)
        assert onednn.serves(hidden) == is_faster and not onednn.serves(hidden.double())
        gradients = torch.empty_like(hidden), torch.zeros_like(weight)
        Head(None, weight).backward(hidden, dlogits / 1100, *gradients)
        results.append((Head(None, weight).logits(hidden), *gradients))
    torch.testing.assert_close(*results)
