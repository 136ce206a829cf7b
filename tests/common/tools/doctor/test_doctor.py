import re
from itertools import chain

import numpy as np
import pytest

from common.config.build import load_config
from common.mesh.layout import Layout
from common.step.backend import BACKENDS
from common.tools.doctor.collectives import Collective, link_collectives, training_collectives
from tests.jobs import PAIR, finish


def test_every_ring_link_of_64_ranks_is_tried_once_in_a_few_rounds():
    rounds = [
        collective.groups for collective in link_collectives(Layout(64, dp=8, cp=8, shard_size=64), "cuda", False)
    ]
    links = [tuple(pair) for pairs in rounds for pair in pairs]
    wanted = {(rank, rank + 1) for rank in range(63)} | {(0, 63)} | {(rank, rank + 7) for rank in range(0, 64, 8)}
    assert sorted(links) == sorted(wanted) and len(rounds) <= 4
    assert all(len(set(chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"parallel.cp": 1}, ""),
        ({"parallel.cp": 1, "parallel.pp": 2}, "all-reduce shift"),
        ({"parallel.sharding": "none"}, "shift shift all-reduce all-reduce"),
        ({"parallel.cp_mode": "ulysses"}, "all-to-all reduce-scatter all-gather all-reduce"),
        ({"parallel.cp_mode": "allgather"}, "all-gather reduce-scatter reduce-scatter all-gather all-reduce"),
    ],
)
def test_the_collectives_are_the_exchanges_that_the_config_uses(changes, expected):
    config = load_config("demo", changes)
    assert [
        collective.kind for collective in training_collectives(config, Layout.of(config), "cpu")
    ] == expected.split()


def test_data_from_the_wrong_neighbour_is_noticed():
    collective = Collective("shift", "keys", "ring", [[0, 1, 2]], "bfloat16", 4096)
    assert [collective.arrived_intact(1, np.float32(collective.payload(rank))) for rank in range(3)] == [
        True,
        False,
        False,
    ]


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
@pytest.mark.parametrize("backend", BACKENDS)
def test_both_doctors_run_every_kind_of_exchange_and_leave_nothing(backend, tmp_path):
    mesh = {"parallel.cp": 4, "parallel.cp_mode": "hybrid", "parallel.shard_size": 2, "precision.reduce": "bf16"}
    log = finish(backend, tmp_path / "new/run", PAIR | mesh | {"watchdog.timeout_s": 120}, module="doctor")
    assert re.findall(r"^ok +exchange +(\S+ of [a-z ]+, \w+)", log, re.MULTILINE) == [
        "shift of keys, fp32",
        "shift of key gradients, fp32",
        "all-to-all of heads, fp32",
        "reduce-scatter of gradients, bf16",
        "all-reduce of gradients, bf16",
        "all-gather of weights, fp32",
        "all-reduce of the loss, fp32",
    ]
    assert re.findall(r"link +rank (\d) \S+ <-> rank (\d).*B/s", log) == [
        ("0", "1"),
        ("0", "2"),
        ("1", "3"),
        ("2", "3"),
    ]
    assert log.count("fit to train on dp 1 x cp 4") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.xdist_group("jobs")
def test_the_doctor_goes_on_after_a_failure_and_lists_each(tmp_path):
    huge = {"model.n_layers": 1000, "model.ffn_hidden": 2**20, "checkpoint.keep": 0, "train.steps": 10**8}
    settings = PAIR | huge | {"data.train": tmp_path / "absent", "speed.attention": "cudnn", "watchdog.timeout_s": 120}
    log = finish("torch", tmp_path, settings, status=1, module="doctor", sabotage={1: "flipped_bit_in_transit"})
    assert re.findall(r"^FAIL +(\w+)", log, re.MULTILINE) == ["kernel", "data", "disk", "exchange"], log
    assert "wrong on rank 1" in log and log.count("not fit to train") == 1 and "Traceback" not in log
