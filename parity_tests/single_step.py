"""Records a backend's tensors at the levels that need at most one step. Every rank runs this; the first writes."""

from dataclasses import asdict, replace
from functools import cached_property

import numpy as np

from common.backend.choice import engine_of
from common.config.models import teacher_of
from common.errors import Fault
from common.kernels.check import Case as KernelCase
from common.kernels.choice import KernelAbsent, Unavailable
from common.mesh.layout import Places
from common.model.initial import initial_state
from common.model.layers import layer_kinds
from common.model.parameters import MOMENTS, Kind, Parameter, rule_for
from common.model.table import parameters, trained
from common.step.backend import Backend, Setup, StepResult
from common.step.batch import Batch
from common.step.preference import REWARDS
from common.tools.standalone import on_every_rank
from common.training.workload import for_step
from parity_tests.case import BLOCK_GROUPS, JOBS, Case
from parity_tests.inputs import reader_of
from parity_tests.pairs import as_batch
from parity_tests.probes import probe_of
from parity_tests.records import Records, Tensors, prefixed


def record_levels(case: Case, name: str, records: Records) -> int:
    engine = engine_of(name)

    def rank_main(setup: Setup) -> None:
        speaks = setup.peers.rank == 0
        try:
            backend = engine.start(setup)
        except KernelAbsent as refusal:
            if speaks:
                records.note(name, "unavailable", {"reason": str(refusal)})
            return
        if speaks:
            records.note(name, "platform", asdict(backend.platform))
        recorder = Recorder(case, backend, setup, records)
        for level in (level for level in case.levels if level in JOBS["step"]):
            tensors = getattr(recorder, level)()
            if speaks:
                records.note(name, "kernels", recorder.kernels_not_run)
                if recorder.terms:
                    records.note(name, "terms", recorder.terms)
                records.save(name, level, tensors)
        setup.peers.gather("the end", None)
        backend.close()

    return on_every_rank(engine, case.config, rank_main)


class Recorder:
    """A public method is named after its level, and returns that level's tensors."""

    def __init__(self, case: Case, backend: Backend, setup: Setup, records: Records) -> None:
        self._case, self._backend, self._records = case, backend, records
        self._config, self._layout = setup.config, setup.layout
        self._probe = probe_of(backend, setup)
        self._table = trained(setup.config.model)
        self._rows = setup.layout.dp * setup.config.train.micro_batch_size  # of one micro-batch on every rank
        self.kernels_not_run: dict[str, str] = {}
        self.terms: dict[str, float] = {}  # of the last step's loss
        if (precision := self._probe.matmul_precision()) != "highest":
            raise Fault(f"the trainer left the precision of fp32 matmuls at {precision}, which on a GPU means TF32")
        self._load_teacher()

    def rope(self) -> Tensors:
        given = self._records.inputs("rope")
        wanted, held = given["positions"], [*map(self._layout.reachable_positions, range(self._layout.world))]
        places = np.stack([np.searchsorted(mine, wanted).clip(max=len(mine) - 1) for mine in held])
        holders = np.stack([mine[rows] == wanted for mine, rows in zip(held, places, strict=True)]).argmax(axis=0)
        windows = {"rotated": 0} | ({"rotated in a window": 1} if self._config.model.window_rope_theta else {})
        by_rank = {name: self._probe.rotate(given["x"], places, window) for name, window in windows.items()}
        return {name: x[holders, 0, np.arange(len(wanted))][None] for name, x in by_rank.items()}

    def norm(self) -> Tensors:
        given = self._records.inputs("norm")
        out, dx, dgain = self._probe.norm(given["x"], given["gain"], given["dout"])
        return {"out": out, "dx": dx, "dgain": dgain}

    def linear(self) -> Tensors:
        given, found = self._records.inputs("linear"), Tensors()
        for group in BLOCK_GROUPS:
            out, dx, dweight = self._probe.linear(group, given["x"], given["weight"], given["dout"])
            found |= prefixed(f"{group} ", {"out": out, "dx": dx, "dweight": dweight})
        return found

    def kernel(self) -> Tensors:
        return self._every_kernel(ring_size=1)

    def ring(self) -> Tensors:
        if self._case.loopback:
            return self._every_kernel(self._case.loopback)
        given = self._records.inputs("heads")
        q, k, v, dout = (self._split(given[name]) for name in ("q", "k", "v", "dout"))
        found = self._probe.attend(self._batch(self._rows), q, k, v, dout, given.get("sinks"))
        return {
            name: by_rank.sum(axis=0) if name == "dsinks" else self._join(by_rank)[:, given["kept"]]
            for name, by_rank in found.items()
        }

    def start(self) -> Tensors:
        self._backend.load(initial_state(self._config.run.seed), 0)
        return self._read("weights")

    def block(self) -> Tensors:
        self._load()
        found = self._probe.blocks(self._batch(self._rows), self._split(self._records.inputs("hidden")["x"]))
        return {name: self._join(by_rank) for name, by_rank in found.items()}

    def loss(self) -> Tensors:
        self._load()
        if self._config.data.pairs:
            return {"loss by token": self._score(self._pairs)[self._pairs.counted]}
        given, found = self._records.inputs("batch"), {"loss by token": self._score(self._batch())}
        if "edited" in given:
            change = self._score(self._batch(name="edited")) - found["loss by token"]
            found["change in other documents"] = change[given["untouched"]]
        return found

    def gradients(self) -> Tensors:
        """Read from the first moment of a step that began with none, so they are the very ones that the optimizer got.

        They come in the order of the backward pass: the first that is wrong is the nearest to the cause.
        """
        optim = self._config.optim
        result = self._step(lr=0.0)
        clip = min(1.0, optim.grad_clip / (result.grad_norm + 1e-6)) if optim.grad_clip else 1.0
        shares = {entry.name: 1 if rule_for(entry, optim) == "muon" else 1 - optim.beta1 for entry in self._table}
        gradients = {name: moment / (shares[name] * clip) for name, moment in self._read("exp_avg").items()}
        # A reward is a mean of terms of both signs. Where they cancel, only fp64 has digits to spare.
        left_out = () if self._case.precision == "fp64" else REWARDS
        columns = {name: np.array(value) for name, value in result.losses.items() if name not in left_out}
        return columns | dict(reversed(gradients.items()))

    def update(self) -> Tensors:
        state, before = self._records.inputs("optimizer"), self._records.inputs("weights")
        found = {"grad_norm": np.array(self._step(float(state["lr"]), state).grad_norm)}
        for kind in MOMENTS:
            found |= prefixed(f"{kind} of ", self._read(kind))
        return found | {f"change of {name}": after - before[name] for name, after in self._read("weights").items()}

    def _every_kernel(self, ring_size: int) -> Tensors:
        given, found = self._records.inputs("heads"), Tensors()
        documents = self._batch(self._rows).documents
        window = layer_kinds(self._config.model)[0].window
        heads = KernelCase(given["q"], given["k"], given["v"], given["dout"], documents, window)
        asked = self._config.speed.attention
        for kernel in self._probe.kernels if asked == "auto" else [asked]:
            try:
                attended = self._probe.loopback(kernel, heads, ring_size, given.get("sinks"))
            except Unavailable as reason:
                self.kernels_not_run[kernel] = str(reason)
                continue
            by_token = attended._replace(lse=attended.lse.swapaxes(1, 2))._asdict()
            found |= {f"{kernel}: {name}": values[:, given["kept"]] for name, values in by_token.items()}
            if "sinks" in given:
                found[f"{kernel}: dsinks"] = self._probe.sink_gradients(given["sinks"], attended, given["dout"])
        return found

    def _batch(self, rows: int | None = None, name: str = "tokens") -> Batch:
        data = self._config.data
        given = self._records.inputs("batch")
        batch = Batch.of(given[name][:rows], data.eod_id if data.document_mask else None)
        return replace(batch, **{field: given[field][:rows] for field in ("counted", "filled") if field in given})

    @cached_property
    def _pairs(self) -> Batch:
        return as_batch(self._records.pairs("pairs"), self._config)

    def _with_reference(self, batch: Batch) -> Batch:
        """Loads the reference, which then scores the answers."""
        assert batch.answers is not None and batch.counted is not None
        self._backend.load(reader_of(self._records.inputs("reference")), 0)
        by_row = zip(batch.answers, self._score(batch), batch.counted, strict=True)
        means = [(np.bincount(row, losses) / np.bincount(row, ones).clip(min=1))[row] for row, losses, ones in by_row]
        return replace(batch, reference=np.stack(means))

    def _step(self, lr: float, optimizer: Tensors | None = None) -> StepResult:
        batch = self._with_reference(self._pairs) if self._config.data.pairs else self._batch()
        step = int(self._records.inputs("batch")["step"])
        self._load(optimizer)
        result = self._backend.train_step(for_step(batch, step, self._layout, self._config.train.micro_batch_size), lr)
        self.terms = result.losses
        return result

    def _score(self, batch: Batch) -> np.ndarray:
        micro_batches = np.arange(len(batch.tokens)).reshape(-1, self._rows)
        return np.concatenate([self._backend.score(batch.rows(rows)).loss for rows in micro_batches])

    @cached_property
    def _places(self) -> list[Places]:
        """By rank, in the first micro-batch."""
        size, documents = self._config.train.micro_batch_size, self._batch(self._rows).documents
        by_rank = (self._layout.places(rank, self._rows, size, documents) for rank in range(self._layout.world))
        return [(rows[0], positions[0]) for rows, positions in by_rank]

    def _split(self, whole: np.ndarray) -> np.ndarray:
        return np.stack([whole[places] for places in self._places])

    def _join(self, by_rank: np.ndarray) -> np.ndarray:
        whole = np.full((self._rows, self._layout.seq_len, *by_rank.shape[3:]), np.nan)
        for places, values in zip(self._places, by_rank, strict=True):
            whole[places] = values
        return whole

    def _load(self, optimizer: Tensors | None = None) -> None:
        weights = self._records.inputs("weights")

        def read(kind: Kind, parameter: Parameter, start: int, stop: int) -> np.ndarray:
            if kind == "weights":
                return weights[parameter.name].ravel()[start:stop]
            return optimizer[f"{kind}.{parameter.name}"].ravel()[start:stop] if optimizer else np.zeros(stop - start)

        self._backend.load(read, int(optimizer["steps"]) if optimizer else 0)

    def _load_teacher(self) -> None:
        """It gets the student's rows of vocabulary. Those beyond its own repeat its first, and must have no effect."""
        if self._backend.teacher and (config := teacher_of(self._config)):
            own = self._records.inputs("teacher")
            resized = {entry.name: np.resize(own[entry.name], entry.shape) for entry in parameters(config.model)}
            self._backend.teacher.load(reader_of(resized), 0)

    def _read(self, kind: Kind) -> Tensors:
        return {entry.name: self._backend.read(kind, entry) for entry in self._table}
