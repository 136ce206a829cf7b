import re

import pytest

from common.config.stretch import check_stretch
from common.errors import InputError

PLAIN = {"rope.scaling": "none"}, 32768
YARN = {"rope.scaling": "yarn", "rope.factor": 4.0, "rope.original_context": 32768}, 131072
LINEAR = {"rope.scaling": "linear", "rope.factor": 4.0}, 16384
LLAMA_3_1 = {"rope.scaling": "llama3", "rope.factor": 8.0, "rope.original_context": 8192}, 131072


def check(model, seq_len, **asked):
    source, context = model
    check_stretch(source, {f"rope.{name}": value for name, value in asked.items()}, context, seq_len)


@pytest.mark.parametrize(
    ("model", "seq_len", "asked"),
    [
        (PLAIN, 131072, {}),
        (PLAIN, 131072, {"scaling": "yarn", "factor": 4}),
        (PLAIN, 65536, {"scaling": "linear", "factor": 2}),
        (({"rope.scaling": "none"}, 8192), 131072, {"scaling": "llama3", "factor": 8}),
        (({"rope.scaling": "none"}, None), 131072, {"scaling": "linear", "factor": 2}),
        (YARN, 262144, {"factor": 8}),
        (YARN, 4096, {"scaling": "none"}),
        (LLAMA_3_1, 131072, {"scaling": "llama3", "factor": 8}),
        (LLAMA_3_1, 262144, {"scaling": "yarn", "factor": 32, "original_context": 8192}),
    ],
)
def test_a_stretch_that_reaches_passes(model, seq_len, asked):
    check(model, seq_len, **asked)


@pytest.mark.parametrize(
    ("model", "seq_len", "asked", "remedy"),
    [
        (PLAIN, 131072, {"scaling": "yarn", "factor": 2}, "--rope.factor=4"),
        (PLAIN, 131072, {"scaling": "yarn"}, "--rope.factor=4"),
        (PLAIN, 131072, {"factor": 4}, "--rope.scaling=yarn"),
        (YARN, 262144, {"scaling": "yarn", "factor": 2}, "--rope.factor=8"),
        (LINEAR, 32768, {"factor": 2}, "--rope.factor=8"),
        (LINEAR, 32768, {"scaling": "yarn", "factor": 2}, "--rope.scaling=linear --rope.factor=8"),
        (LLAMA_3_1, 524288, {"scaling": "yarn", "factor": 4}, "--rope.scaling=llama3 --rope.factor=32"),
        (LLAMA_3_1, 4096, {"scaling": "yarn", "factor": 8, "original_context": 8192}, "--rope.factor=16"),
    ],
)
def test_any_other_is_refused_with_flags_that_work(model, seq_len, asked, remedy):
    with pytest.raises(InputError, match=re.escape(remedy) + r"\b"):
        check(model, seq_len, **asked)
    mended = {
        name: value if name == "scaling" else float(value) for name, value in re.findall(r"\.(\w+)=(\w+)", remedy)
    }
    check(model, seq_len, **asked | mended)
