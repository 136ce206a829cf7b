import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from torch_impl.attention.sums import Part, Sums


def random(*shape):
    return torch.randn(shape).bfloat16()


def test_parts_are_added_in_fp32_and_rounded_once():
    """In bf16, 256 + 1 + 1 would stay 256. The last token of the second row is in no part."""
    ones = torch.ones((2, 4, 1, 2), dtype=torch.bfloat16)
    parts = [Part(256 * ones[:, :3]), Part(ones[:1, :3], row=0, first=1), Part(ones[:, :1], first=2)]
    total = Sums().add_up(torch.full_like(ones, torch.nan), parts)
    assert total[:, :, 0, 0].tolist() == [[256, 256, 258, 1], [256, 256, 256, 0]]


@pytest.mark.slow
@pytest.mark.thorough
def test_each_compiled_sum_is_one_pass_and_serves_every_length():
    torch.manual_seed(0)
    torch.compiler.reset()
    sums = Sums(lambda function: torch.compile(function, fullgraph=True, dynamic=False), keeps_wide=False)

    def check(tokens):
        (out, new, third), (lse, new_lse) = random(3, 1, tokens, 2, 8), torch.randn(2, 1, 2, tokens)
        total = sums.add_up(torch.empty_like(out), [Part(x.clone()) for x in (out, new, third)])
        assert torch.equal(total, (out.float() + new + third).bfloat16())
        weights = torch.stack([lse, new_lse]).softmax(dim=0).transpose(2, 3)[..., None]
        expected = weights[0] * out + weights[1] * new
        sums.merge(out := out.clone(), lse, new.clone(), new_lse)
        torch.testing.assert_close(out.float(), expected, rtol=2**-8, atol=1e-6)

    _, programs = run_and_get_code(check, 40)
    temporaries = re.findall(r"empty_strided_cpu\(\(\w+, (\d+)\)", "".join(programs))
    assert len(programs) == 2 and set(temporaries) <= {"1"}  # a head's two weights, and nothing of the heads' size
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (1, 2, 7, 1000):
            check(tokens)
