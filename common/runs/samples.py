"""A run's samples: the model's answers to `eval.prompts`, in one JSON file for each validation."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError
from common.files import read_json, unused_name, write_atomically

SAMPLES = "samples"
_NAME = re.compile(r"step_(\d+)\.json")


class Sample(NamedTuple):
    prompt: str  # as the model read it
    answer: str
    ended: bool  # by an end token, and not by the limit


def write_samples(run: Path, step: int, samples: list[Sample]) -> Path:
    path = run / SAMPLES / f"step_{step:06d}.json"
    path.parent.mkdir(exist_ok=True)
    content = {"step": step, "samples": [sample._asdict() for sample in samples]}
    write_atomically(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
    return path


def sample_files(run: Path) -> dict[int, Path]:
    """By step, in order."""
    named = ((_NAME.fullmatch(path.name), path) for path in (run / SAMPLES).glob("step_*.json"))
    return dict(sorted((int(match[1]), path) for match, path in named if match))


def read_samples(path: Path) -> list[Sample]:
    try:
        return [Sample(str(one["prompt"]), str(one["answer"]), one["ended"]) for one in read_json(path)["samples"]]
    except (KeyError, TypeError):
        raise InputError(f"{path} is not as the trainer wrote it; restore it, or move it away") from None


def drop_samples(run: Path, first: int, keep_as: str | None = None) -> None:
    """Those from that step on. With `keep_as`, they move to a new folder whose name begins so."""
    later = [path for step, path in sample_files(run).items() if step >= first]
    if later and keep_as:
        kept = unused_name(run / SAMPLES, f"{keep_as}_{SAMPLES}")
        kept.mkdir()
        for path in later:
            path.rename(kept / path.name)
    for path in later:
        path.unlink(missing_ok=True)
