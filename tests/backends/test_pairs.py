"""Every pair of features runs on both backends, or is refused. A job has as many pairs as can be had together."""

import csv
from collections import Counter
from itertools import combinations

import pytest

from common.config.build import load_config
from common.errors import InputError
from tests.backends.golden import DOCUMENTS, TEACHER, job_in
from tests.support import TINY, column, train

EXPERTS = {"model.n_experts": 4, "model.expert_hidden": 12, "model.expert_layers": (True, False)}
EXPERTS |= {"model.shared_expert_hidden": 6, "model.shared_expert_gate": True}
VARIANTS = {"norms": "both", "qk_norm": True, "qk_norm_across_heads": True, "sinks": True, "activation": "clamped"}
VARIANTS |= {"window_rope_theta": 50, "embedding_scale": 3, "attention_scale": 0.3, "logit_divisor": 2}
VARIANTS = {f"model.{name}": value for name, value in VARIANTS.items()}
DELTA = {"model.delta_layers": (False, True, False), "model.delta_key_heads": 2, "model.delta_value_heads": 4}
DELTA |= {"model.delta_value_dim": 6, "model.attention_gate": True, "model.rope_dim": 4}
WHAT = {
    "documents": DOCUMENTS,
    "whole packing": DOCUMENTS | {"data.packing": "whole"},
    "windows": {"model.windows": (3, 3, 0)},
    "biases": {"model.biases": ("qkv", "wo", "mlp", "experts")},
    "other families": VARIANTS,
    "DeltaNet": DELTA,
    "tied": {"model.tie_embeddings": True},
    "experts": EXPERTS,
    "Muon": {"optim.kind": "muon"},
    "z-loss": {"loss.z_weight": 0.01},
    "all weights": {"lora.rank": 0},
    "LoRA": {"lora.rank": 2, "lora.dropout": 0.1, "lora.tokens": (1, 2)},
    "frozen": {"train.freeze": "layers.2.*o*"},
    "plugin": {"run.plugins": "relu2.py", "loss.z_weight": 0},  # it has a z-loss of its own
    "pairs": {"data.pairs": True, "data.document_mask": True, "data.share_prompts": True, "distill.teacher": None},
    "teacher": {"distill.teacher": "teacher", "distill.model": TEACHER},
    "fp64": {"precision.compute": "fp64"},
    "bf16": {"precision.compute": "bf16"},
    "FP8": {"precision.fp8_layers": ("qkv", "wo", "mlp", "head")},
}
# These change no result.
HOW = {
    "dp": {"parallel.dp": 2},
    "ring": {"parallel.cp": 2, "parallel.cp_mode": "ring"},
    "all-gather": {"parallel.cp": 2, "parallel.cp_mode": "allgather"},
    "Ulysses": {"parallel.cp": 2, "parallel.cp_mode": "ulysses"},
    "hybrid": {"parallel.cp": 4, "parallel.cp_mode": "hybrid", "parallel.all_to_all_size": 2},
    "balanced documents": DOCUMENTS | {"parallel.load_balance": "documents"},
    "tp": {"parallel.tp": 2},
    "ep": EXPERTS | {"parallel.dp": 2, "parallel.ep": 2},
    "pp": {"parallel.pp": 2},
    "FSDP": {"parallel.sharding": "fsdp"},
    "unsharded": {"parallel.sharding": "none"},
    "selective": {"speed.recompute": "selective"},
    "full recompute": {"speed.recompute": "full"},
    "pieces": {"parallel.pieces": 3},
    "chunks": {"speed.mlp_chunk_tokens": 3},
    "offload": {"speed.offload": True, "speed.unroll": True},
    "optimizer offload": {"speed.offload_optimizer": True},
    "rolled": {"speed.unroll": False},
}
FEATURES = WHAT | HOW
SHORT = {"model.n_layers": 3, "train.steps": 2, "schedule.warmup_steps": 0, "log.layers_every": 1}
SHORT |= {"data.seq_len": 16, "train.global_batch_tokens": 64}


def settings_of(names):
    """None if two of them are choices for one key."""
    settings = {}
    for name in names:
        if any(settings.get(key, value) != value for key, value in FEATURES[name].items()):
            return None
        settings |= FEATURES[name]
    return settings


def config_of(settings):
    return load_config("demo", {key: value for key, value in (TINY | SHORT | settings).items() if key != "config"})


def can_run(names, most_ranks=8):
    try:
        return (settings := settings_of(names)) is not None and config_of(settings).parallel.ranks <= most_ranks
    except InputError:
        return False


def covering_jobs():
    """Each starts from a pair that is still missing, and takes on whatever brings the most of the others."""
    missing = [pair for pair in combinations(FEATURES, 2) if can_run(pair)]
    while missing:
        job = list(missing[0])
        ranks = max(4, config_of(settings_of(job)).parallel.ranks)  # more are slow on few cores
        while True:
            gains = Counter(new for pair in missing for new, old in (pair, pair[::-1]) if old in job and new not in job)
            if not (best := next((name for name, _ in gains.most_common() if can_run([*job, name], ranks)), None)):
                break
            job.append(best)
        missing = [pair for pair in missing if not {*pair} <= {*job}]
        yield job


def test_only_four_pairs_are_refused():
    pairs = [pair for pair in combinations(FEATURES, 2) if settings_of(pair) is not None]
    assert [pair for pair in pairs if not can_run(pair)] == [
        ("windows", "pairs"),
        ("DeltaNet", "pairs"),
        ("fp64", "FP8"),
        ("pp", "offload"),
    ]
    with pytest.raises(InputError, match=r"use precision\.fp8_layers=none"):
        config_of(settings_of(("fp64", "FP8")))


def without_gradient(run):
    """At the last step, when LoRA's B has left zero. The plugin keeps the bias of a matrix that it has taken out."""
    with (run / "layers.csv").open() as file:
        norms = {row["name"]: float(row["grad_norm"]) for row in csv.DictReader(file)}
    assert len(norms) > 10
    return {name for name, norm in norms.items() if not norm > 0} - {"layers.1.gate_up_bias"}


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("names", list(covering_jobs()), ids=lambda names: "+".join(names[:2]))
def test_together_they_compute_what_one_device_does_and_every_parameter_gets_a_gradient(names, tmp_path):
    job = job_in(tmp_path, SHORT | {"precision.compute": "fp32"} | settings_of(names))
    train("torch", tmp_path / "alone", {k: v for k, v in job.items() if not k.startswith(("parallel.", "speed."))})
    # In a narrow type, the order of sums tips roundings and a router's choices, which an update then amplifies.
    is_narrow = "bf16" in names or "FP8" in names
    steps, tolerance = (1, 0.02) if is_narrow else (2, 1e-9 if "fp64" in names else 1e-4)
    for backend in ("torch", "jax"):
        train(backend, tmp_path / backend, job)
        assert not without_gradient(tmp_path / backend)
        for name in ("loss", "grad_norm"):
            found, alone = (column(tmp_path / run, name)[:steps] for run in (backend, "alone"))
            assert found == pytest.approx(alone, rel=tolerance)
