import pytest

from common.backend.interface import Setup
from common.backend.kernel_choice import Unavailable, choose_kernel
from common.cluster.job import Job
from common.cluster.peers import Peers
from common.cluster.progress import Progress
from common.config.build import load_config
from common.context.kernel_check import plain_attention
from common.context.layout import Layout
from common.errors import InputError

SECONDS = {"wrong": 1, "absent": 1, "slow": 3, "fast": 2, "tiled": 0}


def run(name, case):
    if name == "absent":
        raise Unavailable("is not installed")
    result = plain_attention(case)
    return result._replace(dk=result.dk * 1.1) if name == "wrong" else result


def choose(asked="auto", earlier=None, warn=print):
    config = load_config("demo", {"speed.attention": asked})
    setup = Setup(config, Layout.of(config), Peers(Job()), Progress(), warn, earlier)
    return choose_kernel(setup, list(SECONDS), "bfloat16", run, SECONDS.get)


def test_auto_takes_the_fastest_that_passes_and_tells_of_one_that_is_wrong():
    warnings = []
    assert choose(warn=warnings.append) == "fast"
    assert len(warnings) == 1 and "wrong failed its check" in warnings[0] and "dk is off by 0.1" in warnings[0]


def test_a_resume_keeps_its_kernel():
    assert choose(earlier="slow") == "slow"


@pytest.mark.parametrize(("name", "words"), [("wrong", "dk is off"), ("absent", "not installed"), ("new", "use auto")])
def test_a_kernel_asked_for_by_name_never_falls_back(name, words):
    with pytest.raises(InputError, match=words):
        choose(name)
