"""Holds a case's records against each other: one finding for each backend and tensor."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from common.plugins import has_hook
from parity_tests.case import BY_STEP, JOBS, LEVELS, WHOLE_MODEL, WHOLE_OBJECTIVE, Case, other
from parity_tests.records import ORACLE, PLAIN_BF16, Records, Tensors
from parity_tests.tolerances import BF16_RING_GROWTH, NARROW, errors, tolerances

Status = Literal["passed", "FAILED", "not run"]


@dataclass(frozen=True)
class Finding:
    case: str
    precision: str
    level: str
    backend: str
    status: Status
    detail: str = ""
    against: str = ""
    tensor: str = ""
    error: float | None = None  # at `step`
    tolerance: float | None = None
    step: int = 0  # the first that fails, or else the worst
    by_step: tuple[float, ...] = ()  # of the loss, from the run's first step
    backends_agree: bool = False  # on a failure against the oracle
    timed_out: bool = False  # a failure that more time might mend

    @property
    def layer(self) -> int | None:
        return int(match[1]) if (match := re.search(r"layers\.(\d+)\.", self.tensor)) else None

    @property
    def share(self) -> float:
        """Of its tolerance that the error uses."""
        if self.error is None or self.tolerance is None:
            return math.inf if self.status == "FAILED" else 0.0
        return self.error / self.tolerance if self.tolerance else (math.inf if self.error else 0.0)


def first_failure(findings: Sequence[Finding]) -> Finding | None:
    """The first level, then the earliest step, then the first tensor to be computed."""
    failures = [finding for finding in findings if finding.status == "FAILED"]
    return min(failures, key=lambda finding: (LEVELS.index(finding.level), finding.step), default=None)


def not_run(case: Case, reason: str) -> list[Finding]:
    return [
        Finding(case.name, case.precision, level, backend, "not run", reason)
        for level in case.levels
        for backend in case.backends
    ]


class Judge:
    """The records of any case that this one refers to must be complete too."""

    def __init__(self, case: Case, folder: Path, backends_only: bool = False) -> None:
        self._case, self._folder, self._backends_only = case, folder, backends_only
        self._records = Records(folder / case.name)

    def findings(self) -> list[Finding]:
        case = self._case
        return [found for level in case.levels for backend in case.backends for found in self._level(level, backend)]

    def beyond_oracle(self, level: str) -> str | None:
        """Why the backends are held against each other at this level, if they are."""
        if level in WHOLE_MODEL and self._backends_only:
            return "--backends_only was given"
        if level in WHOLE_MODEL and self._case.beyond_oracle:
            return self._case.beyond_oracle
        if level == "rope" and self._case.config.run.plugins and has_hook("rope_angles"):
            return self._case.beyond_oracle
        terms = {name for backend in self._case.backends for name in self._records.noted(backend, "terms")}
        terms -= self._case.oracle_terms
        return f"the oracle lacks the loss term {min(terms)}" if level in WHOLE_OBJECTIVE and terms else None

    def _level(self, level: str, backend: str) -> Iterator[Finding]:
        case, records = self._case, self._records
        blank = Finding(case.name, case.precision, level, backend, "not run")
        found = records.load(backend, level)
        if trouble := self._trouble(blank, recorded=found is not None):
            yield trouble
        if found is None:
            return
        if level == "kernel" or (level == "ring" and case.loopback):
            for kernel, reason in records.noted(backend, "kernels").items():
                yield replace(blank, tensor=kernel, detail=reason)
        expected, plain = records.load(ORACLE, level), records.load(PLAIN_BF16, level)
        if self.beyond_oracle(level):
            yield from self._against_other_backend(blank, found)
        elif expected and (plain is not None or case.precision not in NARROW):
            yield from self._compare(replace(blank, against=ORACLE), found, expected, plain)
            if level == "ring" and case.smaller_ring:
                yield from self._growth(blank, found, expected, Records(self._folder / case.smaller_ring))
        else:
            note = records.noted(ORACLE, "step")
            detail = f"the oracle gave no answer: {note.get('problem')}"
            yield replace(blank, status="FAILED", detail=detail, timed_out=note.get("timed_out", False))

    def _trouble(self, blank: Finding, recorded: bool) -> Finding | None:
        """A crash or a hang counts against the first level that has no record, or else against the job's last."""
        backend, records = blank.backend, self._records
        job = next(job for job, levels in JOBS.items() if blank.level in levels)
        if reason := job == "step" and records.noted(backend, "unavailable").get("reason"):
            return replace(blank, detail=reason)
        if job == "handover" and not records.has(other(backend), "training"):
            return replace(blank, detail=f"{other(backend)} left no run to take over")
        levels = [level for level in self._case.levels if level in JOBS[job]]
        reached = next((level for level in levels if not records.has(backend, level)), levels[-1])
        note = records.noted(backend, job)
        if blank.level == reached and (note.get("problem") or not recorded):
            detail = note.get("problem") or "it ended without a record"
            return replace(blank, status="FAILED", detail=detail, timed_out=note.get("timed_out", False))
        return None if recorded else replace(blank, detail=f"{backend} stopped at the level {reached}")

    def _against_other_backend(self, blank: Finding, found: Tensors) -> Iterator[Finding]:
        """In bf16 the other backend gives both the truth, from the fp64 twin, and the yardstick."""
        case, level, rival = self._case, blank.level, other(blank.backend)
        expected = theirs = self._records.load(rival, level)
        if case.precision in NARROW:
            expected = Records(self._folder / case.fp64_twin).load(rival, level) if case.fp64_twin else None
        if expected and theirs:
            yield from self._compare(replace(blank, against=rival), found, expected, theirs)
        else:
            lacking = f"{rival} has no record" if not theirs else "the case has no fp64 twin"
            yield replace(blank, detail=f"{self.beyond_oracle(level)}, and {lacking}")

    def _compare(self, blank: Finding, found: Tensors, expected: Tensors, plain: Tensors | None) -> Iterator[Finding]:
        by_step = blank.level in BY_STEP
        limits = tolerances(blank.precision, blank.level, expected, plain, by_step)
        first_step = self._case.handover_step if blank.level == "handover" else 0
        theirs = None
        for tensor, values in found.items():
            name = _without_kernel(tensor)
            if name not in limits:
                yield replace(blank, status="FAILED", tensor=tensor, detail=f"{blank.against} has no such tensor")
                continue
            history = errors(values, expected[name], by_step)
            wrong = np.flatnonzero(history > limits[name])
            index = int(wrong[0] if len(wrong) else history.argmax())
            finding = replace(
                blank,
                status="passed",
                tensor=tensor,
                error=float(history[index]),
                tolerance=limits[name],
                step=first_step + index,
                by_step=tuple(history.tolist()) if by_step and name == "loss" else (),
            )
            if len(wrong):
                theirs = theirs or self._of_other_backend(blank)
                alike = errors(values, theirs[name], by_step).take(index, mode="clip") if name in theirs else np.inf
                agree = blank.against == ORACLE and alike <= min(limits[name], history[index] / 10)
                detail = "" if by_step else _where(values, expected[name])
                finding = replace(finding, status="FAILED", detail=detail, backends_agree=bool(agree))
            yield finding

    def _of_other_backend(self, blank: Finding) -> Tensors:
        tensors = self._records.load(other(blank.backend), blank.level) or {}
        return {_without_kernel(tensor): values for tensor, values in tensors.items()}

    def _growth(self, blank: Finding, found: Tensors, expected: Tensors, smaller: Records) -> Iterator[Finding]:
        for tensor, values in (smaller.load(blank.backend, "ring") or {}).items():
            name = _without_kernel(tensor)
            if tensor in found and name != "lse":  # which is fp32
                now, before = (float(errors(x, expected[name], by_step=False)[0]) for x in (found[tensor], values))
                limit = BF16_RING_GROWTH * before
                yield replace(
                    blank,
                    status="passed" if now <= limit else "FAILED",
                    against=ORACLE,
                    error=now,
                    tolerance=limit,
                    tensor=f"{tensor}, growth with cp",
                    detail=f"the error is {before:.2g} in {smaller.folder.name}",
                )


def _without_kernel(tensor: str) -> str:
    """`tiled: dq` is held against `dq`."""
    return tensor.rpartition(": ")[2]


def _where(found: np.ndarray, expected: np.ndarray) -> str:
    if found.shape != expected.shape:
        return f"its shape is {found.shape}, not {expected.shape}"
    place = np.unravel_index(np.nan_to_num(np.abs(found - expected), nan=np.inf).argmax(), found.shape)
    values = f"{found[place]:.9g} for {expected[place]:.9g}"
    return f"the largest difference is at {list(map(int, place))}: {values}" if place else values
