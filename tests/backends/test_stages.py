"""What pipeline stages must do beside a plain step, which test_pairs.py crosses with every feature."""

import pytest

from common.runs.run_folder import read_events
from experiments.helpers.harness import flags
from tests.backends.test_layer_statistics import BROKEN_LAYER
from tests.jobs import ENDLESS, finish, read
from tests.stored_models import save_starved_experts
from tests.support import TINY, column, run_forked, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("jobs")]
THREE_LAYERS = TINY | {"model.n_layers": 3, "model.tie_embeddings": True, "watchdog.poll_s": 0.2}
MEASURED = {"precision.compute": "fp64", "log.layers_every": 1}
NORMS = [(name, "layers.csv") for name in ("grad_norm", "weight_norm", "update_norm")]


def assert_same(run, alone, *more):
    for name, table in (("loss", "metrics.csv"), *NORMS, *more):
        assert column(run, name, table) == pytest.approx(column(alone, name, table), rel=1e-5), name


@pytest.mark.parametrize("backend", ["torch", pytest.param("jax", marks=pytest.mark.thorough)])
def test_generate_writes_the_same_text_with_stages(backend, tmp_path):
    train("numpy", tmp_path, {"train.stop_at": 0, "model.init_std": 0.3})
    arguments = (tmp_path, "--prompt=a ring", "--max_new_tokens=12")
    text, _, count = run_forked("torch_impl.generate", *arguments).rpartition("\n[")
    assert len(text) > 5
    assert run_forked(f"{backend}_impl.generate", *arguments, "--parallel.pp=2").startswith(f"{text}\n[{count[:20]}")


@pytest.mark.thorough
def test_a_run_goes_on_under_other_stages_and_is_scored_the_same(tmp_path):
    """JAX's three processes each save their own stage, but for the middle one, which is frozen throughout."""
    settings = THREE_LAYERS | MEASURED | {"train.freeze": "layers.1.*", "train.steps": 4, "schedule.warmup_steps": 0}
    settings |= {"data.val_fraction": 0.01, "eval.every": 1, "eval.batches": 1, "speed.offload_optimizer": True}
    run = tmp_path / "run"
    train("torch", tmp_path / "alone", settings)
    train("torch", run, settings | {"parallel.pp": 3, "train.stop_at": 1})
    finish("jax", run, settings | {"parallel.pp": 3, "train.stop_at": 3})
    train("torch", run, settings | {"parallel.pp": 2})
    assert_same(run, tmp_path / "alone", ("val_loss", "eval.csv"))
    run_forked("torch_impl.evaluate", run, "--parallel.pp=2", "--out", tmp_path / "scores")
    assert column(tmp_path / "scores", "val_loss", "eval.csv") == pytest.approx(
        column(run, "val_loss", "eval.csv")[-1:]
    )


@pytest.mark.thorough
def test_a_rank_whose_experts_get_no_token_has_the_gradients_of_one_device(backend, tmp_path):
    save_starved_experts(tmp_path / "base")
    settings = {name: value for name, value in TINY.items() if not name.startswith(("model.", "config"))} | MEASURED
    settings |= {"checkpoint.init_from": tmp_path / "base", "lora.rank": 2, "lora.targets": "experts"}
    settings |= {"train.steps": 2, "train.micro_batch_size": 1, "schedule.warmup_steps": 0, "checkpoint.every": 0}
    settings |= {"data.train": "builtin:stdlib", "watchdog.timeout_s": 120}
    mesh = {"parallel.pp": 2, "parallel.dp": 2, "parallel.ep": 2}
    for trainer, name, layout in (("torch", "alone", {}), (backend, "spread", mesh)):
        run_forked(f"{trainer}_impl.train", *flags(settings | layout | {"run.dir": tmp_path / name}))
    assert column(tmp_path / "spread", "expert_load") == [4, 4]
    assert all(column(tmp_path / "spread", "grad_norm", "layers.csv")[-8:])  # A and B of two matrices in two layers
    assert_same(tmp_path / "spread", tmp_path / "alone")


@pytest.mark.thorough
def test_the_layer_that_gives_nan_is_named_in_a_later_stage(backend, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN_LAYER)
    settings = TINY | {"run.plugins": tmp_path / "broken.py", "parallel.pp": 2, "train.steps": 1, "checkpoint.every": 0}
    finish(backend, tmp_path / "run", settings | {"schedule.warmup_steps": 0})
    said = next(event["text"] for event in read_events(tmp_path / "run") if event["kind"] == "culprit")
    assert "the first output that is not finite is that of layers.1." in said


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("backend", "stages", "fault", "kind"),
    [
        ("torch", 3, "stuck_between_two_passes", "stuck"),
        ("jax", 2, "stuck_between_two_passes", "stuck"),
        ("jax", 2, "stuck_in_a_jax_pass", "transfer"),
    ],
)
def test_a_stuck_stage_is_named_and_not_those_that_wait_for_it(backend, stages, fault, kind, tmp_path):
    settings = THREE_LAYERS | ENDLESS | {"parallel.pp": stages, "watchdog.timeout_s": 4}
    log = finish(backend, tmp_path, settings, status=1, sabotage={1: fault})
    report = read(tmp_path, "hang_report.json")
    assert (report["kind"], report["suspect_ranks"]) == (kind, [1]), log
    assert "waiting for rank 1 in the " in log
