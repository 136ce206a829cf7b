"""A checkpoint or a run folder in words, with every file verified."""

from pathlib import Path

from common.checkpoints.catalog import WEIGHTS_ONLY, candidates, list_checkpoints
from common.checkpoints.manifest import Damaged, Manifest, read_manifest, verify_files
from common.mesh.layout import Layout
from common.model.table import parameters, trained
from common.runs.run_folder import STATUS, current_status
from common.runs.tables import EVAL, METRICS, last_row
from common.training.banner import describe_rope
from common.wording import count_of


def describe_saves(path: Path) -> tuple[list[str], list[str]]:
    """Lines to show, and the damage found."""
    is_run = (path / STATUS).exists() or bool(list_checkpoints(path))
    lines = _describe_run(path) if is_run else []
    damage = []
    saves = [*list_checkpoints(path), *list_checkpoints(path, WEIGHTS_ONLY)] if is_run else candidates(path, "PATH")
    for save in saves:
        try:
            manifest = read_manifest(save)
            verify_files(save, manifest)
        except Damaged as error:
            damage.append(str(error))
            lines.append(f"{save}: DAMAGED")
            continue
        size = sum(entry["bytes"] for entry in manifest.files.values())
        content = "weights and moments" if manifest.has_moments else "weights only"
        lines.append(
            f"{save}: {content}, {count_of(len(manifest.files), 'file')}, {size / 2**20:,.1f} MiB, all checksums match"
        )
        if save == saves[0]:
            lines += [f"  {line}" for line in _describe_manifest(manifest)]
    return lines if saves else [*lines, "no checkpoints"], damage


def _describe_run(path: Path) -> list[str]:
    status = current_status(path)
    lines = [f"run folder {path}: {status.get('state', 'state unknown')}"]
    lines[0] += f" ({status['reason']})" if status.get("reason") else ""
    if row := last_row(path / METRICS):
        lines.append(f"  last logged step {row['step']}, loss {row.get('loss')}")
    if row := last_row(path / EVAL):
        lines.append(f"  last validation at {row['step']}, loss {row.get('val_loss')}")
    return lines


def _describe_manifest(manifest: Manifest) -> list[str]:
    config, state = manifest.saved_config(), manifest.state
    model, size = config.model, sum(entry.size for entry in parameters(config.model))
    lines = [
        f"step {state.step} of {config.train.steps}; {state.tokens:,} tokens read; context {config.data.seq_len}",
        f"{size:,} parameters: width {model.d_model}, {count_of(model.n_layers, 'layer')}, "
        f"vocabulary {model.vocab_size}",
        f"RoPE {describe_rope(config.rope, model)}",
        f"data {', '.join(config.data.train)}, fingerprint {manifest.data_fingerprint}",
        f"{manifest.storage} storage; from {manifest.backend} at {Layout.of(config)}",
        ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
    ]
    if manifest.base:
        learnt = sum(entry.size for entry in trained(model))
        lines.append(
            f"holds the {learnt:,} that train; the others are {', '.join(manifest.base.names[:1]) or 'random'}"
        )
    lines += [f"plugin {plugin.name}, which the count above leaves out" for plugin in manifest.plugins]
    if manifest.parent:
        lines.append(f"branched from {manifest.parent}")
    if state.rewarmup_anchor is not None:
        lines.append(f"re-warm-up anchored at step {state.rewarmup_anchor}")
    if state.best_step:
        lines.append(f"best validation loss {state.best_val_loss:.4f} at step {state.best_step}")
    return lines
