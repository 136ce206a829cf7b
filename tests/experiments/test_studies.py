import csv
import sys
import tomllib

import pytest

from common.config.sources import read_config
from common.errors import InputError
from experiments import compare_backends, context_extension, precision, scaling
from experiments.helpers import harness, study
from experiments.helpers.harness import flags
from tests.support import TINY, column, run_forked

VALIDATED = flags(TINY | {"data.val": "builtin:stdlib-val", "eval.batches": 2})


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """Runs an experiment into tmp_path/out, and returns its CSV rows."""

    def run_logged(module, arguments, *_, **__):
        run_forked(module, *arguments)  # to spare each run its imports

    for user in (harness, study):
        monkeypatch.setattr(user, "run_logged", run_logged)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.NAME, f"--out={tmp_path / 'out'}", *arguments])
        module.main()
        stem = tmp_path / "out" / module.NAME
        assert stem.with_suffix(".png").read_bytes()[1:4] == b"PNG" and "| ---" in stem.with_suffix(".md").read_text()
        with stem.with_suffix(".csv").open() as file:
            return list(csv.DictReader(file))

    return run


@pytest.mark.slow
def test_compare_backends_reports_each_backends_own_run(experiment, tmp_path, capsys):
    rows = experiment(compare_backends, *VALIDATED, "--speed.compile_cache=auto")
    in_torch, in_jax = (column(tmp_path / "out" / backend) for backend in ("torch", "jax"))
    assert [(row["backend"], float(row["last_loss"])) for row in rows] == [("torch", in_torch[5]), ("jax", in_jax[5])]
    assert float(rows[0]["val_loss"]) == pytest.approx(float(rows[1]["val_loss"]), rel=1e-5)
    gap = max(abs(theirs - ours) / ours for ours, theirs in zip(in_torch, in_jax, strict=True))
    assert f"at most {gap:.1e} in 6 steps" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.thorough
def test_scaling_measures_what_can_run_and_lists_what_cannot(experiment):
    grid = ("--backends=torch", "--lengths=30,32", "--cp=1,2", "--modes=ring", "--balances=headtail", "--steps=1")
    odd_alone, refused, alone, ring = experiment(scaling, *flags(TINY), *grid)
    assert (refused["layout"], refused["step_s"]) == ("cp 2 ring, head-tail", "")
    assert "try 28 or 32" in refused["problem"] and not odd_alone["problem"]
    assert float(ring["first_loss"]) == pytest.approx(float(alone["first_loss"]), rel=1e-6)
    assert float(ring["step_s"]) * float(ring["tokens_per_s"]) == pytest.approx(2 * 32)


@pytest.mark.slow
def test_precision_pairs_each_run_with_the_fp32_run_of_its_seed(experiment, tmp_path):
    rows = experiment(precision, *VALIDATED, "--seeds=2", "--variants=mlp", "--run.seed=5")
    for row in rows[2:]:
        narrow, wide = (
            column(tmp_path / f"out/{n}_seed{row['seed']}", "val_loss", "eval.csv") for n in ("mlp", "fp32")
        )
        assert float(row["difference"]) == narrow[-1] - wide[-1]
        assert 0 < float(row["first_grad_norm_error"]) < 2**-7
    assert [row["seed"] for row in rows] == ["5", "6", "5", "6"] and rows[0]["val_loss"] != rows[1]["val_loss"]


@pytest.mark.slow
def test_a_run_that_is_refused_ends_the_study_with_its_own_message(tmp_path):
    with pytest.raises(InputError, match=r"^odd: data\.seq_len=33 must be a multiple"):
        study.Study("study", tmp_path, read_config("demo")).train("torch", "odd", {"data.seq_len": 33})
    assert "try 32 or 36" in (tmp_path / "odd.log").read_text()


def test_the_precision_table_gives_the_spread_and_the_paired_error():
    rest = {"first_grad_norm_error": 0.0, "tokens_per_s": 1.0}
    cells = [("fp32", 2.0, 0), ("fp32", 2.2, 0), ("head", 2.01, 0.01), ("head", 2.23, 0.03)]
    text = precision.summary([{"variant": name, "val_loss": loss, "difference": d} | rest for name, loss, d in cells])
    assert "2.1000 ± 0.1414" in text and "+0.02000 ± 0.01000" in text


@pytest.mark.slow
@pytest.mark.thorough
def test_the_extensions_leave_from_one_checkpoint_and_differ_only_as_named(experiment, tmp_path):
    arguments = ("--train.steps=8", "--train.stop_at=4", "--factor=2", "--rewarmup_steps=2")
    rows, out = experiment(context_extension, *VALIDATED, *arguments), tmp_path / "out"
    assert len({row["arm"] for row in rows}) == 6
    assert [float(row["last"]) for row in rows] == list(range(7, 64, 8)) * 6
    first = {}
    for name in ("plain", "rewarmup", "yarn", "yarn_rewarmup"):
        assert column(out / name, "tokens") == column(out / "short", "tokens")[4:]
        assert column(out / name, "lr")[0] == pytest.approx(3e-3 * (0.3 / 2 if "rewarmup" in name else 1))
        first[name] = column(out / name, "val_loss", "eval.csv")[0]
    assert first["plain"] == first["rewarmup"] != first["yarn"] == first["yarn_rewarmup"]
    rope = tomllib.loads((out / "short_yarn/config.toml").read_text())["rope"]
    assert (rope["scaling"], rope["factor"], rope["original_context"]) == ("yarn", 2, 32)


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (compare_backends, ["--train.stop_at=1"], "3 steps or more"),
        (compare_backends, ["--run.dir=x"], "runs go under --out"),
        (compare_backends, ["--data.train=/no/such/shards"], "/no/such/shards"),
        (scaling, ["--modes=rings"], "one of ring, allgather"),
        (scaling, ["--cp=2", "--lengths=33"], "must be a multiple"),
        (precision, ["--parallel.dp=1"], "one rank reduces nothing"),
        (precision, ["--data.val=none"], "give --data.val"),
        (context_extension, ["--factor=3"], "train.global_batch_tokens=2048 must be a multiple"),
        (context_extension, ["--train.stop_at=9999"], "put train.stop_at inside"),
        (context_extension, ["--rewarmup_steps=9999"], "steps of a branch"),
    ],
)
def test_bad_input_is_refused_before_any_run_starts(experiment, tmp_path, module, arguments, message):
    with pytest.raises(InputError, match=message):
        experiment(module, *arguments)
    assert not (tmp_path / "out").exists()
