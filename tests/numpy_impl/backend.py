"""A backend for tests of the loop: a bigram model of the embedding and the head, with AdamW. It starts in no time.

Every rank computes the whole batch. It stores its state as the PyTorch backend does, so the same readers open it.
"""

import io
import json
import zipfile

import numpy as np

from common.backend.devices import host_memory
from common.model.parameters import KINDS, read_whole
from common.model.table import parameters
from common.step.backend import Platform, Scores, StepResult


class NumpyBackend:
    platform = Platform("torch", "cpu", "NumPy", "none", {})
    teacher = None

    def __init__(self, setup):
        self._config, self._progress, self._peers = setup.config, setup.progress, setup.peers.channel("world")
        self._head = "embed" if setup.config.model.tie_embeddings else "head"
        self._rope = np.float32(1)  # tests spoil this to make one rank's loss NaN

    def load(self, read, adam_steps):
        table = parameters(self._config.model)
        self._state = {kind: {p.name: read_whole(read, kind, p).astype(np.float32) for p in table} for kind in KINDS}
        self._steps = adam_steps

    def _forward(self, batch):
        weights = self._state["weights"]
        hidden = weights["embed"][batch.tokens[:, :-1]] * self._rope
        logits = hidden @ weights[self._head].T
        logits -= logits.max(axis=-1, keepdims=True)
        log_odds = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
        return hidden, log_odds, -np.take_along_axis(log_odds, batch.tokens[:, 1:, None], axis=-1)[..., 0]

    def score(self, batch):
        _, log_odds, losses = self._forward(batch)
        return Scores(losses if batch.counted is None else losses * batch.counted, log_odds.argmax(axis=-1))

    def scorer(self, rows, length):
        return self.score

    def train_step(self, batch, lr):
        self._progress.enter("forward")
        weights, optim = self._state["weights"], self._config.optim
        hidden, log_odds, losses = self._forward(batch)
        share = np.float32(1 / batch.target_count) * (np.ones_like(losses) if batch.counted is None else batch.counted)
        dlogits = (np.exp(log_odds) - (batch.tokens[:, 1:, None] == np.arange(log_odds.shape[-1]))) * share[..., None]
        gradients = {name: np.zeros_like(values) for name, values in weights.items()}
        gradients[self._head] += np.tensordot(dlogits, hidden, ((0, 1), (0, 1)))
        np.add.at(gradients["embed"], batch.tokens[:, :-1], dlogits @ weights[self._head])
        mine = [float((losses * share).sum()), float(sum(np.square(x).sum() for x in gradients.values()) ** 0.5)]
        loss, norm = np.max(self._peers.gather("the loss", mine), axis=0).tolist()
        if not np.isfinite([loss, norm]).all():
            return StepResult({"loss": loss}, norm, False)
        self._steps += 1
        for name, gradient in gradients.items():
            first, second = self._state["exp_avg"][name], self._state["exp_avg_sq"][name]
            first += (1 - optim.beta1) * (gradient - first)
            second += (1 - optim.beta2) * (gradient**2 - second)
            spread = np.sqrt(second / (1 - optim.beta2**self._steps)) + optim.eps
            weights[name] -= lr * first / (1 - optim.beta1**self._steps) / spread
        return StepResult({"loss": loss}, norm, True)

    def prefill(self, prompts, length, most):
        weights = self._state["weights"]
        return lambda tokens: weights["embed"][tokens] @ weights[self._head].T

    def finite_outputs(self, batch):
        """It has no blocks."""
        mine = bool(np.isfinite(self._forward(batch)[0]).all())
        return np.array([all(self._peers.gather("the outputs", mine))])

    def start_save(self, folder, kinds):
        arrays = {f"{kind}.{name}": x.copy() for kind in kinds for name, x in self._state[kind].items()}

        def write():
            content, index = b"", {}
            for name, values in arrays.items():
                with zipfile.ZipFile(chunk := io.BytesIO(), "w") as archive:
                    archive.writestr("archive/data/0", values.tobytes())
                place = {"file": "__0_0.distcp", "offset": len(content), "bytes": chunk.tell()}
                index[name] = [place | {"start": 0, "count": values.size, "dtype": "float32"}]
                content += chunk.getvalue()
            folder.mkdir()
            (folder / "__0_0.distcp").write_bytes(content)
            (folder / "index.json").write_text(json.dumps(index))

        return write if self._peers.rank == 0 else lambda: None

    def probe(self):
        return 1e-3

    def memory(self):
        return host_memory()

    def close(self):
        pass
