"""Both backends beside TRL, torchtitan, OLMo-core and a plain transformers loop, on the same random tokens.

The systems run one after another, each in a process of its own and under a memory cap. Warm-up steps are left out.
"""

import re
import sys
from itertools import product

from common.config.flags import parse_request
from common.config.keys import Settings
from common.config.schema import Config
from common.config.sources import read_config
from common.errors import InputError, exit_status
from common.model.precision import Precision
from common.step.backend import BACKENDS
from experiments.helpers.harness import Row, result_of
from experiments.helpers.results import bar_chart, publish, table_of
from experiments.helpers.study import Study, checked, parse_study, study_parser
from experiments.helpers.timing import SPEED_COLUMNS, Timing, add_timing_flags, those_that_ran, time_in_rounds
from experiments.peers import PEERS

NAME = "benchmark"
SHAPES = "8x512,1x4096,1x8192,1x8192+documents,1x8192+cp2"
HYBRID_SHAPES = "1x4096,1x16384"
# Qwen3.5's default shape at a sixteenth of its width, with heads of 128.
HYBRID: Settings = {
    "model.delta_layers": (True, True, True, False),
    "model.delta_key_heads": 1,
    "model.delta_value_heads": 2,
    "model.n_heads": 2,
    "model.n_kv_heads": 1,
    "model.head_dim": 128,
    "model.rope_dim": 32,
    "model.qk_norm": True,
    "model.attention_gate": True,
    "model.vocab_size": 2048,
}
_COLUMNS = {
    "shape": "{shape}",
    "system": "{system}",
    **SPEED_COLUMNS,
    "over fastest peer": "{over_best_peer:.2f}",
    "of matmul rate": "{of_matmul_rate:.0%}",
    "peak MiB": "{peak_mb:,.0f}",
    "first step, s": "{first_step_s:.0f}",
    "attention": "{kernel}",
    "first loss": "{first_loss:.4f}",
}


def main() -> None:
    parser = study_parser(NAME, __doc__)
    parser.flag("--shapes", help=f"{SHAPES}; with --config, the config's own", type=lambda text: text.split(","))
    parser.flag("--systems", (*BACKENDS, *PEERS), (*BACKENDS, *PEERS), is_list=True)
    parser.flag("--hybrid", bool, help=f"the small model has DeltaNet in three layers of four, at {HYBRID_SHAPES}")
    add_timing_flags(parser)
    known, rest = parser.parse_known()
    hybrid, own_config = known.hybrid, parse_request(rest).config
    if hybrid and own_config:
        parser.error("--hybrid and --config each choose the model; give one of them")
    options, settings = parse_study(parser, read_config("benchmark") | (HYBRID if hybrid else {}))
    names = options.shapes or ([] if own_config else (HYBRID_SHAPES if hybrid else SHAPES).split(","))
    shapes = {name: shape_settings(name) for name in names} or {"as configured": {}}
    configs = {name: checked(settings | shape) for name, shape in shapes.items()}
    study = Study(NAME, options.out, settings)
    timings = [
        Timing({"shape": name, "system": system}, {"system": system, "config": study.config_file} | shapes[name])
        for name, system in product(shapes, dict.fromkeys(options.systems))
        if serves(system, configs[name])
    ]
    rows = time_in_rounds(timings, options)
    ran = those_that_ran(rows)
    rates = matmul_rates(ran[0]["device"], next(iter(configs.values())))
    add_ratios(ran, max(rates.values()))
    measured = ", ".join(f"{library} {rate / 1e9:,.0f}" for library, rate in rates.items())
    text = f"{table_of(rows, _COLUMNS)}\n\n{ran[0]['device']}. One large matmul, in GFLOP/s: {measured}."
    publish(study.folder / NAME, text, rows, bar_chart(ran, "shape", "system", "tokens_per_s", "tokens/s"))


def shape_settings(name: str) -> Settings:
    """`+documents` packs documents of mean length 1000 under the mask."""
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(\+documents)?(?:\+cp([1-9]\d*))?", name)):
        raise InputError(f"--shapes has {name!r}; write ROWSxLENGTH[+documents][+cpN], as in {SHAPES}")
    rows, length = int(match[1]), int(match[2])
    return {
        "train.micro_batch_size": rows,
        "data.seq_len": length,
        "train.global_batch_tokens": rows * length,
        "data.document_mask": bool(match[3]),
        "parallel.dp": 1,
        "parallel.cp": int(match[4] or 1),
    }


def serves(system: str, config: Config) -> bool:
    if system == "torch_cp":
        return config.parallel.cp > 1 and not config.data.document_mask
    return system in BACKENDS or config.parallel.cp == 1


def matmul_rates(device_name: str, config: Config) -> dict[str, float]:
    device = "cpu" if device_name.startswith("CPU") else "cuda"
    dtype = "bfloat16" if Precision.of(config.precision, device).bf16_groups else "float32"
    return result_of("experiments.helpers.matmul_rate", {"device": device, "dtype": dtype})


def add_ratios(ran: list[Row], matmul_rate: float) -> None:
    for row in ran:
        devices = 1 if row["device"].startswith("CPU") else row["ranks"]  # ranks on a CPU share its cores
        row["of_matmul_rate"] = row["tokens_per_s"] * row["flops_per_token"] / devices / matmul_rate
        peers = [other["tokens_per_s"] for other in ran if other["shape"] == row["shape"] and other["system"] in PEERS]
        if peers:
            row["over_best_peer"] = row["tokens_per_s"] / max(peers)


if __name__ == "__main__":
    sys.exit(exit_status(main))
