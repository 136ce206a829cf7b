"""A case's folder: the inputs that all parties share, and what each party computed from them.

The oracle uses this file too, so it imports nothing from the trainers.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Tensors = dict[str, np.ndarray]  # in the order in which they are computed

ORACLE, PLAIN_BF16 = "oracle", "plain"
_DIGEST_SIZE = 17


class Pair(NamedTuple):
    """A prompt, its chosen answer and its rejected one, end to end."""

    row: int  # of the batch, or of all a run's batches
    tokens: np.ndarray
    parts: np.ndarray  # 0, 1 or 2, in that order
    counted: np.ndarray

    @property
    def prompt_length(self) -> int:
        return int(np.count_nonzero(self.parts == 0))

    def sequences(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The prompt with the chosen answer, and with the rejected: the tokens, and which of them count."""
        return [(self.tokens[kept], self.counted[kept]) for kept in (self.parts != 2, self.parts != 1)]


class Records:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # What the trainers read in a whole run.
        self.stream = folder / "stream.npy"  # the shard of tokens
        self.shard_of_pairs = folder / "pairs.bin"  # in place of that
        self.base = folder / "base"  # the model that a LoRA run adapts
        self.adapter = folder / "adapter"  # what a LoRA run on pairs starts from
        self.teacher = folder / "teacher"

    def log(self, party: str, job: str) -> Path:
        return self.folder / f"{party}.{job}.log"

    def run_folder(self, backend: str, job: str) -> Path:
        return self.folder / f"{backend}.{job}.run"

    def save(self, party: str, name: str, tensors: dict[str, Any]) -> None:
        draft = self.folder / f"{party}.{name}.draft.npz"
        np.savez(draft, **tensors)
        draft.replace(self.folder / f"{party}.{name}.npz")

    def has(self, party: str, name: str) -> bool:
        return (self.folder / f"{party}.{name}.npz").exists()

    def load(self, party: str, name: str) -> Tensors | None:
        if not self.has(party, name):
            return None
        with np.load(self.folder / f"{party}.{name}.npz") as file:
            return dict(file)

    def inputs(self, name: str) -> Tensors:
        tensors = self.load("inputs", name)
        assert tensors is not None, f"the case has no {name} inputs"
        return tensors

    def save_pairs(self, name: str, pairs: list[Pair]) -> None:
        rows, *by_token = zip(*pairs, strict=True)
        joined = dict(zip(Pair._fields[1:], map(np.concatenate, by_token), strict=True))
        self.save("inputs", name, {"rows": rows, "ends": np.cumsum([len(pair.tokens) for pair in pairs]), **joined})

    def pairs(self, name: str) -> list[Pair]:
        given = self.inputs(name)
        by_token = (np.split(given[field], given["ends"][:-1]) for field in Pair._fields[1:])
        return [Pair(*fields) for fields in zip(given["rows"], *by_token, strict=True)]

    def note(self, party: str, name: str, content: dict[str, Any]) -> None:
        (self.folder / f"{party}.{name}.json").write_text(json.dumps(content))

    def noted(self, party: str, name: str) -> dict[str, Any]:
        path = self.folder / f"{party}.{name}.json"
        return json.loads(path.read_text()) if path.exists() else {}


def digest(values: np.ndarray) -> np.ndarray:
    """A few sums in which every element has a part: small enough to keep for each parameter at each step."""
    return np.bincount(np.arange(values.size) % _DIGEST_SIZE, values.ravel())


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}{name}": values for name, values in tensors.items()}


def stacked(steps: list[Tensors]) -> Tensors:
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}
