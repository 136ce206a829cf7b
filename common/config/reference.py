"""`--help` and docs/config.md, both made from the schema. Run this module to print the page."""

from itertools import groupby

from common.config.keys import KEYS, Key, show
from common.config.sources import MAX_FILE_MB, preset_names

_PAGE_HEAD = f"""\
# Config reference

Generated from `common/config/schema.py` by `make docs`.

Flags override the `--config` file or preset, which overrides a checkpoint's settings, which override these defaults.
`--a.b=1` and `--a.b 1`, `-` and `_` in names, `2_000`, `5e-5` and `true` or `True` all work. On the command line, write
a list of paths as a JSON array and any other list with commas. Paths are relative to the working directory.
A TOML file holds `key = value` lines under `[section]` headings, in UTF-8 or UTF-16, up to {MAX_FILE_MB} MiB.
"""
_DEFAULTS = """\
## Defaults that follow the run

The banner shows what was chosen, as does `--dry_run` where that takes no GPU.
A run records it, and keeps it at every resume.

| unless you give | it is |
|---|---|
| `schedule.max_lr` | from `checkpoint.init_from`, 2e-5, or 2e-4 with LoRA; for pairs 1e-6, or 1e-5 |
| `loss.balance_weight` | from `checkpoint.init_from`, the source's `router_aux_loss_coef`, if that is at most 0.1 |
| `train.steps` or `train.epochs` | 3 epochs of conversations, or 1 of pairs |
| `train.global_batch_tokens` | 65,536, or a sixteenth of a small epoch; rounded up to whole micro-batches |
| `schedule.warmup_steps` | 100, or a tenth of a shorter run |
| `lora.targets` | every projection, and with `run.plugins` also `plugins`: the matrices that they add |
| `lora.tokens` | the data's special tokens that the base [never learnt](lora.md) |
| `watchdog.timeout_s` | 600, or more for a [long step](clusters.md) |
| the mesh, sharding, recomputation and offloads | on GPUs, [the planner's](parallelism.md#the-layout-of-a-start) |

A preset's warm-up and decay give way in a run that is too short for them, and its batch is rounded up for another
`data.seq_len`. A value from your own flags or file never changes; if it cannot work, it is refused.\
"""


def help_text(usage: str) -> str:
    lines = [usage, "", f"presets: {', '.join(preset_names())}"]
    lines.append("On GPUs, the planner chooses the mesh, sharding, recompute and offload keys that you leave unset.")
    for section, keys in _sections().items():
        lines += ["", f"{section}:"]
        lines += [f"  {f'--{key.name}={_default(key)}':<40} {_meaning(key)}" for key in keys]
    return "\n".join(lines)


def reference_page() -> str:
    lines = [_PAGE_HEAD, f"Presets: {', '.join(f'`{name}`' for name in preset_names())}.", "", _DEFAULTS]
    for section, keys in _sections().items():
        lines += ["", f"## {section}", "", "| key | default | meaning |", "|---|---|---|"]
        lines += [f"| `{key.name}` | `{_default(key)}` | {_meaning(key)} |" for key in keys]
    return "\n".join(lines)


def _default(key: Key) -> str:
    """An unset key shows as `auto` only if its help says what is then chosen."""
    is_off = key.default is None and "auto" not in key.doc
    return "none" if is_off or key.default == () else show(key.default)


def _meaning(key: Key) -> str:
    return f"{key.doc} ({', '.join(key.choices)})" if key.choices else key.doc


def _sections() -> dict[str, list[Key]]:
    return {name: list(keys) for name, keys in groupby(KEYS.values(), lambda key: key.name.partition(".")[0])}


if __name__ == "__main__":
    print(reference_page())
