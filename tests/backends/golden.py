"""The runs whose fp64 curves are checked in. Between them they have every feature that fp64 allows.

A change that means to move a curve records them anew, once parity has passed: python -m tests.backends.golden
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np

from tests.chats import write_records
from tests.support import ROOT, column, run_forked, train

CURVES = Path(__file__).with_name("golden.json")
COLUMNS = ("loss", "grad_norm")
MANUALS_PLUGIN, MANUALS_HOOKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
DOCUMENTS = {"data.document_mask": True, "data.eod_id": 0}
TEACHER = {"d_model": 24, "n_heads": 4, "head_dim": 4, "n_layers": 2, "windows": (5, 0), "n_experts": 2}
RUNS = {
    "ring": DOCUMENTS
    | {
        "parallel.cp": 2,
        "parallel.load_balance": "documents",
        "model.tie_embeddings": True,
        "loss.z_weight": 0.01,
        "speed.recompute": "selective",
        "speed.offload": True,
        "rope.scaling": "yarn",
        "rope.factor": 2,
        "rope.original_context": 16,
    },
    "mixed layers": {
        "model.n_layers": 5,
        "model.windows": (5, 0),
        "model.rope_layers": (True, False),
        "model.biases": ("qkv", "wo", "mlp"),
        "model.qk_norm": False,
        "train.freeze": "layers.0.wo",
        "optim.kind": "muon",
        "parallel.cp": 2,
        "parallel.cp_mode": "ulysses",
        "parallel.sharding": "fsdp",
        "speed.mlp_chunk_tokens": 6,
    },
    "experts": DOCUMENTS
    | {
        "model.n_layers": 4,
        "model.n_experts": 4,
        "model.expert_hidden": 12,
        "model.expert_layers": (False, True),
        "data.packing": "whole",
        "parallel.dp": 2,
        "parallel.ep": 2,
        "parallel.tp": 2,
        "speed.recompute": "full",
    },
    "LoRA": {
        "lora.rank": 3,
        "lora.dropout": 0.2,
        "lora.tokens": (1, 2),
        "parallel.cp": 2,
        "parallel.cp_mode": "allgather",
        "parallel.tp": 2,
        "parallel.sharding": "none",
    },
    "plugin": {"model.n_layers": 4, "run.plugins": "relu2.py", "parallel.dp": 2, "parallel.sharding": "fsdp"},
}


def job_in(folder, settings):
    """With the data, the plugin and the base that the settings need. No library's generator has a part in the data."""
    tokens = np.arange(4000) ** 2 % 1009 % 13
    np.save(folder / "tokens.npy", tokens.astype(np.uint16))
    job = {"data.train": folder / "tokens.npy", "precision.compute": "fp64", "checkpoint.every": 0} | settings
    if settings.get("lora.rank"):
        shape = {name: value for name, value in settings.items() if name.startswith("model.")}
        train("numpy", folder / "base", shape | {"train.stop_at": 0})
        job["checkpoint.init_from"] = folder / "base"
    if settings.get("data.pairs"):
        texts = [("abcdefgh"[: 1 + n % 8], "xy"[: 1 + n % 2], "z" * (1 + n % 3)) for n in range(24)]
        write_records(folder / "pairs.jsonl", [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in texts])
        run_forked(
            "twinring", "prepare", folder / "pairs.jsonl", "--chat", "--out", folder / "pairs", "--tokenizer=bytes"
        )
        job |= {"data.train": folder / "pairs", "data.eod_id": "auto"}
    if settings.get("distill.teacher"):
        train("numpy", folder / "teacher", {f"model.{name}": x for name, x in TEACHER.items()} | {"train.stop_at": 0})
        job["distill.teacher"] = folder / "teacher"
        del job["distill.model"]
    if "run.plugins" in settings:
        job["run.plugins"] = folder / "relu2.py"
        job["run.plugins"].write_text(MANUALS_PLUGIN)
    return job


def curves_of(backend, folder, settings, before=None):
    train(backend, folder / "run", job_in(folder, settings), before=before)
    return {name: column(folder / "run", name) for name in COLUMNS}


def record():
    curves = {}
    for name, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            curves[name] = curves_of("torch", Path(folder), settings)
    CURVES.write_text(json.dumps(curves, indent=1) + "\n")


if __name__ == "__main__":
    record()
