"""The planner's memory against counts at real shapes, which need no GPU, and against the peaks of small CPU runs."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from common.config.build import load_config
from common.config.flags import ToolParser
from common.config.keys import Settings
from common.errors import exit_status
from common.mesh.layout import Layout
from common.planning.memory import Footprint, footprint
from common.step.backend import BACKENDS
from common.tools.display import results_folder
from experiments.helpers.harness import Row, result_of
from experiments.helpers.results import publish, table_of

_ALONE: Settings = {"parallel.cp": 1, "speed.offload": True, "speed.offload_optimizer": True}
_ALONE |= {"speed.recompute": "full", "speed.mlp_chunk_tokens": 4096}
_PAIRS: Settings = {"data.pairs": True, "data.document_mask": True}
_8B = {"d_model": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "ffn_hidden": 14336}
_TEACHER: Settings = {"distill.teacher": "8B", "distill.model": _8B}
COUNTED: dict[str, tuple[str, Settings]] = {
    "reference run, cp=2": ("llama_1b_32k", {}),
    "cp=8": ("llama_1b_32k", {"parallel.cp": 8}),
    "cp=2, ten times the length": ("llama_1b_32k", {"data.seq_len": 327_680}),
    "cp=2, MLP in chunks of 4096": ("llama_1b_32k", {"speed.mlp_chunk_tokens": 4096}),
    "cp=2, selective recompute": ("llama_1b_32k", {"speed.recompute": "selective"}),
    "cp=2, full recompute": ("llama_1b_32k", {"speed.recompute": "full"}),
    "cp=4, Ulysses": ("llama_1b_32k", {"parallel.cp": 4, "parallel.cp_mode": "ulysses"}),
    "cp=2, documents": ("llama_1b_32k", {"data.document_mask": True, "parallel.load_balance": "documents"}),
    "cp=2, FP8": ("llama_1b_32k", {"precision.fp8_layers": ("qkv", "wo", "mlp")}),
    "cp=2, preference pairs": ("llama_1b_32k", _PAIRS),
    "cp=2, a teacher of 8B": ("llama_1b_32k", _TEACHER),
    "1B at 1M, cp=16": ("llama_1b_1m", {}),
    "the same with offload": ("llama_1b_1m", {"speed.offload": True}),
    "8B at 128K, cp=8, FSDP": ("llama_8b_128k", {}),
    "8B at 128K, on one GPU": ("llama_8b_128k", _ALONE),
    "70B at 128K, on 64 GPUs": ("llama_70b_128k", {}),
    "30B of experts, on 16 GPUs": ("moe_30b_32k", {}),
    "gpt-oss-20b at 128K, on 16 GPUs": ("gpt_oss_20b_128k", {}),
    "Gemma 3 27B at 128K, on 16 GPUs": ("gemma3_27b_128k", {}),
}
_MANY_TOKENS = {"train.micro_batch_size": 32, "train.global_batch_tokens": 16384}
_WIDE = {"model.d_model": 1024, "model.n_heads": 16, "model.ffn_hidden": 3072, "model.n_layers": 8}
_WIDE |= {"data.seq_len": 256, "train.micro_batch_size": 1, "train.global_batch_tokens": 512, "parallel.cp": 2}
MEASURED: dict[str, Settings] = {
    "width 256, 32 x 512 tokens": _MANY_TOKENS,
    "the same, full recompute": _MANY_TOKENS | {"speed.recompute": "full"},
    "width 1024, cp=2, ZeRO-1": _WIDE,
    "width 1024, cp=2, FSDP": _WIDE | {"parallel.sharding": "fsdp"},
}
_NEXT_TO_NOTHING = {"model.d_model": 16, "model.n_heads": 2, "model.ffn_hidden": 16, "model.vocab_size": 16}
_NEXT_TO_NOTHING |= {"data.seq_len": 16, "train.micro_batch_size": 1, "train.global_batch_tokens": 32}
_COLUMNS = {
    **{name: f"{{{name}}}" for name in ("case", "backend", "method")},
    "peak GB a rank": "{peak_gb:.2f}",
    "beyond the state": "{beyond_state_gb:.2f}",
    "planned": "{planned_gb:.2f}",
    "planner's error": "{error:+.0%}",
}


def counted(backend: str) -> Iterator[Row]:
    for name, (preset, changes) in COUNTED.items():
        base = load_config(preset)
        dp = base.parallel.dp or 1
        length = changes.get("data.seq_len") or base.data.seq_len
        # The peak is the same for any number of micro-batches above one.
        settings = changes | {"parallel.dp": dp, "train.global_batch_tokens": 2 * dp * length}
        config = load_config(preset, settings)
        tally = result_of("experiments.counting", {"backend": backend, "target": "h100", "config": preset} | settings)
        planned = footprint(config, Layout.of(config), backend)
        yield _row(name, backend, "counted", tally["peak_bytes"], planned)


def measured(backend: str) -> Iterator[Row]:
    """A process's peak resident size, less that of a run with next to nothing in it, which is its libraries."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that a freed tensor leaves the resident size
    job = {"system": backend, "warmup": 0, "steps": 2, "config": "benchmark", "run.device": "cpu"}
    job |= {"speed.compile_cache": "off"}

    @cache
    def peak(*settings: tuple[str, Any]) -> float:
        return result_of("experiments.measure", job | dict(settings))["peak_mb"] * 2**20

    for name, settings in MEASURED.items():
        config = load_config("benchmark", settings)
        mesh = {key: value for key, value in settings.items() if key.startswith("parallel.")}
        used = peak(*settings.items()) - peak(*(mesh | _NEXT_TO_NOTHING).items())
        ranks_a_process = config.parallel.cp if backend == "jax" else 1
        planned = footprint(config, Layout.of(config), backend, "cpu")
        yield _row(name, backend, "measured", used / ranks_a_process, planned)


def _row(name: str, backend: str, method: str, found: float, planned: Footprint) -> Row:
    beyond_state = found - planned.weights - planned.gradients - planned.optimizer
    print(f"{name}, {backend}: {found / 1e9:.2f} GB", flush=True)
    sizes = {"peak_gb": found / 1e9, "beyond_state_gb": beyond_state / 1e9, "planned_gb": planned.total / 1e9}
    return {"case": name, "backend": backend, "method": method, **sizes, "error": planned.total / found - 1}


def main() -> None:
    methods = {"counted": counted, "measured": measured}
    parser = ToolParser("python -m experiments.memory", __doc__)
    parser.flag("--out", Path, help="a new folder; by default the next number under results/memory")
    parser.flag("--backends", BACKENDS, "torch,jax", is_list=True)
    parser.flag("--only", methods)
    options = parser.options()
    folder, rows = results_folder(options.out, "memory"), list[Row]()
    for method, backend in product([options.only] if options.only else methods, options.backends):
        rows += methods[method](backend)
    publish(folder / "memory", table_of(rows, _COLUMNS), rows)


if __name__ == "__main__":
    sys.exit(exit_status(main))
