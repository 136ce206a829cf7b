import shlex

import pytest

from common.config.flags import parse_request
from common.config.repeats import repeated_flags
from common.errors import InputError
from tests.support import run_forked


@pytest.mark.parametrize(
    ("key", "first", "second", "both"),
    [
        ("data.train", "a", "b c", ("a", "b c")),
        ("data.val", '["a", "b"]', "c", ("a", "b", "c")),
        ("run.plugins", "a.py", "b.py", ("a.py", "b.py")),
        ("train.freeze", "embed", "layers.0.*", ("embed", "layers.0.*")),
        ("lora.targets", "q,k", "v", ("q", "k", "v")),
        ("eval.task_lengths", "8", "16", (8, 16)),
        (
            "train.phases",
            '{"step": 1, "weights": [1]}',
            '{"step": 2, "weights": [2]}',
            ({"step": 1, "weights": (1,)}, {"step": 2, "weights": (2,)}),
        ),
    ],
)
def test_a_list_that_is_given_twice_is_refused_with_a_flag_that_gives_both(key, first, second, both):
    with pytest.raises(InputError, match=f"--{key} is given twice") as refusal:
        repeated_flags([f"--{key.replace('_', '-')}", first, f"--{key}={second}"])
    assert parse_request(shlex.split(str(refusal.value).partition("write ")[2])).settings == {key: both}


@pytest.mark.parametrize("name", ["config", "checkpoint.init_from", "lora.init_from", "tasks", "text_field"])
def test_an_input_is_not_dropped_for_another(name):
    with pytest.raises(InputError, match=f"--{name} is given twice, and b would replace a"):
        repeated_flags([f"--{name}=a", f"--{name}=b"])


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("train.steps", "1", "2"),
        ("run.dir", "a/", "a"),
        ("data.weights", "1,3", "2,2"),
        ("data.val", "none", "a"),
        ("data.val", "a", "none"),
        ("lora.targets", "q", "q,v"),
    ],
)
def test_an_override_is_only_told(name, first, second):
    said = repeated_flags([f"--{name}={first}", f"--{name}={second}", f"--{name}={second}"])
    assert said == [f"--{name} is given twice: {second} replaces {first}"]


@pytest.mark.slow
def test_the_trainer_refuses_once():
    said = run_forked("tests.numpy_impl.train", "--data.train=a", "--data.train=b", "--dry_run", status=2)
    assert said.count("twice") == 1 and """--data.train='["a", "b"]'""" in said
