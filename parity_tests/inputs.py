"""Seeded inputs, made once for all parties. bf16 holds their values exactly, so no party starts with an error."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from common.checkpoints.adapters import write_peft
from common.checkpoints.hf_folder import write_tensors
from common.config.keys import settings_of
from common.config.models import shared_ids
from common.config.schema import Config
from common.files import write_json
from common.model.families import to_hf_config
from common.model.initial import initial_state
from common.model.parameters import Parameter, StateReader, read_whole, with_zero_moments
from common.model.table import parameters, trained
from parity_tests import pairs
from parity_tests.case import Case
from parity_tests.records import Records, Tensors

_MOST_POSITIONS_KEPT = 2048
_NEIGHBOURS_THAT_BF16_MERGES = (32_766, 32_767)


def write_inputs(case: Case, records: Records) -> None:
    records.folder.mkdir(parents=True)
    frozen = [entry.name for entry in parameters(case.config.model) if not entry.trains]
    for_oracle = {"handover_step": case.handover_step, "frozen": frozen}
    records.note("inputs", "settings", settings_of(case.config) | for_oracle)
    for make, levels in _NEEDED_BY.items():
        if set(levels) & set(case.levels):
            records.save("inputs", make.__name__.removeprefix("_"), make(case, np.random.default_rng(0)))
    if case.config.data.pairs and records.has("inputs", "weights"):
        generator = np.random.default_rng(1)
        records.save_pairs("pairs", pairs.of_a_step(case.config, generator))
        records.save("inputs", "reference", _reference(case.config, records.inputs("weights"), generator))
    if case.teacher:
        records.note("inputs", "teacher", settings_of(case.teacher))
        records.save("inputs", "teacher", _weights(case, np.random.default_rng(1), case.teacher))
    if "training" in case.levels:
        _write_for_run(case, records, np.random.default_rng(0))


def reader_of(weights: Tensors) -> StateReader:
    return with_zero_moments(lambda _, parameter, start, stop: weights[parameter.name].ravel()[start:stop])


def _write_for_run(case: Case, records: Records, generator: np.random.Generator) -> None:
    config = case.config
    if config.data.pairs:
        records.save_pairs("pairs_of_run", pairs.of_a_run(config, generator))
        pairs.write_shard(records.shard_of_pairs, records.pairs("pairs_of_run"))
    else:
        # Each token lies a few ids past the one before it, which a model can learn.
        strides = generator.geometric(0.5, config.train.steps * config.train.global_batch_tokens + 1)
        np.save(records.stream, (strides.cumsum() % shared_ids(config)).astype(np.uint32))
    if case.teacher:
        _write_model(records.teacher, case.teacher, reader_of(records.inputs("teacher")))
    if config.lora.rank:  # the trainers adapt only a stored model
        _write_model(records.base, config, initial_state(config.run.seed))
    if config.lora.rank and config.data.pairs:  # with a new adapter, the bare base would pass for the reference
        adapter = {entry.name: _normal(generator, entry.shape, 0.05) for entry in trained(config.model)}
        records.save("inputs", "adapter", adapter)
        weights = {name: values.astype(np.float64) for name, values in (records.inputs("initial") | adapter).items()}
        records.adapter.mkdir()
        write_peft(records.adapter, reader_of(weights), config.model, "float64", None)


def _write_model(folder: Path, config: Config, read: StateReader) -> None:
    write_tensors(folder, read, "weights", config.model, "float32", file_bytes=2**40)
    write_json(folder / "config.json", to_hf_config(config.model, config.rope, config.data.seq_len))


def _normal(generator: np.random.Generator, shape: tuple[int, ...], std: float = 1, mean: Any = 0) -> np.ndarray:
    values = mean + std * generator.standard_normal(shape, np.float32)
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def _micro_batch_rows(case: Case) -> int:
    return (case.config.parallel.dp or 1) * case.config.train.micro_batch_size


def _rope(case: Case, generator: np.random.Generator) -> Tensors:
    length = case.config.data.seq_len
    chosen = [*np.linspace(0, length - 1, 64).astype(int), 1, length - 2, *_NEIGHBOURS_THAT_BF16_MERGES]
    positions = np.unique(np.clip(chosen, 0, length - 1))
    return {"positions": positions, "x": _normal(generator, (1, len(positions), 2, case.config.model.head_dim))}


def _norm(case: Case, generator: np.random.Generator) -> Tensors:
    """Rows of many sizes: in the smallest the epsilon decides the result."""
    shape = (16, case.config.model.d_model)
    sizes = 2.0 ** np.arange(-12, 4, dtype=np.float32)[:, None]
    gain = _normal(generator, shape[1:], 0.2, mean=1)
    return {"x": _normal(generator, shape) * sizes, "gain": gain, "dout": _normal(generator, shape)}


def _linear(case: Case, generator: np.random.Generator) -> Tensors:
    """No size is a multiple of 16, and without its scale no tensor would fit an FP8 type."""
    tokens, inputs, outputs = 40, 22, 35
    return {
        "x": _normal(generator, (1, tokens, inputs), 1000),
        "weight": _normal(generator, (outputs, inputs), 1e-4),
        "dout": _normal(generator, (1, tokens, outputs), 1e-7),
    }


def _batch(case: Case, generator: np.random.Generator) -> Tensors:
    config = case.config
    length, vocabulary, eod_id = config.data.seq_len, shared_ids(config), config.data.eod_id or 0
    rows = config.train.global_batch_tokens // length
    tokens, others = (eod_id + generator.integers(1, vocabulary, (2, rows, length + 1), np.int32)) % vocabulary
    given = {"tokens": tokens, "step": np.array(7)}
    if case.few_targets:
        given["counted"] = np.zeros((rows, length), bool)
        given["counted"][0, : length // 8] = given["counted"][-1, -3:] = True
        given["counted"][rows // 2] |= generator.random(length) < 0.7
    if case.padded:
        given["filled"] = np.resize(np.array([length * 2 // 3, 0, length, 3], np.int32), rows)
        given["counted"] = given.get("counted", True) & (np.arange(length) < given["filled"][:, None])
    if not config.data.document_mask:
        return given
    # Documents of one token, documents that end on a chunk's last token, and documents that span several ranks.
    ends: tuple[list[int], ...] = (
        [0, 1, length // 4 - 1, length // 4, length * 7 // 8],
        [length // 7, length // 2 - 1, length // 2],
        [],
        [*range(length // 3), length - 2],
    )
    for index, row in enumerate(tokens):
        row[ends[index % len(ends)]] = eod_id
    # The same batch with other words in one document of the first row, and the tokens that must not notice.
    edited, untouched = tokens.copy(), np.ones((rows, length), bool)
    edited[0, 3 : length // 4 - 1] = others[0, 3 : length // 4 - 1]
    untouched[0, 2 : length // 4] = False
    return given | {"edited": edited, "untouched": untouched}


def _heads(case: Case, generator: np.random.Generator) -> Tensors:
    model, length = case.config.model, case.config.data.seq_len
    q, k, v, dout = (
        _normal(generator, (_micro_batch_rows(case), length, heads, model.head_dim))
        for heads in (model.n_heads, model.n_kv_heads, model.n_kv_heads, model.n_heads)
    )
    if case.huge_scores:  # some runs of keys lead by 1e4 or trail by as much, and the softmax within a run stays soft
        q[..., 0] = generator.choice([-1, 1], q.shape[:-1]) * 2 ** np.ceil(np.log2(1e4 * model.head_dim**0.5))
        k[..., 0] = (np.arange(length) * 5 // length % 2)[:, None]
    stride = -(-length // _MOST_POSITIONS_KEPT) | 1  # odd, so that it meets every place in a kernel's tile
    given = {"q": q, "k": k, "v": v, "dout": dout, "kept": np.arange(length - 1, -1, -stride)[::-1]}
    if model.sinks:  # each weighs as much as many keys, or a long row would hardly notice it
        given["sinks"] = _normal(generator, (model.n_heads,), mean=np.log(length / 8))
    return given


def _hidden(case: Case, generator: np.random.Generator) -> Tensors:
    return {"x": _normal(generator, (_micro_batch_rows(case), case.config.data.seq_len, case.config.model.d_model))}


def _initial(case: Case, _generator: np.random.Generator) -> Tensors:
    read = initial_state(case.config.run.seed)
    return {entry.name: read_whole(read, "weights", entry) for entry in parameters(case.config.model)}


def _weights(case: Case, generator: np.random.Generator, of: Config | None = None) -> Tensors:
    """Larger than initial weights, under which attention is nearly uniform and hides wrong positions and masks.

    Sinks and biases are not zero, and a clamp's limit lies two standard deviations out. DeltaNet's state fades
    over about a quarter of the row, or a rank could lose it unnoticed.
    """
    model = (of or case.config).model
    gated = model.clamp_limit / 2 if model.activation == "clamped" else 1
    sizes = {"qkv": case.sharpness, "gate_up": gated, "experts_gate_up": gated}

    def values(entry: Parameter) -> np.ndarray:
        if case.zero_gradients and entry.name in ("final_norm", "head"):
            return np.zeros(entry.shape, np.float32)
        if entry.init == "log_rates":
            return _normal(generator, entry.shape, mean=np.log(4 / case.config.data.seq_len))
        if entry.init == "ones":
            return _normal(generator, entry.shape, 0.2, mean=1)
        return _normal(generator, entry.shape, sizes.get(entry.leaf, 1) * entry.shape[-1] ** -0.5)

    return {entry.name: values(entry) for entry in parameters(model)}


def _reference(config: Config, weights: Tensors, generator: np.random.Generator) -> Tensors:
    """The model as its run began. Were that the model itself, every margin would be 0 and every slope the same."""
    learning = {entry.name: weights[entry.name] for entry in trained(config.model)}
    return weights | {name: _normal(generator, x.shape, x.std() / 4, mean=x) for name, x in learning.items()}


def _optimizer(case: Case, generator: np.random.Generator) -> Tensors:
    """A run under way. From zero moments an update is the gradient's sign, which hides its size.

    The rate is large so that the change of a weight stands well above the weight's own rounding.
    """
    state = {"lr": np.array(0.125), "steps": np.array(49)}
    for entry in trained(case.config.model):
        never_had_gradient = case.zero_gradients or entry.leaf == "router_correction"
        size = 0.0 if never_had_gradient else 2.0**-9
        state[f"exp_avg.{entry.name}"] = _normal(generator, entry.shape, size)
        state[f"exp_avg_sq.{entry.name}"] = np.square(_normal(generator, entry.shape, size / 8, mean=size))
    return state


_NEEDED_BY: dict[Callable[[Case, np.random.Generator], Tensors], tuple[str, ...]] = {
    _rope: ("rope",),
    _norm: ("norm",),
    _linear: ("linear",),
    _batch: ("kernel", "ring", "block", "loss", "gradients", "update"),
    _heads: ("kernel", "ring"),
    _hidden: ("block",),
    _initial: ("start", "training"),
    _weights: ("block", "loss", "gradients", "update"),
    _optimizer: ("update",),
}
