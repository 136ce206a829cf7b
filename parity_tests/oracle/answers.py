"""What each level should give. A method is named after its level, as in parity_tests/single_step.py."""

from functools import cached_property

import numpy as np
import torch

from parity_tests.oracle import formulas
from parity_tests.oracle.mixers import rotate
from parity_tests.oracle.model import Model
from parity_tests.oracle.preferences import Preferences
from parity_tests.records import ORACLE, PLAIN_BF16, Records, Tensors, digest, prefixed, stacked


def write_answers(records: Records, levels: list[str], with_plain_bf16: bool) -> None:
    torch.set_float32_matmul_precision("highest")
    kind = AnswersOnPairs if records.noted("inputs", "settings")["data.pairs"] else Answers
    parties = {ORACLE: kind(records, in_bf16=False)}
    if with_plain_bf16:
        parties[PLAIN_BF16] = kind(records, in_bf16=True)
    for level in levels:
        for party, answers in parties.items():
            records.save(party, level, getattr(answers, level)())


class Answers:
    def __init__(self, records: Records, in_bf16: bool) -> None:
        self._records, self._in_bf16 = records, in_bf16
        self._settings = records.noted("inputs", "settings")

    @cached_property
    def _model(self) -> Model:
        teacher = None
        if self._settings["distill.teacher"]:
            teacher = Model(self._records.noted("inputs", "teacher"), self._in_bf16)
            teacher.load(self._given("teacher"))
        return Model(self._settings, self._in_bf16, teacher)

    @cached_property
    def _tokens(self) -> np.ndarray:
        return self._records.inputs("batch")["tokens"]

    @cached_property
    def _counted(self) -> np.ndarray:
        return self._records.inputs("batch").get("counted", np.ones(self._tokens[:, 1:].shape, bool))

    def _learning(self, weights: Tensors) -> Tensors:
        return {name: values for name, values in weights.items() if name not in self._settings["frozen"]}

    def _given(self, name: str) -> Tensors:
        return {name: values.astype(np.float64) for name, values in self._records.inputs(name).items()}

    def rope(self) -> Tensors:
        given = self._records.inputs("rope")
        tables = {"rotated": False, "rotated in a window": True}
        return {name: rotate(given["x"], given["positions"], self._settings, tables[name]) for name in tables}

    def norm(self) -> Tensors:
        given = self._records.inputs("norm")
        return formulas.rms_norm(given["x"], given["gain"], given["dout"], self._settings["model.norm_eps"])

    def linear(self) -> Tensors:
        """FP8's roundings are part of the answer here, so the tolerance is that of the type around them."""
        given, answers = self._records.inputs("linear"), Tensors()
        for group in ("qkv", "wo", "mlp"):
            in_fp8 = group in self._settings["precision.fp8_layers"]
            answers |= prefixed(f"{group} ", formulas.linear(given, self._dtype(group), in_fp8))
        return answers

    def _dtype(self, group: str) -> torch.dtype:
        asked = self._settings["precision.compute"] == "bf16" and group in self._settings["precision.bf16_layers"]
        return torch.bfloat16 if self._in_bf16 and asked else torch.float64

    @cached_property
    def _attention(self) -> Tensors:
        return formulas.attention(self._records.inputs("heads"), self._tokens, self._settings, self._dtype("qkv"))

    def kernel(self) -> Tensors:
        return self._attention

    def ring(self) -> Tensors:
        return self._attention

    def start(self) -> Tensors:
        """Initial weights have no formula. They were drawn whole, in one process, and every mesh must match that."""
        return self._records.inputs("initial")

    def block(self) -> Tensors:
        self._model.load(self._given("weights"))
        return self._model.blocks(self._records.inputs("hidden")["x"], self._tokens)

    def loss(self) -> Tensors:
        self._model.load(self._given("weights"))
        batch = self._records.inputs("batch")
        answers = {"loss by token": self._model.loss_by_token(self._tokens) * self._counted}
        if "edited" in batch:
            answers["change in other documents"] = np.zeros(batch["untouched"].sum())
        return answers

    @cached_property
    def _step(self) -> tuple[Tensors, Tensors]:
        """Its columns, and its gradients."""
        self._model.load(self._given("weights"))
        batch = self._records.inputs("batch")
        return self._model.gradients(self._tokens, int(batch["step"]), self._counted, batch.get("filled"))

    def gradients(self) -> Tensors:
        columns, gradients = self._step
        return columns | gradients

    def update(self) -> Tensors:
        before, state = self._learning(self._given("weights")), self._records.inputs("optimizer")
        optimizer = formulas.AdamW(dict(before), self._settings, self._in_bf16)
        optimizer.steps = int(state["steps"])
        optimizer.exp_avg = {name: state[f"exp_avg.{name}"].astype(np.float64) for name in before}
        optimizer.exp_avg_sq = {name: state[f"exp_avg_sq.{name}"].astype(np.float64) for name in before}
        norm = optimizer.update(self._step[1], float(state["lr"]))
        return {
            "grad_norm": np.array(norm),
            **prefixed("exp_avg of ", optimizer.exp_avg),
            **prefixed("exp_avg_sq of ", optimizer.exp_avg_sq),
            **prefixed("change of ", {name: optimizer.weights[name] - before[name] for name in before}),
        }

    @property
    def _rows_of_a_step(self) -> int:
        return self._settings["train.global_batch_tokens"] // self._settings["data.seq_len"]

    @cached_property
    def _windows(self) -> np.ndarray:
        length = self._settings["data.seq_len"]
        windows = np.lib.stride_tricks.sliding_window_view(np.load(self._records.stream), length + 1)[::length]
        return windows.reshape(-1, self._rows_of_a_step, length + 1)

    def _step_of_run(self, step: int, weights: Tensors) -> tuple[Tensors, Tensors]:
        self._model.load(weights)
        columns, gradients = self._model.gradients(self._windows[step], step)
        del columns["loss by token"]  # along a run the yardstick is the worst step
        return columns, gradients

    @cached_property
    def _run(self) -> Tensors:
        initial = self._given("initial") | (self._given("adapter") if self._records.has("inputs", "adapter") else {})
        optimizer, steps = formulas.AdamW(self._learning(initial), self._settings, self._in_bf16), []
        for step, lr in enumerate(formulas.learning_rates(self._settings)):
            columns, gradients = self._step_of_run(step, initial | optimizer.weights)
            norm = optimizer.update(gradients, lr)
            weights = {name: digest(values) for name, values in optimizer.weights.items()}
            steps.append({"lr": lr, "grad_norm": np.array(norm), **columns, **weights})
        return stacked(steps)

    def training(self) -> Tensors:
        return self._run

    def handover(self) -> Tensors:
        return {name: values[self._settings["handover_step"] :] for name, values in self._run.items()}


class AnswersOnPairs(Answers):
    """The levels below `loss` know no objective, and have documents of text here too."""

    @cached_property
    def _preferences(self) -> Preferences:
        return Preferences(self._settings, self._in_bf16)

    def loss(self) -> Tensors:
        self._preferences.model.load(self._given("weights"))
        return {"loss by token": self._preferences.loss_by_token(self._records.pairs("pairs"))}

    @cached_property
    def _step(self) -> tuple[Tensors, Tensors]:
        self._preferences.model.load(self._given("weights"))
        self._preferences.reference.load(self._given("reference"))
        columns, gradients = self._preferences.gradients(self._records.pairs("pairs"))
        if self._settings["precision.compute"] != "fp64":  # not compared, so their errors must widen no tolerance
            columns = {name: value for name, value in columns.items() if not name.startswith("reward_")}
        return columns, gradients

    def _step_of_run(self, step: int, weights: Tensors) -> tuple[Tensors, Tensors]:
        if step == 0:
            self._preferences.reference.load(weights)
        self._preferences.model.load(weights)
        pairs = self._records.pairs("pairs_of_run")
        return self._preferences.gradients([pair for pair in pairs if pair.row // self._rows_of_a_step == step])
